"""What a run's curves come to, in a few plain lines."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from lightning_fk._messages import few_rows
from lightning_fk._output.curves import SCORES, Curves, tag
from lightning_fk._output.findings import KINDS, Finding, number, text_of

_MOST_MOVERS, _UNMOVED_CKA, _UNMOVED_RANK = 3, 0.995, 0.001


def verdict(
    curves: Curves,
    findings: Sequence[Finding],
    unchecked: Mapping[str, str] | None,
    worst_classes: Mapping[tuple[str, str], tuple[int, int, float]],
    by_statistics: Collection[str],
    widths: Mapping[str, int],
) -> str:
    """The verdict's text, which is empty if nothing was reported or found.

    `unchecked` has what each kind of finding lacked, and is None if findings are turned off.
    `worst_classes` has a label, size and recall by source and layer. `by_statistics` are the
    layers that only running statistics can have changed. `widths` are by names such as "val/body".
    """
    source = curves.main_source()
    layers, steps = curves.telling_layers(source), curves.steps(source)
    found = textwrap.indent(text_of(findings, 92), "    ").splitlines()
    lines = _checks(findings, unchecked)
    if not layers:
        return "\n".join(["The run has no report.", "  Findings:", *found]) if findings else ""
    ranks = [(source, layer, name) for layer in layers for name in ("effective_rank", "rankme")]
    rank = _changes(curves, ranks)
    lines |= {
        "Usefulness": _usefulness(curves, curves.scored_layer()),
        "Rank": rank,
        "Few rows": rank and _few_rows(curves, source, widths),
        "Norm": _changes(curves, [(source, "", "rkhs_norm"), (source, "", "steady_bound")]),
        "Layers": _movers(curves, source, by_statistics),
        "Worst class": _worst_class(worst_classes, curves.scored_layer()),
    }
    texts = [f"{title}: {text}" for title, text in lines.items() if text]
    span = f"from step {min(steps):,} to" if len(steps) > 1 else "at step"
    look = {"initial_indent": "  ", "subsequent_indent": "    ", "break_long_words": False}
    wrapped = (textwrap.fill(text, 96, **look) for text in texts)  # type: ignore[arg-type]
    title = f"The features on the {source} rows, {span} {max(steps):,}:"
    return "\n".join([title, *(["  Findings:", *found] if findings else []), *wrapped])


def _checks(findings: Sequence[Finding], unchecked: Mapping[str, str] | None) -> dict[str, str]:
    if unchecked is None:
        return {}
    by_need = defaultdict(list)
    for kind, need in unchecked.items():
        by_need[need].append(kind)
    lacking = [f"{', '.join(kinds)}, for lack of {need}" for need, kinds in by_need.items()]
    checked = [kind for kind in KINDS if kind not in unchecked]
    return {
        "Findings": "" if findings else "none.",
        "Checked": ", ".join(checked) + "." if checked else "",
        "Not checked": "; ".join(lacking) + "." if lacking else "",
    }


def _changes(curves: Curves, keys: list[tuple[str, str, str]], *, with_source: bool = False) -> str:
    """A value is given with its step if that is not the one in the verdict's first line."""
    steps, parts = curves.steps(curves.main_source()), []

    def dated(point: tuple[int, float], announced: int) -> str:
        step, value = point
        return number(value) if step == announced else f"{number(value)} at step {step:,}"

    for key in filter(curves.scalars.__contains__, keys):
        points = curves.scalars[key]
        change = f"went from {dated(points[0], min(steps))} to" if len(points) > 1 else "is"
        last = dated(points[-1], max(steps))
        parts.append(f"{tag(*key if with_source else key[1:])} {change} {last}")
    return "; ".join(parts) + "." if parts else ""


def _few_rows(curves: Curves, source: str, widths: Mapping[str, int]) -> str:
    """Of the layers whose ranks read low, the one that needs most rows."""
    layers = (at for at in curves.layers(source) if tag(source, at) in widths)
    for layer in sorted(layers, key=lambda at: -widths[tag(source, at)]):
        rows = int(max(count for _, count in curves.scalars[source, layer, "num_samples"]))
        if text := few_rows(rows, widths[tag(source, layer)], _label(layer)):
            return text
    return ""


def _label(layer: str) -> str:
    return repr(layer) if layer else "the head's input"


def _usefulness(curves: Curves, layer: str) -> str:
    keys = [(source, layer, name) for name in SCORES for source in ("probe", "val")]
    text = _changes(curves, keys, with_source=True)
    for name in SCORES[:2]:
        probe, val = (curves.scalars.get((source, layer, name)) for source in ("probe", "val"))
        if probe and val:
            text += f" The linear probe's gap, probe less val, is {probe[-1][1] - val[-1][1]:.3f}."
    return text


def _movers(curves: Curves, source: str, by_statistics: Collection[str]) -> str:
    def logged(name: str) -> dict[str, list[float]]:
        found = {at: curves.scalars.get((source, at, name), []) for at in curves.layers(source)}
        return {at: [value for _, value in x] for at, x in found.items() if len(x) > 1}

    if drifts := {at: values[-1] for at, values in logged("cka_to_start").items()}:
        moved = sorted((at for at in drifts if drifts[at] < _UNMOVED_CKA), key=drifts.__getitem__)
        if not moved:
            return "cka_to_start is 1.00 wherever it is known, so the features have not changed."
        parts = [f"{_label(at)} ({drifts[at]:.2f})" for at in moved[:_MOST_MOVERS]]
        text = f"the lowest cka_to_start, and so the most change, is at {', then '.join(parts)}."
        if alone := [_label(at) for at in moved if at in by_statistics][:_MOST_MOVERS]:
            text += (
                f" At {' and '.join(alone)} it comes from BatchNorm's running statistics alone, "
                "since no weight before it has moved. To keep those too, put it in eval mode."
            )
        return text
    ends = {at: (x[0], x[-1]) for at, x in logged("effective_rank").items() if x[0] > 0}
    sizes = {at: abs(math.log(max(last, 1e-9) / first)) for at, (first, last) in ends.items()}
    moved = sorted((at for at in sizes if sizes[at] > _UNMOVED_RANK), key=lambda at: -sizes[at])
    parts = [f"{_label(at)} ({' to '.join(map(number, ends[at]))})" for at in moved[:_MOST_MOVERS]]
    is_telling = parts and len(ends) > 1
    return f"effective_rank changed most at {', then '.join(parts)}." if is_telling else ""


def _worst_class(worst: Mapping[tuple[str, str], tuple[int, int, float]], layer: str) -> str:
    for source in ("val", "probe"):
        if (source, layer) in worst:
            label, size, recall = worst[source, layer]
            return f"{label}, of whose {size:,} {source} rows the linear probe gets {recall:.0%}."
    return ""
