"""The overview picture: the findings and ten panels, for one run or for several over each other."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lightning_fk._figures import short_name, use_log_scale
from lightning_fk._output.curves import SCORES, Curves, evenly, tag
from lightning_fk._output.findings import Finding

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_SPECTRA, _MOST_NAMED_LAYERS, _MOST_MARKED_POINTS = 6, 12, 30
_MOST_CAUSES, _MOST_LETTERS = 3, 140
_LARGEST = 1e100  # The margins and ticks of an axis overflow well before a float does.
_DASHES = "-", "--", ":", "-."
_RED = "firebrick"
_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
# In inches, and fixed, since a layout engine would draw everything twice.
_WIDTH, _HEIGHT, _TEXT_LINE, _PANEL_HEIGHT = 13, 9.6, 0.24, 2.05
_ROW_BOTTOMS = 7.1, 4.15, 0.95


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
    all_curves = [curves for _, curves in runs]
    banner = _banner_of_one(*all_curves) if len(runs) == 1 else _banner_of_several(runs)
    height = _HEIGHT + _TEXT_LINE * len(banner)
    figure.set_size_inches(_WIDTH, height)
    for row, (text, look) in enumerate(banner):
        figure.text(0.015, 1 - (0.3 + _TEXT_LINE * row) / height, text, size=11, **look, **_PLAIN)
    has_layers = any(curves.layers(curves.main_source())[1:] for curves in all_curves)
    for bottom, panels in zip(_ROW_BOTTOMS, _panels(has_layers), strict=True):
        width = 0.99 / len(panels)
        for column, panel in enumerate(panels):
            box = column * width + 0.06, bottom / height, width - 0.06, _PANEL_HEIGHT / height
            _draw_panel(figure.add_axes(box), panel, all_curves)


def _banner_of_one(curves: Curves) -> list[tuple[str, dict[str, Any]]]:
    """Lines of text, each with its look."""
    lines: list[tuple[str, dict[str, Any]]] = []
    for cause in (causes := _causes(curves))[:_MOST_CAUSES]:
        lines.append((_title(cause), {"color": _RED, "weight": "bold"}))
        sentence = re.split(r"(?<=\.)\s", cause.message)[0]
        texts = textwrap.wrap(sentence, _MOST_LETTERS, max_lines=2, placeholder=" …")
        if kinds := [found.kind for found in curves.last_findings() if found.cause == cause.kind]:
            texts.append(f"Symptoms: {', '.join(dict.fromkeys(kinds))}.")
        lines += [(f"    {text}", {}) for text in texts]
    if kinds := [cause.kind for cause in causes[_MOST_CAUSES:]]:
        lines.append((f"And {len(kinds)} more: {', '.join(dict.fromkeys(kinds))}", {"color": _RED}))
    # A run that was never checked has no entry, and must not pass for healthy.
    start = "No findings. " if curves.findings and not causes else ""
    return [*lines, (f"{start}The features on the {curves.main_source()} rows", {"weight": "bold"})]


def _banner_of_several(runs: Sequence[tuple[str, Curves]]) -> list[tuple[str, dict[str, Any]]]:
    """A line for each run in its colour, which also serves as the legend."""
    lines = []
    for run, (label, curves) in enumerate(runs):
        text = f"{label} ({curves.main_source()} rows)"
        if causes := _causes(curves):
            more = f", and {len(causes) - 1} more" if causes[1:] else ""
            text += f": {_title(causes[0])}{more}"
        elif curves.findings:
            text += ": no findings"
        lines.append((text, {"color": f"C{run}", "weight": "bold"}))
    return lines


def _causes(curves: Curves) -> list[Finding]:
    return [finding for finding in curves.last_findings() if finding.cause is None]


def _title(finding: Finding) -> str:
    return f"{finding.kind} at {short_name(finding.module, 60)!r}, step {finding.step}"


def _draw_panel(axes: Axes, panel: _Panel, runs: list[Curves]) -> None:
    from matplotlib import colormaps
    from matplotlib.lines import Line2D

    is_alone, keys = len(runs) == 1, {}
    found = [panel.lines(curves, is_alone) for curves in runs]
    lines = [line for of_run in found for line in of_run]
    labels = list(dict.fromkeys(line.label for line in lines))
    layers = [] if panel.xlabel else _merged([line.x for line in lines])
    values = np.array([y for line in lines for y in line.y], dtype=float)
    axes.set_title(panel.title, y=1.02)
    if not len(values):
        axes.set(xticks=[], yticks=[])
        axes.text(0.5, 0.5, panel.if_empty, ha="center", color="gray", transform=axes.transAxes)
        return
    values = values[abs(values) < _LARGEST]
    # Some losses are negative.
    is_log = "y" in panel.log_axes and any(values > 0) and all(values >= 0)
    for run, of_run in enumerate(found):
        for label, x, y in of_run:
            place, y = labels.index(label), np.array(y, dtype=float)
            x = np.array([*map(layers.index, x)] if layers else x)
            if layers:  # Two runs may list the same layers in different orders.
                x, y = np.sort(x), y[x.argsort()]
            look: dict[str, Any] = {"color": f"C{place}"}
            if not is_alone:
                look = {"color": f"C{run}", "linestyle": _DASHES[place % len(_DASHES)]}
            elif panel.lines is _spectra:
                look = {"color": colormaps["Blues"](0.3 + 0.7 * (place + 1) / len(labels))}
            keys[label] = look if is_alone else look | {"color": "gray"}
            keys |= _plot(axes, _Line(label, x, y), look, is_log)
        for cause in _causes(runs[run])[: _MOST_CAUSES if is_alone else 1]:
            if panel.xlabel == "step":
                color = _RED if is_alone else f"C{run}"
                axes.axvline(cause.step, color=color, linestyle="--", linewidth=1)
    for name in panel.log_axes if is_log else "":
        use_log_scale(axes, name)
    if not len(values):
        axes.set_yticks([])
    if layers:
        _name_layers(axes, layers)
    elif panel.xlabel == "step":
        axes.locator_params("x", nbins=5, integer=True)
    axes.set_xlabel(panel.xlabel)
    axes.grid(alpha=0.25)
    handles = [Line2D([], [], **look) for look in keys.values()]
    for text in axes.legend(handles, keys.keys(), fontsize=8, framealpha=0.7).get_texts():
        text.set(**_PLAIN)


def _merged(orders: list[list[str]]) -> list[str]:
    """The layers of several runs. Each goes just before the one that follows it in its own run."""
    merged: list[str] = []
    for order in orders:
        place = len(merged)
        for layer in reversed(order):
            if layer not in merged:
                merged.insert(place, layer)
            place = merged.index(layer)
    return merged


def _plot(axes: Axes, line: _Line, look: dict[str, Any], is_log: bool) -> dict[str, Any]:
    """What the axis has no place for is marked on its edge. Returns the looks of those marks."""
    (label, x, y), keys = line, {}
    is_huge, is_zero = ~(abs(y) < _LARGEST), (y == 0) & is_log
    marker = "." if len(y) <= _MOST_MARKED_POINTS or (is_huge | is_zero).any() else ""
    axes.plot(x, np.where(is_huge | is_zero, np.nan, y), marker=marker, label=label, **look)
    for name, marker, edge, at in ("NaN or inf", "x", 1, x[is_huge]), ("0", "v", 0, x[is_zero]):
        if len(at):
            on_edge: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False}
            axes.plot(at, [edge] * len(at), marker, color=look["color"], label=name, **on_edge)
            keys[name] = {"marker": marker, "linestyle": "", "color": "gray"}
    return keys


def _name_layers(axes: Axes, layers: list[str]) -> None:
    places = range(len(layers))[:: -(-len(layers) // _MOST_NAMED_LAYERS)]
    names = [short_name(layers[place]) for place in places]
    axes.set_xticks(places, names, rotation=35, ha="right", size=8, **_PLAIN)


def _over_steps(curves: Curves, wanted: dict[str, tuple[str, str, str]]) -> list[_Line]:
    logged = {label: curves.scalars[key] for label, key in wanted.items() if key in curves.scalars}
    return [_Line(label, *zip(*points, strict=True)) for label, points in logged.items()]


def _losses(curves: Curves, is_alone: bool) -> list[_Line]:
    return [_Line(name, *zip(*curves.losses[name], strict=True)) for name in sorted(curves.losses)]


def _spectra(curves: Curves, is_alone: bool) -> list[_Line]:
    source = curves.main_source()
    spectra = curves.spectra.get((source, (curves.telling_layers(source) or [""])[0]), [])
    if not is_alone:
        ends = {"last report": spectra[-1:], "first report": spectra[:-1][:1]}
        return [_Line(label, *points.T) for label in ends for _, points in ends[label]]
    return [_Line(f"step {step}", *points.T) for step, points in evenly(spectra, _MOST_SPECTRA)]


def _telling(names: Sequence[str], curves: Curves, is_alone: bool) -> list[_Line]:
    source = curves.main_source()
    keys = [(source, layer, name) for layer in curves.telling_layers(source) for name in names]
    return _over_steps(curves, {tag(short_name(key[1]), key[2]): key for key in keys})


def _residual(curves: Curves, is_alone: bool) -> list[_Line]:
    return _over_steps(curves, {"steady_residual": ("probe", "", "steady_residual")})


def _norms(curves: Curves, is_alone: bool) -> list[_Line]:
    source = curves.main_source()
    chain = "steady" if (source, "", "steady_bound") in curves.scalars else "norm"
    names = ["rkhs_norm", f"{chain}_bound", f"{chain}_residual", f"{chain}_gap"]
    return _over_steps(curves, {name: (source, "", name) for name in names[: 4 if is_alone else 2]})


def _usefulness(curves: Curves, is_alone: bool) -> list[_Line]:
    layer = curves.scored_layer()
    keys = [(source, layer, name) for name in SCORES for source in ("val", "probe")]
    return _over_steps(curves, {tag(key[0], short_name(layer), key[2]): key for key in keys})


def _by_layer(name: str, curves: Curves, is_alone: bool) -> list[_Line]:
    source = curves.main_source()
    layers = curves.layers(source)
    if name == "weight_change":  # Its blocks need not be watched.
        source, layers = "train", [at for _, at, other in curves.scalars if other == name]
    found = {
        layer or "head's input": curves.scalars[source, layer, name]
        for layer in layers
        if (source, layer, name) in curves.scalars
    }
    return [
        _Line(label, list(found), [points[place][1] for points in found.values()])
        for label, place in (("last report", -1), ("first report", 0))
        if found
    ]


def _drift_by_layer(curves: Curves, is_alone: bool) -> list[_Line]:
    last = _by_layer("cka_to_start", curves, is_alone)[:1]
    return [
        _Line("1 − cka_to_start, last report", x, (1 - np.array(y)).round(9)) for _, x, y in last
    ]


def _panels(has_layers: bool) -> list[list[_Panel]]:
    """By rows. The first has the curves that docs/which-curve.md trusts."""
    ranks, missing = partial(_telling, ["rankme", "effective_rank"]), "This was not logged."

    def by_layer(name: str, part: str = "layer") -> _Panel:
        return _Panel(f"{name} by {part}", "", "y", partial(_by_layer, name), missing)

    scale = _Panel("trace", "step", "y", partial(_telling, ["trace"]), missing)
    no_probe, no_spectrum = "This needs a probe\nand validation.", "No eigenvalue is positive."
    return [
        [
            _Panel("Loss", "step", "y", _losses, missing),
            _Panel("Usefulness", "step", "", _usefulness, "This needs labels."),
            _Panel("Rank", "step", "y", ranks, missing),
            _Panel("steady_residual", "step", "y", _residual, no_probe),
        ],
        [
            by_layer("trace") if has_layers else scale,
            by_layer("weight_change", "block"),
            by_layer("effective_rank"),
        ],
        [
            _Panel("Spectrum", "index of the eigenvalue", "xy", _spectra, no_spectrum),
            _Panel("The head's norm and its bound", "step", "y", _norms, "No norm was logged."),
            _Panel("Drift by layer", "", "", _drift_by_layer, "Pass drift=True and a probe."),
        ],
    ]
