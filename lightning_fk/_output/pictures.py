"""Which pictures a run has, and when there is time to draw them."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from lightning_fk import _figures as figures
from lightning_fk._output.curves import tag
from lightning_fk._stats import spectrum
from lightning_fk._stats.kernel import FeatureKernel, decomposition_of
from lightning_fk._stats.norms import head_energy

_MOST_EARLIER_SPECTRA = 12
_SHARE_OF_TIME = 0.02
_GUESSED_SECONDS = 0.25  # for a picture, until one has been timed

Draw = Callable[[Any], None]  # on a matplotlib Figure or Axes


class PictureOptions(NamedTuple):
    source: str  # the kind of source to draw, until a more telling kind is reported
    has_norms: bool  # whether the head's energy is drawn


def keep_evenly(kept: dict[int, Any], latest: Any) -> dict[int, Any]:
    """By their numbers, `latest` and a bounded number of the earlier items, at even intervals."""
    number = max(kept, default=-1) + 1
    interval = 2 ** ((number - 1) // _MOST_EARLIER_SPECTRA).bit_length()
    return {at: item for at, item in kept.items() if at % interval == 0} | {number: latest}


class Gallery:
    """Holds the latest of each picture, undrawn, until the run has earned the time for them."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._spectra: dict[str, dict[int, tuple[int, Tensor]]] = defaultdict(dict)
        self._waiting: dict[str, tuple[int, Draw]] = {}
        self._clock, self._start = clock, clock()
        self._spent, self._drawn = 0.0, 0

    def add(
        self, source: str, kernels: Mapping[str, FeatureKernel], step: int, *, has_norms: bool
    ) -> None:
        """Hold the pictures of `kernels`, which are by layer in order. The head's layer is ""."""
        ranks, plots = {}, dict[str, Draw]()
        for layer, kernel in kernels.items():
            prefix, values = tag(source, layer), kernel.eigenvalues
            ranks[layer or "head's input"] = (
                float(spectrum.effective_rank(values)),
                float(spectrum.rankme(values)),
            )
            kept = self._spectra[prefix] = keep_evenly(self._spectra[prefix], (step, values.cpu()))
            spectra = [*kept.values()]
            plots[f"{prefix}/spectrum_plot"] = partial(figures.plot_spectra, spectra=spectra)
            if has_norms and decomposition_of(kernel).head is not None:
                plots[f"{prefix}/head_energy_plot"] = partial(_plot_head_energy, kernel)
        if len(ranks) > 1:
            plots[f"{source}/depth_plot"] = partial(figures.plot_depth, ranks=ranks)
        for name, plot in plots.items():
            self.hold(name, step, partial(figures.draw_small, plot))

    def hold(self, name: str, step: int, draw: Draw) -> None:
        self._waiting[name] = step, draw

    def due(self, *, is_last: bool) -> Iterator[tuple[str, int, Draw]]:
        """The (tag, step, draw) to draw now: all that wait, or none. The caller's work is timed."""
        each = self._spent / self._drawn if self._drawn else _GUESSED_SECONDS
        allowance = _SHARE_OF_TIME * (self._clock() - self._start) - self._spent
        if is_last or each * len(self._waiting) <= allowance:
            waiting, self._waiting = self._waiting, {}
            for name, (step, draw) in waiting.items():
                start = self._clock()
                yield name, step, draw
                self._spent += self._clock() - start
                self._drawn += 1


def _plot_head_energy(kernel: FeatureKernel, axes: Any) -> None:
    """Only this picture needs eigenvectors, so they are found when it is drawn."""
    inside = decomposition_of(kernel)
    figures.plot_head_energy(axes, *head_energy(inside.sample, inside.required_head))
