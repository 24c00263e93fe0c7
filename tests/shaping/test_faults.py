"""Shaping is never a silent no-op, and never the cause of a NaN."""

import functools

import pytest
import torch
from pytorch_lightning import Callback
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import lightning_fk as fk
from tests.support.handwritten import Edited, Overflowing, adding, assert_same_weights, weights
from tests.support.models import (
    TRAIN,
    Net,
    Stream,
    data,
    fp16,
    loader,
    make_trainer,
    trained,
)
from tests.support.shaping import assert_refused

either_callback = pytest.mark.parametrize(
    "make",
    [
        functools.partial(fk.SpectralRegularizer, "trace"),
        functools.partial(fk.SpectrumController, effective_rank=2),
    ],
    ids=["regularizer", "controller"],
)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"penalty": "opnorm"}, "Did you mean 'op_norm'"),
        ({"penalty": 0.1}, "must be one of"),
        ({"penalty": fk.penalties.trace}, "by its name"),
        ({"penalty": functools.partial(fk.penalties.power_law, alpha=2)}, "by its name"),
        *(
            ({"penalty": name, "layers": ["body"]}, "uses the head's weights")
            for name in ("rkhs_norm", "rademacher", "capacity")
        ),
        *(({"weight": weight}, "`weight` must be") for weight in (-1, torch.nan, "0.1", True)),
        *(({"warmup": warmup}, "`warmup` must be") for warmup in (-1, 1.5, "long", True)),
        ({"floor": torch.nan}, "`floor` must be"),
        ({"alpha": 2}, "is for 'power_law'"),
        ({"penalty": "power_law", "alpha": -1}, "minus sign"),
        ({"head": "head", "layers": ["body"]}, "but got both"),
        ({"head": False}, "Name modules in `layers=`"),
        ({"layers": [nn.ReLU()]}, "take names"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fk.SpectralRegularizer(**arguments)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda c: c.diagonal(), r"returned shape \(5,\)"),
        (lambda c: c.trace().item(), "returned float"),
        (lambda c: c.detach().trace(), "has no gradient"),
    ],
)
def test_a_function_that_would_do_nothing(function, message):
    assert_refused(Net(), fk.SpectralRegularizer(function), message)


@pytest.mark.parametrize("max_epochs", [2, -1])
def test_a_fraction_of_an_unknown_length(max_epochs):
    regularizer, batches = fk.SpectralRegularizer("capacity"), loader(Stream(TRAIN))
    assert_refused(Net(), regularizer, "a number of steps", batches, max_epochs=max_epochs)


@either_callback
def test_an_unknown_name(make):
    assert_refused(Net(), make(layers=["body", "bodi"]), "Did you mean 'body'")


class Reentrant(Net):
    plain_view = False

    def training_step(self, batch, batch_idx):
        logits = checkpoint(self, batch[0].clone().requires_grad_(), use_reentrant=True)
        return cross_entropy(logits + (self(batch[0]) if self.plain_view else 0), batch[1])


@either_callback
@pytest.mark.parametrize("where", [{}, {"layers": ["body.0"]}], ids=["head", "layer"])
@pytest.mark.parametrize("plain_view", [False, True])
def test_reentrant_checkpointing(make, where, plain_view):
    model = Reentrant()
    model.plain_view = plain_view
    assert_refused(model, make(**where), "use_reentrant=False")


def test_reentrant_checkpointing_elsewhere_is_no_obstacle():
    class Before(Edited):
        def training_step(self, batch, batch_idx):
            features = checkpoint(self.body, batch[0].clone().requires_grad_(), use_reentrant=True)
            return cross_entropy(self.head(features), batch[1])

    ours = trained(Before(), fk.SpectralRegularizer("trace", 2))
    assert_same_weights(ours, trained(Edited(adding("trace", 2))), unlike=trained(Net()))


@either_callback
@pytest.mark.parametrize(("rows", "steps"), [(5, 5), (300, 100)])
def test_a_module_that_never_runs(make, rows, steps):
    class Functional(Net):
        def forward(self, x):
            return nn.functional.linear(self.body(x), self.head.weight.detach())

    trainer = make_trainer(make(head="head"), limit_val_batches=0)
    with pytest.raises(RuntimeError, match=r"'head' never ran.*`layers=`.*did run: 'body'"):
        trainer.fit(Functional(), loader(data(rows), 1))
    assert trainer.global_step == steps


def test_a_module_that_runs_in_some_steps():
    class Sometimes(Edited):
        def training_step(self, batch, batch_idx):
            if batch_idx == 1:
                return super().training_step(batch, batch_idx)
            return self.body(batch[0]).sin().mean()

    ours = trained(Sometimes(), fk.SpectralRegularizer("trace", 2, head="head"))
    assert_same_weights(ours, trained(Sometimes(adding("trace", 2))), unlike=trained(Sometimes()))


class Unfreezer(Callback):
    def on_train_epoch_start(self, trainer, model):
        model.body.requires_grad_(trainer.current_epoch > 0)


def test_it_warns_once_and_waits_for_a_frozen_backbone():
    def once_unfrozen(model, features):
        return features.requires_grad * adding("capacity", 0.3)(model, features)

    with pytest.warns(UserWarning, match="is waiting") as caught:
        ours = trained(Edited(), Unfreezer(), fk.SpectralRegularizer("capacity", 0.3, warmup=0))
    assert sum("lightning_fk" in str(warning.message) for warning in caught) == 1
    by_hand = trained(Edited(once_unfrozen), Unfreezer())
    assert_same_weights(ours, by_hand, unlike=trained(Edited(), Unfreezer()))


def test_the_controller_waits_too():
    controller = fk.SpectrumController(effective_rank=4)
    with pytest.warns(UserWarning, match="is waiting"):
        trained(Net(), Unfreezer(), controller, max_epochs=1)
    assert controller.state_dict()["modules"] == {}


def test_a_controller_on_features_that_the_loss_does_not_use():
    class Unused(Net):
        def forward(self, x):
            self.side(x)
            return super().forward(x)

    model = Unused()
    model.side = nn.Linear(4, 4).double()
    with pytest.warns(UserWarning, match="cannot act"):
        trained(model, fk.SpectrumController(effective_rank=2, layers="side"), max_epochs=7)


def test_a_warmup_that_outlasts_training():
    with pytest.warns(UserWarning, match="ended at step 6 of a warm-up of 50"):
        trained(Net(), fk.SpectralRegularizer("capacity", warmup=50))


class Rectified(Net):
    def __init__(self):
        super().__init__()
        self.body[-1] = nn.ReLU()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


def test_features_that_die_are_warned_of_with_the_weight():
    model = Rectified()
    with pytest.warns(UserWarning, match="'head' have died.*Lower the weight, now 500"):
        trained(model, fk.SpectralRegularizer("trace", 500), max_epochs=15)
    assert model.body(TRAIN.tensors[0]).var(dim=0).sum() < 1e-6


def test_a_head_that_a_penalty_silences_is_warned_of():
    model = Net(lr=0.05)
    with pytest.warns(UserWarning, match="have died.*now 1,"):
        trained(model, fk.SpectralRegularizer("rademacher", 1), max_epochs=30)
    assert model(TRAIN.tensors[0]).var(dim=0).sum() < 1e-4


@either_callback
def test_features_that_start_at_zero_are_not_blamed_on_the_penalty(make):
    model = Rectified()
    nn.init.zeros_(model.body[2].weight)
    nn.init.constant_(model.body[2].bias, -1)
    assert weights(trained(model, make(), max_epochs=3)).isfinite().all()


@either_callback
def test_an_overflow_is_left_for_the_scaler_to_skip(make):
    plugin = fp16()
    after = trained(Overflowing(batch_idx=1), make(layers="pre"), plugins=[plugin], max_steps=2)
    before = trained(Overflowing(batch_idx=1), make(layers="pre"), plugins=[fp16()], max_steps=1)
    assert torch.equal(weights(after), weights(before))
    assert plugin.scaler.get_scale() == fp16().scaler.get_scale() / 2


@either_callback
def test_with_no_scaler_the_penalty_of_that_batch_is_left_out(make):
    with pytest.warns(UserWarning, match="left out a batch"):
        model = trained(Overflowing(batch_idx=1), make(layers="pre"))
    assert weights(model).isfinite().all()


def test_a_function_that_gives_nan_is_left_out():
    with pytest.warns(UserWarning, match="left out a batch"):
        model = trained(Net(), fk.SpectralRegularizer(lambda c: (-c.trace()).log()))
    assert torch.equal(weights(model), weights(trained(Net())))
