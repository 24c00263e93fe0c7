"""Alignment, NC1 and the linear probe, against n×n formulas and scikit-learn."""

import math
from itertools import permutations

import pytest
import torch

import lightning_fk as fk
from lightning_fk._stats.moments import Moments
from lightning_fk._stats.supervised import Paired, alignment, chance_alignment
from tests.support.dense import cka
from tests.support.labelled import (
    NAMES,
    PROBE,
    TRAIN,
    VAL,
    Frozen,
    amounts,
    batches,
    check,
    classes,
    run,
    spoilt,
)
from tests.support.models import Net, loader, make_trainer
from tests.support.reference import close


def test_plain_labels_are_found_and_the_probe_is_scikit_learns():
    logged = run(TRAIN, [batches(VAL, 100), batches(PROBE)], layers="body.0")
    check(logged, TRAIN, prefix="fk_train/")
    check(logged, VAL, TRAIN)
    check(logged, PROBE, TRAIN, "fk_val/dataloader_1/")
    check(logged, VAL, TRAIN, "fk_val/body.0/", Frozen().body[0])


@pytest.mark.parametrize("every_n_steps", [None, 3, 1000])
def test_with_a_probe_the_fit_is_on_its_rows_under_the_same_weights(every_n_steps):
    model, train = Net(lr=0.5), classes(200, 1, labels=(0, 1, 2, 2))
    logged = run(train, VAL, model, probe=batches(PROBE), every_n_steps=every_n_steps)
    check(logged, VAL, PROBE, features=model.body)


def test_a_probe_without_labels_leaves_the_fit_to_the_training_rows():
    check(run(TRAIN, PROBE, probe=batches(VAL[:1], 600)), PROBE, TRAIN)


@pytest.mark.parametrize(
    ("every_n_steps", "rows"), [(None, slice(0, 160)), (2, slice(64, 128)), (9, slice(0, 160))]
)
def test_validation_within_an_epoch_fits_on_the_rows_so_far_or_the_last_interval(
    every_n_steps, rows
):
    settings = {"val_check_interval": 5, "max_steps": 5}
    logged = run(TRAIN, VAL, settings=settings, every_n_steps=every_n_steps)
    check(logged, VAL, (TRAIN[0][rows], TRAIN[1][rows]))


def test_validate_fits_on_the_probe_and_test_has_no_fit():
    trainer = make_trainer(fk.FeatureKernelMonitor(probe=batches(PROBE)))
    check(trainer.validate(Frozen(), batches(VAL), verbose=False)[0], VAL, PROBE)
    check(trainer.test(Frozen(), batches(VAL), verbose=False)[0], VAL, prefix="fk_test/")


class Averaged(Frozen):
    """Validates with other weights, swapped in at the last hook that can do so."""

    def on_validation_epoch_start(self):
        for parameter in self.parameters():
            parameter.data.neg_()

    on_validation_epoch_end = on_validation_epoch_start


def test_with_swapped_weights_the_fit_is_on_those_or_left_out(information):
    (swapped := Averaged()).on_validation_epoch_start()
    logged = run(TRAIN, VAL, Averaged(), probe=batches(PROBE))
    check(logged, VAL, PROBE, features=swapped.body)
    assert logged["fk_probe/holdout_samples"] == 1100
    check(run(TRAIN, VAL, Averaged()), VAL, features=swapped.body)
    assert any("other weights than training" in line for line in information)


def test_a_probe_that_lacks_classes():
    x, labels = PROBE
    check(run(TRAIN, VAL, probe=batches((x[labels == 0], labels[labels == 0]))), VAL, TRAIN)
    with pytest.warns(UserWarning, match="class that it was not fitted on"):
        logged = run(TRAIN, VAL, probe=batches(known := (x[labels < 2], labels[labels < 2])))
    check(logged, VAL, known)
    assert logged["fk_val/linear_probe_worst_recall"] > 0


def test_a_vocabulary_of_classes_takes_no_square_matrix():
    """One would have 200,000² entries. With two equal rows in each class, L = 2·I on the pairs."""
    counts, x = torch.full((200_000,), 2), torch.randn(200_000, 1, dtype=torch.float64)
    paired = Paired.of_classes(Moments.of(x.repeat(2, 1)), counts, 2 * x)
    assert alignment(paired).item() == close(199_999**-0.5)


def test_chance_alignment_is_the_mean_over_all_orders():
    x, y = (part[:5] for part in amounts(5, 1))
    mean = sum(cka(x, y[list(order)] - y.mean(dim=0)) for order in permutations(range(5))) / 120
    paired = Paired.of_joint(Moments.of(torch.cat([x, y], dim=1)), 4)
    assert chance_alignment(paired).item() == close(mean)


def test_two_classes_as_booleans():
    train, val = ((x, labels > 0) for x, labels in (TRAIN, VAL))
    check(run(train, val), (val[0], val[1].long()), (train[0], train[1].long()))


@pytest.mark.parametrize("column", [slice(None), 1])
def test_regression_with_missing_values(column):
    train, val = ((x, y[:, column]) for x, y in (amounts(300, 1), amounts(200, 2)))
    train[1][::5] = val[1][::7] = torch.nan
    logged = run(train, val, targets=lambda batch: batch[1])
    check(logged, val, train)
    assert logged["fk_val/nonfinite_rows"] == 0


@pytest.mark.parametrize(("value", "options"), [(-100, {}), (255, {"ignore_index": 255})])
def test_ignored_labels_leave_the_label_values_but_not_the_spectrum(value, options):
    logged = run(spoilt(TRAIN, value, 1100), spoilt(VAL, value, 40), **options)
    check(logged, spoilt(VAL, -1, 40), spoilt(TRAIN, -1, 1100))
    assert logged["fk_val/num_samples"] == 1100


def test_rows_that_are_not_finite_are_left_out():
    x = VAL[0].clone()
    x[::9] = torch.nan
    with pytest.warns(UserWarning, match="NaN or inf"):
        check(run(PROBE, (x, VAL[1])), (x, VAL[1]), PROBE)


def test_normalised_features():
    def unit(x):
        return torch.nn.functional.normalize(Frozen().body(x))

    check(run(TRAIN, VAL, normalize=True), VAL, TRAIN, features=unit)


def test_tokens_with_a_mask_need_targets():
    mask = torch.arange(4) <= torch.arange(30)[:, None] % 4

    def tokens(pair):
        x, y = (part[:120].unflatten(0, (30, 4)) for part in pair)
        samples = [{"x": x[i], "labels": y[i], "attention_mask": mask[i]} for i in range(30)]
        return loader(samples), (x[mask], y[mask])

    (train, fitted_on), (val, real) = tokens(TRAIN), tokens(VAL)
    check(run(train, val, targets=lambda batch: batch["labels"]), real, fitted_on)
    check(run(train, val, targets=lambda batch: batch["labels"].flatten()), real, fitted_on)
    # A language model shifts its labels itself, so they are not plainly the rows' own.
    assert "fk_val/alignment" not in run(val, val)


def test_flattened_tokens_are_not_paired_if_time_may_come_first():
    class TimeFirst(Frozen):
        def forward(self, x):
            return super().forward(x.transpose(0, 1).flatten(end_dim=1))

    model, pair = TimeFirst(), tuple(part[:120].unflatten(0, (30, 4)) for part in VAL)
    model.batch_first = False
    with pytest.warns(UserWarning, match="the model's own order"):
        assert "fk_val/nc1" not in run(pair, pair, model, targets=lambda batch: batch[1])
    train = tuple(part[:120].unflatten(0, (30, 4)) for part in TRAIN)
    logged = run(train, pair, model, targets=lambda batch: batch[1].T.flatten())
    check(logged, *((x[:120], y[:120]) for x, y in (VAL, TRAIN)))


def test_the_number_of_regression_targets_may_not_change():
    with pytest.warns(UserWarning, match="`targets` gave 1 values for each row, but 2 before"):
        run(PROBE, PROBE, targets=lambda batch: batch[0][:, : len(batch[0]) // 16])


def test_under_a_cap_each_row_keeps_its_own_label():
    labels = torch.arange(320) % 4
    pair = torch.eye(4, dtype=torch.float64)[labels], labels
    logged = run(pair, pair, max_rows=9)
    assert logged["fk_val/num_samples"] == 90
    assert logged["fk_val/linear_probe_accuracy"] == 1
    assert logged["fk_val/nc1"] < 1e-12


class TwoViews(Frozen):
    def training_step(self, batch, batch_idx):
        return self(batch[0]).sum() + self(-batch[0]).sum()


def test_targets_are_paired_with_every_call():
    logged = run(TRAIN, PROBE, TwoViews(), targets=lambda batch: batch[1], alerts=False)
    check(logged, *((torch.cat([x, -x]), y.repeat(2)) for x, y in (PROBE, TRAIN)))


def test_constant_features_predict_the_commonest_class():
    pair = torch.ones_like(PROBE[0]), PROBE[1]
    logged = run(pair, pair)
    assert logged["fk_val/alignment"] == 0
    assert math.isnan(logged["fk_val/nc1"])
    assert logged["fk_val/linear_probe_accuracy"] == pair[1].bincount().max().item() / 60


UNUSABLE = {
    "no labels": (PROBE[:1], Frozen, "not plainly"),
    "floats": ((PROBE[0], PROBE[1].double()), Frozen, "not plainly"),
    "two candidates": ((*PROBE, PROBE[1]), Frozen, "not plainly"),
    "two calls": (PROBE, TwoViews, "not plainly"),
    "indices": ((PROBE[0], torch.arange(60)), Frozen, "may be indices"),
    "one class": ((PROBE[0], 0 * PROBE[1]), Frozen, "one class"),
    "too many": ((PROBE[0], PROBE[1] + 993), Frozen, "not below `max_classes=1000`"),
}


@pytest.mark.parametrize("case", UNUSABLE)
def test_unusable_labels_are_left_out_and_that_is_said_once(case, information):
    rows, model, reason = UNUSABLE[case]
    logged = run(rows, rows, model(), settings={"max_epochs": 2})
    assert not [key for key in logged if key.split("/")[-1] in NAMES]
    assert "fk_val/trace" in logged
    (said,) = [line for line in information if "left out" in line]
    assert reason in said


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": lambda batch: batch[1][:1]}, "gave none that fit"),
        ({"metrics": "nc1", "max_classes": 7}, "not below `max_classes=7`"),
    ],
)
def test_what_was_asked_for_and_is_left_out_gets_a_warning(options, message):
    with pytest.warns(UserWarning, match=message):
        assert "fk_val/nc1" not in run(PROBE, PROBE, **options)


def test_the_limit_on_classes_can_be_raised():
    train, val = ((x, labels + 993) for x, labels in (PROBE, VAL))
    check(run(train, val, max_classes=1001), val, train)


@pytest.mark.parametrize("options", [{"targets": "y"}, {"ignore_index": 0.5}, {"targets": len}])
def test_bad_arguments(options):
    with pytest.raises(TypeError, match=f"`{next(iter(options))}`"):
        run(PROBE, PROBE, **options)
