"""Scalars for a bare SummaryWriter, where no framework has a logger to give them to."""

from collections.abc import Callable, Sequence
from typing import Any

from lightning_fk._messages import Warner
from lightning_fk._tracking.report import Report, Sink
from lightning_fk._writers import sheltered


class ScalarSink(Sink):
    def __init__(self, writers: Callable[[], Sequence[Any]], warn: Warner) -> None:
        self._writers, self._warn = writers, warn

    def write(self, report: Report) -> None:
        with self._warn.instead_of_failing("Writing to TensorBoard"), sheltered(self._writers()):
            for writer in self._writers():
                for name, value in report.values.items():
                    writer.add_scalar(name, value, report.step)
