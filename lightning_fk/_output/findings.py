"""What the diagnosis reports, as data and as text."""

import ast
import re
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

KINDS = (
    *("nonfinite", "exploding", "not_learning", "no_signal", "overfitting", "shift"),
    *("collapse", "dead_units", "class"),
)
_INDENT = "    "
_TITLE = re.compile(r"(\w+) at (.+), step (\d+)(?:, from (\w+))?:")


@dataclass(frozen=True)
class Finding:
    """Something that is wrong with a run.

    Get them as the `findings` of a monitor, a Tracker, the Hugging Face callback or a History.

    Attributes:
        kind: "nonfinite", "exploding", "not_learning", "no_signal", "overfitting", "shift",
            "collapse", "dead_units" or "class".
        module: The first module where it shows, named as in `named_modules()`.
        step: When it first showed. For "overfitting", the step at which validation was best.
        message: What was seen, and what to do about it.
        cause: None if this is a cause. For a symptom, the kind of the finding that it follows from.

    Examples:
        >>> import torch, warnings, lightning_fk as fk
        >>> model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Linear(4, 3))
        >>> tracker = fk.Tracker(model, head="1")
        >>> with warnings.catch_warnings(record=True):
        ...     warnings.simplefilter("always")
        ...     with tracker.watch("train"):
        ...         outputs = model(torch.tensor([[1.0, torch.nan]]))
        ...     values = tracker.report("train")
        >>> [(finding.kind, finding.module, finding.step) for finding in tracker.findings]
        [('nonfinite', '0', 0)]
        >>> tracker.close()
    """

    __module__ = "lightning_fk"
    kind: str
    module: str
    step: int
    message: str
    cause: str | None = None


def number(value: float) -> str:
    """With about three digits, as a message gives it."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"


def text_of(findings: Sequence[Finding], width: int = sys.maxsize) -> str:
    """Each finding as a title and an indented message. A symptom is indented under its cause."""
    parts = []
    for finding in findings:
        origin = f", from {finding.cause}" if finding.cause else ""
        title = f"{finding.kind} at {finding.module!r}, step {finding.step}{origin}:"
        indent = _INDENT if finding.cause else ""
        room = width - len(indent + _INDENT)
        lines = textwrap.wrap(finding.message, room, break_long_words=False, break_on_hyphens=False)
        parts.append(textwrap.indent(f"\n{_INDENT}".join([title, *lines]), indent))
    return "\n".join(parts)


def findings_in(text: str) -> tuple[Finding, ...]:
    """The inverse of `text_of`."""
    found: list[tuple[re.Match[str], list[str]]] = []
    for line in map(str.strip, text.splitlines()):
        if title := _TITLE.fullmatch(line):
            found.append((title, []))
        elif found:
            found[-1][1].append(line)
    return tuple(
        Finding(title[1], ast.literal_eval(title[2]), int(title[3]), " ".join(lines), title[4])
        for title, lines in found
    )
