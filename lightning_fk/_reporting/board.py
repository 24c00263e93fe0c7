"""What only TensorBoard shows: the histogram, the Custom Scalars layout, and text."""

import re
import textwrap
from collections.abc import Collection
from typing import Any

import numpy as np

from lightning_fk._stats.kernel import FeatureKernel

_BINS_PER_DECADE = 4
_QUESTIONS = {
    "Is it collapsing?": ("effective_rank", "trace", "dead_units"),
    "Are the features useful?": ("linear_probe_accuracy", "linear_probe_r2", "alignment", "nc1"),
    "How far have they moved?": ("cka_to_start",),
}
_CHAIN = ("norm_gap", "norm_residual", "norm_bound")

Layout = dict[str, dict[str, tuple[str, list[str]]]]


def prefix_of(source: str, layer: str) -> str:
    return f"{source}/{layer}" if layer else source


def tag_of(source: str, layer: str, name: str) -> str:
    return f"{prefix_of(source, layer)}/{name}"


def write_histogram(writer: Any, tag: str, kernel: FeatureKernel, step: int) -> None:
    """Write log₁₀ λ of the positive eigenvalues, if there are any."""
    eigenvalues = kernel.eigenvalues.cpu().numpy()
    logs = np.log10(eigenvalues[eigenvalues > 0])
    if len(logs):
        # TensorBoard's own bins crowd around 0, which on a log scale is no special value.
        first, last = np.floor(_BINS_PER_DECADE * np.array([logs.min(), logs.max()]))
        writer.add_histogram(tag, logs, step, bins=np.arange(first, last + 2) / _BINS_PER_DECADE)


def write_text(writer: Any, tag: str, paragraphs: list[str], step: int) -> None:
    """As a block of code, since the tab renders Markdown and HTML."""
    wrapped = (textwrap.fill(text, 80, break_long_words=False) for text in paragraphs)
    writer.add_text(tag, textwrap.indent("\n\n".join(wrapped), "    "), step)


def layout(monitor: str, logged: Collection[tuple[str, str, str]]) -> Layout:
    """Charts for the (source, layer, name) that a monitor has logged. The head's layer is ""."""
    sections: Layout = {}

    def chart(section: str, title: str, lines: list[tuple[str, str, str]]) -> None:
        # TensorBoard reads these as patterns, which a layer's name must not be.
        tags = sorted(tag_of(*line) for line in lines if line in logged)
        if tags:
            charts = sections.setdefault(f"{monitor}: {section}", {})
            charts[title] = "Multiline", [f"^{re.escape(tag)}$" for tag in tags]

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
