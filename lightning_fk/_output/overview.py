"""The overview picture: six panels, for one run or for several over each other."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lightning_fk._figures import short_name, use_log_scale
from lightning_fk._output.curves import Curves, tag

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_SPECTRA, _MOST_NAMED_LAYERS, _MOST_MARKED_POINTS = 6, 12, 30
_DASHES = "-", "--", ":", "-."


class _Line(NamedTuple):
    label: str
    x: Any
    y: Any


class _Panel(NamedTuple):
    title: str
    xlabel: str
    log_axes: str
    lines: Callable[[Curves, bool], list[_Line]]  # of a run, and whether it is the only one
    if_empty: str


def draw(figure: Figure, runs: Sequence[tuple[str, Curves]]) -> None:
    """One run has a colour for each curve. Several have one for each run, and dashes for curves."""
    figure.set_size_inches(13, 7.4)
    # Fixed margins, since a layout engine would draw everything twice.
    margins = {"left": 0.055, "right": 0.985, "bottom": 0.14, "top": 0.89, "hspace": 0.36}
    grid = figure.subplots(2, 3, gridspec_kw=margins)
    for axes, panel in zip(grid.flat, _PANELS, strict=True):
        _draw_panel(axes, panel, [curves for _, curves in runs])
    names = [f"{label} ({curves.main_source()} rows)" for label, curves in runs]
    if len(runs) == 1:
        figure.suptitle(f"The features on the {runs[0][1].main_source()} rows", weight="bold")
        return
    keys = [_key(color=f"C{index}", linewidth=3) for index in range(len(runs))]
    _as_plain_text(figure.legend(keys, names, loc="upper center", ncols=4, frameon=False))


def _draw_panel(axes: Axes, panel: _Panel, runs: list[Curves]) -> None:
    from matplotlib import colormaps

    is_alone, keys = len(runs) == 1, {}
    found = [panel.lines(curves, is_alone) for curves in runs]
    labels = list(dict.fromkeys(line.label for lines in found for line in lines))
    for run, lines in enumerate(found):
        for label, x, y in lines:
            place, y = labels.index(label), np.array(y, dtype=float)
            look: dict[str, Any] = {"color": f"C{place}"}
            if not is_alone:
                look = {"color": f"C{run}", "linestyle": _DASHES[place % len(_DASHES)]}
            elif panel.lines is _spectra:
                look = {"color": colormaps["Blues"](0.3 + 0.7 * (place + 1) / len(labels))}
            y[(y <= 0) & ("y" in panel.log_axes)] = np.nan
            axes.plot(
                x, y, marker="." if len(y) <= _MOST_MARKED_POINTS else "", label=label, **look
            )
            keys[label] = _key(**look if is_alone else look | {"color": "gray"})
    axes.set(title=panel.title, xlabel=panel.xlabel)
    if not any(np.isfinite(line.get_ydata()).any() for line in axes.lines):
        axes.set(xlabel="", xticks=[], yticks=[])
        axes.text(0.5, 0.5, panel.if_empty, ha="center", color="gray", transform=axes.transAxes)
        return
    for name in panel.log_axes:
        use_log_scale(axes, name)
    if not panel.xlabel:
        _name_layers(axes)
    axes.grid(alpha=0.25)
    _as_plain_text(axes.legend(keys.values(), keys.keys(), fontsize=8, framealpha=0.7))


def _key(**look: Any) -> Any:
    from matplotlib.lines import Line2D

    return Line2D([], [], **look)


def _as_plain_text(legend: Any) -> None:
    for text in legend.get_texts():
        text.set(parse_math=False, usetex=False)


def _name_layers(axes: Axes) -> None:
    layers = list(dict.fromkeys(x for line in axes.lines for x in np.ravel(line.get_xdata())))
    places = range(len(layers))[:: -(-len(layers) // _MOST_NAMED_LAYERS)]
    names = [short_name(layers[place]) for place in places]
    axes.set_xticks(places, names, rotation=30, ha="right", size=8, parse_math=False, usetex=False)


def _over_steps(curves: Curves, wanted: dict[str, tuple[str, str, str]]) -> list[_Line]:
    logged = {label: curves.scalars[key] for label, key in wanted.items() if key in curves.scalars}
    return [_Line(label, *zip(*points, strict=True)) for label, points in logged.items()]


def _spectra(curves: Curves, is_alone: bool) -> list[_Line]:
    source = curves.main_source()
    spectra = curves.spectra.get((source, (curves.telling_layers(source) or [""])[0]), [])
    if not is_alone:
        ends = {"last report": spectra[-1:], "first report": spectra[:-1][:1]}
        return [_Line(label, *points.T) for label in ends for _, points in ends[label]]
    places = np.linspace(0, len(spectra) - 1, min(len(spectra), _MOST_SPECTRA)).round().astype(int)
    return [_Line(f"step {spectra[i][0]}", *spectra[i][1].T) for i in places]


def _ranks(curves: Curves, is_alone: bool) -> list[_Line]:
    source, names = curves.main_source(), ("effective_rank", "rankme")
    layers = curves.telling_layers(source)
    return _over_steps(curves, {tag(at, n): (source, at, n) for at in layers for n in names})


def _norms(curves: Curves, is_alone: bool) -> list[_Line]:
    source = curves.main_source()
    chain = "steady" if (source, "", "steady_bound") in curves.scalars else "norm"
    names = ["rkhs_norm", f"{chain}_bound", f"{chain}_residual", f"{chain}_gap"]
    return _over_steps(curves, {name: (source, "", name) for name in names[: 4 if is_alone else 2]})


def _usefulness(curves: Curves, is_alone: bool) -> list[_Line]:
    layer = (curves.telling_layers(curves.main_source()) or [""])[0]
    names = "linear_probe_accuracy", "linear_probe_r2", "knn_accuracy"
    keys = [(source, layer, name) for name in names for source in ("val", "probe")]
    return _over_steps(curves, {tag(*key): key for key in keys})


def _by_layer(curves: Curves, name: str, places: dict[str, int]) -> list[_Line]:
    source = curves.main_source()
    found = {
        layer or "head's input": curves.scalars[source, layer, name]
        for layer in curves.layers(source)
        if (source, layer, name) in curves.scalars
    }
    values = {label: [points[i][1] for points in found.values()] for label, i in places.items()}
    return [_Line(label, list(found), values[label]) for label in values if found]


def _ranks_by_layer(curves: Curves, is_alone: bool) -> list[_Line]:
    return _by_layer(curves, "effective_rank", {"last report": -1, "first report": 0})


def _drift_by_layer(curves: Curves, is_alone: bool) -> list[_Line]:
    lines = _by_layer(curves, "cka_to_start", {"1 − cka_to_start, last report": -1})
    return [line._replace(y=1 - np.array(line.y)) for line in lines]


_PANELS = (
    _Panel("Spectrum", "index of the eigenvalue", "xy", _spectra, "All features are 0."),
    _Panel("Rank", "step", "y", _ranks, "No rank was logged."),
    _Panel("The head's norm and its bound", "step", "y", _norms, "There is no linear head."),
    _Panel("Usefulness", "step", "", _usefulness, "This needs labels."),
    _Panel("effective_rank by layer", "", "y", _ranks_by_layer, "No rank was logged."),
    _Panel("Drift by layer", "", "", _drift_by_layer, "Pass drift=True and a probe."),
)
