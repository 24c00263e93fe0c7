"""What a run's curves come to, in a few plain lines."""

import math
import textwrap
from collections.abc import Mapping, Sequence

from lightning_fk._output.curves import Curves, tag

_MOST_MOVERS = 3
_SCORES = "linear_probe_accuracy", "linear_probe_r2", "knn_accuracy"


def verdict(
    curves: Curves,
    worst_classes: Mapping[tuple[str, str], tuple[int, int, float]],
    alerts: Sequence[str] | None,
) -> str:
    """The verdict's text, which is empty if nothing was reported.

    `worst_classes` has a label, size and recall by source and layer. `alerts` is None if they are
    turned off.
    """
    source = curves.main_source()
    layers, steps = curves.telling_layers(source), curves.steps(source)
    if not layers:
        return ""
    ranks = [(source, layer, name) for layer in layers for name in ("effective_rank", "rankme")]
    lines = {
        "Rank": _changes(curves, ranks),
        "Norm": _changes(curves, [(source, "", "rkhs_norm"), (source, "", "steady_bound")]),
        "Usefulness": _usefulness(curves, layers[0]),
        "Layers": _movers(curves, source),
        "Worst class": _worst_class(worst_classes, layers[0]),
        "Alerts": "none." if alerts == [] else "",
    }
    texts = [f"{title}: {text}" for title, text in lines.items() if text]
    texts += [f"Alert: {alert}" for alert in alerts or ()]
    span = f"from step {min(steps):,} to" if len(steps) > 1 else "at step"
    look = {"initial_indent": "  ", "subsequent_indent": "    ", "break_long_words": False}
    wrapped = (textwrap.fill(text, 96, **look) for text in texts)  # type: ignore[arg-type]
    return "\n".join([f"The features on the {source} rows, {span} {max(steps):,}:", *wrapped])


def _changes(curves: Curves, keys: list[tuple[str, str, str]], *, with_source: bool = False) -> str:
    """A value is given with its step if that is not the one in the verdict's first line."""
    steps, parts = curves.steps(curves.main_source()), []

    def dated(point: tuple[int, float], announced: int) -> str:
        step, value = point
        return _number(value) if step == announced else f"{_number(value)} at step {step:,}"

    for key in filter(curves.scalars.__contains__, keys):
        points = curves.scalars[key]
        change = f"went from {dated(points[0], min(steps))} to" if len(points) > 1 else "is"
        last = dated(points[-1], max(steps))
        parts.append(f"{tag(*key if with_source else key[1:])} {change} {last}")
    return "; ".join(parts) + "." if parts else ""


def _usefulness(curves: Curves, layer: str) -> str:
    keys = [(source, layer, name) for name in _SCORES for source in ("probe", "val")]
    text = _changes(curves, keys, with_source=True)
    for name in _SCORES[:2]:
        pair = [curves.scalars.get((source, layer, name), [])[-1:] for source in ("probe", "val")]
        if all(pair):
            gap = pair[0][0][1] - pair[1][0][1]
            text += f" The linear probe's gap, probe less val, is {gap:.3f}."
    return text


def _movers(curves: Curves, source: str) -> str:
    def logged(name: str) -> dict[str, list[tuple[int, float]]]:
        keys = {repr(at) if at else "the head's input": at for at in curves.layers(source)}
        found = {label: curves.scalars.get((source, at, name), []) for label, at in keys.items()}
        return {label: points for label, points in found.items() if len(points) > 1}

    if drifts := logged("cka_to_start"):
        order = sorted(drifts, key=lambda label: drifts[label][-1][1])[:_MOST_MOVERS]
        parts = [f"{label} ({drifts[label][-1][1]:.2f})" for label in order]
        return f"the lowest cka_to_start, and so the most change, is at {', then '.join(parts)}."
    ends = {at: (x[0][1], x[-1][1]) for at, x in logged("effective_rank").items() if x[0][1] > 0}
    if len(ends) < 2:
        return ""
    order = sorted(ends, key=lambda at: -abs(math.log(max(ends[at][1], 1e-9) / ends[at][0])))
    parts = [f"{at} ({' to '.join(map(_number, ends[at]))})" for at in order[:_MOST_MOVERS]]
    return f"effective_rank changed most at {', then '.join(parts)}."


def _worst_class(worst: Mapping[tuple[str, str], tuple[int, int, float]], layer: str) -> str:
    for source in ("val", "probe"):
        if (source, layer) in worst:
            label, size, recall = worst[source, layer]
            return f"{label}, of whose {size:,} {source} rows the linear probe gets {recall:.0%}."
    return ""


def _number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"
