"""Add terms to a LightningModule's losses by standing in for methods of the Trainer's strategy."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.optim import Optimizer

from lightning_fk._features.choice import Stage
from lightning_fk._lightning import internals
from lightning_fk._lightning.batches import FetchedBatches
from lightning_fk._lightning.host import LightningHost
from lightning_fk._shaping.formulas import as_loss
from lightning_fk._shaping.gradient_tap import choosing_calls
from lightning_fk._shaping.optimizers import (
    Arguments,
    OptimizerHooks,
    nodes_behind,
    optimizers_within,
    parameter_ids_of,
    parameters_behind,
)
from lightning_fk._shaping.step import USED_UP, Pass, ShapingStep

_NO_LOSS = "Call `self.manual_backward(loss)` within `training_step`, and not `loss.backward()`."
_NOT_IN_A_LOSS = (
    "no loss that went to `manual_backward` before the optimiser's step depended on them. Use that "
    "method in place of `backward()`, and name a module that the loss depends on."
)
_NOT_IN_ITS_OPTIMIZERS_LOSS = (
    f"{_NOT_IN_A_LOSS} With several optimisers, the features must also depend on the weights of "
    "those in `optimizer=` and of no other: list more of them, or detach what comes from the "
    "others."
)


@dataclass(eq=False)
class _Client:
    """What a loop keeps for the ShapingStep of one callback."""

    batches: FetchedBatches
    chosen: list[Optimizer] = field(default_factory=list)  # the optimisers that the term is for
    others: list[Optimizer] = field(default_factory=list)
    # Under manual optimisation:
    has_stepped: bool = False  # since the batch began, and since the last backward pass
    unlogged: dict[str, Tensor] = field(default_factory=dict)

    def trains_with(self, optimizer: Optimizer) -> bool:
        """A wrapper such as Lookahead leaves the step to another, which shares its groups."""
        # Lightning's stand-in for an optimiser that it was not given has no groups.
        lists = (group["params"] for chosen in self.chosen for group in chosen.param_groups[:1])
        return any(optimizer.param_groups[0]["params"] is parameters for parameters in lists)

    def choose(self, graph: set[Node], calls: Sequence[Sequence[Node]]) -> list[bool]:
        """Which `calls` get a term in the backward pass through `graph`.

        A generator's loss passes through the discriminator, whose term would change what the
        generator learns. So no weight of another optimiser may lie behind the features.
        """
        chosen = [not graph.isdisjoint(nodes) for nodes in calls]
        if not self.others:
            return chosen
        roots = [
            node for nodes, is_in in zip(calls, chosen, strict=True) if is_in for node in nodes
        ]
        behind = set(map(id, parameters_behind(roots)))
        own, foreign = parameter_ids_of(*self.chosen), parameter_ids_of(*self.others)
        return chosen if behind & own and not behind & (foreign - own) else [False] * len(calls)


def shaped_loop_of(trainer: pl.Trainer) -> ShapedLoop:
    """The one loop for all shaping callbacks of `trainer`, which the first call installs."""
    if isinstance(loop := vars(trainer.strategy).get("training_step"), ShapedLoop):
        return loop
    is_automatic = trainer.lightning_module.automatic_optimization
    return _AutomaticLoop(trainer) if is_automatic else _ManualLoop(trainer)


class ShapedLoop:
    """Stands in for the strategy's `training_step`, and hooks the Trainer's optimisers."""

    def __init__(self, trainer: pl.Trainer, hooks: OptimizerHooks) -> None:
        self._trainer, self._hooks = trainer, hooks
        self._clients: dict[ShapingStep, _Client] = {}
        self._place: tuple[int, ...] = ()  # the epoch and the batch
        # The factor on the last backward pass, from GradScaler and gradient accumulation.
        self._loss_scale = torch.ones(())
        self._prefixes: Counter[str] = Counter()
        self._replaced: dict[str, tuple[object, object]] = {}  # by name, ours and what was there
        self._training_step = self._stand_in("training_step", self)

    def join(self, step: ShapingStep, batches: FetchedBatches, prefix: str) -> str:
        """Returns `prefix`, with a number added if another callback already logs under it."""
        self._clients[step] = _Client(batches)
        self._prefixes[prefix] += 1
        return prefix if self._prefixes[prefix] == 1 else f"{prefix}_{self._prefixes[prefix]}"

    def begin_batch(
        self, step: ShapingStep, batch: Any, batch_idx: int, indices: Sequence[int]
    ) -> None:
        """The term is for the optimisers at `indices`. A callback may replace them at any batch."""
        trainer, client = self._trainer, self._clients[step]
        self._hooks.add(optimizers_within(*trainer.optimizers, trainer.lightning_module))
        client.chosen = [trainer.optimizers[i] for i in indices]
        client.others = [other for i, other in enumerate(trainer.optimizers) if i not in indices]
        client.has_stepped, self._place = False, (trainer.current_epoch, batch_idx)
        step.begin(client.batches.before_step(batch, Stage.TRAINING)).pause()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for step in self._clients:
            if step.scope is not None:
                step.scope.resume()
        return self._training_step(*args, **kwargs)

    def after_backward(self, step: ShapingStep) -> None:
        """Lightning's hook of that name."""

    def end_batch(self, step: ShapingStep) -> dict[str, Tensor]:
        """Returns the scalars to log."""
        raise NotImplementedError

    def end_training(self, step: ShapingStep) -> None:
        """Lightning's `on_train_end`."""

    def remove(self) -> None:
        """Restore the strategy and the optimisers, whichever callback asks first."""
        self._clients = {}
        self._hooks.remove()
        attributes = vars(self._trainer.strategy)
        for name, (ours, replaced) in self._replaced.items():
            if attributes.get(name) is ours:
                del attributes[name]
                if replaced is not None:
                    attributes[name] = replaced

    def _stand_in(self, name: str, method: Callable[..., Any]) -> Any:
        """Returns the strategy's own method."""
        own, attributes = getattr(self._trainer.strategy, name), vars(self._trainer.strategy)
        self._replaced[name] = method, attributes.get(name)
        attributes[name] = method
        return own

    def _open_steps(self) -> list[ShapingStep]:
        return [step for step in self._clients if step.scope is not None]

    def _term(self, step: ShapingStep, place: tuple[int, ...], loss: Tensor) -> Pass:
        assert step.scope is not None
        trainer = self._trainer
        self._clients[step].batches.after_step(step.scope)
        return step.term(
            place, internals.progress_of(trainer), internals.skips_overflow(trainer), loss
        )

    def _with_terms(self, loss: Tensor, terms: list[Tensor]) -> Tensor:
        total = sum((as_loss(term, loss) for term in terms), loss)
        total.register_hook(self._note_scale)
        return total

    def _note_scale(self, gradient: Tensor) -> None:
        self._loss_scale = gradient.detach()


class _AutomaticLoop(ShapedLoop):
    """Adds the terms to the loss that `training_step` returns. All its calls are closures.

    Lightning then scales, accumulates and line-searches the sum like any loss; `on_before_backward`
    comes too late for that.
    """

    def __init__(self, trainer: pl.Trainer) -> None:
        super().__init__(trainer, OptimizerHooks(self._after_optimizer_step))
        self._awaiting_backward: dict[ShapingStep, Pass] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = super().__call__(*args, **kwargs)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if not isinstance(loss, Tensor):
            return output
        terms = []
        for step in self._open_steps():
            step.begin_closures()
            self._awaiting_backward[step] = self._term(step, self._place, loss)
            terms += self._awaiting_backward[step].terms
        if not terms:
            return output
        loss = self._with_terms(loss, terms)
        LightningHost(self._trainer).show_to_ddp(loss)
        return {**output, "loss": loss} if isinstance(output, Mapping) else loss

    def after_backward(self, step: ShapingStep) -> None:
        if done := self._awaiting_backward.pop(step, None):
            step.finish(done, self._loss_scale, self._hooks.optimizers)
            step.warn_of_missed_modules(USED_UP)

    def end_batch(self, step: ShapingStep) -> dict[str, Tensor]:
        self._awaiting_backward.pop(step, None)
        step.end()
        step.end_closures()
        step.forget_gradient()  # No optimiser has stepped if gradients accumulate.
        return step.learn(will_log=internals.step_logs(self._trainer))

    def _after_optimizer_step(self, optimizer: Optimizer, *_: object) -> None:
        for step in self._clients:
            step.after_optimizer_step(optimizer)


class _ManualLoop(ShapedLoop):
    """Also stands in for the strategy's `backward`, which `manual_backward` calls.

    Each loss gets the terms of the calls that it depends on, and that have not had one.
    """

    def __init__(self, trainer: pl.Trainer) -> None:
        hooks = OptimizerHooks(self._after_optimizer_step, self._before_optimizer_step)
        super().__init__(trainer, hooks)
        self._is_in_training_step = False
        self._passes = 0  # in this batch
        self._closure_terms: list[Tensor] = []  # the values that a closure has yet to return
        self._backward = self._stand_in("backward", self._shaped_backward)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._is_in_training_step, self._passes, self._closure_terms = True, 0, []
        try:
            return super().__call__(*args, **kwargs)
        finally:
            self._is_in_training_step = False

    def end_batch(self, step: ShapingStep) -> dict[str, Tensor]:
        """The last scalars that no logger has had, since an optimiser may rest in some batches."""
        step.end()
        client = self._clients[step]
        scalars = client.unlogged
        if internals.step_logs(self._trainer):
            client.unlogged = {}
        return scalars

    def end_training(self, step: ShapingStep) -> None:
        """Weights that are updated with no optimiser give no earlier sign of a lost term."""
        if self._place:
            step.warn_if_it_had_no_loss(_NO_LOSS)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _shaped_backward(self, loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._is_in_training_step:
            return self._backward(loss, optimizer, *args, **kwargs)
        graph, passes = set(nodes_behind([loss.grad_fn])), {}
        place = (*self._place, self._passes) if self._passes else self._place
        for step in self._open_steps():
            with choosing_calls(functools.partial(self._clients[step].choose, graph)):
                passes[step] = self._term(step, place, loss)
        if terms := [term for done in passes.values() for term in done.terms]:
            if (gradient := args[0] if args else kwargs.pop("gradient", None)) is not None:
                loss, args = (loss * gradient.detach()).sum(), (None, *args[1:])
            self._closure_terms += [as_loss(term.detach(), loss) for term in terms]
            loss = self._with_terms(loss, terms)
        result = self._backward(loss, optimizer, *args, **kwargs)
        for step, done in passes.items():
            step.finish(done, self._loss_scale, self._hooks.optimizers)
            done.scope.resume()
            self._clients[step].has_stepped = False
            if done.measurements and not step.is_in_closures:
                self._passes += 1
                # Of several optimisers, only the step shows which one a pass was for.
                if not self._clients[step].others:
                    self._learn(step)
        return result

    def _learn(self, step: ShapingStep) -> None:
        self._clients[step].unlogged = step.learn(will_log=internals.step_logs(self._trainer))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_optimizer_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments:
        steps = [step for step, client in self._clients.items() if client.trains_with(optimizer)]
        for step in steps:
            step.begin_closures()
        if steps and callable(closure := kwargs.get("closure")):
            kwargs = kwargs | {"closure": self._returning_terms(closure)}
        elif steps and len(args) > 1 and callable(args[1]):
            args = args[0], self._returning_terms(args[1]), *args[2:]
        return args, kwargs

    def _returning_terms(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """A line search needs the value of the function whose gradient it is given."""

        def with_terms(*args: Any, **kwargs: Any) -> Any:
            self._closure_terms = []
            loss = closure(*args, **kwargs)
            terms, self._closure_terms = self._closure_terms, []
            return sum(terms, loss) if isinstance(loss, Tensor | float) else loss

        return with_terms

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_optimizer_step(self, optimizer: Optimizer, *_: object) -> None:
        """Also between batches, since a module may leave the step to a later hook."""
        for step, client in self._clients.items():
            step.after_optimizer_step(optimizer)
            if not client.trains_with(optimizer):
                continue
            step.end_closures()
            if client.has_stepped:
                continue
            client.has_stepped = True
            step.check_has_had_a_loss(_NO_LOSS)
            cause = _NOT_IN_ITS_OPTIMIZERS_LOSS if client.others else _NOT_IN_A_LOSS
            had_terms = step.warn_of_missed_modules(cause)
            if step.has_unlearnt_pass or not had_terms:
                self._learn(step)
