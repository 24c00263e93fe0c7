"""One call of `fit`, `validate` or `test` under a monitor: whose batch it is, and what is due."""

from dataclasses import replace
from typing import Any

import pytorch_lightning as pl
from torch.utils.hooks import RemovableHandle

from lightning_fk._capture.choice import Stage
from lightning_fk._capture.repeats import find_repeats
from lightning_fk._lightning import internals
from lightning_fk._lightning.batches import StepBatches
from lightning_fk._lightning.sink import TrainerSink
from lightning_fk._tracking.core import TrackerCore
from lightning_fk._tracking.memory import Memory
from lightning_fk._tracking.options import TrackingOptions
from lightning_fk._tracking.schedule import Schedule


class MonitorRun:
    def __init__(
        self, owner: str, trainer: pl.Trainer, options: TrackingOptions, memory: Memory
    ) -> None:
        if trainer.state.fn != "fit":
            options = replace(options, alerts=False)
        if trainer.testing:
            options = options.without_probe()
        model, self.sink = trainer.lightning_module, TrainerSink(trainer, options, memory)
        self._host = internals.LightningHost(trainer)
        self.core = TrackerCore(owner, self._host, options, memory, [self.sink])
        self._batches = StepBatches(trainer, self.core.reader, memory.warn)
        self._schedule = Schedule(
            self.core, options.every_n_steps, lambda: internals.logging_step(trainer)
        )
        self._trainer, self._options = trainer, options
        self._warn = memory.warn.only_if(trainer.is_global_zero)
        self._in_step = lambda: internals.in_step(model)
        self._first_batch: int | None = None  # of this epoch; above 0 after a resume
        self._batch_is_open = self._evaluation_has_begun = False
        self._step_hooks: list[RemovableHandle] = []

    def start_training(self, earlier_log: str | None) -> None:
        """`earlier_log` is the TensorBoard folder of the run whose checkpoint was loaded."""
        trainer = self._trainer
        step = internals.users_step(trainer) or internals.logging_step(trainer)
        self.core.note_start(step, earlier_log if trainer.global_step else None)
        self.core.probe.start_training(trainer.global_step, internals.train_loaders(trainer))

    def start_train_batch(self, batch: Any, batch_idx: int) -> None:
        if self._first_batch is None:
            self._first_batch = batch_idx
            internals.compare_emptiness(self._trainer, "training", is_empty=False)
        self._schedule.start_batch(batch_idx, self._trainer.global_step)
        self._batch_is_open = True
        self._batches.before_step(batch, Stage.TRAINING)
        self._listen()

    def listen_after_manual_backward(self) -> None:
        """At once, or if this was in an optimiser's closure, once that has stopped repeating."""
        if internals.in_manual_optimizer_step(self._trainer):
            optimizers = self._trainer.optimizers
            self._step_hooks += [o.register_step_post_hook(self._listen) for o in optimizers]
        else:
            self._listen()

    def end_train_batch(self, batch_idx: int) -> None:
        trainer, core, schedule = self._trainer, self.core, self._schedule
        self._batch_is_open = False
        while self._step_hooks:
            self._step_hooks.pop().remove()
        loaders = internals.train_loaders(trainer)
        # A resumed loader starts again from its first batch, unless it has saved its own place.
        has_place = any(hasattr(loader, "load_state_dict") for loader in loaders)
        repeats = find_repeats(loaders, batch_idx - (0 if has_place else self._first_batch or 0))
        self._batches.after_step()
        core.add("train", (trainer.current_epoch, batch_idx), repeats)
        # Averaged weights can be swapped in at any hook from here on.
        if internals.validation_may_follow(trainer):
            core.trained_weights.note()
        else:
            core.trained_weights.forget()
        core.probe.end_step()

        has_reported = schedule.end_batch(trainer.global_step) is not None
        if has_reported and self._options.probe is not None:
            # If validation follows, the probe waits for it and gains a holdout, unless a
            # checkpoint of this step is to be ranked by it.
            is_awaited = internals.ranks_steps_by(trainer, f"{self._options.name}_probe/")
            if is_awaited or not internals.validation_follows(trainer):
                schedule.report_probe()

    def end_train_epoch(self) -> None:
        self.core.reader.discard()  # A batch that ends the epoch may get no hook after it.
        if self._first_batch is None:
            # A loader with no length shows only now that it is empty, while the other ranks are
            # at their first batch.
            internals.compare_emptiness(self._trainer, "training", is_empty=True)
        self._first_batch = None
        # A module skips the rest of an epoch by ending a batch at its start.
        was_cut_short = self._batch_is_open or internals.epoch_was_cut_short(self._trainer)
        self._schedule.end_epoch(was_cut_short=was_cut_short)
        if self._schedule.probe_is_due:
            self._schedule.report_probe()

    def start_evaluation_batch(self, batch: Any) -> None:
        # Only by now have all hooks that may swap averaged weights in had their turn.
        if self._trainer.validating:
            self.core.start_validation()
        self._batches.before_step(batch, Stage.EVALUATION)
        self._listen()

    def end_evaluation_batch(self, batch_idx: int, dataloader_idx: int) -> None:
        self._batches.after_step()
        trainer, has_begun = self._trainer, self._evaluation_has_begun
        self._evaluation_has_begun = True
        if trainer.sanity_checking:
            self.core.add_before_training(self._source(dataloader_idx), is_first=batch_idx == 0)
            return
        repeats = find_repeats(internals.evaluation_loaders(trainer)[dataloader_idx], batch_idx)
        self.core.add(self._source(dataloader_idx), (dataloader_idx, batch_idx), repeats)
        skipped = internals.evaluation_batches_begun(trainer) - 1
        if skipped and not has_begun:
            self._warn(
                f"This validation pass was resumed after {skipped} batches, so its report covers "
                "only a part of the rows, as `num_samples` shows. The next pass is whole again."
            )

    def end_evaluation(self) -> None:
        self.core.reader.discard()
        trainer, has_begun = self._trainer, self._evaluation_has_begun
        self._evaluation_has_begun = False
        if trainer.validating:
            self.core.start_validation()  # A rank with no batches joins the others only here.
        if not has_begun:
            self._host.stand_in_for_evaluation()
        if trainer.sanity_checking:
            return
        for index in range(len(internals.evaluation_loaders(trainer))):
            self.core.report(self._source(index), internals.logging_step(trainer))
        self.core.end_validation()
        if self._schedule.probe_is_due or trainer.state.fn == "validate":
            self._schedule.report_probe()

    def _listen(self, *_: object) -> None:
        self.core.reader.listen(self._in_step)

    def _source(self, dataloader_idx: int) -> str:
        stage = "test" if self._trainer.testing else "val"
        return f"{stage}/dataloader_{dataloader_idx}" if dataloader_idx else stage
