"""The lines at the end of `fit`."""

import re

import numpy as np
import pytest
import torch
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import recall_score

import lightning_fk as fk
from tests.support.dense import ridge
from tests.support.labelled import Frozen, batches, classes, features
from tests.support.language import built
from tests.support.models import PROBE, VAL, Net, expected, fit, loader, make_trainer, read_tensors


def verdict(information):
    (text,) = [line for line in information if "the features on the" in line]
    return " ".join(text.split())


def test_it_gives_the_changes_since_the_start_and_is_in_the_text_tab(information):
    monitor = fk.FeatureKernelMonitor(probe=loader(PROBE), figures=False)
    trainer = fit(model := Net(lr=1), monitor, logger=True)
    text, first, last = verdict(information), expected(Net(), PROBE), expected(model, PROBE)
    assert "on the probe rows, from step 0 to 9:" in text
    for name in ("effective_rank", "rankme", "rkhs_norm"):
        assert f"{name} went from {first[name]:.3g} to {last[name]:.3g}" in text
    scores = [trainer.callback_metrics[f"fk_{s}/linear_probe_accuracy"] for s in ("probe", "val")]
    assert f"probe less val, is {scores[0] - scores[1]:.3f}." in text
    assert "to 9: Findings: none. Checked: nonfinite, exploding." in text
    (stored,) = read_tensors(trainer.log_dir, "fk_verdict/text_summary")
    assert stored.decode().split()[1:] == text.split()[2:]


def test_a_curve_that_starts_later_than_the_probe_says_when(information):
    monitor = fk.FeatureKernelMonitor(probe=loader(PROBE), figures=False)
    trainer = fit(Net(lr=1), monitor, logger=True)
    steps, scores = fk.History.load(trainer.log_dir).curve("val", "linear_probe_accuracy")
    assert steps[0] > 0
    change = f"went from {scores[0]:.3g} at step {steps[0]} to {scores[-1]:.3g}"
    assert re.search(f"val/linear_probe_accuracy {change}[.;] ", verdict(information))


def test_only_the_layers_that_moved_are_named(information):
    (model := Net(lr=1)).body[0].requires_grad_(False)
    layers = ["body.0", "body.2"]
    fit(model, fk.FeatureKernelMonitor(False, layers=layers, probe=loader(PROBE), drift=True))
    assert re.search(r"is at 'body.2' \(0.\d+\)\.", verdict(information))
    information.clear()
    fit(model, fk.FeatureKernelMonitor(False, layers=layers))
    assert re.search(r"changed most at 'body.2' \([^)]*\)\.", verdict(information))


def test_it_names_the_worst_class(information):
    train, val = classes(300, 1), classes(200, 2)
    fit(Frozen(), fk.FeatureKernelMonitor(), train=batches(train), val=batches(val), max_epochs=1)
    (rows, labels), (others, truth) = features(train), features(val)
    predicted = ridge(RidgeClassifier, rows, labels).fit(rows, labels).predict(others)
    recalls = recall_score(truth, predicted, average=None)
    worst = np.unique(truth)[recalls.argmin()]
    words = f"{worst}, of whose {sum(truth == worst)} val rows the linear probe gets"
    assert f"Worst class: {words} {recalls.min():.0%}." in verdict(information)


@pytest.mark.filterwarnings("error:lightning_fk. Too few rows")
def test_few_rows_are_a_line_of_the_verdict_and_no_warning(information):
    fit(Net(), fk.FeatureKernelMonitor())
    assert "Few rows: the head's input has 13 rows for 5 features" in verdict(information)
    information.clear()
    fit(Frozen(), fk.FeatureKernelMonitor(), val=batches(classes(20, 1)))
    assert "Few rows" not in verdict(information)


def test_few_rows_get_a_line_where_no_verdict_follows(information):
    make_trainer(fk.FeatureKernelMonitor()).validate(Net(), loader(VAL), verbose=False)
    assert sum("Too few rows" in line for line in information) == 1


def test_the_head_has_the_scores_where_the_backbones_rows_are_tokens(information):
    model = built("DistilBertForSequenceClassification", hidden_dim=8)
    tracker = fk.Tracker(model, alerts=False)
    for source in ("train", "val"):
        ids = torch.randint(1, 12, (64, 4))
        with tracker.watch(source, batch := {"input_ids": ids, "labels": ids[:, 0] % 2}):
            model(**batch).loss.backward()
        values = tracker.report(source)
    tracker.close()
    assert "fk_val/distilbert/rankme" in values
    score = f"{values['fk_val/linear_probe_accuracy']:.3g}"
    assert f"Usefulness: val/linear_probe_accuracy is {score}" in verdict(information)
    assert "Worst class:" in verdict(information)
    assert not any("left out" in line for line in information)


@pytest.mark.parametrize("probe", [None, 40])
def test_training_rows_with_no_labels_get_a_line_only_if_there_is_no_probe(information, probe):
    class TwoViews(Frozen):
        def training_step(self, batch, batch_idx):
            return (self(batch[0]) - self(batch[0] + 0.1)).square().sum()

    monitor = fk.FeatureKernelMonitor(probe=probe)
    trainer = fit(TwoViews(), monitor, train=batches(classes(40, 1)), limit_val_batches=0)
    assert ("fk_probe/alignment" in trainer.callback_metrics) == bool(probe)
    assert any("left out of fk_train" in line for line in information) == (not probe)


def test_a_trial_has_none(information):
    fit(Net(), fk.FeatureKernelMonitor(), fast_dev_run=True)
    assert not [line for line in information if "the features on the" in line]
