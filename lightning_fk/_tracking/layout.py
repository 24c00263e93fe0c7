"""The charts of TensorBoard's Custom Scalars tab."""

import re
from collections.abc import Collection

from lightning_fk._tracking.curves import SOURCES
from lightning_fk._tracking.report import tag

Line = tuple[str, str, str]  # the source, layer and name of a scalar
Layout = dict[str, dict[str, tuple[str, list[str]]]]

_MOST_LAYERS = 4
_SCORES = "linear_probe_accuracy", "linear_probe_r2"
_QUESTIONS = {
    "Is it collapsing?": ("dead_units", "op_norm", "lidar"),
    "Are the features useful?": ("knn_accuracy", "alignment", "nc1"),
    "Is a class failing?": (
        "linear_probe_worst_recall",
        "linear_probe_balanced_accuracy",
        "min_class_spread",
    ),
}


def log_bound_tag(monitor: str, source: str) -> str:
    """`norm_bound` spans many decades, and a layout cannot ask for a log axis."""
    return f"{monitor}_dashboard/{source}/log10_norm_bound"


def layout_of(monitor: str, logged: Collection[Line]) -> Layout:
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

    watched = dict.fromkeys(layer for _, layer, name in logged if name == "num_samples")
    layers = sorted(watched, key=lambda layer: not layer)
    if not layers:
        return {}
    main = layers[0] if layers[1:] == [""] else layers[-1]
    place = f" of {main}" if main else ""
    for name in ("effective_rank", "rankme", "trace"):
        chart("At a glance", name + place, best_of(main, name))
    chart("At a glance", "rkhs_norm", best_of("", "rkhs_norm"))
    chart("At a glance", "steady_bound", steady := best_of("", "steady_bound"))
    if not steady:
        sources = [source for source in SOURCES if (source, "", "norm_bound") in logged]
        chart(
            "At a glance", "log10 of norm_bound", [log_bound_tag(monitor, s) for s in sources[:1]]
        )
    for name in _SCORES:
        chart("At a glance", name + place, tags(("probe", main, name), ("val", main, name)))
    for question, names in _QUESTIONS.items():
        for name in names:
            chart(question, name + place, best_of(main, name))
    for name in ("steady_gap", "steady_residual"):
        chart("The chain: gap ≤ residual ≤ bound", name, best_of("", name))
    last = len(layers) - 1
    chosen = dict.fromkeys(
        layers[round(i * last / (_MOST_LAYERS - 1))] for i in range(_MOST_LAYERS)
    )
    for name in ("cka_to_start", *(("effective_rank", *_SCORES) if last else ())):
        chart("By layer", name, [line for layer in chosen for line in best_of(layer, name)])
    return sections
