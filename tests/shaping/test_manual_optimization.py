"""Under manual optimisation, shaping gives the weights of the term written into the step."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import lightning_fk as fk
from tests.support.handwritten import (
    AtRatio,
    Controller,
    WithTerm,
    adding,
    assert_same_weights,
    penalty,
)
from tests.support.models import TRAIN, Net, count_hooks, fp16, loader, make_trainer, trained
from tests.support.shaping import PLACES, RULES, Gan, LineSearch, Manual, assert_refused, compare


class InChunks(Manual):
    def backward_passes(self, batch):
        for rows in (slice(2), slice(2, None)):
            self.manual_backward(self.loss(batch, rows))


class ForwardPassesFirst(Manual):
    def backward_passes(self, batch):
        for loss in [self.loss(batch, slice(2)), self.loss(batch, slice(2, None))]:
            self.manual_backward(loss)


class TwoLossesOnOneGraph(Manual):
    def backward_passes(self, batch):
        logits = self.head(features := self.body(batch[0]))
        self.manual_backward(self.plus_extra(logits.sin().mean(), features), retain_graph=True)
        self.manual_backward(cross_entropy(logits, batch[1]))


class GivesTheGradient(Manual):
    def backward_passes(self, batch):
        logits = self.head(features := self.body(batch[0]))
        detached = logits.detach().requires_grad_()
        (slope,) = torch.autograd.grad(cross_entropy(detached, batch[1]), detached)
        if self.extra is not None:
            self.extra(self, features).backward(retain_graph=True)
        self.manual_backward(logits, gradient=slope)


class Accumulates(Manual):
    def training_step(self, batch, batch_idx):
        self.backward_passes(batch)
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


class SharpnessAware(Manual):
    def backward_passes(self, batch):
        self.manual_backward(self.loss(batch))
        moves = [(weight, 0.05 * weight.grad) for weight in self.parameters()]
        for weight, move in moves:
            weight.data += move
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        for weight, move in moves:
            weight.data -= move


class WithAClosure(Manual):
    configure_optimizers = LineSearch.configure_optimizers

    def training_step(self, batch, batch_idx):
        def closure():
            self.optimizers().zero_grad()
            self.manual_backward(loss := self.loss(batch))
            return loss

        self.step_with(closure)

    def step_with(self, closure):
        self.optimizers().step(closure=closure)


class WithARawOptimizer(WithAClosure):
    def step_with(self, closure):
        self.optimizers(use_pl_optimizer=False).step(closure)


@pytest.mark.parametrize(
    "kind",
    [
        Manual,
        InChunks,
        ForwardPassesFirst,
        TwoLossesOnOneGraph,
        GivesTheGradient,
        Accumulates,
        SharpnessAware,
        WithAClosure,
        WithARawOptimizer,
    ],
)
@pytest.mark.parametrize("where", [{}, {"layers": ["body"]}], ids=["head", "layer"])
def test_kinds_of_step(kind, where):
    compare(kind, adding("op_norm", 0.3), fk.SpectralRegularizer("op_norm", 0.3, **where))


def test_a_scaler_gives_the_same_bits():
    regularizer, extra = fk.SpectralRegularizer("isotropy", 0.5), adding("isotropy", 0.5)
    settings = lambda: {"plugins": [fp16()]}  # noqa: E731
    compare(lambda extra: Manual(extra).float(), extra, regularizer, settings=settings, tolerance=0)


@pytest.mark.parametrize("kind", [Manual, ForwardPassesFirst])
def test_a_compiled_body(kind):
    torch.compiler.reset()
    (model := kind()).body.compile(backend="aot_eager", fullgraph=True)
    ours = trained(model, fk.SpectralRegularizer("op_norm", 0.3, layers="body.3"))
    assert_same_weights(ours, trained(kind(adding("op_norm", 0.3))), unlike=trained(kind()))


@pytest.mark.parametrize(
    ("make", "make_term"),
    [
        (lambda: fk.SpectralRegularizer("trace", grad_ratio=0.3), lambda: AtRatio("trace", 0.3)),
        (lambda: fk.SpectrumController(effective_rank=4.5), lambda: Controller(False, 4.5)),
    ],
    ids=["grad_ratio", "controller"],
)
def test_rules_that_adapt_train_and_log_as_under_automatic_optimization(make, make_term):
    def run(model):
        trainer = make_trainer(make(), max_epochs=5, limit_val_batches=0)
        trainer.fit(model, loader(TRAIN, 8))
        assert count_hooks(model) == 0
        assert not {"training_step", "backward"} & vars(trainer.strategy).keys()
        return dict(trainer.callback_metrics)

    torch.testing.assert_close(run(ours := Manual()), run(Net()), rtol=1e-9, atol=0)
    by_hand = trained(WithTerm(make_term()), max_epochs=5)
    assert_same_weights(ours, by_hand, unlike=trained(Net(), max_epochs=5))


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("names", [["maker"], ["critic"], ["maker", "critic"]], ids="+".join)
@pytest.mark.parametrize("toggles", [False, True])
def test_a_gan(rule, names, toggles):
    make, make_term = RULES[rule]
    assert_same_weights(
        trained(Gan(toggles=toggles), *(make(**PLACES[name]) for name in names), max_epochs=4),
        trained(Gan({name: make_term() for name in names}, toggles), max_epochs=4),
        unlike=trained(Gan(toggles=toggles), max_epochs=4),
    )


@pytest.mark.parametrize("limit", [{"max_epochs": 4}, {"max_epochs": 99, "max_steps": 24}], ids=str)
def test_a_fraction_of_training_allows_for_two_steps_in_a_batch(limit):
    seen = []

    def ramped(features, _):
        seen.append(None)
        return min(1, (len(seen) - 1) / 6) * penalty("trace", features)

    regularizer = fk.SpectralRegularizer("trace", 1, warmup=0.5, **PLACES["critic"])
    ours, theirs = trained(Gan(), regularizer, **limit), trained(Gan({"critic": ramped}), **limit)
    assert_same_weights(ours, theirs, unlike=trained(Gan(), **limit))


class TwoOptimizersOneLoss(Manual):
    def configure_optimizers(self):
        parts = self.body[0], nn.Sequential(self.body[2], self.head)
        return [torch.optim.SGD(part.parameters(), lr=0.1) for part in parts]

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.backward_passes(batch)
        for optimizer in self.optimizers():
            optimizer.step()


def test_features_that_two_optimizers_train_need_both():
    with pytest.warns(UserWarning, match="was not applied.*list more of them"):
        trained(TwoOptimizersOneLoss(), fk.SpectralRegularizer(head="head", optimizer=1))
    regularizer = fk.SpectralRegularizer("trace", 2, head="head", optimizer=[0, 1])
    compare(TwoOptimizersOneLoss, adding("trace", 2), regularizer)


@pytest.mark.parametrize("name", PLACES)
def test_a_gan_that_does_not_detach_is_warned_of(name):
    with pytest.warns(UserWarning, match="was not applied.*detach"):
        trained(Gan(detaches=False), fk.SpectralRegularizer("trace", **PLACES[name]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"head": "head"}, "has 2 optimisers.*`optimizer=0`"),
        ({"optimizer": 0}, "Name the features"),
        ({"head": "head", "optimizer": 2}, "gave 2, which are counted from 0"),
    ],
)
def test_several_optimizers_need_the_argument(arguments, message):
    assert_refused(Gan(), fk.SpectralRegularizer(**arguments), message)


@pytest.mark.parametrize("optimizer", [-1, "critic", [], 0.5, torch.optim.SGD(Net().parameters())])
def test_an_optimizer_that_is_no_index(optimizer):
    with pytest.raises(ValueError, match="must be an optimiser's index"):
        fk.SpectrumController(effective_rank=2, optimizer=optimizer)


class Bypasses(Manual):
    first_batch = 0

    def backward_passes(self, batch):
        is_direct = self.global_step >= self.first_batch
        (torch.Tensor.backward if is_direct else self.manual_backward)(self.loss(batch))


def test_a_step_that_bypasses_manual_backward():
    with pytest.raises(RuntimeError, match=r"no loss to add.*not `loss.backward\(\)`"):
        trained(Bypasses(), fk.SpectralRegularizer())
    (later := Bypasses()).first_batch = 2
    with pytest.warns(UserWarning, match=r"was not applied.*in place of `backward\(\)`"):
        trained(later, fk.SpectralRegularizer())


class OwnOptimizer(Manual):
    def configure_optimizers(self):
        self.own = super().configure_optimizers()

    def optimizers(self):
        return self.own


@pytest.mark.filterwarnings("ignore:.*returned `None`")
def test_an_optimizer_that_lightning_was_not_given():
    ours = trained(OwnOptimizer(), fk.SpectralRegularizer("trace", 0.5))
    assert_same_weights(ours, trained(Manual(adding("trace", 0.5))), unlike=trained(Manual()))


class StepsInALaterHook(Manual):
    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.1) for part in (self.body, self.head)]

    def training_step(self, batch, batch_idx):
        self.backward_passes(batch)

    def on_train_batch_end(self, *_):
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()


def test_a_ratio_is_learnt_from_a_step_in_a_later_hook():
    class ByHand(StepsInALaterHook):
        plus_extra = WithTerm.plus_extra

    regularizer = fk.SpectralRegularizer("trace", grad_ratio=0.3, head="head", optimizer=0)
    ours, by_hand = trained(StepsInALaterHook(), regularizer), ByHand(AtRatio("trace", 0.3))
    assert_same_weights(ours, trained(by_hand), unlike=trained(StepsInALaterHook()))


def test_a_backward_pass_in_a_later_hook_is_refused():
    class Late(Manual):
        def training_step(self, batch, batch_idx):
            self.batch = batch

        def on_train_epoch_end(self):
            super().training_step(self.batch, 0)

    with pytest.raises(RuntimeError, match=r"no loss to add.*within `training_step`"):
        trained(Late(), fk.SpectralRegularizer())


def test_an_update_with_no_optimizer_and_no_manual_backward_is_warned_of():
    class ByHand(Manual):
        def training_step(self, batch, batch_idx):
            weight = self.body[0].weight
            weight.data -= 0.1 * torch.autograd.grad(self.loss(batch), weight)[0]

    with pytest.warns(UserWarning, match="was not applied: it saw no loss"):
        trained(ByHand(), fk.SpectrumController(effective_rank=2))


def test_a_frozen_backbone_is_warned_of():
    (model := Manual()).body.requires_grad_(False)
    with pytest.warns(UserWarning, match="is waiting"):
        trained(model, fk.SpectralRegularizer(head="head"))
