"""One call of `train` or `evaluate` under the callback: whose batch it is, and what is due."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

from transformers import Trainer

from lightning_fk._diagnosis.signs import Loss
from lightning_fk._features.repeats import Repeats
from lightning_fk._huggingface import internals
from lightning_fk._huggingface.inputs import ModelInputs
from lightning_fk._output.curves import Scalars, is_validation
from lightning_fk._output.outputs import Outputs
from lightning_fk._tracking.memory import Memory
from lightning_fk._tracking.options import TrackingOptions
from lightning_fk._tracking.run import TrackedRun
from lightning_fk._tracking.schedule import Length


class CallbackOutputs(Outputs):
    """Also gives the numbers to the Trainer's other loggers. The rest is as for `Outputs`."""

    def __init__(self, trainer: Trainer, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._trainer = trainer

    def _write_numbers(self, values: Mapping[str, float], step: int) -> None:
        super()._write_numbers(values, step)
        for logger in internals.other_loggers(self._trainer) if values else ():
            with self._warn.instead_of_failing(f"Writing to {type(logger).__name__}"):
                internals.write_to_logger(self._trainer, logger, values, step)


class CallbackRun:
    """Tells a TrackedRun what the Trainer does, whose steps it surrounds until `end`."""

    def __init__(
        self,
        trainer: Trainer,
        options: TrackingOptions,
        memory: Memory,
        writers: internals.SharedWriter,
        ending_on_error: Callable[[], AbstractContextManager[None]],
        *,
        is_training: bool,
    ) -> None:
        options = options if is_training else replace(options, alerts=False)
        self.host = internals.TrainerHost(trainer)
        memory.turn_to(self.host.model, trains=is_training)
        will_evaluate = not is_training or trainer.args.eval_strategy != "no"
        pictures = options.pictures(will_evaluate=will_evaluate)
        self._outputs = CallbackOutputs(
            trainer, options.name, memory.record, writers, pictures, memory.warn
        )
        self._run = TrackedRun("FeatureKernelCallback", self.host, options, memory, self._outputs)
        self.is_training, self._trainer, self._writers = is_training, trainer, writers
        self._prefixes_with_gaps: set[str] = set()  # of the sources whose last report had one
        self._options, self._ending_on_error = options, ending_on_error
        self._train_loader: Any = None  # of this epoch
        self._epoch = self._train_batches = self._evaluation_batches = 0
        self._is_partial = False  # whether the training rows began within an epoch or interval
        self._has_linear_probes = False
        self._evaluation: tuple[str, Any] | None = None  # its source and its loader
        self._values: dict[str, Scalars] = {"train": {}, "probe": {}}  # the latest of each
        self._surroundings = [
            internals.Surrounding(trainer, "training_step", self._training_step),
            internals.Surrounding(trainer, "prediction_step", self._prediction_step),
            internals.Surrounding(trainer, "evaluate", self._evaluate),
        ]

    def start_training(self, earlier_log: str | None) -> None:
        state, interval = self._trainer.state, self._options.every_n_steps
        updates = state.global_step
        # The reports of a checkpoint's own step came before it was saved.
        self._outputs.begin_training(updates + bool(updates), earlier_log)
        self._is_partial = (updates % interval if interval else (state.epoch or 0.0) % 1) > 0
        length = Length(updates, internals.epoch_steps(self._trainer), max_steps=state.max_steps)
        self._run.begin(updates, self.host.loaders(True), length)

    def end_step(self, *, evaluation_follows: bool) -> None:
        if self._run.after_update(self._trainer.state.global_step):
            self._report_what_is_due(evaluation_follows=evaluation_follows)

    def end_epoch(self, *, evaluation_follows: bool) -> None:
        loader, self._train_loader = self._train_loader, None
        is_stopping = self._trainer.control.should_training_stop
        is_cut_short = is_stopping and not internals.has_ended(loader)
        self._is_partial |= is_cut_short and self._run.is_due("train")
        self._run.end_epoch(is_last=is_stopping)
        self._report_what_is_due(evaluation_follows=evaluation_follows)

    def evaluation(
        self, loop: Callable[[], Any], source: str, prefix: str, loader: Any, is_last: bool
    ) -> tuple[Any, Scalars]:
        """Run the `loop` over one data set, and return its output and our values."""
        self.host.evaluation_loader = loader
        self._evaluation, self._evaluation_batches = (source, loader), 0
        try:
            output = loop()
        finally:
            self._evaluation = None
        self._fit_linear_probes(source)  # A rank with no batches joins the others only here.
        values = self._report(source, loss=(output.metrics or {}).get(f"{prefix}_loss"))
        self._has_linear_probes &= not is_last
        # With no training before it, an evaluation has the probe all the same.
        is_alone = self._options.probe is not None and not self._train_batches
        if is_last and is_validation(source) and (is_alone or self._run.is_due("probe")):
            self._report("probe")
        return output, self._values["train"] | self._values["probe"] | values

    def end(self, *, with_verdict: bool) -> None:
        while self._surroundings:
            self._surroundings.pop().remove()
        # An evaluation can stop the run after its epoch's end. A best model has been evaluated.
        if with_verdict and not self._trainer.args.load_best_model_at_end:
            self._run.end_epoch(is_last=True)
            self._report_what_is_due(evaluation_follows=False)
        self._run.end(with_verdict=with_verdict)
        self._writers.release()

    def _training_step(
        self, method: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        trainer = self._trainer
        if self._train_loader is None:
            self._train_loader = internals.train_loader(trainer)
            self._epoch, self._train_batches = int(trainer.state.epoch or 0), 0
        # All batches of an optimiser step are fetched before the first of them runs.
        may_be_last = trainer.accelerator.sync_gradients
        repeats = internals.repeats_of(self._train_loader) if may_be_last else None
        self._train_batches += 1
        step = partial(method, model, inputs, *args, **kwargs)
        return self._watched(step, "train", inputs, (self._epoch, self._train_batches - 1), repeats)

    def _prediction_step(
        self, method: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._evaluation is None:
            return method(model, inputs, *args, **kwargs)
        source, loader = self._evaluation
        # With no training before it, the loop has only now set up DeepSpeed.
        self._fit_linear_probes(source)
        self._evaluation_batches += 1
        place, repeats = (0, self._evaluation_batches - 1), internals.repeats_of(loader)
        step = partial(method, model, inputs, *args, **kwargs)
        return self._watched(step, source, inputs, place, repeats)

    def _fit_linear_probes(self, source: str) -> None:
        if is_validation(source) and not self._has_linear_probes:
            self._has_linear_probes = True
            self._run.begin_validation()

    def _evaluate(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The Trainer needs NaN for a gap in its best metric. Early stopping must not see that."""
        metrics, best = method(*args, **kwargs), internals.best_metric(self._trainer.args)
        if best.removeprefix("eval_").startswith(tuple(self._prefixes_with_gaps)):
            metrics.setdefault(best, math.nan)
        return metrics

    def _watched(
        self,
        call: Callable[[], Any],
        source: str,
        inputs: Any,
        place: tuple[int, int],
        repeats: Repeats | None,
    ) -> Any:
        """The result of `call()`, which counts as one batch of `source`."""
        hook = ModelInputs(self.host.model, inputs)
        with self._ending_on_error(), self._run.step(source, inputs, hook.are_data) as step:
            with hook:
                hook.feed(step)
                output = call()
            parts = internals.batches_of_update(self._trainer)
            loss = Loss(output, parts) if source == "train" else Loss()
            self._run.count(step, source, place, repeats, self._trainer.state.global_step + 1, loss)
        return output

    def _report_what_is_due(self, *, evaluation_follows: bool) -> None:
        """If an evaluation follows, the probe waits for it and gains a holdout."""
        if self._run.is_due("train"):
            is_partial, self._is_partial = self._is_partial, False
            self._report("train", is_partial)
        if self._run.is_due("probe") and not evaluation_follows:
            self._report("probe")

    def _report(
        self, source: str, is_partial: bool | None = None, loss: float | None = None
    ) -> Scalars:
        step = self._trainer.state.global_step
        report = self._run.report(source, step, is_partial=is_partial, loss=loss)
        if source in self._values:
            self._values[source] = report.values
        gaps = self._prefixes_with_gaps
        (gaps.add if report.has_gap else gaps.discard)(f"{report.prefix}/")
        return report.values
