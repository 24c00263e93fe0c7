"""Add terms to the losses that a step gives to `manual_backward`, under manual optimisation."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.optim import Optimizer

from lightning_fk._capture.gradient_tap import choosing_calls
from lightning_fk._capture.graphs import nodes_behind, parameters_behind
from lightning_fk._capture.optimizers import OptimizerHook, parameters_of
from lightning_fk._lightning import internals
from lightning_fk._lightning.shaped_step import ShapedStep
from lightning_fk._shaping.core import Pass, ShaperCore
from lightning_fk._shaping.formulas import as_loss

_NO_LOSS = "Call `self.manual_backward(loss)` within `training_step`, and not `loss.backward()`."
_NOT_IN_A_LOSS = (
    "no loss that went to `manual_backward` before the optimiser's step depended on them. Use that "
    "method in place of `backward()`, and name a module that the loss depends on."
)
_OF_SEVERAL = (
    " With several optimisers, the features must also depend on the weights of those in "
    "`optimizer=` and of no other: list more of them, or detach what comes from the others."
)


@dataclass
class _Client:
    """What is known of one callback between its optimisers' steps."""

    chosen: list[Optimizer]
    others: list[Optimizer]
    unlearnt: Pass | None = None  # the pass to learn from
    first_in_step: Pass | None = None  # of the closures of a step that is running
    is_in_step: bool = False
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
        own, foreign = (set(map(id, parameters_of(*part))) for part in (self.chosen, self.others))
        return chosen if behind & own and not behind & (foreign - own) else [False] * len(calls)


class ManualStep(ShapedStep):
    """Also stands in for the strategy's `backward`, which `manual_backward` calls.

    Each loss gets the terms of the calls that it depends on, and that have not had one.
    """

    def __init__(self, trainer: pl.Trainer) -> None:
        super().__init__(trainer)
        self._clients: dict[ShaperCore, _Client] = {}
        self._is_running = False
        self._passes = 0  # in this batch
        self._closure_terms: list[Tensor] = []  # the values that a closure has yet to return
        self._backward = trainer.strategy.backward
        self._stand_in("backward", self._shaped_backward)
        self._step_hooks = (
            OptimizerHook(self._before_step, before=True, passes_call=True),
            OptimizerHook(self._after_step, passes_call=True),
        )

    def use_optimizers(self, core: ShaperCore, indices: Sequence[int]) -> None:
        """Before each batch, since a callback may have replaced them."""
        every, client = self._trainer.optimizers, self._clients.setdefault(core, _Client([], []))
        client.chosen = [every[i] for i in indices]
        client.others = [other for i, other in enumerate(every) if i not in indices]
        client.has_stepped = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for core in self._open:
            core.reader.listen()
        self._is_running, self._passes, self._closure_terms = True, 0, []
        try:
            return self._step(*args, **kwargs)
        finally:
            self._is_running = False

    def end_batch(self, core: ShaperCore) -> dict[str, Tensor]:
        """The last scalars that no logger has had, since an optimiser may rest in some batches."""
        del self._open[core]
        core.reader.discard()
        client = self._clients[core]
        scalars = client.unlogged
        if internals.step_logs(self._trainer):
            client.unlogged = {}
        return scalars

    def end_training(self, core: ShaperCore) -> None:
        """Weights that are updated with no optimiser give no earlier sign of a lost term."""
        if core in self._clients:
            core.warn_if_it_had_no_loss(_NO_LOSS)

    def remove(self) -> None:
        super().remove()
        for hook in self._step_hooks:
            hook.remove()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _shaped_backward(self, loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._is_running:
            return self._backward(loss, optimizer, *args, **kwargs)
        trainer, graph, passes = self._trainer, set(nodes_behind([loss.grad_fn])), {}
        progress, has_scaler = internals.progress_of(trainer), internals.skips_overflow(trainer)
        for core, (place, _, batches) in self._open.items():
            client, place = self._clients[core], (*place, *[self._passes] * bool(self._passes))
            batches.after_step()
            with choosing_calls(functools.partial(client.choose, graph)):
                first = client.first_in_step
                passes[core] = core.after_forward(place, progress, has_scaler, loss, first)
        if terms := [term for done in passes.values() for term in done.losses]:
            if (gradient := args[0] if args else kwargs.pop("gradient", None)) is not None:
                loss, args = (loss * gradient.detach()).sum(), (None, *args[1:])
            self._closure_terms += [as_loss(term.detach(), loss) for term in terms]
            loss = self._with_terms(loss, terms)
        result = self._backward(loss, optimizer, *args, **kwargs)
        for core, done in passes.items():
            self._after_pass(core, done)
        return result

    def _after_pass(self, core: ShaperCore, done: Pass) -> None:
        client = self._clients[core]
        core.after_backward(done, self._loss_scale)
        core.reader.listen()
        client.has_stepped = False
        if not done.measurements:
            return
        if client.is_in_step:  # A line search runs on at weights that it may not keep.
            done = client.first_in_step = client.first_in_step or done
        else:
            self._passes += 1
        client.unlearnt = done
        # Of several optimisers, only the step shows which one a pass was for.
        if not client.others and not client.is_in_step:
            self._learn(core)

    def _learn(self, core: ShaperCore) -> None:
        client, will_log = self._clients[core], internals.step_logs(self._trainer)
        client.unlogged, client.unlearnt = core.end_batch(client.unlearnt, will_log=will_log), None

    def _stepping(self, optimizer: Optimizer) -> list[tuple[ShaperCore, _Client]]:
        """Also between batches, since a module may leave the step to a later hook."""
        clients = self._clients.items()
        return [(core, client) for core, client in clients if client.trains_with(optimizer)]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        for _, client in (stepping := self._stepping(optimizer)):
            client.is_in_step = True
        if stepping and callable(closure := kwargs.get("closure")):
            kwargs = kwargs | {"closure": self._returning_terms(closure)}
        elif stepping and len(args) > 1 and callable(args[1]):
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
    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        for core, client in self._stepping(optimizer):
            client.is_in_step, client.first_in_step = False, None
            if client.has_stepped:
                continue
            client.has_stepped = True
            core.check_has_had_a_loss(_NO_LOSS)
            had_terms = core.warn_of_missed_modules(
                _NOT_IN_A_LOSS + _OF_SEVERAL * bool(client.others)
            )
            if client.unlearnt is not None or not had_terms:
                self._learn(core)
