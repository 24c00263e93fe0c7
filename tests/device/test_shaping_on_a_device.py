"""On a simulated device shaping seldom makes the host wait, and still gives the CPU's values."""

import pytest
import torch

from tests.device.shaping import LOG_EVERY, STEPS
from tests.support.launches import needs_a_backend_in_python
from tests.support.processes import run_python

pytestmark = [
    pytest.mark.slow,
    needs_a_backend_in_python,
    pytest.mark.xdist_group("shaping on a device"),
]
# These steps are counted from 1, and the last one logs since it ends the epoch.
LOGS = [step % LOG_EVERY == 0 or step == STEPS for step in range(2, STEPS + 1)]


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """For a scenario, what the device gave and what the CPU did."""
    run_python("-m", "tests.device.main", "shaping", cwd=(folder := tmp_path_factory.mktemp("sim")))
    run = torch.load(folder / "rank_0.pt", weights_only=False)

    def of(name):
        for side in run.values():
            assert "error" not in side[name], side[name]["error"]
        return run["found"][name]["result"], run["expected"][name]["result"]

    return of


def beyond_logging(outcome, case):
    return [waits - logs for waits, logs in zip(outcome("waits")[0][case], LOGS, strict=True)]


@pytest.mark.parametrize(
    "case",
    [
        *("trace", "rkhs_norm", "rademacher", "isotropy", "grad_ratio", "at the head", "auto"),
        *((name, kind) for name in ("trace", "rkhs_norm", "isotropy") for kind in ("wide", "mask")),
        *(("trace", kind) for kind in ("layers", "max_rows", "manual")),
    ],
    ids=str,
)
def test_a_penalty_that_needs_no_eigenvector_waits_only_to_log(outcome, case):
    assert beyond_logging(outcome, case) == [0] * (STEPS - 1)


@pytest.mark.parametrize(
    "case", ["effective_rank", ("effective_rank", "wide"), ("effective_rank", "mask")], ids=str
)
def test_holding_a_rank_waits_once_in_sixteen_steps(outcome, case):
    assert beyond_logging(outcome, case) == [int(batch == 16) for batch in range(1, STEPS)]


@pytest.mark.parametrize(
    "case", ["max_op_norm", ("max_op_norm", "wide"), "op_norm", "capacity"], ids=str
)
def test_a_top_eigenvector_waits_once(outcome, case):
    assert beyond_logging(outcome, case) == [1] * (STEPS - 1)


def test_a_planted_wait_is_counted(outcome):
    assert min(beyond_logging(outcome, "a planted wait")) >= 1


def test_a_shaper_does_not_wait(outcome):
    assert outcome("waits_in_a_plain_loop")[0] == [0, 0, 0]


def test_a_mask_gives_what_dropping_the_rows_does(outcome):
    torch.testing.assert_close(*outcome("padding"), rtol=1e-7, atol=1e-12)


def test_an_overflow_is_left_out_or_skipped_as_on_the_cpu(outcome):
    found, expected = outcome("overflow")
    for (name, has_scaler), (weights, is_said, scale) in found.items():
        assert (is_said, scale) == ((False, 32) if has_scaler else (True, 1))
        torch.testing.assert_close(weights, expected[name, has_scaler][0])


def test_the_top_eigenvector_of_a_wide_matrix(outcome):
    for found, expected in zip(*outcome("top_eigenvectors"), strict=True):
        assert (found - expected).norm() <= 1e-7 * expected.norm()


def test_a_model_that_is_spread_over_two_devices(outcome):
    torch.testing.assert_close(*outcome("spread_over_devices"), rtol=1e-7, atol=1e-12)
