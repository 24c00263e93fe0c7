"""TensorBoard's share of a report beyond scalars: histograms, pictures, the layout and text."""

import re
import textwrap
from collections.abc import Callable, Collection, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from lightning_fk import _figures as figures
from lightning_fk._messages import Warner
from lightning_fk._stats.summaries import OF_HEAD
from lightning_fk._tracking.gallery import Gallery
from lightning_fk._tracking.options import TrackingOptions
from lightning_fk._tracking.report import Report, Sink, tag
from lightning_fk._writers import sheltered

_BINS_PER_DECADE = 4
_QUESTIONS = {
    "Is it collapsing?": ("effective_rank", "trace", "dead_units"),
    "Are the features useful?": ("linear_probe_accuracy", "linear_probe_r2", "alignment", "nc1"),
    "How far have they moved?": ("cka_to_start",),
}
_CHAIN = ("norm_gap", "norm_residual", "norm_bound")

# One kind of source is drawn, the highest here, since the pictures of the others look the same.
_PRECEDENCE = {"train": 0, "probe": 1, "val": 2, "test": 2}

Line = tuple[str, str, str]  # the prefix, layer and name of a scalar
Layout = dict[str, dict[str, tuple[str, list[str]]]]

# A run has one layout, the last written. So for each writer, this keeps the lines that each monitor
# has logged, in `fit` and since.
_CHARTED: WeakKeyDictionary[Any, dict[str, dict[Line, None]]] = WeakKeyDictionary()


class TensorBoardSink(Sink):
    """Writes to the SummaryWriters that `writers()` gives, which is none beyond rank 0.

    `will_evaluate` says that a validation or test pass is to come, which is then the one drawn.
    Nothing is drawn once `is_ending()`, since a checkpoint is waiting.
    """

    def __init__(
        self,
        writers: Callable[[], Sequence[Any]],
        options: TrackingOptions,
        warn: Warner,
        *,
        will_evaluate: bool,
        is_ending: Callable[[], bool] = lambda: False,
    ) -> None:
        self._writers, self._options, self._warn = writers, options, warn
        self._drawn = "val" if will_evaluate else "train" if options.probe is None else "probe"
        self._gallery, self._is_ending = Gallery(), is_ending

    def write(self, report: Report) -> None:
        for doing, write in (
            ("Writing the layout", _write_layout),
            ("Writing a histogram", _write_histograms),
        ):
            with self._warn.instead_of_failing(doing), sheltered(self._writers()):
                for writer in self._writers():
                    write(writer, report)
        if report.alerts:
            wrapped = (textwrap.fill(text, 80, break_long_words=False) for text in report.alerts)
            self.write_text("alerts", "\n\n".join(wrapped), report.step)
        with self._warn.instead_of_failing("Drawing a picture"):
            if self._options.figures and self._writers():
                self._add_pictures(report)

    def write_text(self, title: str, text: str, step: int) -> None:
        """As a block of code, since the tab renders Markdown and HTML."""
        with self._warn.instead_of_failing("Writing text"), sheltered(self._writers()):
            for writer in self._writers():
                writer.add_text(
                    f"{self._options.name}_{title}", textwrap.indent(text, "    "), step
                )

    def close(self) -> None:
        self._draw(is_last=True)

    def _add_pictures(self, report: Report) -> None:
        kind = report.source.partition("/")[0]
        if _PRECEDENCE[kind] < _PRECEDENCE[self._drawn]:
            return
        if _PRECEDENCE[kind] > _PRECEDENCE[self._drawn]:
            self._drawn, self._gallery = kind, Gallery()
        if figures.can_draw():
            has_norms = self._options.selection.has_any(OF_HEAD)
            self._gallery.add(report.prefix, report.kernels, report.step, has_norms=has_norms)
            self._draw(is_last=False)
        else:
            self._warn.inform(figures.HOW_TO_DRAW)

    def _draw(self, *, is_last: bool) -> None:
        for name, step, plot in self._gallery.due(is_last=is_last):
            if self._is_ending():
                break
            with self._warn.instead_of_failing("Drawing a picture"), sheltered(self._writers()):
                pixels = figures.render(plot)
                for writer in self._writers():
                    writer.add_image(name, pixels, step, dataformats="HWC")


def _write_histograms(writer: Any, report: Report) -> None:
    """Write log₁₀ λ of the positive eigenvalues, if there are any."""
    for layer, kernel in report.kernels.items():
        eigenvalues = kernel.eigenvalues.cpu().numpy()
        if len(logs := np.log10(eigenvalues[eigenvalues > 0])):
            # TensorBoard's own bins crowd around 0, which on a log scale is no special value.
            first, last = np.floor(_BINS_PER_DECADE * np.array([logs.min(), logs.max()]))
            bins = np.arange(first, last + 2) / _BINS_PER_DECADE
            writer.add_histogram(
                tag(report.prefix, layer, "spectrum"), logs, report.step, bins=bins
            )


def _write_layout(writer: Any, report: Report) -> None:
    """Write the Custom Scalars layout again, if the report has a line that it lacks."""
    scalars, monitors = report.scalars, _CHARTED.setdefault(writer, {})
    lines = dict.fromkeys((report.prefix, layer, n) for layer in scalars for n in scalars[layer])
    if not lines.keys() <= monitors.setdefault(report.name, {}).keys():
        monitors[report.name] |= lines
        layouts = (_layout(*monitor).items() for monitor in monitors.items())
        writer.add_custom_scalars(dict(item for items in layouts for item in items))


def _layout(monitor: str, logged: Collection[Line]) -> Layout:
    """Charts for the lines that a monitor has logged."""
    sections: Layout = {}

    def chart(section: str, title: str, lines: list[Line]) -> None:
        # TensorBoard reads these as patterns, which a layer's name must not be.
        tags = sorted(tag(*line) for line in lines if line in logged)
        if tags:
            charts = sections.setdefault(f"{monitor}: {section}", {})
            charts[title] = "Multiline", [f"^{re.escape(name)}$" for name in tags]

    sources = list(dict.fromkeys(source for source, _, _ in logged))
    for layer in dict.fromkeys(["", *(layer for _, layer, _ in logged)]):
        for question, names in _QUESTIONS.items():
            for name in names:
                lines = [(source, layer, name) for source in sources]
                chart(f"Layer {layer}" if layer else question, name, lines)
    for source in [source for source in sources if source != f"{monitor}_train"] or sources:
        chain = [(source, "", name) for name in _CHAIN]
        chart("The head's norm (view on a log axis)", f"{source}: gap ≤ residual ≤ bound", chain)
    return sections
