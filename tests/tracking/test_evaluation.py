"""Scores that need no `validation_step`, and those by class, against scikit-learn and SciPy."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.metrics import balanced_accuracy_score, r2_score, recall_score
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier

import lightning_fk as fk
from lightning_fk._stats import sample
from tests.support.dense import ridge
from tests.support.labelled import (
    Frozen,
    OnViews,
    amounts,
    batches,
    classes,
    features,
    lidar,
    run,
    views,
)
from tests.support.models import make_trainer, read_tensors
from tests.support.reference import assert_matches, close

PROBE, VAL = classes(90, 3), classes(150, 2)
WITH_NEIGHBOURS = ["default", "knn_accuracy"]


def scores(fitted_on, scored_on=None, unit=False):
    """With no `scored_on`, each row of `fitted_on` is left out in turn."""
    rows, labels = features(fitted_on, unit)
    others, truth = features(scored_on or fitted_on, unit)
    linear, voted = (
        model.fit(rows, labels).predict(others)
        if scored_on
        else cross_val_predict(model, rows, labels, cv=LeaveOneOut())
        for model in (
            ridge(RidgeClassifier, rows, labels),
            KNeighborsClassifier(20, metric="cosine"),
        )
    )
    variances = {c: others[truth == c].var(axis=0).sum() for c in set(truth)}
    pooled = np.mean([variances[c] for c in truth])
    return {
        "linear_probe_accuracy": (linear == truth).mean(),
        "linear_probe_balanced_accuracy": balanced_accuracy_score(truth, linear),
        "linear_probe_worst_recall": recall_score(truth, linear, average=None).min(),
        "knn_accuracy": (voted == truth).mean(),
        "min_class_spread": min(v for c, v in variances.items() if sum(truth == c) >= 8) / pooled,
    }


@pytest.mark.parametrize("unit", [False, True])
def test_the_probe_is_scored_with_each_row_left_out_and_validation_against_it(unit):
    logged = run(
        PROBE, VAL, probe=batches(PROBE), metrics=WITH_NEIGHBOURS, normalize=unit, alerts=False
    )
    assert_matches(logged, scores(PROBE, unit=unit), "fk_probe/")
    assert_matches(logged, scores(PROBE, VAL, unit), "fk_val/")


def test_a_labelled_probe_alone_is_enough():
    monitor = fk.FeatureKernelMonitor(probe=batches(PROBE), metrics="knn_accuracy", alerts=False)
    trainer = make_trainer(monitor, max_epochs=1, limit_val_batches=0)
    trainer.fit(Frozen(), batches(VAL))
    assert trainer.callback_metrics["fk_probe/knn_accuracy"] == close(scores(PROBE)["knn_accuracy"])


def test_a_regression_is_scored_with_each_row_left_out():
    pair = amounts(60, 1)
    logged = run(pair, amounts(40, 2), probe=batches(pair), targets=lambda batch: batch[1])
    rows, targets = features(pair)
    predicted = cross_val_predict(ridge(Ridge, rows, targets), rows, targets, cv=LeaveOneOut())
    truth = r2_score(targets, predicted, multioutput="variance_weighted")
    assert logged["fk_probe/linear_probe_r2"] == close(truth)


def test_the_rows_that_are_kept_have_a_cap(monkeypatch):
    monkeypatch.setattr(sample, "MOST_KEPT_ROWS", 7)
    logged = run(PROBE, VAL, probe=batches(PROBE, 4), alerts=False)
    sevenths = 7 * logged["fk_probe/linear_probe_accuracy"].item()
    assert sevenths == close(round(sevenths))
    assert logged["fk_val/linear_probe_accuracy"] == close(
        scores(PROBE, VAL)["linear_probe_accuracy"]
    )


def test_the_table_by_class_has_the_worst_first():
    monitor = fk.FeatureKernelMonitor(metrics=["default", "class_table"], figures=False)
    trainer = make_trainer(monitor, max_epochs=1, logger=True)
    trainer.fit(Frozen(), batches(PROBE), batches(VAL))
    (text,) = read_tensors(trainer.log_dir, "fk_val/class_table/text_summary")
    table = np.array([line.split() for line in text.decode().splitlines()[1:]], dtype=float)
    (rows, labels), (others, truth) = features(PROBE), features(VAL)
    predicted = ridge(RidgeClassifier, rows, labels).fit(rows, labels).predict(others)
    recalls = recall_score(truth, predicted, labels=table[:, 0], average=None)
    assert table[:, 3] == pytest.approx(recalls, abs=5e-4)
    assert list(recalls) == sorted(recalls)
    assert list(table[:, 1]) == [sum(truth == label) for label in table[:, 0]]


def test_lidar_is_that_of_the_views_that_a_step_runs():
    trainer = make_trainer(fk.FeatureKernelMonitor(metrics="lidar"), limit_val_batches=0)
    trainer.fit(OnViews(), batches(views(70)))
    assert trainer.callback_metrics["fk_train/lidar"] == close(lidar(views(70)))


def test_lidar_with_one_view_says_what_it_needs():
    with pytest.warns(UserWarning, match="lidar.*once for each view"):
        assert "fk_train/lidar" not in run(PROBE, VAL, metrics=["trace", "lidar"])
