"""Labels, drift and the number of collectives on 2 and 3 processes."""

import pytest

from tests.ddp_labels import AMOUNTS, CLASSES
from tests.test_drift import truth
from tests.test_labels import check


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


def test_batches_make_no_collective_and_reports_a_fixed_number(launch):
    epoch = [
        ("on_train_batch_start", 1),  # in the first batch only
        ("on_validation_batch_start", 21),  # likewise
        ("on_validation_epoch_end", 22),
        ("on_train_epoch_end", 23),
    ]
    agreeing_on_the_head = ("on_train_batch_end", 2)
    for few_batches, many_batches in launch.results("counted_collectives"):
        assert few_batches == many_batches == [epoch[0], agreeing_on_the_head, *epoch[1:], *epoch]
