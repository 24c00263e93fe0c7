"""What the regularizer and the controller share: the hooks that drive a ShaperCore."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import pytorch_lightning as pl

from lightning_fk._lightning import internals
from lightning_fk._lightning.base import Callback
from lightning_fk._lightning.batches import StepBatches
from lightning_fk._lightning.manual_step import ManualStep
from lightning_fk._lightning.shaped_step import ShapedStep
from lightning_fk._shaping.core import ShaperCore, shaping_options
from lightning_fk._shaping.rule import Rule, check_state_version, versioned_state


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
        _checked_indices(self._arguments.get("optimizer"))

    def __repr__(self) -> str:
        return repr(self._rule)

    def state_dict(self) -> dict[str, Any]:
        return versioned_state(self._rule)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._rule.adapts:
            check_state_version(f"The checkpoint's state for {self}", state_dict, "callback")
            self._rule.load(state_dict["modules"])

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        internals.check_strategy(trainer)
        self._warn.said.clear()  # They were about another run.
        # A new Trainer may train another model. A checkpoint is loaded after this hook.
        if trainer.global_step == 0:
            self._rule.load({})

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._current_run(trainer)

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        core, step, _, batches = self._current_run(trainer)
        indices = self._optimizers(len(trainer.optimizers))
        if isinstance(step, ManualStep):
            step.use_optimizers(core, indices)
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

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._run is not None and isinstance(self._run.step, ManualStep):
            self._run.step.end_training(self._run.core)

    def _stored(self) -> dict[str, Any]:
        return {"warned": sorted(self._warn.said), "modules": self._rule.as_data()}

    def _restore(self, stored: dict[str, Any]) -> None:
        self._warn.said.update(stored["warned"])
        self._rule.load(stored["modules"])

    def _optimizers(self, count: int) -> Sequence[int]:
        """The indices of those that the term is for, among `count`."""
        indices = _checked_indices(given := self._arguments.get("optimizer"))
        if count > 1 and not (indices and (self._options.head or self._options.layers)):
            raise ValueError(
                f"The model has {count} optimisers, so {self} cannot tell which network and which "
                "loss its term is for. Name the features with `layers=` or `head=`, and pass the "
                "index in `configure_optimizers` of the optimiser that trains them, as in "
                "`optimizer=0`."
            )
        if max(indices, default=0) >= count:
            raise ValueError(
                f"{self} got `optimizer={given!r}`, but `configure_optimizers` gave {count}, which "
                "are counted from 0."
            )
        return indices or [0]

    def _key_of(self, **settings: object) -> str:
        """A `state_key`. The state stays valid if a resumed run pushes harder or elsewhere."""
        options, name = self._options, self._arguments["name"]
        place = {"layers": options.layers, "head": options.head or None}
        return self._generate_state_key(
            name=name, **settings, **place, centered=self._rule.centered
        )

    def _current_run(self, trainer: pl.Trainer) -> _Run:
        """Start the run at whichever hook comes first. In `setup` the model may not exist yet."""
        if self._run is None:
            host = internals.LightningHost(trainer)
            core = ShaperCore(host, self._rule, self._options, self._warn)
            is_automatic = trainer.lightning_module.automatic_optimization
            step = (ShapedStep if is_automatic else ManualStep).of(trainer)
            prefix = step.claim_prefix(f"{self._arguments['name']}_shaping/{self._rule.label}")
            self._run = _Run(core, step, prefix, StepBatches(trainer, core.reader, self._warn))
        return self._run

    def _end_run(self, trainer: pl.Trainer) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.step.remove()
            run.core.close()


def _checked_indices(optimizer: Any) -> Sequence[int]:
    indices = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    if optimizer is None:
        return []
    if not indices or not all(isinstance(i, Integral) and int(i) >= 0 for i in indices):
        raise ValueError(
            "`optimizer` must be an optimiser's index in `configure_optimizers`, counted from 0, "
            f"or a list of them, but got {optimizer!r}."
        )
    return indices
