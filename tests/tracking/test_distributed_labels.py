"""Labels, drift and the number of collectives on 2 and 3 processes."""

import pytest
from torch.utils.data import TensorDataset

from tests.support.ddp_labels import (
    AMOUNTS,
    CLASSES,
    drawn_and_scored,
    drift_of_several_layers,
    multilabel,
    suspects,
)
from tests.support.drift import truth
from tests.support.labelled import check, lidar, views
from tests.support.models import TRAIN, expected
from tests.support.reference import assert_matches, close
from tests.support.special_models import WithTeacher


@pytest.mark.parametrize(
    ("scenario", "sets"),
    [("padded_classes", CLASSES), ("padded_regression", AMOUNTS), ("unevenly_labelled", CLASSES)],
)
def test_label_values_are_those_of_all_rows(launch, scenario, sets):
    zero, *others = launch.results(scenario)
    assert all(other == zero for other in others)
    check(zero, sets[1], sets[0])


def test_drift_is_that_of_the_probes_first_rows(launch):
    logged, model = launch.logged_and_model("drifting")
    assert logged["fk_probe/cka_to_start"] == truth(model, rows=9)


def test_the_ranks_share_the_layers_drift(launch):
    alone, count = drift_of_several_layers(0, 1)
    values, counts = zip(*launch.results("drift_of_several_layers"), strict=True)
    assert len(alone) == count == sum(counts) == 3
    assert max(alone.values()) < 0.999
    assert all(own == pytest.approx(alone, rel=1e-12) for own in values)
    assert min(counts) > 0


def test_a_drawn_probe_and_its_scores_are_those_of_one_process(launch):
    alone = {n: value for n, value in drawn_and_scored(0, 1).items() if "fk_train" not in n}
    assert {"fk_probe/knn_accuracy", "fk_val/linear_probe_worst_recall"} < alone.keys()
    for logged in launch.results("drawn_and_scored"):
        assert_matches(logged, alone)


def test_multilabel_scores_and_a_training_set_in_validation_are_as_in_one_process(launch):
    alone = {n: value for n, value in multilabel(0, 1).items() if "feature_shift" not in n}
    assert "fk_val/linear_probe_average_precision" in alone
    for logged in launch.results("multilabel"):
        assert_matches(logged, alone)
        assert not [name for name in logged if "dataloader_1/linear_probe" in name]


def test_the_probes_suspects_are_those_of_one_process(launch):
    (alone,) = suspects(0, 1)
    assert launch.results("suspects")[0] == {alone}


def test_lidar_is_that_of_all_samples(launch):
    for logged in launch.results("with_views"):
        assert logged["fk_train/lidar"] == close(lidar(views(71)))


def test_a_module_with_no_forward(launch):
    halved, model = TensorDataset(TRAIN.tensors[0] / 2), WithTeacher()
    at_the_start = expected(model, halved)["trace"]
    for logged, weights, traces in launch.results("without_forward"):
        model.load_state_dict(weights)
        assert_matches(logged, expected(model, halved), "fk_probe/")
        assert traces[0] == close(at_the_start)


def test_batches_make_no_collective_and_reports_a_fixed_number(launch):
    epoch = [
        ("on_train_batch_start", 1),  # in the first batch only
        ("on_validation_batch_start", 7),  # likewise
        ("on_validation_epoch_end", 10),
        ("on_validation_end", 1),
        ("on_train_epoch_end", 8),
    ]
    # The ranks agree on the run's length, and then on the head.
    start = [("on_train_start", 1), epoch[0], ("on_train_batch_end", 2)]
    for few_batches, many_batches in launch.results("counted_collectives"):
        first, second = [*epoch[1:], ("on_train_epoch_start", 1)], [*epoch, ("on_train_end", 1)]
        assert few_batches == many_batches == [*start, *first, *second]
