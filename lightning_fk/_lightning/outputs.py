"""Where a Trainer's reports go: scalars to callbacks and loggers, and all else to TensorBoard."""

import math
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import pytorch_lightning as pl

from lightning_fk._lightning import internals
from lightning_fk._lightning.loggers import write_to_loggers
from lightning_fk._output.curves import Report
from lightning_fk._output.outputs import Outlet, Outputs
from lightning_fk._tracking.memory import Memory
from lightning_fk._tracking.options import TrackingOptions


class TrainerOutputs(Outputs):
    """At an epoch's end writing waits for `flush`, since the module may yet log a "step"."""

    def __init__(self, trainer: pl.Trainer, options: TrackingOptions, memory: Memory) -> None:
        will_evaluate = trainer.state.fn != "fit" or trainer.enable_validation
        pictures = options.pictures(will_evaluate=will_evaluate)
        writers = partial(writers_of, trainer)
        super().__init__(options.name, memory.record, writers, pictures, memory.warn)
        self._trainer = trainer
        self._waiting: list[tuple[Report, int]] = []  # each with its epoch
        self._epoch: int | None = None  # of the report that is being written
        self._excused: dict[Any, tuple[bool, int]] = {}  # each EarlyStopping's own two settings

    @property
    def has_waiting_reports(self) -> bool:
        return bool(self._waiting)

    def write(self, report: Report) -> None:
        trainer = self._trainer
        # A checkpoint must not be ranked by the weights before training.
        if not report.is_opening:
            internals.show_to_callbacks(trainer, report.values)
            if trainer.state.fn == "fit":
                self._bridge_gap(report)
        self._waiting.append((report, trainer.current_epoch))
        if not internals.is_at_an_epochs_end(trainer):
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        # Lightning goes through all logged values each time that it is asked for one.
        step = internals.users_step(self._trainer) if waiting else None
        for report, epoch in waiting:
            self._epoch = epoch
            is_moved = step is not None and not report.is_opening
            super().write(report._replace(step=step) if is_moved else report)  # type: ignore[arg-type]
        self._epoch = None

    def close(self) -> None:
        self.flush()
        super().close()
        for stopper in list(self._excused):
            self._end_excuse(stopper)

    def _write_numbers(self, values: Mapping[str, float], step: int) -> None:
        if self._trainer.state.fn == "fit" and values:
            epoch = self._trainer.current_epoch if self._epoch is None else self._epoch
            write_to_loggers(self._trainer, {**values, "epoch": epoch}, step, self._warn)

    def _picture_outlets(self) -> list[Outlet]:
        """Loggers are told by their class names, since the two Lightnings share no class."""
        return super()._picture_outlets() + [
            partial(_PICTURE_WRITERS[kind.__name__], logger)
            for logger in (self._trainer.loggers if self._trainer.is_global_zero else [])
            for kind in type(logger).__mro__
            if kind.__name__ in _PICTURE_WRITERS
        ]

    def _is_ending(self) -> bool:
        return self._trainer.received_sigterm

    def _bridge_gap(self, report: Report) -> None:
        """Keep what monitors a missing value from raising, and from taking the last one for it."""
        trainer, values = self._trainer, report.values

        def is_in_source(name: Any) -> bool:
            return str(name).startswith(f"{report.prefix}/")

        def is_missing(name: Any) -> bool:
            return report.has_gap and is_in_source(name) and name not in values

        for name in list(filter(is_missing, trainer.callback_metrics)):
            del trainer.callback_metrics[name]
        stoppers = trainer.early_stopping_callbacks
        for stopper in stoppers:
            if is_in_source(stopper.monitor):
                self._end_excuse(stopper)
            if is_missing(stopper.monitor):
                self._excuse(stopper)
        # To all of these, NaN is the worst of values.
        readers = [*stoppers, *trainer.checkpoint_callbacks, *trainer.lr_scheduler_configs]
        names = filter(is_missing, (getattr(reader, "monitor", "") for reader in readers))
        internals.show_to_callbacks(trainer, dict.fromkeys(names, math.nan))

    def _excuse(self, stopper: Any) -> None:
        """Have an EarlyStopping neither stop at the next NaN nor count it against its patience."""
        self._excused[stopper] = stopper.check_finite, stopper.wait_count
        stopper.check_finite = False
        stopper.wait_count = min(stopper.wait_count, stopper.patience - 1) - 1

    def _end_excuse(self, stopper: Any) -> None:
        if stopper in self._excused:
            stopper.check_finite, stopper.wait_count = self._excused.pop(stopper)


def writers_of(trainer: pl.Trainer) -> list[Any]:
    """The SummaryWriters of this rank."""
    return internals.summary_writers(trainer.loggers if trainer.is_global_zero else [])


def _to_wandb(logger: Any, name: str, pixels: Any, step: int) -> None:
    logger.log_image(name, [pixels], step)


def _to_mlflow(logger: Any, name: str, pixels: Any, step: int) -> None:
    key = re.sub(r"[^\w./ -]", "_", name, flags=re.ASCII)  # MLflow refuses all other characters.
    logger.experiment.log_image(logger.run_id, pixels, key=key, step=step, synchronous=True)


_PICTURE_WRITERS = {"WandbLogger": _to_wandb, "MLFlowLogger": _to_mlflow}
