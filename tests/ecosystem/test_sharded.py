"""FSDP2 and DeepSpeed's ZeRO on two ranks, against one process. Only ZeRO needs the ecosystem."""

from functools import cache

import pytest
import torch

from tests.support import sharded
from tests.support.launches import needs_fsdp2_on_the_cpu

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("sharded"), needs_fsdp2_on_the_cpu]
LOOPS = [loop.__name__ for loop in sharded.LOOPS]


def each(*names, but=()):
    """Those of the named scenarios that each sharding has."""
    cases = [
        pytest.param(sharding, name, marks=[pytest.mark.ecosystem] * (sharding in sharded.ZERO))
        for sharding in ("fsdp2", *sharded.ZERO)
        for name in sharded.scenarios(sharding)
        if name in names and (sharding, name) != but
    ]
    return pytest.mark.parametrize(("sharding", "name"), cases)


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    return cache(lambda sharding: sharded.launch(tmp_path_factory.mktemp(sharding), sharding))


@cache
def alone(name):
    return sharded.scenarios("zero3")[name](None)


@each(
    *LOOPS,
    *("with_own_backward", "with_the_heads_weights", "with_trl"),
    *("classifier", "evaluation_alone"),
    but=("zero3", "with_the_heads_weights"),
)
def test_it_trains_and_logs_as_one_process(launched, sharding, name):
    assert "fk_probe/rkhs_norm" in alone(name)["logged"]
    for found in launched(sharding).results(name):
        sharded.assert_close(found, alone(name))


@pytest.mark.parametrize("loop", sharded.LOOPS, ids=LOOPS)
def test_those_runs_are_shaped_and_have_the_change_of_weights(loop):
    ours, plain = alone(loop.__name__), sharded.outcome(loop, None, (), is_watched=False)
    assert (ours["weights"] - plain["weights"]).abs().max() > 1e-2
    assert ours["logged"]["fk_train/model.embed_tokens/weight_change"] > 0


@each(*LOOPS)
def test_watching_leaves_the_weights_bit_identical(launched, sharding, name):
    watched, unwatched = (launched(sharding).results(x)[0] for x in (name, f"{name}, unwatched"))
    assert torch.equal(watched["weights"], unwatched["weights"])


@each("resumed")
def test_a_resumed_run_ends_as_an_unbroken_one(launched, sharding, name):
    for unbroken, resumed in launched(sharding).results(name):
        assert torch.equal(resumed["weights"], unbroken["weights"])
        for curve in ("fk_probe/cka_to_start", "fk_train/model.layers.0/weight_change"):
            assert resumed["logged"][curve] == pytest.approx(unbroken["logged"][curve], rel=1e-9)


@each("findings")
def test_the_findings_are_those_of_one_process(launched, sharding, name):
    expected = {run: kinds for run, (_, kinds) in sharded.RUNS.items()}
    assert [alone(name), *launched(sharding).results(name)] == 3 * [expected]


@each("with_a_step_that_differs_on_one_rank")
def test_no_rank_waits_for_one_that_has_left_the_probe(launched, sharding, name):
    first, second = launched(sharding).outcomes(name)
    tokens = sum(int(row["attention_mask"].sum()) for row in sharded.VAL)
    assert first["result"]["fk_val/num_samples"] == second["result"]["fk_val/num_samples"] == tokens
    assert any("Nothing is logged in 'probe'" in warning for warning in first["warnings"])


@each("with_a_fault_on_one_rank")
def test_a_fault_on_one_rank_is_a_gap_on_both(launched, sharding, name):
    first, second = launched(sharding).outcomes(name)
    assert first["result"] == second["result"] == [7]
    assert any("OSError('planted') on rank 1" in warning for warning in first["warnings"])


@each("with_no_memory_for_the_head")
def test_no_memory_for_a_sharded_head_on_one_rank_is_a_gap_on_both(launched, sharding, name):
    first, second = launched(sharding).outcomes(name)
    assert first["result"] == second["result"] == [7]
    assert any("planted" in warning for warning in first["warnings"])


@pytest.mark.ecosystem
def test_stage_3_refuses_a_penalty_on_the_weights_of_a_head_that_trains(launched):
    for outcome in launched("zero3").outcomes("with_the_heads_weights"):
        assert "Use a penalty on the features alone" in outcome["error"]


@each("with_tensor_parallelism")
def test_deepspeeds_ranks_that_share_their_rows_are_refused(launched, sharding, name):
    for outcome in launched(sharding).outcomes(name):
        assert "only ZeRO is supported" in outcome["error"]
