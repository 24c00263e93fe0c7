"""A term is in the gradient that the optimiser gets, or else the user is told why not."""

import pytest
import torch
from pytorch_lightning import Callback
from torch.nn.functional import cross_entropy

import lightning_fk as fk
from tests.support.handwritten import Edited, adding, assert_same_weights, penalty
from tests.support.loops import sgd, task_loss
from tests.support.models import TRAIN, Net, loader, make_trainer, trained
from tests.support.shaping import SecondPass, replace


def assign(model, loss):
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    for weight, gradient in zip(model.parameters(), gradients, strict=True):
        weight.grad = gradient


@pytest.mark.parametrize("use", [replace, lambda *both: replace(*both, False), assign])
def test_a_gradient_that_a_callback_replaces_is_warned_of_and_has_no_ratio(use):
    trainer = make_trainer(SecondPass(use), fk.SpectralRegularizer("isotropy"), limit_val_batches=0)
    with pytest.warns(UserWarning, match="was not applied.*strategy.training_step") as caught:
        trainer.fit(Net(), loader(TRAIN, 8))
    assert sum("lightning_fk" in str(warning.message) for warning in caught) == 1
    assert set(trainer.callback_metrics) == {
        f"fk_shaping/isotropy/{n}" for n in ("value", "weight")
    }


def test_the_remedy_gives_the_weights_of_the_penalty_by_hand():
    remedied = SecondPass(replace, through=lambda trainer: trainer.strategy)
    assert_same_weights(
        trained(Edited(), remedied, fk.SpectralRegularizer("isotropy", 0.3)),
        trained(Edited(adding("isotropy", 0.3)), SecondPass(replace)),
        unlike=trained(Edited(), SecondPass(replace)),
    )


class Noisy(Callback):
    def on_before_optimizer_step(self, trainer, model, optimizer):
        for weight in model.parameters():
            weight.grad = weight.grad + 1e-3


class LooksAfterTheStep(Callback):
    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        replace(model, task_loss(model, batch))


@pytest.mark.parametrize(
    "other",
    [
        SecondPass(lambda _, loss: loss.backward()),
        SecondPass(lambda model, loss: torch.autograd.grad(loss, list(model.parameters()))),
        Noisy(),
        LooksAfterTheStep(),
    ],
    ids=["adds", "only looks", "edits", "after the step"],
)
def test_a_gradient_that_keeps_the_term_is_not(other):
    trainer = make_trainer(other, fk.SpectralRegularizer("isotropy"), limit_val_batches=0)
    trainer.fit(model := Net(), loader(TRAIN, 8))
    assert trainer.callback_metrics["fk_shaping/isotropy/grad_ratio"] > 0
    assert not any(weight._backward_hooks for weight in model.parameters())


def test_a_second_pass_in_a_plain_loop_needs_the_term_too():
    def step(watches_twice):
        shaper, optimizer = fk.Shaper(model := Net(), "trace"), sgd(model)
        for is_watched in (True, watches_twice):
            model.zero_grad()
            if not is_watched:
                task_loss(model, TRAIN.tensors).backward()
                continue
            with shaper.watch():
                loss = task_loss(model, TRAIN.tensors)
            (loss + shaper.loss()).backward()
        optimizer.step()

    step(watches_twice=True)
    with pytest.warns(UserWarning, match="was not applied.*`watch` it"):
        step(watches_twice=False)


class Caching(Edited):
    """As in sentence-transformers: the body runs again, in chunks, from a hook on the loss."""

    def training_step(self, batch, batch_idx):
        with torch.no_grad():
            cached = self.body(batch[0])
        cached.requires_grad_()
        (slope,) = torch.autograd.grad(loss := self.loss(cached, batch[1]), cached)

        def replay(scale):
            with torch.enable_grad():
                for x, part in zip(batch[0].split(4), slope.split(4), strict=True):
                    ((self.body(x) * part).sum() * scale).backward()

        loss = loss.detach().requires_grad_()
        loss.register_hook(replay)
        return loss

    def loss(self, features, labels):
        return self.plus_extra(cross_entropy(features, labels), features)


def test_gradient_caching_is_refused_with_its_own_cause_and_a_remedy_that_works():
    with pytest.raises(RuntimeError, match=r"Gradient caching.*lightning_fk.penalties") as caught:
        trained(Caching(), fk.SpectralRegularizer("trace", layers="body"))
    assert "checkpoint" not in str(caught.value)

    class Whole(Edited):
        def training_step(self, batch, batch_idx):
            return Caching.loss(self, self.body(batch[0]), batch[1])

    remedied = trained(Caching(lambda _, features: fk.penalties.trace(features)))
    by_hand = trained(Whole(lambda _, features: penalty("trace", features)))
    assert_same_weights(remedied, by_hand, unlike=trained(Whole()))


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_a_step_that_runs_backward_itself():
    class Own(Net):
        returns_loss = True

        def training_step(self, batch, batch_idx):
            (loss := super().training_step(batch, batch_idx)).backward()
            return loss.detach().requires_grad_() if self.returns_loss else None

    with pytest.warns(UserWarning, match="was not applied.*used up their graph"):
        trained(Own(), fk.SpectralRegularizer("trace", layers="body"))
    Own.returns_loss = False
    with pytest.raises(RuntimeError, match=r"no loss to add its term to.*`manual_backward`"):
        trained(Own(), fk.SpectralRegularizer("trace"))
