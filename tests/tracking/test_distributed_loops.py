"""The Tracker and the Shaper under DistributedDataParallel, against one process."""

import pytest
from torch.testing import assert_close

import lightning_fk as fk
from tests.support import ddp_loops
from tests.support.ddp_shaping import JOINED
from tests.support.handwritten import weights
from tests.support.loops import shaped, tracked
from tests.support.models import PROBE, TRAIN, VAL, Net, expected
from tests.support.reference import assert_matches, close


def test_the_tracker_leaves_out_repeats_and_gives_the_values_of_one_process(launch):
    zero, *others = launch.results("tracker_with_repeats")
    assert all(other == zero for other in others)
    alone = tracked(model := Net(lr=0), fk.Tracker(model, **ddp_loops.OPTIONS), has_probe=True)
    assert zero == pytest.approx(alone, rel=1e-7, abs=1e-14)
    assert_matches(zero, expected(model, TRAIN), "fk_train/")


def test_the_probe_runs_with_rank_zeros_buffers_and_does_no_harm(launch):
    results = launch.results("tracker_with_batch_norm")
    for with_probe, without in results:
        assert_close(with_probe["weights"], without["weights"], rtol=0, atol=0)
    (model := Net(noisy=True)).load_state_dict(results[0][0]["weights"])
    assert_matches(results[-1][0]["logged"], expected(model, PROBE, VAL), "fk_probe/")


def test_a_rank_with_no_validation_batch(launch):
    for values in launch.results("tracker_with_an_idle_rank"):
        assert_matches(values, expected(Net(), VAL), "fk_val/")
        assert_matches(values, expected(Net(), TRAIN), "fk_val/other/")
        assert values["fk_probe/holdout_samples"] == len(VAL) + len(TRAIN)


def test_no_rows_on_any_rank_is_an_error_on_all(launch):
    assert all("nothing to report" in o["error"] for o in launch.outcomes("tracker_with_no_rows"))


def test_a_process_group(launch):
    alone, *others = launch.results("tracker_on_some_ranks")
    assert alone["fk_val/num_samples"] == len(VAL)
    for values in others:
        assert values["fk_val/num_samples"] == len(others) * len(VAL)
        assert values["fk_probe/num_samples"] == len(PROBE)


@pytest.mark.parametrize("rule", ddp_loops.RULES)
def test_the_shaper_gives_the_weights_of_the_joined_batch(launch, rule):
    alone = ddp_loops.shaper_run(Net(), JOINED, rule)
    plain = weights(shaped(Net(), batches=JOINED, epochs=5, accumulate=2))
    assert (alone["weights"] - plain).abs().max() > 1e-3
    for results in launch.results("shapers"):
        assert_close(results[rule], alone, rtol=1e-9, atol=1e-12)


def test_a_branch_that_only_the_penalty_uses(launch):
    for found in launch.results("shaper_on_an_unused_branch"):
        assert_close(found, ddp_loops.side_run(ddp_loops.WithSide()), rtol=1e-9, atol=1e-12)


def test_under_join_a_shaper_is_refused_unless_it_takes_each_ranks_own_rows(launch):
    first, *others = launch.results("shaper_under_join")
    assert all(first.equal(other) for other in others)


def test_under_join_a_tracker_waits_for_its_report(launch):
    for values in launch.results("tracker_under_join"):
        for source in ("train", "probe"):
            assert values[f"fk_{source}/num_samples"] == len(TRAIN) * (len(launch.ranks) - 1)
            assert values[f"fk_{source}/trace"] == close(expected(Net(), TRAIN)["trace"])
