"""The code for GPUs gives the CPU's values on a simulated device, with no warning of a failure."""

import pytest
import torch

from tests.device.scenarios import IMPOSSIBLE, SCENARIOS
from tests.support.launches import needs_a_backend_in_python
from tests.support.processes import run_python

pytestmark = [pytest.mark.slow, needs_a_backend_in_python]
MODES = "one rank", "two ranks", "no float64"


def in_modes(*modes):
    marked = [pytest.param(mode, marks=pytest.mark.xdist_group(mode)) for mode in modes]
    return pytest.mark.parametrize("mode", marked)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """For a mode and a scenario, what each rank found on the device and expected from the CPU."""
    runs = {}

    def of(mode, name):
        if mode not in runs:
            folder, ranks = tmp_path_factory.mktemp("device"), range(1 + (mode == "two ranks"))
            places = [{"LOCAL_RANK": str(rank), "WORLD_SIZE": str(len(ranks))} for rank in ranks]
            places, runs[mode] = places if len(ranks) > 1 else [{}], []
            run_python("-m", "tests.device.main", mode, cwd=folder, environments=places)
            runs[mode] = [torch.load(folder / f"rank_{r}.pt", weights_only=False) for r in ranks]
        assert runs[mode], "The launch has failed in an earlier test."
        pairs = [(run["found"][name], run["expected"].get(name, {})) for run in runs[mode]]
        for outcome in (outcome for pair in pairs for outcome in pair):
            assert "error" not in outcome, outcome["error"]
        return [(found["result"], expected.get("result")) for found, expected in pairs]

    return of


@in_modes(*MODES)
@pytest.mark.parametrize("name", SCENARIOS)
def test_a_scenario(outcomes, mode, name):
    if (mode, name) in IMPOSSIBLE:
        pytest.skip(IMPOSSIBLE[mode, name])
    for found, expected in outcomes(mode, name):
        if name.endswith(".md"):
            assert found > 0
        elif name == "in half precision":
            assert found == expected
        else:
            # Without float64 the model itself is in float32, and shaping feeds its rounding back.
            rtol, atol = (1e-4, 1e-6) if mode == "no float64" else (1e-7, 1e-12)
            torch.testing.assert_close(found, expected, rtol=rtol, atol=atol, equal_nan=True)


@in_modes(*MODES)
def test_a_model_that_samples_does_not_drift(outcomes, mode):
    for found, _ in outcomes(mode, "with a model that samples"):
        assert found == pytest.approx(1, abs=1e-12)


@in_modes(*MODES)
def test_the_simulation_refuses_what_a_device_would(outcomes, mode):
    more = {"one rank": [], "two ranks": ["collective"], "no float64": ["float64"]}[mode]
    for found, on_the_cpu in outcomes(mode, "broken rules"):
        assert (found, on_the_cpu) == (["mixing", "NumPy", "indices", *more], [])


@in_modes("one rank")
def test_a_solver_that_fails_is_replaced_by_the_cpus(outcomes, mode):
    ((found, expected),) = outcomes(mode, "failing solver")
    torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-12)


@in_modes("one rank")
def test_the_monitor_does_not_wait_within_a_batch(outcomes, mode):
    ((waits, _),) = outcomes(mode, "waits")
    assert waits.pop("a planted wait") == 2 * 9
    kinds = "labels", "layers", "probe", "large batches", "mask", "pool", "lengths"
    assert waits == dict.fromkeys(kinds, 0)


@in_modes("one rank")
def test_the_monitor_moves_few_bytes_and_multiplies_each_row_once(outcomes, mode):
    ((work, _),) = outcomes(mode, "work")
    assert 55 < work["mask"]["bytes"] < 62
    one_triangle = work["plain"]["multiplications"]
    assert 768 / 2 < one_triangle < 0.8 * 768
    assert work["mask"]["multiplications"] == pytest.approx(7 / 8 * one_triangle, rel=0.01)
    for kind in ("labels", "ignored labels", "regression"):
        assert work[kind]["multiplications"] == pytest.approx(one_triangle, rel=0.01)
