"""The linear probe's ridge, the rows that it may score, multi-label targets, and its suspects."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge, RidgeClassifier, RidgeClassifierCV
from sklearn.metrics import average_precision_score
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from torch import nn
from torch.utils.data import Subset

import lightning_fk as fk
from lightning_fk._probe.fingerprints import overlaps_beyond_chance
from tests.support.dense import ridge
from tests.support.labelled import Frozen, amounts, batches, check, classes, features, run, tags
from tests.support.models import loader, make_trainer, read_tensors
from tests.support.reference import close

TRAIN, VAL = classes(1300, 1), classes(150, 2)
PRECISION = "linear_probe_average_precision"


def second(batch):
    return batch[1]


def accuracy(train, test):
    model = nn.Sequential(nn.Identity())
    tracker = fk.Tracker(model, head=False, layers=["0"], probe=[train], alerts=False)
    with tracker.watch("val", test):
        model(test[0])
    return tracker.report("val")["fk_val/0/linear_probe_accuracy"]


@pytest.mark.parametrize("rows_per_feature", [0.5, 1, 2, 8])
def test_the_ridge_is_about_as_good_as_scikit_learns_best(rows_per_feature):
    n, labels = int(128 * rows_per_feature), torch.arange(5000) % 4
    x = (0.3 * torch.randn(4, 128)[labels] + torch.randn(5000, 128)) * torch.logspace(0, -1, 128)
    train, test = (x[:n], labels[:n]), (x[n:], labels[n:])
    tuned = RidgeClassifierCV(np.logspace(-3, 5, 33)).fit(*train).score(*test)
    assert accuracy(train, test) == pytest.approx(tuned, abs=0.015)


@pytest.mark.parametrize("scale", [1e-100, 1e100])
def test_the_choice_does_not_depend_on_the_scale(scale):
    (x, labels), (others, truth) = classes(30, 1), VAL
    assert accuracy((scale * x, labels), (scale * others, truth)) == accuracy((x, labels), VAL)


@pytest.mark.parametrize("probe", [None, batches(VAL[:1])], ids=["no probe", "an unlabelled one"])
@pytest.mark.parametrize("rows", [range(1300), range(0, 1300, 10)], ids=["all", "a tenth"])
def test_training_samples_in_validation_are_not_scored(probe, rows, information):
    train, val = batches(TRAIN), classes(150, 4)
    logged = run(train, [loader(Subset(train.dataset, rows), 50), batches(val)], probe=probe)
    assert not [name for name in logged if name.startswith("fk_val/linear_probe")]
    assert any("fitted on the training samples" in line for line in information)
    check(logged, val, TRAIN, "fk_val/dataloader_1/")


@pytest.mark.parametrize("values", [4, 300, 5000, 100_000])
@pytest.mark.parametrize("skew", [0, 1.1])
def test_inputs_that_recur_by_chance_are_not_the_training_set(values, skew):
    shares = torch.arange(1.0, values + 1) ** -skew
    train, val = (shares.multinomial(2000, replacement=True) for _ in range(2))
    assert not overlaps_beyond_chance(val, train[:1024])
    assert overlaps_beyond_chance(train, train[:1024]) or values <= 300


def test_a_class_with_one_row_is_not_held_against_the_probe():
    x, labels = classes(60, 3)
    labels[0] = 9
    rows, truth = features((x, labels))
    fit = ridge(RidgeClassifier, rows, truth)
    hits = cross_val_predict(fit, rows, truth, cv=LeaveOneOut()) == truth
    logged = run(VAL, VAL, probe=batches((x, labels)), alerts=False)
    assert logged["fk_probe/linear_probe_accuracy"] == close(hits[1:].mean())


@pytest.mark.parametrize("rows", [50, 300])
def test_multilabel_targets_get_scikit_learns_average_precision(rows):
    """In validation, two scores in one bin of a histogram count as a tie."""
    probe, val = tags(rows, 1), tags(2000, 2)
    logged = run(probe, val, probe=batches(probe), targets=second, alerts=False)
    (x, y), (others, truth) = features(probe), features(val)
    left_out = cross_val_predict(fit := ridge(Ridge, x, y), x, y, cv=LeaveOneOut())
    assert logged[f"fk_probe/{PRECISION}"] == close(average_precision_score(y, left_out))
    expected = average_precision_score(truth, fit.fit(x, y).predict(others))
    assert logged[f"fk_val/{PRECISION}"] == pytest.approx(expected, abs=2e-3)


def test_labels_that_either_side_lacks_are_left_out_of_the_average():
    train, val = tags(300, 1), tags(400, 2)
    train[1][:, 0] = val[1][:, 1] = 0
    (x, y), (others, truth) = features(train), features(val)
    expected = average_precision_score(
        truth[:, 2], ridge(Ridge, x, y).fit(x, y).predict(others)[:, 2]
    )
    logged = run(train, val, targets=second, alerts=False)
    assert logged[f"fk_val/{PRECISION}"] == pytest.approx(expected, abs=2e-3)


def test_other_floats_have_no_average_precision():
    with pytest.warns(UserWarning, match="neither 0 nor 1"):
        logged = run(amounts(90, 1), amounts(90, 2), targets=second, metrics=PRECISION)
    assert f"fk_val/{PRECISION}" not in logged


def listed_suspects(train, **options):
    monitor = fk.FeatureKernelMonitor(figures=False, alerts=False, **options)
    trainer = make_trainer(monitor, max_epochs=1, logger=True, limit_val_batches=0)
    trainer.fit(Frozen(), train)
    texts = read_tensors(trainer.log_dir, "fk_probe/suspect_labels/text_summary")
    return [list(map(int, x.split()[:3])) for text in texts[-1:] for x in text.splitlines()[2:]]


LABELS = torch.arange(200) % 4
MISLABELLED = torch.eye(4).double()[LABELS], LABELS.index_fill(0, torch.tensor([17, 142]), 0)


@pytest.mark.parametrize(
    "probe",
    [200, batches(MISLABELLED), list(batches(MISLABELLED))],
    ids=["drawn", "a loader", "a list"],
)
def test_the_text_tab_lists_the_wrong_labels_by_their_index(probe):
    found = listed_suspects(batches(MISLABELLED), probe=probe)
    assert sorted(found) == [[17, 0, 1], [142, 0, 2]]


def test_rows_that_a_cap_has_reordered_are_not_listed():
    assert not listed_suspects(batches(MISLABELLED), probe=200, max_rows=31)
