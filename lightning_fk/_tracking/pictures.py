"""Draw the pictures of a run, and hand them to the loggers that take any."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from lightning_fk import _figures as figures
from lightning_fk._stats.summaries import OF_HEAD
from lightning_fk._tracking import overview
from lightning_fk._tracking.gallery import Gallery
from lightning_fk._tracking.memory import Memory
from lightning_fk._tracking.options import TrackingOptions
from lightning_fk._tracking.report import Report, Sink
from lightning_fk._writers import sheltered

Outlet = Callable[[str, Any, int], None]  # takes a tag, pixels (height, width, 3) and a step

# One kind of source is drawn, the highest here, since the pictures of the others look the same.
_PRECEDENCE = {"train": 0, "probe": 1, "val": 2, "test": 2}


class PictureSink(Sink):
    """`will_evaluate` says that a validation or test pass is to come, which is then the one drawn.

    Nothing is drawn once `is_ending()`, since a checkpoint is waiting.
    """

    def __init__(
        self,
        outlets: Callable[[], Sequence[Outlet]],
        options: TrackingOptions,
        memory: Memory,
        *,
        will_evaluate: bool,
        is_ending: Callable[[], bool],
    ) -> None:
        self._outlets, self._options, self._memory = outlets, options, memory
        self._drawn = "val" if will_evaluate else "train" if options.probe is None else "probe"
        self._gallery, self._is_ending = Gallery(), is_ending

    def write(self, report: Report) -> None:
        with self._memory.warn.instead_of_failing("Drawing a picture"):
            if not (self._options.figures and report.kernels and self._outlets()):
                return
            if figures.can_draw():
                self._add(report)
                self._draw(is_last=False)
            else:
                self._memory.warn.inform(figures.HOW_TO_DRAW)

    def close(self) -> None:
        self._draw(is_last=True)

    def _add(self, report: Report) -> None:
        kind = report.source.partition("/")[0]
        if _PRECEDENCE[kind] > _PRECEDENCE[self._drawn]:
            self._drawn, self._gallery = kind, Gallery()
        self._gallery.hold(f"{report.name}_overview", report.step, self._draw_overview)
        if _PRECEDENCE[kind] == _PRECEDENCE[self._drawn]:
            has_norms = self._options.selection.has_any(OF_HEAD)
            self._gallery.add(report.prefix, report.kernels, report.step, has_norms=has_norms)

    def _draw_overview(self, figure: Any) -> None:
        overview.draw(figure, [("", self._memory.curves())])

    def _draw(self, *, is_last: bool) -> None:
        warn = self._memory.warn
        for name, step, draw in self._gallery.due(is_last=is_last):
            if self._is_ending():
                break
            with warn.instead_of_failing("Drawing a picture"):
                pixels = figures.render(draw)
                for outlet in self._outlets():
                    with warn.instead_of_failing("Logging a picture"):  # The others still get it.
                        outlet(name, pixels, step)


def outlets_of(writers: Sequence[Any]) -> list[Outlet]:
    """Those of SummaryWriters."""
    return [partial(_add_image, writer) for writer in writers]


def _add_image(writer: Any, name: str, pixels: Any, step: int) -> None:
    with sheltered([writer]):
        writer.add_image(name, pixels, step, dataformats="HWC")
