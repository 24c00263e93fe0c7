"""What the regularizer and the controller share: when to add a term, and what to log of it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import pytorch_lightning as pl
from pytorch_lightning.utilities import rank_zero_info
from torch import Tensor, nn

from lightning_fk._callbacks import internals
from lightning_fk._callbacks.arguments import check_row_options, checked_layers
from lightning_fk._callbacks.shaped_step import ShapedStep
from lightning_fk._callbacks.site import GradientNorms, Reading, Site, gradient_norms
from lightning_fk._capture.features import may_be_channels_first
from lightning_fk._capture.heads import guess_head, named_head
from lightning_fk._capture.modules import named_layers
from lightning_fk._capture.rows import MaskFunction, RowPicker
from lightning_fk._messages import Warner

# A module may be skipped in some steps, as in multi-task training, but not in this many.
_BATCHES_TO_FIRST_RUN = 100


class Push(NamedTuple):
    """What a callback adds to the loss for one module in one step."""

    reading: Reading
    term: Tensor
    value: float
    weight: float
    # A penalty on the head can silence the network through either factor.
    squared_head_norm: float = 1.0
    # Called after a batch that did not overflow.
    learn: Callable[[GradientNorms], None] | None = None


@dataclass
class ShapingRun:
    """All that lasts for one call of `fit`."""

    trainer: pl.Trainer
    step: ShapedStep
    sites: list[Site]
    picker: RowPicker
    head: nn.Module | None
    prefix: str
    batches: int = 0
    # Of the batch's first closure: LBFGS runs more, at weights that it may not keep.
    pushes: list[Push] = field(default_factory=list)
    is_first_closure: bool = True


class Shaper(internals.Callback, ABC):
    """A callback that adds a function of some modules' features to the loss."""

    def __init__(
        self,
        label: str,
        head: str | Literal[False] | None,
        layers: Sequence[str],
        centered: bool,
        mask: MaskFunction | Literal[False] | None,
        max_rows: int | None,
        max_width: int | None,
        name: str,
    ) -> None:
        self._layers = checked_layers(head, layers)
        check_row_options(mask, max_rows, max_width)
        if head and self._layers:
            raise ValueError(
                f"{type(self).__name__} acts on the input of `head` or on the outputs of `layers`, "
                "but got both. Leave one out, or use two callbacks."
            )
        self._label = label
        self._head = head or None
        self._centered = centered
        self._mask, self._max_rows, self._max_width = mask, max_rows, max_width
        self._name = name
        self._warn = Warner()
        self._run: ShapingRun | None = None

    @abstractmethod
    def _push(self, run: ShapingRun, reading: Reading) -> Push:
        """The term for one module, whose batch has at least one row and is finite."""

    @abstractmethod
    def _value_and_weight(self, pushes: list[Push]) -> tuple[float, float]:
        """What to log for all modules together."""

    @abstractmethod
    def _remedy_for_dead_features(self, push: Push) -> str: ...

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        internals.check_strategy(trainer)
        if not pl_module.automatic_optimization:
            raise ValueError(
                f"{self} cannot add to the loss under manual optimization, where `training_step` "
                "runs backward itself. Add a function from `lightning_fk.penalties` to your loss."
            )

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._current_run(trainer)

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        run = self._current_run(trainer)
        run.pushes, run.is_first_closure = [], True
        run.picker.look_at(batch, (trainer.global_rank, trainer.current_epoch, batch_idx))
        run.step.terms[self] = self._terms

    def on_after_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        run = self._current_run(trainer)
        for site in run.sites:
            site.check_after_backward()
        if run.is_first_closure:
            run.is_first_closure = False
            for push in run.pushes:
                push.reading.note_backward(run.step.loss_scale)

    def on_train_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
    ) -> None:
        run = self._current_run(trainer)
        run.step.end_batch()
        pushes, run.pushes = run.pushes, []
        if pushes:
            self._conclude(run, pushes)
        run.batches += 1
        if run.batches == _BATCHES_TO_FIRST_RUN:
            self._check_have_run(run)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        run = self._current_run(trainer)
        if 0 < run.batches < _BATCHES_TO_FIRST_RUN:
            self._check_have_run(run)

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._end_run()

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        self._end_run()

    def __getstate__(self) -> dict[str, Any]:
        return internals.own_attributes(self) | {"_run": None}

    def _terms(self) -> list[Tensor]:
        run = self._run
        assert run is not None
        pushes = []
        for site in run.sites:
            reading = site.read(run.picker, self._max_width, self._centered)
            if reading.batch.has_overflowed:
                return self._give_up_batch(run, reading)
            if reading.batch.count:
                pushes.append(self._push(run, reading))
                if not math.isfinite(pushes[-1].value):
                    return self._give_up_batch(run, reading)
        if run.is_first_closure:
            run.pushes = pushes
            for push in pushes:
                push.reading.listen_to_backward()
        return [push.term for push in pushes]

    def _give_up_batch(self, run: ShapingRun, reading: Reading) -> list[Tensor]:
        if internals.skips_overflow(run.trainer):
            return [reading.batch.not_a_number()]
        # With no GradScaler to skip the step, a NaN of ours would reach the weights.
        reading.site.warn(
            f"{self} left out a batch, since the features of {reading.site.name!r} or their "
            "penalty held NaN or inf. Look for bad inputs, overflow or a diverging run."
        )
        return []

    def _conclude(self, run: ShapingRun, pushes: list[Push]) -> None:
        """Learn from the batch and log it."""
        norms = gradient_norms([push.reading for push in pushes])
        value, weight = self._value_and_weight(pushes)
        scalars = {"value": value, "weight": weight}
        if all(math.isfinite(norm.own + norm.task) for norm in norms):
            if ratios := [norm.own / norm.task for norm in norms if norm.task]:
                scalars["grad_ratio"] = max(ratios)
            for push, norm in zip(pushes, norms, strict=True):
                if push.learn is not None:
                    push.learn(norm)
        for push in pushes:
            site = push.reading.site
            if site.has_died(push.reading.batch, push.squared_head_norm):
                site.warn(
                    f"The features of {site.name!r} have died under {self}: what they pass on "
                    f"no longer varies with the input. {self._remedy_for_dead_features(push)}",
                    topic=f"{site.name} died",
                )
        internals.log_step_scalars(
            run.trainer,
            {f"{run.prefix}/{name}": scalar for name, scalar in scalars.items()},
            self._warn,
        )

    def _check_have_run(self, run: ShapingRun) -> None:
        for site in run.sites:
            site.check_has_run()

    def _current_run(self, trainer: pl.Trainer) -> ShapingRun:
        """Start the run at whichever hook comes first. In `setup` the model may not exist yet."""
        if self._run is not None:
            return self._run
        model, head = trainer.lightning_module, None
        if self._layers:
            modules = named_layers(model, self._layers)
        else:
            name = self._head or guess_head(model, trainer.strategy.root_device)
            head = named_head(model, name)
            modules = {name: head}
            advice = "" if self._head else " Pass `head=` or `layers=` to choose other features."
            rank_zero_info(f"{self}: the head is {name!r}, {head}.{advice}")

        warn = self._warn.only_if(trainer.is_global_zero)
        picker = RowPicker(model, self._mask, self._max_rows, warn)
        step = ShapedStep.of(trainer)
        sites = [
            Site(
                trainer,
                name,
                step.tap(name, module, reads_input=module is head),
                owner=str(self),
                warn=warn,
                is_unclear=may_be_channels_first(module, model),
            )
            for name, module in modules.items()
        ]
        prefix = step.claim_prefix(f"{self._name}_shaping/{self._label}")
        self._run = ShapingRun(trainer, step, sites, picker, head, prefix)
        return self._run

    def _end_run(self) -> None:
        if self._run is not None:
            self._run.step.remove()
            self._run = None
