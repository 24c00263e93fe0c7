"""When the training rows and the probe are due, under a trainer that has steps and epochs."""

from collections.abc import Callable

from lightning_fk._tracking.core import TrackerCore
from lightning_fk._tracking.report import Scalars


class Schedule:
    """Reports every epoch, or every n optimiser steps. `logging_step()` is where values land."""

    def __init__(
        self, core: TrackerCore, every_n_steps: int | None, logging_step: Callable[[], int]
    ) -> None:
        self._core, self._interval, self._logging_step = core, every_n_steps, logging_step
        self._step_before_batch: int | None = None
        self._train_is_partial = self._train_is_due = False
        self.probe_is_due = False

    def start_batch(self, batch_idx: int, step: int) -> None:
        """Before a training batch, given its place in the epoch and the optimiser steps so far."""
        if self._step_before_batch is None:  # A resumed run may start in the middle.
            into_report = batch_idx if self._interval is None else step % self._interval
            self._train_is_partial = into_report > 0
        self._step_before_batch = step

    def end_batch(self, step: int) -> Scalars | None:
        """Report the training rows if an interval has ended. The probe is then due too."""
        if self._interval is None:
            self._train_is_due = self.probe_is_due = True
        elif step // self._interval > (self._step_before_batch or 0) // self._interval:
            self.probe_is_due = True
            return self._report_train()
        return None

    def end_epoch(self, *, was_cut_short: bool) -> Scalars:
        if not self._train_is_due:
            return {}
        self._train_is_partial |= was_cut_short
        return self._report_train()

    def report_probe(self) -> Scalars:
        self.probe_is_due = False
        return self._core.probe.report(self._logging_step())

    def _report_train(self) -> Scalars:
        extras = {"partial": float(self._train_is_partial)}
        self._train_is_due = self._train_is_partial = False
        return self._core.report("train", self._logging_step(), extras)
