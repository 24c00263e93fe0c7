"""Real runs on 2 and 3 processes, against one process. No data set divides evenly."""

import pytest
import torch

from tests.support import ddp_scenarios, reference
from tests.support.models import PROBE, TRAIN, VAL, Net, expected, first, fit, read_events
from tests.support.problems import Problem
from tests.support.reference import assert_matches, close


def test_metrics_do_not_depend_on_how_rows_are_dealt(launch):
    zero, *others = launch.results("dealt_metrics")
    assert all(other == zero for other in others)
    for seed, found in zip(ddp_scenarios.SEEDS, zero, strict=True):
        problem = Problem(seed)
        whole = problem.metrics([problem.features], problem.holdout)
        for value, metric, name in zip(found, whole, ["", "", "norm_bound"], strict=True):
            assert value == close(metric.compute().tolist(), name)


def test_centring_across_ranks_survives_a_large_mean_and_a_second_compute(launch):
    truth = reference.spectrum(TRAIN.tensors[0] + 1e6, centered=True)
    for found in launch.results("centred_metric"):
        assert found == close(truth["eigenvalues"])


def test_forward_can_sync_each_step(launch):
    both = torch.cat([TRAIN.tensors[0], VAL.tensors[0]])
    for batch, total in launch.results("forward_synced_on_step"):
        assert batch == close(reference.spectrum(VAL.tensors[0])["eigenvalues"])
        assert total == close(reference.spectrum(both)["eigenvalues"])


def test_every_logged_value_is_that_of_one_process(launch):
    alone = fit(Net(lr=0), ddp_scenarios.full_monitor()).callback_metrics
    logged, _ = launch.logged_and_model("fixed_weights")
    assert logged.keys() == alone.keys()
    assert_matches(logged, {name: value.item() for name, value in alone.items()})
    assert logged["fk_train/num_samples"] == len(TRAIN)

    events = read_events(launch.folder / "lightning_logs" / "version_0")
    assert [event.value for event in events["scalars"]["fk_val/num_samples"]] == [13, 13]
    assert len(events["histograms"]["fk_val/spectrum"]) == 2


def test_a_trained_model_with_early_stopping(launch):
    logged, model = launch.logged_and_model("trained", noisy=True)
    assert_matches(logged, expected(model, VAL), "fk_val/")
    assert_matches(logged, expected(model, PROBE, VAL), "fk_probe/")
    assert {result["epochs"] for result in launch.results("trained")} == {2}


def test_the_probe_uses_rank_zeros_batch_norm_statistics(launch):
    logged, model = launch.logged_and_model("trained_in_steps", noisy=True)
    assert_matches(logged, expected(model, PROBE), "fk_probe/")


@pytest.mark.parametrize(
    ("monitored", "plain"),
    [("trained", "unmonitored"), ("trained_in_steps", "unmonitored_without_validation")],
)
def test_weights_are_bit_identical_on_every_rank(launch, monitored, plain):
    for ours, theirs in zip(launch.results(monitored), launch.results(plain), strict=True):
        torch.testing.assert_close(ours["weights"], theirs["weights"], rtol=0, atol=0)
        assert ours["hooks"] == 0


def test_ranks_that_contribute_no_rows(launch):
    logged, model = launch.logged_and_model("one_row")
    assert_matches(logged, expected(model, first(VAL, 1)), "fk_val/")
    assert_matches(logged, expected(model, first(PROBE, 2), first(VAL, 1)), "fk_probe/")
    for logged in launch.results("no_validation_batch_on_rank_zero"):
        assert_matches(logged, expected(Net(), VAL), "fk_val/")
        assert_matches(logged, expected(Net(), PROBE, VAL), "fk_probe/")


def test_other_samplers_and_loaders(launch):
    logged, model = launch.logged_and_model("other_loaders")
    truth = expected(model, VAL)
    for loader in ("", "dataloader_1/", "dataloader_2/", "dataloader_3/"):
        assert_matches(logged, truth, f"fk_val/{loader}")
    assert logged["fk_probe/holdout_samples"] == 4 * len(VAL)
    assert_matches(logged, reference.spectrum(model.body(PROBE.tensors[0])), "fk_probe/")


@pytest.mark.parametrize("scenario", ["joined_views", "time_first"])
def test_padding_that_cannot_be_found_is_warned_of(launch, scenario):
    warnings = launch.outcomes(scenario)[-1]["warnings"]
    assert sum("count twice" in warning for warning in warnings) == 1


def test_a_single_device_trainer_does_not_wait_for_other_processes(launch):
    logged = launch.outcomes("single_device_on_rank_zero")[0]["result"]
    assert_matches(logged, expected(Net(), VAL), "fk_val/")


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ("widths_differ", "width differs between ranks"),
        ("empty_in_validate", "validation loader is empty on rank [1]"),
        ("empty_in_sanity_check", "validation loader is empty on rank [1]"),
        ("empty_in_a_later_epoch", "validation loader is empty on rank [1]"),
        ("empty_in_training", "training loader is empty on rank [1]"),
        ("empty_stream_in_training", "training loader is empty on rank [1]"),
        ("unknown_strategy", "FSDPStrategy is not supported as set up"),
    ],
)
def test_refused_on_all_ranks(launch, scenario, message):
    for outcome in launch.outcomes(scenario):
        assert message in outcome["error"]
