"""The Shaper: the regularizer and the controller, for a loop that the user writes."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils import _pytree as pytree

from lightning_fk._arguments import check_count, check_writer, kept_arguments
from lightning_fk._features.host import host_of
from lightning_fk._features.options import HeadName, MaskOption, Pool, Transforms
from lightning_fk._messages import Warner
from lightning_fk._output.writers import flushing
from lightning_fk._ranks import ProcessGroup
from lightning_fk._shaping.formulas import as_loss
from lightning_fk._shaping.measurement import as_floats
from lightning_fk._shaping.optimizers import (
    OptimizerHooks,
    running_optimizer,
    search_for_optimizers,
)
from lightning_fk._shaping.rule import Progress, Rule
from lightning_fk._shaping.setpoint import HoldSetpoint
from lightning_fk._shaping.step import USED_UP, Pass, ShapingStep, shaping_options
from lightning_fk._shaping.weighted import Floor, WeightedPenalty
from lightning_fk._stats.rows import DEFAULT_MAX_WIDTH
from lightning_fk._stored import check_format_version

# Several forward passes may share one backward pass, but not this many.
_BATCHES_WITHOUT_BACKWARD = 20
_PENALTY_ARGUMENTS = "penalty", "weight", "grad_ratio", "warmup", "floor", "alpha"


class Shaper:
    """Gives a term to add to the loss in any loop: a penalty, or feedback towards a setpoint.

    Run the model inside `watch`, and add `loss()` to the task's loss before any scaling. Every
    rank must do both, and then run backward. The term is that of the batch of all ranks.

    The other arguments are those of `SpectralRegularizer`.

    Args:
        model: The network, with or without the wrappers of DDP, DeepSpeed, `torch.compile` and
            Fabric.
        penalty: The name of one in `lightning_fk.penalties`, or a function from the batch's second
            moment C, (d, d) in float64, to a scalar tensor.
        effective_rank: In place of a penalty, a rank to hold, as in `SpectrumController`.
        max_op_norm: In place of a penalty, a soft cap on the largest eigenvalue of C.
        max_steps: The length of training, if `warmup` is a fraction of it.
        scaler: Your GradScaler, if any, so that it skips a step whose features have overflowed.
            Without it, the term is left out of such a step.
        writer: A TensorBoard SummaryWriter, which gets `latest` in every step.
        process_group: The ranks to pool over. None takes those of DDP, or else all that there
            are, and False this process alone.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Linear(2, 3))
        >>> shaper = fk.Shaper(model, "trace", weight=2)
        >>> with shaper.watch():
        ...     loss = model(torch.tensor([[2.0, 0.0], [0.0, 1.0]], requires_grad=True)).sum()
        >>> (loss + shaper.loss()).backward()
        >>> shaper.latest["fk_shaping/trace/value"]
        1.25
        >>> shaper.close()
    """

    __module__ = "lightning_fk"

    def __init__(
        self,
        model: nn.Module,
        penalty: str | Callable[[Tensor], Tensor] | None = None,
        weight: float | None = None,
        *,
        grad_ratio: float | None = None,
        effective_rank: float | None = None,
        max_op_norm: float | None = None,
        head: HeadName = None,
        layers: Sequence[str] = (),
        centered: bool = False,
        warmup: int | float | None = None,
        floor: Floor = None,
        alpha: float | None = None,
        transform: Transforms = None,
        mask: MaskOption = None,
        pool: Pool | None = None,
        max_rows: int | None = None,
        max_width: int | None = DEFAULT_MAX_WIDTH,
        name: str = "fk",
        max_steps: int | None = None,
        scaler: Any = None,
        writer: Any = None,
        process_group: ProcessGroup = None,
    ) -> None:
        arguments = kept_arguments(locals())
        self._rule = rule = rule_of("Shaper", arguments)
        options = shaping_options(rule, arguments)
        check_writer(writer)
        if max_steps is not None:
            check_count("max_steps", max_steps, least=1)
        self._total_steps = lambda: max_steps or math.inf
        if isinstance(rule, WeightedPenalty):
            rule.warmup_progress(Progress(0, self._total_steps))  # for the error, if there is one
        self._host, self._warn = host_of(model, process_group), Warner()
        self._step = ShapingStep(self._host, rule, options, self._warn)
        self._hooks = OptimizerHooks(self._after_optimizer_step)
        self._may_have_optimizers = True
        self._writer: Any = writer if self._host.ranks.is_first else None
        self._prefix, self._scaler = f"{name}_shaping/{rule.label}", scaler
        self._latest: dict[str, Tensor] = {}
        self._optimizer_steps = self._batches = self._batches_without_backward = 0
        self._step_of_closures: int | None = None  # once a closure has run backward
        self._ddp_outputs: list[Any] = []
        # Whether the watched batch had gradients, or None if no batch awaits `loss`.
        self._has_gradients: bool | None = None
        self._is_watching = self._is_closed = False

    def __repr__(self) -> str:
        return repr(self._rule)

    @property
    def latest(self) -> Mapping[str, float]:
        """The value, weight and `grad_ratio` of the last backward pass, by their logged names."""
        return as_floats(self._latest)

    @contextmanager
    def watch(self, batch: Any = None) -> Iterator[None]:
        """Take the model's calls within the block as one batch.

        Args:
            batch: What the loader gave. The mask is looked for in it.

        Yields:
            Nothing. Run the model within the block.
        """
        self._check_is_open("watch")
        self._host.check_is_not_joined()
        if self._is_watching:
            raise RuntimeError("`watch` was called inside a `watch` block. End that first.")
        ddp, scope = self._host.wrapper, None
        self._has_gradients, self._is_watching = torch.is_grad_enabled(), True
        outputs = self._ddp_outputs = []
        try:
            with ExitStack() as stack:
                if self._has_gradients:
                    if self._batches_without_backward == _BATCHES_WITHOUT_BACKWARD:
                        self._warn_of_no_backward()
                    self._batches_without_backward += 1
                    self._hook_optimizers()
                    scope = self._step.begin(batch)
                if isinstance(ddp, DistributedDataParallel) and ddp.find_unused_parameters:
                    stack.enter_context(ddp.register_forward_hook(lambda *c: outputs.append(c[2])))
                yield
            if scope is not None and self._has_gradients:  # Otherwise backward is awaited.
                scope.unhook()
        except BaseException:
            self._has_gradients, self._ddp_outputs = None, []
            self._step.end()
            raise
        finally:
            self._is_watching = False

    def loss(self, step: int | None = None) -> Tensor:
        """The scalar term for the batch that was just watched. It is 0 under `no_grad`.

        Args:
            step: The number of optimiser steps so far, for the warm-up and the writer. By default
                each batch counts as one, so pass it if you accumulate gradients.

        Returns:
            A scalar in the dtype of the model's parameters, but in float32 at least.
        """
        self._check_is_open("loss")
        has_gradients, self._has_gradients = self._has_gradients, None
        if has_gradients is None:
            raise RuntimeError(
                "There is no batch to give a loss for. Run the model inside "
                "`with shaper.watch(batch):`, and then call `loss` once."
            )
        like = next(self._host.model.parameters(), torch.empty(0))
        total = as_loss(torch.zeros((), device=like.device, requires_grad=has_gradients), like)
        if not has_gradients:
            return total
        self._optimizer_steps = self._batches if step is None else step
        progress = Progress(self._optimizer_steps, self._total_steps)
        has_scaler = self._scaler is not None and self._scaler.is_enabled()
        done = self._step.term((0, self._batches), progress, has_scaler, loss=None)
        total = sum((as_loss(term, like) for term in done.terms), total.clone())
        self._host.scale_as_outputs(total)
        total.register_hook(partial(self._before_backward, [done], self._optimizer_steps))
        if outputs := pytree.tree_leaves(self._ddp_outputs):
            self._host.show_to_ddp(total, *(part for part in outputs if isinstance(part, Tensor)))
        self._ddp_outputs = []
        return total

    def state_dict(self) -> dict[str, Any]:
        """What to keep in a checkpoint.

        Returns:
            Plain data: the number of batches, and what has been learnt from them.
        """
        return self._rule.state() | {"batches": self._batches}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a checkpoint. Call it on every rank.

        Args:
            state_dict: What `state_dict` gave, in this release or an earlier one.
        """
        version = state_dict.get("version")
        check_format_version(f"The state for {self}", version, self._rule.format_version)
        if "batches" not in state_dict:
            raise ValueError("This is not a Shaper's state. Pass what its `state_dict` gave.")
        self._rule.load(state_dict)
        self._batches = state_dict["batches"]

    def close(self) -> None:
        """Take the hooks off the model and its optimisers."""
        if self._is_closed:
            return
        self._is_closed = True
        self._step.close()
        self._hooks.remove()
        self._step.give_deferred_warnings()
        if self._batches_without_backward and not self._batches:
            self._warn_of_no_backward()
        elif self._batches and isinstance(self._rule, WeightedPenalty):
            progress = Progress(self._optimizer_steps + 1, self._total_steps)
            self._rule.warn_of_unfinished_warmup(progress, self._warn)

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "A Shaper belongs to one live model, and cannot be copied or pickled. Save its "
            "`state_dict()`, and make a new one for a copy of the model."
        )

    def _hook_optimizers(self) -> None:
        """A Shaper is told of no optimiser, so it has to find those whose steps it must know of."""
        if self._may_have_optimizers and not self._hooks.optimizers:
            self._hooks.add(search_for_optimizers(self._host.model))
            self._may_have_optimizers = bool(self._hooks.optimizers)
        if (optimizer := running_optimizer()) is not None:
            self._hooks.add([optimizer])
            self._step.begin_closures()
        else:
            self._end_closures()  # The optimiser's step may have been interrupted.

    def _before_backward(self, waiting: list[Pass], step: int, scale: Tensor) -> None:
        """The gradient that reaches the term is the `scale` of a scaler and of accumulation."""
        if not waiting:  # It is a further pass through a graph that was retained.
            return
        done = waiting.pop()
        if done.scope is self._step.scope:
            done.scope.rehook()
        after_backward = partial(self._after_backward, done, step, scale.detach())
        # A backward pass that fails or is interrupted drops its callbacks without calling them.
        weakref.finalize(after_backward, self._step.end, done.scope)
        torch.autograd.Variable._execution_engine.queue_callback(after_backward)

    def _after_backward(self, done: Pass, step: int, scale: Tensor) -> None:
        self._batches_without_backward = 0
        self._step.finish(done, scale, self._hooks.optimizers)
        self._step.warn_of_missed_modules(USED_UP)
        self._step.end(done.scope)
        if self._step.is_in_closures:
            self._step_of_closures = step
        else:
            self._learn(step)

    def _after_optimizer_step(self, optimizer: Optimizer, *_: object) -> None:
        self._step.after_optimizer_step(optimizer)
        self._end_closures()

    def _end_closures(self) -> None:
        self._step.end_closures()
        step, self._step_of_closures = self._step_of_closures, None
        if step is not None:
            self._learn(step)

    def _learn(self, step: int) -> None:
        """End a batch, and write its values at the optimiser's `step`."""
        self._batches += 1
        if self._batches == 1:
            self._step.warn_of_idle_modules("Run the model inside `with shaper.watch(batch):`.")
        scalars = self._step.learn(will_log=self._writer is not None)
        self._latest = {f"{self._prefix}/{name}": value for name, value in scalars.items()}
        if self._writer is None:
            return
        with self._warn.instead_of_failing("Writing to TensorBoard"), flushing([self._writer]):
            for name, value in self.latest.items():
                self._writer.add_scalar(name, value, step)

    def _warn_of_no_backward(self) -> None:
        self._warn(
            f"{self} has watched batches whose term never reached backward, so it did nothing. "
            "Add it to the task's loss, as in `(loss + shaper.loss()).backward()`."
        )

    def _check_is_open(self, method: str) -> None:
        if self._is_closed:
            raise RuntimeError(f"`{method}` was called after `close`. Make a new Shaper.")
        self._host.check_ranks()


def rule_of(owner: str, arguments: dict[str, Any]) -> Rule:
    """The penalty or the setpoint that the `arguments` of the class called `owner` ask for."""
    has_setpoint = (arguments["effective_rank"], arguments["max_op_norm"]) != (None, None)
    given = [name for name in _PENALTY_ARGUMENTS if arguments[name] is not None]
    if has_setpoint and given:
        raise ValueError(
            f"A {owner} has a penalty or a setpoint, but `{given[0]}` came with a setpoint. "
            f"Leave one out, or use two {owner}s."
        )
    if not has_setpoint and arguments["penalty"] is None:
        raise ValueError(
            f"A {owner} needs a penalty, as in `penalty='isotropy'`, or a setpoint, as in "
            "`effective_rank=30`."
        )
    return (HoldSetpoint if has_setpoint else WeightedPenalty)(owner, arguments)
