"""The rows of the Markdown table, and their targets."""

from collections.abc import Callable, Sequence
from statistics import median
from typing import NamedTuple

HEADER = "| work | compared with | target | measured | result | in detail |\n" + "| --- " * 6 + "|"


class Row(NamedTuple):
    work: str
    compared_with: str
    target: str
    measured: str
    is_met: bool | None  # None where there is nothing to meet
    detail: str

    def __str__(self) -> str:
        result = {True: "met", False: "**missed**", None: ""}[self.is_met]
        return f"| {' | '.join([*self[:4], result, self.detail])} |"


class Target(NamedTuple):
    text: str
    holds: Callable[[float], bool | None]
    number_format: str
    unit: str = ""

    def row(self, work: str, compared_with: str, samples: Sequence[float], detail: str) -> Row:
        """Judge the median of `samples`, and show their range if there are several."""
        middle, low, high = (self.number_format.format(f(samples)) for f in (median, min, max))
        spread = f" ({low} to {high}, {len(samples)} pairs)" if len(samples) > 1 else ""
        measured = middle + self.unit + spread
        return Row(work, compared_with, self.text, measured, self.holds(median(samples)), detail)


def at_most(times: float) -> Target:
    return Target(f"at most {times:g}×", lambda ratio: ratio <= times, "{:.2f}", "×")


def faster_by(times: float) -> Target:
    text = "faster" if times == 1 else f"at least {times:g}× faster"
    return Target(text, lambda ratio: ratio >= times, "{:,.2f}", "× as fast")


def added_at_most(share: float) -> Target:
    return Target(f"at most {share:.0%} more time", lambda added: added <= share, "{:+.2%}")


def duration(seconds: float) -> str:
    if abs(seconds) >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1000:.3g} ms"


def mebibytes(size: float) -> str:
    return f"{size / 2**20:,.1f} MiB"
