"""Write to TensorBoard: scalars, spectra, text, and the charts of the Custom Scalars tab."""

import json
import os
import re
import textwrap
import uuid
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from lightning_fk._output.curves import (
    LINEAR_SCORES,
    SOURCES,
    Report,
    evenly,
    head_last,
    tag,
    thinned,
)
from lightning_fk._output.writers import flushing, folder_of, is_remote

# The tag PREFIX/eigenvalues/LAYER also tells where a source's name ends and a layer's begins.
EIGENVALUES = "eigenvalues"
DASHBOARD = "dashboard"  # the group of ours that TensorBoard lists first
LOSSES = "losses"  # within that group
FINDINGS = "findings"  # a text with all findings so far
RUN = "run"  # a text at the first step: the run's identifier, and where it was resumed from

Line = tuple[str, str, str]  # the source, layer and name of a scalar
Layout = dict[str, dict[str, tuple[str, list[str]]]]

_BINS_PER_DECADE = 4
_MOST_LAYERS = 4
_QUESTIONS = {
    "Is it collapsing?": ("effective_rank", "dead_units", "op_norm", "lidar"),
    "Are the features useful?": ("knn_accuracy", "alignment", "nc1"),
    "Is a class failing?": (
        "linear_probe_worst_recall",
        "linear_probe_balanced_accuracy",
        "min_class_spread",
    ),
}

# A run has one layout, the last written. So for each writer, this keeps the lines that each monitor
# has logged, in `fit` and since.
_CHARTED: WeakKeyDictionary[Any, dict[str, dict[Line, None]]] = WeakKeyDictionary()
# For each writer, the identifier of each monitor's latest training run.
RUNS: WeakKeyDictionary[Any, dict[str, str]] = WeakKeyDictionary()


class Log(NamedTuple):
    """Where a run's events are. The folder alone would not tell, since another run can reuse it."""

    folder: str
    runs: tuple[str, ...]  # the run's identifier for each of its monitors; none in release 0.2

    @classmethod
    def parse(cls, text: str) -> "Log":
        folder, *runs = text.split("\n")
        return cls(folder, tuple(runs))


def log_dir_of(writers: Sequence[Any]) -> str | None:
    """For a checkpoint, the `Log` of the first of these SummaryWriters, with one item on a line."""
    folder = folder_of(writers[0]) if writers else None
    return folder and "\n".join([folder, *RUNS.get(writers[0], {}).values()])


def write_start(writer: Any, monitor: str, step: int, earlier: Log | None) -> None:
    """Mark where a training run starts, unless it only goes on after the writer's last one."""
    runs, folder = RUNS.setdefault(writer, {}), folder_of(writer)
    if folder is None or (step and not earlier and monitor in runs):
        return
    runs.pop(monitor, None)
    start: dict[str, Any] = {"id": uuid.uuid4().hex}
    if earlier:
        # A relative path lets the logs be moved together.
        is_near = is_remote(earlier.folder) == is_remote(folder)
        path = os.path.relpath(earlier.folder, folder) if is_near else earlier.folder
        start["resumed_from"] = path.replace(os.sep, "/"), earlier.runs
    with flushing([writer]):
        write_text(writer, f"{monitor}_{RUN}", json.dumps(start, ensure_ascii=False), step)
    runs[monitor] = start["id"]


def write_text(writer: Any, name: str, text: str, step: int) -> None:
    """Write `text` as a block of code, since the tab renders Markdown and HTML."""
    writer.add_text(name, textwrap.indent(text, "    "), step)


def write_scalars(writer: Any, values: Mapping[str, float], step: int) -> None:
    for name, value in values.items():
        writer.add_scalar(name, value, step)


def loss_tag(monitor: str, name: str) -> str:
    """The tag of a loss such as "val/loss". A card's title shows only a tag's last part."""
    return f"{monitor}_{DASHBOARD}/{LOSSES}/{name.replace('/', '_', 1)}"


def write_spectra(writer: Any, report: Report) -> None:
    """Write each spectrum as a histogram of log₁₀ λ, and as numbers for `History.load`."""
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


def write_layout(writer: Any, report: Report) -> None:
    """Copy the trusted curves to the first group, and write the Custom Scalars layout if new."""
    source, monitors = report.source, _CHARTED.setdefault(writer, {})
    if source not in SOURCES:  # A further loader has no chart.
        return
    values = {(source, *key): value for key, value in report.by_layer_and_name.items()}
    lines = dict.fromkeys([*values, *((DASHBOARD, LOSSES, name) for name in report.losses)])
    if not lines.keys() <= (known := monitors.setdefault(report.name, {})).keys():
        before = _layout_of(report.name, known)
        known |= lines
        if _layout_of(report.name, known) != before:
            layouts = (_layout_of(*monitor).items() for monitor in monitors.items())
            writer.add_custom_scalars(dict(item for items in layouts for item in items))
    for _, layer, name in filter(values.__contains__, _trusted(known)):
        copy = tag(f"{report.name}_{DASHBOARD}/trusted", layer, f"{source}_{name}")
        writer.add_scalar(copy, values[source, layer, name], report.step)


def _trusted(logged: Collection[Line]) -> list[Line]:
    """The lines that docs/which-curve.md trusts."""
    _, main = _layers_and_main(logged)
    # A curve that has begun must go on, even once a more telling source has reported.
    first = next((source for source, *rest in logged if rest == [main, "rankme"]), SOURCES[0])
    ranks = [(source, main, "rankme") for source in SOURCES[: SOURCES.index(first) + 1]]
    scored = _scored_layer(logged, main)
    scores = [(source, scored, name) for source in ("probe", "val") for name in LINEAR_SCORES]
    return [*scores, *ranks, ("probe", "", "steady_residual")]


def _layers_and_main(logged: Collection[Line]) -> tuple[list[str], str]:
    """The watched layers with the head's last, and the one that most charts are about."""
    layers = head_last(layer for _, layer, name in logged if name == "num_samples") or [""]
    return layers, layers[0] if layers[1:] == [""] else layers[-1]


def _scored_layer(logged: Collection[Line], main: str) -> str:
    """`main`, or the head's "" if it has no scores, as a backbone whose rows are tokens has not."""
    return main if any(at == main and name in LINEAR_SCORES for _, at, name in logged) else ""


def _layout_of(monitor: str, logged: Collection[Line]) -> Layout:
    """Charts for the lines that a monitor has logged. Most show the most telling source alone."""
    sections: Layout = {}

    def chart(section: str, title: str, tags: list[str]) -> None:
        if tags:
            # TensorBoard reads these as patterns, which a layer's name must not be.
            patterns = [f"^{re.escape(name)}$" for name in tags]
            sections.setdefault(f"{monitor}: {section}", {})[title] = "Multiline", patterns

    def tags(*lines: Line) -> list[str]:
        return [f"{monitor}_{tag(*line)}" for line in lines if line in logged]

    def best_of(layer: str, name: str) -> list[str]:
        return tags(*((source, layer, name) for source in SOURCES))[:1]

    def of_few(layers: list[str], name: str) -> list[str]:
        return [line for layer in evenly(layers, _MOST_LAYERS) for line in best_of(layer, name)]

    layers, main = _layers_and_main(logged)
    place = f" of {main}" if main else ""
    losses = [loss_tag(monitor, name) for source, _, name in logged if source == DASHBOARD]
    chart("At a glance", "loss", losses)
    scored = _scored_layer(logged, main)
    for name in LINEAR_SCORES:
        lines = tags(("probe", scored, name), ("val", scored, name))
        chart("At a glance", name + (scored and place), lines)
    chart("At a glance", "rankme" + place, best_of(main, "rankme"))
    chart("At a glance", "steady_residual", best_of("", "steady_residual"))
    for name in ("trace", "weight_change", "feature_shift", "dormant_units"):
        found = head_last(layer for _, layer, other in logged if other == name)
        chart("Is it broken?", name, of_few(found, name))
    for question, names in _QUESTIONS.items():
        for name in names:
            chart(question, name + place, best_of(main, name))
    for name in ("cka_to_start", *(("effective_rank", *LINEAR_SCORES) if layers[1:] else ())):
        chart("By layer", name, of_few(layers, name))
    for name in ("rkhs_norm", "steady_bound", "steady_gap"):
        chart("The head's norm and its bound", name, best_of("", name))
    return sections
