"""When the training rows are reported within an epoch."""

import math
from typing import NamedTuple

_POINTS, _LONG_EPOCH, _LEAST_INTERVAL = 20, 1000, 25
_GROWTH = 0.1  # of the steps so far, between two reports of a run whose length is unknown


class Length(NamedTuple):
    """A run's place and limits. Steps are batches that end in an update, and inf is unknown."""

    steps_done: int = 0
    epoch_steps: float = 0
    max_epochs: float = math.inf
    max_steps: float = math.inf


class Schedule:
    """Every `every_n_steps` updates. By default, so often that the curves get about 20 points.

    The default splits only epochs that are long or of unknown length.
    """

    def __init__(self, every_n_steps: int | None, length: Length) -> None:
        self._every_n_steps, self._length = every_n_steps, length
        has_many_epochs = _POINTS <= length.max_epochs < math.inf and length.max_steps == math.inf
        is_long = length.epoch_steps > _LONG_EPOCH
        self.splits_epochs = every_n_steps is not None or (is_long and not has_many_epochs)
        self._steps = self._reported = self._epoch_start = length.steps_done
        if 0 < length.epoch_steps < math.inf:
            self._epoch_start -= int(length.steps_done % length.epoch_steps)

    @property
    def has_unreported_steps(self) -> bool:
        return self._steps > self._reported

    @property
    def is_sliver(self) -> bool:
        """Whether the default has split this epoch, and few steps have followed since."""
        is_split = self.splits_epochs and self._reported > self._epoch_start
        is_default = self._every_n_steps is None
        return is_default and is_split and 0 < self._steps - self._reported < self._interval() / 2

    def is_due_after(self, updates_before: int, updates: int) -> bool:
        """Call it after each batch, with the counts of optimiser steps before and after it."""
        self._steps += updates > updates_before
        if interval := self._every_n_steps:
            return updates // interval > updates_before // interval
        if not self.splits_epochs or updates == updates_before:
            return False
        end = min(self._epoch_start + self._length.epoch_steps, self._length.max_steps)
        left = end - self._steps  # It is negative in an epoch that is longer than was expected.
        return self._steps - self._reported >= self._interval() and abs(left) > self._interval() / 2

    def note_report(self) -> None:
        self._reported = self._steps

    def end_epoch(self) -> None:
        """The next epoch is taken to be as long as this one."""
        if self._length.epoch_steps == math.inf and self._epoch_start == 0:
            self._length = self._length._replace(epoch_steps=self._steps or math.inf)
        self._epoch_start = self._steps

    def _interval(self) -> float:
        _, epoch_steps, max_epochs, max_steps = self._length
        total = min(max_steps, epoch_steps * max_epochs)
        interval = total // _POINTS if total < math.inf else _GROWTH * self._steps
        return max(_LEAST_INTERVAL, interval)
