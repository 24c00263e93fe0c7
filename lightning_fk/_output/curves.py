"""One report, and all that a run has reported, as data."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import astuple, dataclass, field
from math import inf
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from lightning_fk._output.findings import Finding
from lightning_fk._stats.kernel import FeatureKernel

K = TypeVar("K")
V = TypeVar("V")
Points = dict[K, list[tuple[int, V]]]  # for each curve, its steps and values
Scalars = dict[str, float]
Spectrum = NDArray[np.float64]  # (m, 2): the index of an eigenvalue, from 1, and its value

_MOST_POINTS = 128
# The probe has fixed rows and weights, and training has neither.
SOURCES = "probe", "val", "train", "test"
LINEAR_SCORES = "linear_probe_accuracy", "linear_probe_r2", "linear_probe_average_precision"
SCORES = *LINEAR_SCORES, "knn_accuracy"


class Report(NamedTuple):
    """The results of one source, by layer. The head's layer is ""."""

    name: str  # of the monitor, such as "fk"
    source: str  # such as "val"
    step: int
    scalars: dict[str, Scalars]
    kernels: dict[str, FeatureKernel]  # those whose spectrum could be computed
    texts: dict[str, str]  # by title
    has_gap: bool = False  # whether a failure has left out some or all of it
    is_opening: bool = False  # whether it is of the weights before the first step
    # For the dashboard and the overview alone, by names such as "val/loss".
    losses: Mapping[str, float] = {}
    # More scalars, by layer or by block. They are apart since blocks have an order of their own.
    signs: Mapping[str, Scalars] = {}

    @property
    def prefix(self) -> str:
        """Such as "fk_val"."""
        return f"{self.name}_{self.source}"

    @property
    def values(self) -> Scalars:
        """All scalars by their logged names, such as "fk_val/body/trace"."""
        return {tag(self.prefix, *key): value for key, value in self.by_layer_and_name.items()}

    @property
    def by_layer_and_name(self) -> dict[tuple[str, str], float]:
        both = *self.scalars.items(), *self.signs.items()
        return {(layer, name): value for layer, named in both for name, value in named.items()}


def is_validation(source: str) -> bool:
    return source.partition("/")[0] == "val"


def tag(*parts: str) -> str:
    """A logged name, or its start, from a prefix, a layer and a name. Empty parts are left out."""
    return "/".join(filter(None, parts))


def head_last(layers: Iterable[str]) -> list[str]:
    """Each of these layers once and in their order, but with the head's "" at the end."""
    return sorted(dict.fromkeys(layers), key=lambda layer: not layer)


def evenly(items: list[V], most: int) -> list[V]:
    """At `most` so many of `items`, evenly from the first to the last."""
    return [items[round(at)] for at in np.linspace(0, len(items) - 1, min(len(items), most))]


def thinned(eigenvalues: NDArray[np.float64]) -> Spectrum:
    """The positive ones of descending `eigenvalues`, or at most 128 of them, even on a log axis."""
    count = int((eigenvalues > 0).sum())
    indices = np.arange(1, count + 1)
    if count > _MOST_POINTS:
        indices = np.unique(np.geomspace(1, count, _MOST_POINTS).round().astype(int))
    return np.column_stack([indices, eigenvalues[indices - 1]])


@dataclass
class Curves:
    """Lists of (step, value), in the order of reporting."""

    # By source, layer and name.
    scalars: dict[tuple[str, str, str], list[tuple[int, float]]] = field(default_factory=dict)
    # By source and layer.
    spectra: dict[tuple[str, str], list[tuple[int, Spectrum]]] = field(default_factory=dict)
    # By names such as "val/loss".
    losses: dict[str, list[tuple[int, float]]] = field(default_factory=dict)
    # All findings of the run, each time that they changed.
    findings: list[tuple[int, tuple[Finding, ...]]] = field(default_factory=list)

    def add(self, report: Report) -> None:
        for key, value in report.by_layer_and_name.items():
            self.scalars.setdefault((report.source, *key), []).append((report.step, value))
        for layer, kernel in report.kernels.items():
            spectra = self.spectra.setdefault((report.source, layer), [])
            spectra.append((report.step, thinned(kernel.eigenvalues.cpu().numpy())))
        for name, value in report.losses.items():
            self.losses.setdefault(name, []).append((report.step, value))

    def last_findings(self) -> tuple[Finding, ...]:
        return self.findings[-1][1] if self.findings else ()

    def steps(self, source: str | None = None) -> set[int]:
        curves = (points for key, points in self.scalars.items() if source in (None, key[0]))
        return {step for points in curves for step, _ in points}

    def before(self, step: int) -> Curves:
        return self._cut(lambda _: step, [point for point in self.findings if point[0] < step])

    def followed_by(self, later: Curves) -> Curves:
        """Both as one run. Steps that were trained twice have the later values.

        An evaluation by a new trainer counts from 0, so it is moved behind the last step.
        """
        earlier, least, last = self, 0, max(self.steps("train"), default=-1)
        if not later.steps("train"):
            least = last + 1
        # A Tracker's other sources may count in steps of their own.
        elif min(later.steps("train") | (later.steps("probe") & self.steps("probe") & {0})) <= last:
            earlier = self.before(min(later.steps()))
        else:
            curves = ChainMap[Any, Any](later.scalars, later.spectra, later.losses)
            earlier = self._cut(lambda x: curves[x][0][0] if x in curves else inf, self.findings)
        return Curves(
            _joined(earlier.scalars, later.scalars, least),
            _joined(earlier.spectra, later.spectra, least),
            _joined(earlier.losses, later.losses, least),
            earlier.findings + later.findings,
        )

    def main_source(self) -> str:
        """The source that tells most about a run."""
        logged = [source for source, _, _ in self.scalars]
        return next((source for source in [*SOURCES, *logged] if source in logged), "train")

    def layers(self, source: str) -> list[str]:
        """From the first to the last, which is the head's "" if there is one."""
        return head_last(key[1] for key in self.scalars if key[::2] == (source, "num_samples"))

    def telling_layers(self, source: str) -> list[str]:
        """A backbone and the head, if those are all that there are, and else the last layer."""
        layers = self.layers(source)
        return layers if layers[1:] == [""] else layers[-1:]

    def scored_layer(self) -> str:
        """The first of the `telling_layers` that has a score for the labels, or else ""."""
        scored = {layer for _, layer, name in self.scalars if name in SCORES}
        return next(filter(scored.__contains__, self.telling_layers(self.main_source())), "")

    def as_data(self) -> dict[str, Any]:
        spectra = {
            key: [(step, spectrum.tolist()) for step, spectrum in points]
            for key, points in self.spectra.items()
        }
        return {
            "scalars": _joined(self.scalars, {}, 0),
            "spectra": spectra,
            "losses": _joined(self.losses, {}, 0),
            "findings": [(step, [*map(astuple, found)]) for step, found in self.findings],
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Curves:
        spectra = {
            key: [(step, np.reshape(spectrum, (-1, 2))) for step, spectrum in points]
            for key, points in data["spectra"].items()
        }
        # Version 1 of a History has neither losses nor findings.
        losses = _joined(data.get("losses", {}), {}, 0)
        findings = [
            (step, tuple(Finding(*fields) for fields in found))
            for step, found in data.get("findings", ())
        ]
        return cls(_joined(data["scalars"], {}, 0), spectra, losses, findings)

    def _cut(self, end_of: Callable[[Any], float], findings: Any) -> Curves:
        """With these `findings`, and each curve only before the step `end_of(its key)`."""

        def cut(curves: Points[K, V]) -> Points[K, V]:
            kept = {key: [x for x in curves[key] if x[0] < end_of(key)] for key in curves}
            return {key: points for key, points in kept.items() if points}

        return Curves(cut(self.scalars), cut(self.spectra), cut(self.losses), findings)


def _joined(earlier: Points[K, V], later: Points[K, V], least_step: int) -> Points[K, V]:
    return {
        key: earlier.get(key, []) + [(max(step, least_step), x) for step, x in later.get(key, [])]
        for key in earlier | later
    }
