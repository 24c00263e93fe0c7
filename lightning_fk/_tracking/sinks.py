"""The sinks that every adapter has."""

from collections.abc import Callable, Sequence
from typing import Any

from lightning_fk._tracking.board import TensorBoardSink
from lightning_fk._tracking.memory import Memory
from lightning_fk._tracking.options import TrackingOptions
from lightning_fk._tracking.pictures import Outlet, PictureSink, outlets_of
from lightning_fk._tracking.report import Report, Sink


class _HistorySink(Sink):
    def __init__(self, memory: Memory) -> None:
        memory.start_run()
        self._memory = memory

    def write(self, report: Report) -> None:
        self._memory.this_run.add(report)


def standard_sinks(
    writers: Callable[[], Sequence[Any]],
    options: TrackingOptions,
    memory: Memory,
    *,
    will_evaluate: bool,
    is_ending: Callable[[], bool] = lambda: False,
    more_outlets: Callable[[], Sequence[Outlet]] = list,
) -> list[Sink]:
    """For the history, and for all but scalars in the SummaryWriters that `writers()` gives."""
    pictures = PictureSink(
        lambda: [*outlets_of(writers()), *more_outlets()],
        options,
        memory,
        will_evaluate=will_evaluate,
        is_ending=is_ending,
    )
    return [_HistorySink(memory), TensorBoardSink(writers, options.name, memory.warn), pictures]
