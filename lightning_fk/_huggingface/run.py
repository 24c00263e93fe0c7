"""One call of `train` or `evaluate` under the callback: whose batch it is, and what is due."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from transformers import Trainer

from lightning_fk._capture.choice import Stage
from lightning_fk._capture.wrappers import host_of
from lightning_fk._huggingface import internals
from lightning_fk._huggingface.inputs import StepReader
from lightning_fk._tracking.core import TrackerCore, is_validation
from lightning_fk._tracking.memory import Memory
from lightning_fk._tracking.options import TrackingOptions
from lightning_fk._tracking.report import Report, Scalars, Sink
from lightning_fk._tracking.scalars import ScalarSink
from lightning_fk._tracking.schedule import Schedule
from lightning_fk._tracking.sinks import standard_sinks


class _Gaps(Sink):
    def __init__(self) -> None:
        self.prefixes: set[str] = set()  # of the sources whose last report had one

    def write(self, report: Report) -> None:
        (self.prefixes.add if report.has_gap else self.prefixes.discard)(f"{report.prefix}/")


class CallbackRun:
    def __init__(
        self,
        trainer: Trainer,
        options: TrackingOptions,
        memory: Memory,
        writers: internals.SharedWriter,
        *,
        is_training: bool,
    ) -> None:
        internals.check_parallelism(trainer)
        options = options if is_training else replace(options, alerts=False)
        self.host = host_of(trainer.model, None if trainer.args.world_size > 1 else False)
        self.host.is_compiled |= trainer.args.torch_compile
        memory.turn_to(self.host.model, trains=is_training)
        will_evaluate = not is_training or trainer.args.eval_strategy != "no"
        others = standard_sinks(writers, options, memory, will_evaluate=will_evaluate)
        self.gaps = _Gaps()
        sinks = ScalarSink(writers, memory.warn), *others, self.gaps
        self.core = TrackerCore("FeatureKernelCallback", self.host, options, memory, sinks)
        self.is_training, self._trainer, self._writers = is_training, trainer, writers
        self._steps = StepReader(self.host.model, self.core.reader)
        self._schedule = Schedule(
            self.core, options.every_n_steps, lambda: trainer.state.global_step
        )
        self._train_loader: Any = None  # of this epoch
        self._epoch = self._train_batches = self._evaluation_batches = 0
        self._evaluation: tuple[str, Any] | None = None  # its source and its loader
        self._values: Scalars = {}  # the latest of the training rows and the probe

    def start_training(self, earlier_log: str | None) -> None:
        step = self._trainer.state.global_step
        # The reports of a checkpoint's own step came before it was saved.
        self.core.note_start(step + bool(step), earlier_log)
        self.core.probe.start_training(step, [internals.unsharded_train_loader(self._trainer)])

    def train_step(self, step: Callable[[], Any], inputs: Any) -> Any:
        trainer = self._trainer
        epoch, into_epoch = divmod(trainer.state.epoch or 0.0, 1)
        if self._train_loader is None:
            self._train_loader = internals.train_loader(trainer)
            self._epoch, self._train_batches = int(epoch), 0
        self._schedule.start_batch(int(into_epoch > 0), trainer.state.global_step)
        with self._steps.reading(inputs, Stage.TRAINING):
            loss = step()
            # All batches of an optimiser step are fetched before the first of them runs.
            may_be_last = trainer.accelerator.sync_gradients
            repeats = internals.repeats_of(self._train_loader) if may_be_last else None
            self.core.add("train", (self._epoch, self._train_batches), repeats)
        self._train_batches += 1
        return loss

    def end_step(self, *, evaluation_follows: bool) -> None:
        self.core.trained_weights.note()
        self.core.probe.end_step()
        if (values := self._schedule.end_batch(self._trainer.state.global_step)) is not None:
            self._values |= values
            self._report_probe(waits=evaluation_follows)

    def end_epoch(self, *, evaluation_follows: bool) -> None:
        loader, self._train_loader = self._train_loader, None
        is_stopping = self._trainer.control.should_training_stop
        was_cut_short = is_stopping and not internals.has_ended(loader)
        self._values |= self._schedule.end_epoch(was_cut_short=was_cut_short)
        self._report_probe(waits=evaluation_follows)

    def evaluation(
        self, loop: Callable[[], Any], source: str, loader: Any, is_last: bool
    ) -> tuple[Any, Scalars]:
        """Run the `loop` over one data set, and return its output and our values."""
        if is_validation(source):
            self.core.start_validation()
        self._evaluation, self._evaluation_batches = (source, loader), 0
        try:
            output = loop()
        finally:
            self._evaluation = None
        values = self.core.report(source, self._trainer.state.global_step)
        if is_last:
            self.core.end_validation()
            # With no training before it, an evaluation has the probe all the same.
            self._schedule.probe_is_due |= not self._train_batches
            self._report_probe(waits=not is_validation(source))
        return output, self._values | values

    def prediction_step(self, step: Callable[[], Any], inputs: Any) -> Any:
        if self._evaluation is None:
            return step()
        source, loader = self._evaluation
        with self._steps.reading(inputs, Stage.EVALUATION):
            output = step()
            self.core.add(source, (0, self._evaluation_batches), internals.repeats_of(loader))
        self._evaluation_batches += 1
        return output

    def close(self) -> None:
        self._steps.remove()
        self.core.close()
        self._writers.release()

    def _report_probe(self, *, waits: bool) -> None:
        """If an evaluation follows, the probe waits for it and gains a holdout."""
        if self._schedule.probe_is_due and not waits:
            self._values |= self._schedule.report_probe()
