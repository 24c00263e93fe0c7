"""One call of `fit`, `validate` or `test` under a monitor: whose batch it is, and what is due."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import pytorch_lightning as pl
from torch import Tensor

from lightning_fk._diagnosis.signs import Loss
from lightning_fk._features.capture import Step
from lightning_fk._features.choice import Stage
from lightning_fk._features.repeats import find_repeats
from lightning_fk._lightning import internals
from lightning_fk._lightning.batches import FetchedBatches
from lightning_fk._lightning.host import LightningHost
from lightning_fk._lightning.outputs import TrainerOutputs
from lightning_fk._tracking.memory import Memory
from lightning_fk._tracking.options import TrackingOptions
from lightning_fk._tracking.run import TrackedRun
from lightning_fk._tracking.schedule import Length


class MonitorRun:
    """Tells a TrackedRun what the Trainer does. A step's scope spans the two hooks of its batch."""

    def __init__(
        self, owner: str, trainer: pl.Trainer, options: TrackingOptions, memory: Memory
    ) -> None:
        if trainer.state.fn != "fit":
            options = replace(options, alerts=False)
        if trainer.testing:
            options = options.without_probe()
        self.outputs, self._host = TrainerOutputs(trainer, options, memory), LightningHost(trainer)
        self._run = TrackedRun(owner, self._host, options, memory, self.outputs)
        self._batches = FetchedBatches(trainer, memory.warn)
        self._trainer, self._options = trainer, options
        self._warn = memory.warn.only_if(trainer.is_global_zero)
        self._in_step = partial(internals.in_step, trainer.lightning_module)
        self._scope = ExitStack()
        self._step: Step | None = None  # while its batch runs
        self._first_batch: int | None = None  # of this epoch; above 0 after a resume
        self._is_partial = False  # whether the training rows began within an epoch or interval
        self._evaluation_has_begun = self._has_linear_probes = False

    def start_training(self, earlier_log: str | None) -> None:
        """`earlier_log` is the TensorBoard folder of the run whose checkpoint was loaded."""
        trainer, updates = self._trainer, self._trainer.global_step
        step = internals.users_step(trainer) or internals.logging_step(trainer)
        self.outputs.begin_training(step, earlier_log if updates else None)
        self._is_partial = updates % (self._options.every_n_steps or 1) > 0
        self._run.begin(
            updates, internals.train_loaders(trainer), Length(*internals.length_of(trainer))
        )

    def start_train_batch(self, batch: Any, batch_idx: int) -> None:
        self._note_train_batch(batch_idx)
        self._open_step("train", self._batches.before_step(batch, Stage.TRAINING))

    def before_backward(self, loss: Tensor) -> None:
        """LBFGS runs the same rows again in its later closures, and so may a compiled backward."""
        if self._step is not None:
            self._step.note_loss(loss)
            self._step.pause()

    def after_manual_backward(self) -> None:
        """Count calls again, or if this was in an optimiser's closure, once that has ended."""
        if (step := self._step) is None:
            return
        if not internals.in_manual_optimizer_step(self._trainer):
            step.resume()
            return
        for optimizer in self._trainer.optimizers:
            self._scope.enter_context(optimizer.register_step_post_hook(lambda *_: step.resume()))

    def end_train_batch(self, batch_idx: int, output: Any) -> None:
        if self._step is None:  # Lightning skips a batch that is None, but for this hook.
            self._note_train_batch(batch_idx)
            return
        trainer, run = self._trainer, self._run
        loaders = internals.train_loaders(trainer)
        # A resumed loader starts again from its first batch, unless it has saved its own place.
        has_place = any(hasattr(loader, "load_state_dict") for loader in loaders)
        repeats = find_repeats(loaders, batch_idx - (0 if has_place else self._first_batch or 0))
        place, loss = (
            (trainer.current_epoch, batch_idx),
            Loss(output, trainer.accumulate_grad_batches),
        )
        with self._scope:
            run.count(
                self._ending_step(), "train", place, repeats, internals.logging_step(trainer), loss
            )
        may_follow = internals.validation_may_follow(trainer)
        if not run.after_update(trainer.global_step, validation_may_follow=may_follow):
            return
        self._report_training_rows()
        # If validation follows, the probe waits for it and gains a holdout, unless a checkpoint
        # of this step is to be ranked by it.
        if run.is_due("probe") and (
            internals.ranks_steps_by(trainer, f"{self._options.name}_probe/")
            or not internals.validation_follows(trainer)
        ):
            self._report("probe")

    def end_train_epoch(self) -> None:
        # A module skips the rest of an epoch by ending a batch at its start.
        was_cut_short = self._step is not None or internals.epoch_was_cut_short(self._trainer)
        self._drop_step()
        if self._first_batch is None:
            # A loader with no length shows only now that it is empty, while the other ranks are
            # at their first batch.
            internals.compare_emptiness(self._trainer, "training", is_empty=True)
        self._first_batch = None
        self._is_partial |= was_cut_short and self._run.is_due("train")
        self._run.end_epoch()
        self._report_what_is_due()

    def flush(self) -> None:
        if self.outputs.has_waiting_reports:
            self._run.write_together(self.outputs.flush)

    def end_training(self) -> None:
        self.flush()
        self._run.end_epoch(is_last=True)
        self._report_what_is_due()

    def start_evaluation_batch(self, batch: Any, dataloader_idx: int) -> None:
        # Only by now have all hooks that may swap averaged weights in had their turn.
        self._fit_linear_probes()
        batch = self._batches.before_step(batch, Stage.EVALUATION)
        self._open_step(self._source(dataloader_idx), batch)

    def end_evaluation_batch(self, batch_idx: int, dataloader_idx: int, output: Any) -> None:
        trainer, has_begun = self._trainer, self._evaluation_has_begun
        self._evaluation_has_begun, source = True, self._source(dataloader_idx)
        with self._scope:
            if trainer.sanity_checking:
                self._run.rehearse(self._ending_step(), source, is_first=batch_idx == 0)
                return
            repeats = find_repeats(internals.evaluation_loaders(trainer)[dataloader_idx], batch_idx)
            place = dataloader_idx, batch_idx
            self._run.count(self._ending_step(), source, place, repeats, loss=Loss(output))
        skipped = internals.evaluation_batches_begun(trainer) - 1
        if skipped and not has_begun:
            self._warn(
                f"This validation pass was resumed after {skipped} batches, so its report covers "
                "only a part of the rows, as `num_samples` shows. The next pass is whole again."
            )

    def end_evaluation(self) -> None:
        self._drop_step()
        self._fit_linear_probes()  # A rank with no batches joins the others only here.
        trainer, has_begun = self._trainer, self._evaluation_has_begun
        self._evaluation_has_begun = self._has_linear_probes = False
        if not has_begun:
            self._host.stand_in_for_evaluation()
        if trainer.sanity_checking:
            return
        for index in range(len(internals.evaluation_loaders(trainer))):
            loss = internals.logged_loss(trainer, index) if trainer.state.fn == "fit" else None
            self._run.report(self._source(index), internals.logging_step(trainer), loss=loss)
        is_alone = trainer.state.fn == "validate" and self._options.probe is not None
        if is_alone or self._run.is_due("probe"):
            self._report("probe")

    def end(self, *, with_verdict: bool) -> None:
        self._drop_step()
        self._run.end(with_verdict=with_verdict)

    def _note_train_batch(self, batch_idx: int) -> None:
        if self._first_batch is None:
            self._first_batch = batch_idx
            self._is_partial |= batch_idx > 0 and self._options.every_n_steps is None
            internals.compare_emptiness(self._trainer, "training", is_empty=False)

    def _open_step(self, source: str, batch: Any) -> None:
        self._drop_step()
        is_rehearsal = self._trainer.sanity_checking
        step = self._run.step(source, batch, self._in_step, is_rehearsal=is_rehearsal)
        self._step = self._scope.enter_context(step)

    def _ending_step(self) -> Step:
        """The step that has just run, with any batch that it has fetched itself."""
        step, self._step = self._step, None
        assert step is not None
        self._batches.after_step(step)
        return step

    def _drop_step(self) -> None:
        """End the scope of a batch that got no hook after its start."""
        self._step = None
        self._scope.close()

    def _fit_linear_probes(self) -> None:
        if self._trainer.validating and not self._has_linear_probes:
            self._has_linear_probes = True
            self._run.begin_validation()

    def _report_what_is_due(self) -> None:
        if self._run.is_due("train"):
            self._report_training_rows()
        if self._run.is_due("probe"):
            self._report("probe")

    def _report_training_rows(self) -> None:
        is_partial, self._is_partial = self._is_partial, False
        self._run.report("train", internals.logging_step(self._trainer), is_partial=is_partial)

    def _report(self, source: str) -> None:
        self._run.report(source, internals.logging_step(self._trainer))

    def _source(self, dataloader_idx: int) -> str:
        stage = "test" if self._trainer.testing else "val"
        return f"{stage}/dataloader_{dataloader_idx}" if dataloader_idx else stage
