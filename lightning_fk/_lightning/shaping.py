"""What the regularizer and the controller share: the hooks that drive a ShaperCore."""

from __future__ import annotations

from typing import Any, NamedTuple

import pytorch_lightning as pl

from lightning_fk._lightning import internals
from lightning_fk._lightning.base import Callback
from lightning_fk._lightning.batches import StepBatches
from lightning_fk._lightning.shaped_step import ShapedStep
from lightning_fk._shaping.core import ShaperCore, shaping_options
from lightning_fk._shaping.rule import Rule


class _Run(NamedTuple):
    core: ShaperCore
    step: ShapedStep
    prefix: str
    batches: StepBatches


class ShapingCallback(Callback):
    """A callback that adds a function of some modules' features to the loss."""

    _rule: Rule

    def _configure(self, arguments: dict[str, Any]) -> None:
        """A subclass makes its `_rule` first."""
        super()._configure(arguments)
        self._options = shaping_options(self._rule, self._arguments)
        self._run: _Run | None = None

    def __repr__(self) -> str:
        return repr(self._rule)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        internals.check_strategy(trainer)
        self._warn.said.clear()  # They were about another run.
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
        core, step, _, batches = self._current_run(trainer)
        step.start_batch(core, batches, batch, batch_idx)

    def on_after_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        core, step, *_ = self._current_run(trainer)
        step.after_backward(core)

    def on_train_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
    ) -> None:
        core, step, prefix, _ = self._current_run(trainer)
        if scalars := {f"{prefix}/{name}": v for name, v in step.end_batch(core).items()}:
            internals.log_step_scalars(trainer, scalars, self._warn)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        core = self._current_run(trainer).core
        core.reader.discard()  # A batch that ends the epoch may get no hook after it.
        core.end_epoch()

    def _stored(self) -> dict[str, Any]:
        return {"warned": sorted(self._warn.said), "modules": self._rule.as_data()}

    def _restore(self, stored: dict[str, Any]) -> None:
        self._warn.said.update(stored["warned"])
        self._rule.load(stored["modules"])

    def _current_run(self, trainer: pl.Trainer) -> _Run:
        """Start the run at whichever hook comes first. In `setup` the model may not exist yet."""
        if self._run is None:
            host = internals.LightningHost(trainer)
            core = ShaperCore(host, self._rule, self._options, self._warn)
            step = ShapedStep.of(trainer)
            prefix = step.claim_prefix(f"{self._arguments['name']}_shaping/{self._rule.label}")
            self._run = _Run(core, step, prefix, StepBatches(trainer, core.reader, self._warn))
        return self._run

    def _end_run(self, trainer: pl.Trainer) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.step.remove()
            run.core.reader.close()
