"""TensorBoard's share of a report beyond scalars and pictures: spectra, the layout and text."""

import math
import os
import textwrap
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from lightning_fk._messages import Warner
from lightning_fk._tracking.curves import SOURCES, thinned
from lightning_fk._tracking.events import EIGENVALUES, RESUMED_FROM
from lightning_fk._tracking.layout import Line, layout_of, log_bound_tag
from lightning_fk._tracking.report import Report, Sink, tag
from lightning_fk._writers import sheltered

_BINS_PER_DECADE = 4

# A run has one layout, the last written. So for each writer, this keeps the lines that each monitor
# has logged, in `fit` and since.
_CHARTED: WeakKeyDictionary[Any, dict[str, dict[Line, None]]] = WeakKeyDictionary()


class TensorBoardSink(Sink):
    """Writes to the SummaryWriters that `writers()` gives, which is none beyond rank 0."""

    def __init__(self, writers: Callable[[], Sequence[Any]], name: str, warn: Warner) -> None:
        self._writers, self._name, self._warn = writers, name, warn

    def write(self, report: Report) -> None:
        for doing, write in (
            ("Writing the layout", _write_layout),
            ("Writing a spectrum", _write_spectra),
        ):
            with self._warn.instead_of_failing(doing), sheltered(self._writers()):
                for writer in self._writers():
                    write(writer, report)
        for title, text in report.texts.items():
            self.write_text(title, text, report.step)
        if report.alerts:
            wrapped = (textwrap.fill(text, 80, break_long_words=False) for text in report.alerts)
            self.write_text("alerts", "\n\n".join(wrapped), report.step)

    def write_text(self, title: str, text: str, step: int) -> None:
        """As a block of code, since the tab renders Markdown and HTML."""
        with self._warn.instead_of_failing("Writing text"), sheltered(self._writers()):
            for writer in self._writers():
                writer.add_text(f"{self._name}_{title}", textwrap.indent(text, "    "), step)

    def note_resume(self, log_dir: str, step: int) -> None:
        """By a relative path, so that the logs can be moved together."""
        with self._warn.instead_of_failing("Writing text"):
            if own := log_dir_of(self._writers()):
                self.write_text(RESUMED_FROM, os.path.relpath(log_dir, own), step)


def log_dir_of(writers: Sequence[Any]) -> str | None:
    """The folder of the first of these SummaryWriters, if it is on this machine."""
    folder = getattr(writers[0], "log_dir", None) if writers else None
    return None if folder is None or "://" in str(folder) else os.path.realpath(folder)


def _write_spectra(writer: Any, report: Report) -> None:
    """As a histogram of log₁₀ λ to look at, and as numbers for `History.load`."""
    for layer, kernel in report.kernels.items():
        eigenvalues = kernel.eigenvalues.cpu().numpy()
        if hasattr(writer, "add_tensor"):  # That of tensorboardX has none.
            points = torch.from_numpy(thinned(eigenvalues))
            writer.add_tensor(tag(report.prefix, EIGENVALUES, layer), points, report.step)
        if len(logs := np.log10(eigenvalues[eigenvalues > 0])):
            # TensorBoard's own bins crowd around 0, which on a log scale is no special value.
            first, last = np.floor(_BINS_PER_DECADE * np.array([logs.min(), logs.max()]))
            bins = np.arange(first, last + 2) / _BINS_PER_DECADE
            writer.add_histogram(
                tag(report.prefix, layer, "spectrum"), logs, report.step, bins=bins
            )


def _write_layout(writer: Any, report: Report) -> None:
    """Write the Custom Scalars layout again, if the report changes it."""
    source, scalars, monitors = report.source, report.scalars, _CHARTED.setdefault(writer, {})
    if source not in SOURCES:  # A further loader has no chart.
        return
    if (bound := scalars.get("", {}).get("norm_bound", 0)) > 0:
        writer.add_scalar(log_bound_tag(report.name, source), math.log10(bound), report.step)
    lines = dict.fromkeys((source, layer, name) for layer in scalars for name in scalars[layer])
    if not lines.keys() <= (known := monitors.setdefault(report.name, {})).keys():
        before = layout_of(report.name, known)
        known |= lines
        if layout_of(report.name, known) != before:
            layouts = (layout_of(*monitor).items() for monitor in monitors.items())
            writer.add_custom_scalars(dict(item for items in layouts for item in items))
