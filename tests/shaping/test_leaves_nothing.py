"""Shaping hooks only the optimisers that train, and holds nothing of a step that is over."""

import gc
import weakref

import pytest
import torch
from pytorch_lightning import Callback
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim import optimizer as torch_optimizer

import lightning_fk as fk
from lightning_fk._features.watchlist import shaping_of
from tests.support.handwritten import adding, assert_same_weights
from tests.support.loops import sgd, task_loss
from tests.support.models import TRAIN, Net, loader, make_trainer, trained
from tests.support.shaping import Manual

BATCH = TRAIN.tensors
either_optimization = pytest.mark.parametrize("kind", [Net, Manual], ids=["automatic", "manual"])


def global_hooks():
    tables = (
        torch_optimizer._global_optimizer_pre_hooks,
        torch_optimizer._global_optimizer_post_hooks,
    )
    return [hook for table in tables for hook in table.values()]


def step_hooks(optimizer):
    return len(optimizer._optimizer_step_pre_hooks) + len(optimizer._optimizer_step_post_hooks)


def parameter_hooks(model):
    return sum(len(weight._backward_hooks or ()) for weight in model.parameters())


def backward(model, shaper):
    with shaper.watch():
        loss = task_loss(model, BATCH)
    (loss := loss + shaper.loss()).backward()
    return loss.detach()


class BetweenBatches(Callback):
    def __init__(self, look):
        self.look, self.seen = look, []

    def on_train_batch_start(self, trainer, model, *_):
        self.seen.append(self.look(model))


@pytest.fixture
def without_gc():
    gc.disable()
    yield
    gc.enable()


def outputs_of(module):
    """A list that gets a weak reference to the memory of each output."""
    made = []
    module.register_forward_hook(lambda *c: made.append(StorageWeakRef(c[2].untyped_storage())))
    return made


@either_optimization
def test_a_callback_hooks_only_the_trainers_optimizer_and_only_for_the_run(kind):
    before, spy = global_hooks(), BetweenBatches(lambda m: (global_hooks(), parameter_hooks(m)))
    trainer = make_trainer(spy, fk.SpectralRegularizer("trace"), limit_val_batches=0)
    trainer.fit(kind(), loader(TRAIN, 8))
    assert spy.seen == [(before, 0)] * 6
    assert step_hooks(trainer.optimizers[0]) == 0


def test_no_parameter_is_hooked_between_batches_that_accumulate():
    spy = BetweenBatches(parameter_hooks)
    trained(Net(), spy, fk.SpectralRegularizer("trace"), accumulate_grad_batches=2)
    assert spy.seen == [0] * 6


@either_optimization
def test_an_interrupt_before_the_optimizers_step_leaves_nothing(kind):
    class Interrupts(Callback):
        def on_before_optimizer_step(self, *_):
            raise KeyboardInterrupt

    trainer = make_trainer(fk.SpectralRegularizer("trace"), Interrupts(), limit_val_batches=0)
    with pytest.raises(SystemExit):
        trainer.fit(model := kind(), loader(TRAIN, 8))
    assert parameter_hooks(model) == step_hooks(trainer.optimizers[0]) == 0
    assert not {"training_step", "backward"} & vars(trainer.strategy).keys()
    assert not shaping_of(model)


def test_a_shaper_hooks_only_its_models_optimizer_and_only_until_it_is_closed():
    before, shaper = global_hooks(), fk.Shaper(model := Net(), "trace")
    optimizer, stranger = sgd(model), sgd(Net())
    backward(model, shaper)
    optimizer.step()
    assert global_hooks() == before
    assert parameter_hooks(model) == step_hooks(stranger) == 0
    assert list(shaping_of(model).values()) == [repr(shaper)]
    shaper.close()
    assert step_hooks(optimizer) == 0
    assert not shaping_of(model)


def test_a_loop_with_no_optimizer_leaves_no_parameter_hooked():
    backward(model := Net(), shaper := fk.Shaper(model, "trace"))
    assert parameter_hooks(model) == 0
    assert shaper.latest


def test_an_optimizer_does_not_keep_an_unclosed_shaper_alive():
    optimizer = sgd(model := Net())
    backward(model, shaper := fk.Shaper(model, "trace"))
    reference = weakref.ref(shaper)
    del shaper
    gc.collect()
    assert reference() is None
    optimizer.step()


@pytest.mark.usefixtures("without_gc")
@pytest.mark.parametrize("when", ["pre", "post"])
def test_collecting_an_unclosed_shaper_does_not_break_a_step_that_is_running_its_hooks(when):
    def collect(*_):
        gc.collect()

    optimizer = sgd(model := Net())
    getattr(optimizer, f"register_step_{when}_hook")(collect)
    backward(model, live := fk.Shaper(model, "trace"))
    backward(model, unclosed := fk.Shaper(model, "trace"))
    unclosed.cycle, reference = unclosed, weakref.ref(unclosed)
    del unclosed
    optimizer.step()
    assert reference() is None
    assert live.latest


def test_a_line_search_that_is_made_later_counts_as_one_batch():
    shaper, optimizer = fk.Shaper(model := Net(), effective_rank=4), sgd(model)
    backward(model, shaper)
    optimizer.step()
    closures = []

    def closure():
        model.zero_grad()
        closures.append(backward(model, shaper))
        return closures[-1]

    torch.optim.LBFGS(model.parameters(), max_iter=3).step(closure)
    assert len(closures) > 1
    assert shaper.state_dict()["batches"] == 2


def test_a_shaper_goes_on_learning_after_an_interrupted_line_search():
    shaper = fk.Shaper(model := Net(), effective_rank=4)

    def closure():
        backward(model, shaper)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        torch.optim.LBFGS(model.parameters()).step(closure)
    backward(model, shaper)
    assert shaper.state_dict()["batches"] == 2


class Wrapper(torch.optim.Optimizer):
    """Like Lookahead, it does not call `Optimizer.__init__`, and leaves the step to another."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.state = inner, inner.param_groups, inner.state
        self.defaults = inner.defaults

    def step(self, closure=None):
        return self.inner.step(closure)

    def zero_grad(self):
        self.inner.zero_grad()


def test_a_line_search_inside_a_wrapper_gets_the_term():
    class Wrapped(Manual):
        def configure_optimizers(self):
            inner = torch.optim.LBFGS(self.parameters(), max_iter=3, line_search_fn="strong_wolfe")
            return Wrapper(inner)

        def training_step(self, batch, batch_idx):
            def closure():
                self.zero_grad()
                self.manual_backward(loss := self.loss(batch))
                return loss

            self.optimizers().step(closure=closure)

    ours = trained(Wrapped(), fk.SpectralRegularizer("trace", 2))
    assert_same_weights(ours, trained(Wrapped(adding("trace", 2))), unlike=trained(Wrapped()))


RULES = [{"penalty": "isotropy"}, {"penalty": "trace", "grad_ratio": 0.1}, {"effective_rank": 4}]


@pytest.mark.usefixtures("without_gc")
@pytest.mark.parametrize("rule", RULES, ids=str)
@pytest.mark.parametrize("where", [{"head": "head"}, {"layers": "body", "pool": "mean"}], ids=str)
def test_a_shaper_holds_no_activation_after_backward(rule, where):
    shaper, optimizer = fk.Shaper(model := Net(), **rule, **where), sgd(model)
    made = outputs_of(model.body)
    for _ in range(3):
        backward(model, shaper)
        assert made[-1].expired()
        optimizer.step()


@pytest.mark.usefixtures("without_gc")
def test_a_shaper_that_finds_its_head_holds_no_activation_of_the_first_step():
    shaper = fk.Shaper(model := Net(), "trace")
    made = [outputs_of(module) for module in model.body]
    backward(model, shaper)
    assert all(outputs[0].expired() for outputs in made)


@pytest.mark.usefixtures("without_gc")
@either_optimization
def test_a_callback_holds_no_activation_between_batches(kind):
    made = outputs_of((model := kind()).body)
    spy = BetweenBatches(lambda _: sum(not memory.expired() for memory in made))
    trained(model, spy, fk.SpectrumController(effective_rank=4, head="head"))
    assert spy.seen == [0] * 6


@pytest.mark.usefixtures("without_gc")
def test_an_interrupted_backward_pass_lets_go_of_its_batch():
    def interrupt(_):
        raise KeyboardInterrupt

    shaper = fk.Shaper(model := Net(), "trace", head="head")
    model.body[0].weight.register_hook(interrupt)
    with shaper.watch({"attention_mask": (mask := torch.ones(len(BATCH[0]), dtype=torch.bool))}):
        loss = task_loss(model, BATCH)
    memory = StorageWeakRef(mask.untyped_storage())
    del mask
    with pytest.raises(KeyboardInterrupt):
        (loss + shaper.loss()).backward()
    assert memory.expired()
