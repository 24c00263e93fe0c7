"""Add terms to the loss that `training_step` returns, without touching the user's module."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import pytorch_lightning as pl
import torch
from torch import Tensor

from lightning_fk._capture.choice import Stage
from lightning_fk._lightning import internals
from lightning_fk._lightning.batches import StepBatches
from lightning_fk._shaping.core import USED_UP, Pass, ShaperCore
from lightning_fk._shaping.formulas import as_loss

S = TypeVar("S", bound="ShapedStep")


class _OpenBatch(NamedTuple):
    place: tuple[int, ...]
    passes: list[Pass]  # of each closure so far
    batches: StepBatches


class ShapedStep:
    """Stands in for the strategy's `training_step`, for all shaping callbacks of a Trainer.

    Lightning then scales, accumulates and line-searches the sum like any loss; `on_before_backward`
    comes too late for that.
    """

    def __init__(self, trainer: pl.Trainer) -> None:
        self._open: dict[ShaperCore, _OpenBatch] = {}
        # The factor on the last backward pass, from GradScaler and gradient accumulation.
        self._loss_scale = torch.ones(())
        self._prefixes: Counter[str] = Counter()
        self._trainer = trainer
        self._step = trainer.strategy.training_step
        self._replaced: dict[str, tuple[object, object]] = {}  # by name, ours and what was there
        self._stand_in("training_step", self)

    @classmethod
    def of(cls: type[S], trainer: pl.Trainer) -> S:
        """The Trainer's own, which the first call installs."""
        step = vars(trainer.strategy).get("training_step")
        return step if isinstance(step, cls) else cls(trainer)

    def claim_prefix(self, prefix: str) -> str:
        """`prefix`, with a number added if another callback already logs under it."""
        self._prefixes[prefix] += 1
        return prefix if self._prefixes[prefix] == 1 else f"{prefix}_{self._prefixes[prefix]}"

    def start_batch(
        self, core: ShaperCore, batches: StepBatches, batch: Any, batch_idx: int
    ) -> None:
        batches.before_step(batch, Stage.TRAINING)
        self._open[core] = _OpenBatch((self._trainer.current_epoch, batch_idx), [], batches)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for core in self._open:
            core.reader.listen()
        output = self._step(*args, **kwargs)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if not isinstance(loss, Tensor):
            return output

        trainer, additions = self._trainer, []
        progress, has_scaler = internals.progress_of(trainer), internals.skips_overflow(trainer)
        for core, (place, passes, batches) in self._open.items():
            batches.after_step()
            # Only the first closure is learnt from: LBFGS runs more, at weights it may not keep.
            passes[1:] = [core.after_forward(place, progress, has_scaler, loss, *passes[:1])]
            additions += passes[-1].losses
        if not additions:
            return output
        loss = self._with_terms(loss, additions)
        internals.LightningHost(trainer).show_to_ddp(loss)
        return {**output, "loss": loss} if isinstance(output, Mapping) else loss

    def after_backward(self, core: ShaperCore) -> None:
        if core in self._open and (passes := self._open[core].passes):
            core.after_backward(passes[-1], self._loss_scale)
            core.warn_of_missed_modules(USED_UP)

    def end_batch(self, core: ShaperCore) -> dict[str, Tensor]:
        passes = self._open.pop(core).passes
        core.reader.discard()
        will_log = internals.step_logs(self._trainer)
        return core.end_batch(passes[0] if passes else None, will_log=will_log)

    def remove(self) -> None:
        """Undo all, whichever callback asks first."""
        self._open = {}
        attributes = vars(self._trainer.strategy)
        for name, (ours, replaced) in self._replaced.items():
            if attributes.get(name) is ours:
                del attributes[name]
                if replaced is not None:
                    attributes[name] = replaced

    def _stand_in(self, name: str, method: Callable[..., Any]) -> None:
        attributes = vars(self._trainer.strategy)
        self._replaced[name] = method, attributes.get(name)
        attributes[name] = method

    def _with_terms(self, loss: Tensor, terms: list[Tensor]) -> Tensor:
        total = sum((as_loss(term, loss) for term in terms), loss)
        total.register_hook(self._note_scale)
        return total

    def _note_scale(self, gradient: Tensor) -> None:
        self._loss_scale = gradient.detach()
