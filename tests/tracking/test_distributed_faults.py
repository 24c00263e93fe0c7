"""No rank is left waiting, and a failure on one is the same gap on all."""

import pytest
import torch

from tests.support import reference
from tests.support.ddp_faults import IS_FOR_ALL, LOOKS_BEFORE_A_STEP, RAGGED_PROBE, SEEDS, STAGES
from tests.support.models import PROBE, TRAIN, VAL, Net, expected
from tests.support.reference import assert_matches, close


def test_a_probe_whose_forward_communicates(launch):
    logged, model = launch.logged_and_model("probe_that_communicates")
    truth = expected(model, RAGGED_PROBE, VAL)
    for name in ("indexed", "stream"):
        assert_matches(logged, truth, f"{name}_probe/")


@pytest.mark.parametrize("scenario", ["metric_with_an_idle_rank", "saving_on_all_ranks"])
def test_every_rank_has_the_whole_spectrum(launch, scenario):
    for eigenvalues in launch.results(scenario):
        assert eigenvalues.tolist() == close(reference.spectrum(TRAIN.tensors[0])["eigenvalues"])


def test_batch_norm_with_an_empty_validation_shard(launch):
    logged, model = launch.logged_and_model("batch_norm_and_an_empty_shard", noisy=True)
    assert_matches(logged, expected(model, VAL), "fk_val/")


def test_an_overlap_is_found_across_ranks(launch):
    outcomes = launch.outcomes("probe_of_validation_rows")
    assert any("The probe holds 1" in warning for warning in outcomes[0]["warnings"])
    for outcome in outcomes:
        assert outcome["result"]["fk_probe/holdout_samples"] == 0
        assert "fk_val/linear_probe_accuracy" not in outcome["result"]


def test_no_memory_on_one_rank_at_any_point_of_the_pooling_is_at_most_a_gap(launch):
    outcomes = launch.outcomes("out_of_memory_while_pooling")
    (sound, faulty, after), *others = (outcome["result"] for outcome in outcomes)
    assert all(other == (sound, faulty, after) for other in others)
    assert sound["fk_train/trace"] == close(expected(Net(), VAL)["trace"])
    assert after == sound
    assert faulty.count({}) > 5
    assert all(values.items() <= sound.items() for values in faulty)
    assert any("planted" in warning for warning in outcomes[0]["warnings"])


def test_sigterm_within_a_report_ends_in_an_emergency_checkpoint(launch):
    for rank, runs in enumerate(launch.results("preempted_within_a_report")):
        assert runs == ((1 + rank, 0), (1 + rank if rank else "write", 0))


def test_a_warning_that_is_an_error_leaves_no_rank_waiting(launch):
    trace, (first, *others) = (
        close(expected(Net(), VAL)["trace"]),
        launch.results("warnings_as_errors"),
    )
    assert first == ["raised", trace]
    assert all(other == [trace, trace] for other in others)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("stage", STAGES)
def test_a_fault_on_one_rank(launch, stage, seed):
    outcomes = launch.outcomes(f"fault in {stage}, seed {seed}")
    assert not [outcome["error"] for outcome in outcomes if "error" in outcome]
    results = [outcome["result"] for outcome in outcomes]
    assert sum(result["has_fired"] for result in results) == 1
    (warning,) = [text for x in outcomes for text in x["warnings"] if "lightning_fk" in text]
    assert "planted" in warning

    sound, epochs = launch.results("fault in nothing, seed 0")[0]["logged"], results[0]["logged"]
    for result, plain in zip(results, launch.results("with_no_monitor"), strict=True):
        assert torch.equal(result["weights"], plain)
        assert result["logged"] == epochs
    assert epochs[0] == sound[0]
    assert epochs[2] == sound[2]
    assert (epochs[1] == sound[1]) == (stage in ("drawing", "writing"))
    # With no validation rows, the probe's bound is that of a smaller sample.
    may_differ = ("holdout_samples", "norm_", "gram_op_norm", "head_outside_span")
    kept = [name for name in epochs[1] if not any(f"probe/{part}" in name for part in may_differ)]
    assert {name: epochs[1][name] for name in kept} == {name: sound[1][name] for name in kept}


def test_sigterm_while_an_epochs_logs_are_written_ends_the_run_within_a_step(launch):
    assert set(launch.results("preempted_while_the_first_rank_writes")) <= {0, 1}


def test_sigterm_just_before_any_other_collective_ends_in_an_emergency_checkpoint(launch):
    earliest = 0 if LOOKS_BEFORE_A_STEP else 1
    steps = {"_set_up_and_compare": earliest, "on_train_start": earliest}
    steps |= {"on_train_batch_start": 1, "_agree": 1}
    steps = {place: [step] * len(IS_FOR_ALL) for place, step in steps.items()} | {"sum": [1]}
    assert all(found == steps for found in launch.results("preempted_outside_a_report"))


def test_no_memory_for_the_first_ranks_buffers_is_a_gap_in_the_probe(launch):
    outcomes = launch.outcomes("no_memory_for_the_first_ranks_buffers")
    (model := Net(noisy=True)).load_state_dict(outcomes[0]["result"][1], strict=False)
    trace = close(expected(model, PROBE)["trace"])
    assert all(outcome["result"][0] == [trace, None, trace] for outcome in outcomes)
    assert any("planted" in warning for warning in outcomes[0]["warnings"])
