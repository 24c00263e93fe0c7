"""Models, rules and comparisons that the tests of shaping share."""

import functools

import pytest
import torch
from pytorch_lightning import Callback
from torch import nn
from torch.nn.functional import cross_entropy, softplus

import lightning_fk as fk
from tests.support.handwritten import (
    AtRatio,
    Controller,
    Edited,
    assert_same_weights,
    penalty,
    weights,
)
from tests.support.models import (
    TRAIN,
    Net,
    count_hooks,
    loader,
    make_trainer,
    trained,
)


class SecondPass(Callback):
    """Runs the step again at nearby weights, as sharpness-aware and adversarial training do."""

    def __init__(self, use, through=lambda trainer: trainer.lightning_module):
        self.use, self.through = use, through

    def on_train_batch_start(self, trainer, model, *arguments):
        self.arguments = arguments

    def on_before_optimizer_step(self, trainer, model, optimizer):
        moves = [(weight, 0.05 * weight.grad) for weight in model.parameters()]
        for weight, move in moves:
            weight.data += move
        with torch.enable_grad():
            self.use(model, self.through(trainer).training_step(*self.arguments))
        for weight, move in moves:
            weight.data -= move


def replace(model, loss, set_to_none=True):
    model.zero_grad(set_to_none)
    loss.backward()


class Manual(Edited):
    def __init__(self, extra=None, **kwargs):
        super().__init__(extra, **kwargs)
        self.automatic_optimization = False

    def loss(self, batch, rows=slice(None)):
        return Edited.training_step(self, [part[rows] for part in batch], 0)

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.backward_passes(batch)
        self.optimizers().step()

    def backward_passes(self, batch):
        self.manual_backward(self.loss(batch))


class Gan(Net):
    """`terms` has a function of the features and the loss for "maker" or "critic"."""

    def __init__(self, terms=None, toggles=False, detaches=True):
        super().__init__()
        self.automatic_optimization = False
        self.maker = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4)).double()
        self.terms, self.toggles, self.detaches = terms or {}, toggles, detaches

    def configure_optimizers(self):
        rates = {
            self.maker: 3.0,
            nn.Sequential(self.body, self.head): 0.1,
        }  # Little reaches the maker.
        return [torch.optim.SGD(part.parameters(), lr, momentum=0.5) for part, lr in rates.items()]

    def update(self, name, loss_and_features, **options):
        optimizer = self.optimizers()[name == "critic"]
        if self.toggles:
            self.toggle_optimizer(optimizer)
        loss, features = loss_and_features()
        optimizer.zero_grad()
        term = self.terms[name](features, loss) if name in self.terms else 0
        self.manual_backward(loss + term, **options)
        optimizer.step()
        if self.toggles:
            self.untoggle_optimizer(optimizer)

    def training_step(self, batch, batch_idx):
        hidden = self.maker[:2](batch[0].flip(1).sin())
        fake = self.maker[2](hidden)

        def critic():
            features = self.body(torch.cat([batch[0], fake.detach() if self.detaches else fake]))
            on_real, on_fake = self.head(features).chunk(2)
            return (softplus(-on_real) + softplus(on_fake)).mean(), features

        self.update("critic", critic, retain_graph=not self.detaches)
        self.update("maker", lambda: (softplus(-self(fake)).mean(), hidden))


PLACES = {
    "maker": {"layers": "maker.1", "optimizer": 0},
    "critic": {"head": "head", "optimizer": 1},
}
RULES = {
    "weight": (
        functools.partial(fk.SpectralRegularizer, "isotropy", 0.3),
        lambda: lambda features, _: 0.3 * penalty("isotropy", features),
    ),
    "grad_ratio": (
        functools.partial(fk.SpectralRegularizer, "trace", grad_ratio=0.3),
        lambda: AtRatio("trace", 0.3),
    ),
    "controller": (
        functools.partial(fk.SpectrumController, effective_rank=4.5),
        lambda: Controller(False, 4.5),
    ),
}


def compare(make_model, extra, *callbacks, settings=dict, tolerance=1e-9):
    assert_same_weights(
        trained(make_model(None), *callbacks, **settings()),
        trained(make_model(extra), **settings()),
        unlike=trained(make_model(None), **settings()),
        tolerance=tolerance,
    )


class LineSearch(Edited):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=3, line_search_fn="strong_wolfe")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4).double()

    def forward(self, x):
        return x + self.linear(x).tanh()


def by_hand(extra):
    """A loss with `extra(model, features, task)` written into it."""

    def loss_of(model, batch):
        features = model.body(batch[0].to(model.dtype))
        task = cross_entropy(model.head(features), batch[1])
        return task + extra(model, features, task).to(task.dtype)

    return loss_of


def assert_refused(model, callback, message, batches=None, **settings):
    """Before any optimiser step, and leaving nothing behind."""
    before, trainer = weights(model), make_trainer(callback, limit_val_batches=0, **settings)
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        trainer.fit(model, loader(TRAIN) if batches is None else batches)
    assert torch.equal(weights(model), before)
    assert count_hooks(model) == 0
    assert "training_step" not in vars(trainer.strategy)


def ratio(shaping, task, features):
    ours, theirs = (
        torch.autograd.grad(loss, features, retain_graph=True)[0] for loss in (shaping, task)
    )
    return (ours.norm() / theirs.norm()).item()
