"""Add terms to the loss that `training_step` returns, without touching the user's module."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import pytorch_lightning as pl
from torch import Tensor, nn

from lightning_fk._callbacks import internals
from lightning_fk._capture.gauge import Gauges
from lightning_fk._capture.live_tap import LiveTap
from lightning_fk._shaping.penalties import as_loss


class ShapedStep:
    """Stands in for the strategy's `training_step`, for all shaping callbacks of a Trainer.

    Lightning then scales, accumulates and line-searches the sum like any loss; `on_before_backward`
    comes too late for that. The callbacks share taps, so that none takes another's gradient at the
    same features for the task's.
    """

    def __init__(self, trainer: pl.Trainer) -> None:
        # What each callback adds in the current batch.
        self.terms: dict[object, Callable[[], list[Tensor]]] = {}
        # The factor on the last backward pass, from GradScaler and gradient accumulation.
        self.loss_scale: Tensor | float = 1.0
        self._prefixes: Counter[str] = Counter()
        self._trainer = trainer
        self._taps: dict[tuple[nn.Module, bool], LiveTap] = {}
        self._gauges = Gauges()
        self._step = trainer.strategy.training_step
        self._replaced = vars(trainer.strategy).get("training_step")

    @classmethod
    def of(cls, trainer: pl.Trainer) -> ShapedStep:
        """The Trainer's own, which the first call installs."""
        step = vars(trainer.strategy).get("training_step")
        if not isinstance(step, cls):
            step = vars(trainer.strategy)["training_step"] = cls(trainer)
        return step

    def tap(self, name: str, module: nn.Module, *, reads_input: bool) -> LiveTap:
        key = module, reads_input
        if key not in self._taps:
            device = self._trainer.strategy.root_device
            self._taps[key] = LiveTap(name, module, self._gauges, device, reads_input=reads_input)
        return self._taps[key]

    def claim_prefix(self, prefix: str) -> str:
        """`prefix`, with a number added if another callback already logs under it."""
        self._prefixes[prefix] += 1
        return prefix if self._prefixes[prefix] == 1 else f"{prefix}_{self._prefixes[prefix]}"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.terms:
            return self._step(*args, **kwargs)
        for tap in self._taps.values():
            tap.start()
        output = self._step(*args, **kwargs)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if not isinstance(loss, Tensor):
            return output

        for tap in self._taps.values():
            tap.take()
        additions = [as_loss(term, loss) for terms in self.terms.values() for term in terms()]
        if not additions:
            return output
        loss = sum(additions, loss)
        loss.register_hook(self._note_scale)
        internals.show_loss_to_ddp(self._trainer, loss)
        return {**output, "loss": loss} if isinstance(output, Mapping) else loss

    def end_batch(self) -> None:
        self.terms = {}
        for tap in self._taps.values():
            tap.clear()

    def remove(self) -> None:
        """Undo all, whichever callback asks first."""
        self.terms = {}
        while self._taps:
            self._taps.popitem()[1].remove()
        attributes = vars(self._trainer.strategy)
        if attributes.get("training_step") is self:
            del attributes["training_step"]
            if self._replaced is not None:
                attributes["training_step"] = self._replaced

    def _note_scale(self, gradient: Tensor) -> None:
        self.loss_scale = gradient.detach()
