"""The picture of the spectrum over a run. Needs matplotlib, the `plot` extra."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_EARLIER_SPECTRA = 12


def can_draw() -> bool:
    return find_spec("matplotlib") is not None


class SpectrumHistory:
    """The latest spectrum, and a bounded number of earlier ones at even intervals."""

    def __init__(self) -> None:
        self._earlier: list[tuple[int, Tensor]] = []
        self._latest: tuple[int, Tensor] | None = None
        self._added = 0
        self._interval = 1

    def add(self, step: int, eigenvalues: Tensor) -> None:
        if self._latest is not None and (self._added - 1) % self._interval == 0:
            self._earlier.append(self._latest)
            if len(self._earlier) > _MOST_EARLIER_SPECTRA:
                self._earlier = self._earlier[::2]
                self._interval *= 2
        self._latest = (step, eigenvalues.cpu())
        self._added += 1

    @property
    def spectra(self) -> list[tuple[int, Tensor]]:
        """(step, eigenvalues), oldest first."""
        return [] if self._latest is None else [*self._earlier, self._latest]


def draw_spectra(title: str, spectra: list[tuple[int, Tensor]]) -> Figure:
    """λᵢ against i on log axes, for the last of `spectra`, with the others faded behind it."""
    # Not pyplot, whose current figure and backend belong to the user.
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5, 3.5), dpi=120, layout="constrained")
    axes = figure.subplots()
    for position, (step, eigenvalues) in enumerate(spectra, start=1):
        positive = eigenvalues[eigenvalues > 0].numpy()
        is_last = position == len(spectra)
        axes.loglog(
            range(1, len(positive) + 1),
            positive,
            color="tab:blue" if is_last else "black",
            alpha=1.0 if is_last else 0.1 + 0.3 * position / len(spectra),
            linewidth=1.8 if is_last else 0.8,
            marker="." if is_last else "",
            label=f"step {step}" if is_last or position == 1 else None,
        )
    axes.set(xlabel="index", ylabel="eigenvalue of K/n")
    axes.set_title(title, parse_math=False)
    axes.legend(frameon=False, loc="lower left")
    return figure
