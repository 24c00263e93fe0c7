"""Where a Trainer's reports go: scalars to callbacks and loggers, and all else to TensorBoard."""

import math
from typing import Any

import pytorch_lightning as pl

from lightning_fk._lightning import internals, loggers
from lightning_fk._tracking.memory import Memory
from lightning_fk._tracking.options import TrackingOptions
from lightning_fk._tracking.report import Report, Sink
from lightning_fk._tracking.sinks import standard_sinks


class TrainerSink(Sink):
    """At an epoch's end writing waits for `flush`, since the module may yet log a "step"."""

    def __init__(self, trainer: pl.Trainer, options: TrackingOptions, memory: Memory) -> None:
        self._trainer, self._warn = trainer, memory.warn
        self._waiting: list[tuple[Report, int]] = []  # each with its epoch
        self._others = standard_sinks(
            lambda: loggers.writers_of(trainer),
            options,
            memory,
            more_outlets=lambda: loggers.picture_outlets(trainer),
            will_evaluate=trainer.state.fn != "fit" or trainer.enable_validation,
            is_ending=lambda: trainer.received_sigterm,
        )

    def write(self, report: Report) -> None:
        trainer = self._trainer
        # A checkpoint must not be ranked by the weights before training.
        if not report.is_opening:
            internals.show_to_callbacks(trainer, report.values)
            if trainer.state.fn == "fit":
                _bridge_gap(trainer, report)
        self._waiting.append((report, trainer.current_epoch))
        if not internals.is_at_an_epochs_end(trainer):
            self.flush()

    def write_text(self, title: str, text: str, step: int) -> None:
        for sink in self._others:
            sink.write_text(title, text, step)

    def note_resume(self, log_dir: str, step: int) -> None:
        for sink in self._others:
            sink.note_resume(log_dir, step)

    def flush(self) -> None:
        trainer, waiting, self._waiting = self._trainer, self._waiting, []
        for report, epoch in waiting:
            if (step := internals.users_step(trainer)) is not None and not report.is_opening:
                report = report._replace(step=step)
            if trainer.state.fn == "fit" and (values := report.values):
                values["epoch"] = epoch
                internals.write_to_loggers(trainer, values, report.step, self._warn)
            for sink in self._others:
                sink.write(report)

    def close(self) -> None:
        self.flush()
        for sink in self._others:
            sink.close()
        for stopper in self._trainer.early_stopping_callbacks:
            internals.pause_early_stopping(stopper, is_paused=False)


def _bridge_gap(trainer: pl.Trainer, report: Report) -> None:
    """Keep what monitors a missing value from raising, and from taking the last one for it."""
    values = report.values

    def is_in_source(name: Any) -> bool:
        return str(name).startswith(f"{report.prefix}/")

    def is_missing(name: Any) -> bool:
        return report.has_gap and is_in_source(name) and name not in values

    for name in list(filter(is_missing, trainer.callback_metrics)) if report.has_gap else ():
        del trainer.callback_metrics[name]
    for stopper in trainer.early_stopping_callbacks:
        if is_in_source(stopper.monitor):
            internals.pause_early_stopping(stopper, is_paused=is_missing(stopper.monitor))
    # To these two, NaN is the worst of values.
    rankers = [*trainer.checkpoint_callbacks, *trainer.lr_scheduler_configs]
    names = filter(is_missing, (getattr(ranker, "monitor", "") for ranker in rankers))
    internals.show_to_callbacks(trainer, dict.fromkeys(names, math.nan))
