"""Where a Trainer's reports go: scalars to every logger, and all else to TensorBoard."""

from typing import Any

import pytorch_lightning as pl

from lightning_fk._lightning import internals
from lightning_fk._messages import Warner
from lightning_fk._tracking.board import TensorBoardSink
from lightning_fk._tracking.options import TrackingOptions
from lightning_fk._tracking.report import Report, Sink


def sinks_of(trainer: pl.Trainer, options: TrackingOptions, warn: Warner) -> list[Sink]:
    def summary_writers() -> list[Any]:
        """Told by a method, since the two Lightnings share no logger class."""
        loggers = trainer.loggers if trainer.is_global_zero else []
        experiments = (getattr(logger, "experiment", None) for logger in loggers)
        return [writer for writer in experiments if hasattr(type(writer), "add_histogram")]

    will_evaluate = trainer.state.fn != "fit" or trainer.enable_validation
    board = TensorBoardSink(summary_writers, options, warn, will_evaluate=will_evaluate)
    return [_LoggerSink(trainer, warn), board]


class _LoggerSink(Sink):
    def __init__(self, trainer: pl.Trainer, warn: Warner) -> None:
        self._trainer, self._warn = trainer, warn

    def write(self, report: Report) -> None:
        internals.log_scalars(self._trainer, report.values, self._warn)
