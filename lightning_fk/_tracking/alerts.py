"""Tell a collapse from the fall in rank that healthy training brings."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from lightning_fk._stats import spectrum, supervised
from lightning_fk._stats.decomposition import Location
from lightning_fk._stats.moments import Moments
from lightning_fk._tracking.collector import Found
from lightning_fk._tracking.report import tag

_LEAST_ROWS = 32
# Early training can pass through such a state, so it has to last for this many reports.
_REPORTS = 2
_DEAD_SHARE, _DEAD_RISE = 0.75, 0.25
_VARIANCE_SHARE = 1e-3
_LOW_RANK, _RANK_FALL = 1.5, 2.0
# One direction can be all that a task needs. It may be if the task has few outputs, and it is if
# the alignment with the targets has held up.
_FEW_OUTPUTS, _ALIGNMENT_KEPT = 5, 0.5


class Vitals(NamedTuple):
    """Figures of the centred features that need no decomposition."""

    variance: float  # in total
    rank: float  # the participation ratio
    dead: float
    alignment: float  # 0 if there are no targets

    @classmethod
    def of(cls, moments: Moments, alignment: float = 0.0) -> Vitals:
        variances = moments.variances()
        rank = spectrum.ratio(variances.sum().square(), moments.squared_covariance())
        dead = spectrum.dead_units(variances)
        return cls(float(variances.sum()), float(rank), float(dead), alignment)

    def or_better(self, other: Vitals) -> Vitals:
        variance, rank = max(self.variance, other.variance), max(self.rank, other.rank)
        return Vitals(
            variance, rank, min(self.dead, other.dead), max(self.alignment, other.alignment)
        )


class Alerts:
    """Compares each report with the best of its source so far, and with that source's first batch.

    Dropout and augmentation change a kernel, so one source says nothing of another.
    """

    def __init__(self, count_outputs: Callable[[], int | None]) -> None:
        """`count_outputs()` is the width of the model's last linear layer."""
        self._count_outputs = count_outputs
        # Training on several views is not about the labels, so they excuse no collapse.
        self.trains_on_views = False
        self._alerted: set[Location] = set()
        self._best: dict[tuple[str, Location], Vitals] = {}
        self._streaks: Counter[str] = Counter()

    def note_first_batch(self, prefix: str, found: Found) -> None:
        for module, (sample, unit, labelled, _) in found.items():
            alignment = 0.0
            if labelled is not None:
                # On few rows, much of the alignment is chance.
                paired = labelled.paired()
                chance = supervised.chance_alignment(paired)
                alignment = max(float(supervised.alignment(paired) - 2 * chance), 0.0)
            if math.isfinite(sum(vitals := Vitals.of(unit or sample, alignment))):
                self._best.setdefault((tag(prefix, module.layer), module), vitals)

    def check(
        self, prefix: str, module: Location, moments: Moments, alignment: float
    ) -> str | None:
        """What to say of the report logged under `prefix`. A module is spoken of once."""
        if module in self._alerted or moments.num_samples < _LEAST_ROWS:
            return None
        now = Vitals.of(moments, 0.0 if self.trains_on_views else alignment)
        if not math.isfinite(sum(now)):
            return None
        best = self._best[prefix, module] = self._best.get((prefix, module), now).or_better(now)
        symptom = self._symptom(now, best)
        self._streaks[prefix] = self._streaks[prefix] + 1 if symptom else 0
        if self._streaks[prefix] < _REPORTS:
            return None
        self._alerted.add(module)
        side, argument = ("input", "head") if module.reads_input else ("output", "layers")
        place = f"{argument}={module.name if module.reads_input else [module.name]!r}"
        cure = f"Try fk.SpectralRegularizer('isotropy', {place}, centered=True)."
        if _has_died(now, best):
            # A dead ReLU passes no gradient, so a penalty behind it could not revive it.
            cure = (
                "Lower the learning rate, or try fk.SpectralRegularizer('isotropy', layers=[...]) "
                "on the layer before their activation."
            )
        elif not _has_shrunk(now, best) and not now.alignment:
            cure += " If your task needs only one direction, pass the monitor its `targets=`."
        return f"At the {side} of {module.name!r}, {symptom} (in {prefix}). {cure}"

    def _symptom(self, now: Vitals, best: Vitals) -> str | None:
        if _has_died(now, best):
            return f"units have died: {now.dead:.0%} do not vary, against {best.dead:.0%} at best"
        if _has_shrunk(now, best):
            return (
                "the scale has collapsed: the features' total variance fell from "
                f"{best.variance:.3g} to {now.variance:.3g}"
            )
        has_few_outputs = (self._count_outputs() or math.inf) <= _FEW_OUTPUTS
        is_enough = has_few_outputs or now.alignment > _ALIGNMENT_KEPT * best.alignment
        if now.rank < min(_LOW_RANK, best.rank / _RANK_FALL) and not is_enough:
            return (
                "the rank has collapsed: the participation ratio of the centred features fell from "
                f"{best.rank:.3g} to {now.rank:.3g}"
            )
        return None


def _has_died(now: Vitals, best: Vitals) -> bool:
    return best.dead < 1 and now.dead >= max(_DEAD_SHARE, min(best.dead + _DEAD_RISE, 1))


def _has_shrunk(now: Vitals, best: Vitals) -> bool:
    return now.variance < _VARIANCE_SHARE * min(best.variance, 1.0)
