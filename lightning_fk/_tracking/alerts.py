"""Tell a collapse from the fall in rank that healthy training brings."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from lightning_fk._features.capture import Calls, Capture
from lightning_fk._features.heads import count_outputs
from lightning_fk._features.host import Host
from lightning_fk._features.taps import Tap
from lightning_fk._features.watchlist import shaping_of
from lightning_fk._messages import Warner
from lightning_fk._output.curves import Scalars, tag
from lightning_fk._stats import spectrum, supervised
from lightning_fk._stats.decomposition import Decomposition, Location
from lightning_fk._stats.moments import Moments
from lightning_fk._tracking.analysis import Analysis, PooledModule
from lightning_fk._tracking.labels import LEAST_ROWS_OF_A_CLASS, ByClass
from lightning_fk._tracking.options import TrackingOptions
from lightning_fk._tracking.sources import Found

_LEAST_ROWS = 32
# Early training can pass through such a state, so it has to last for this many reports.
_REPORTS = 2
_DEAD_SHARE, _DEAD_RISE = 0.75, 0.25
_VARIANCE_SHARE = 1e-3
_LOW_RANK, _RANK_FALL = 1.5, 2.0
# One direction can be all that a task needs. It may be if the task has few outputs, and it is if
# the alignment with the targets has held up.
_FEW_OUTPUTS, _ALIGNMENT_KEPT = 5, 0.5
_LARGE_FALL, _REPORTS_OF_A_FALL = 10, 3
# A class that is never recognised is news only once the others mostly are.
_GOOD_RECALL, _LOW_SPREAD = 0.6, 1e-3


class _Finding(NamedTuple):
    symptom: str
    curves: tuple[str, ...]
    advice: str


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

    def __init__(
        self, host: Host, capture: Capture[Tap], options: TrackingOptions, warn: Warner
    ) -> None:
        self.is_on = options.alerts and host.ranks.is_first
        self.given: list[str] = []
        self._model, self._capture, self._warn = host.model, capture, warn
        self._name, self._has_targets = options.name, bool(options.targets)
        # Training on several views is not about the labels, so they excuse no collapse.
        self._trains_on_views = False
        self._alerted: set[tuple[Location, str]] = set()
        self._best: dict[tuple[str, Location], Vitals] = {}
        self._highest: dict[str, float] = {}  # by logged name
        self._labels: dict[tuple[str, str], set[int]] = {}  # of the classes last found wanting
        self._streaks: Counter[tuple[str, object]] = Counter()

    def note_training_calls(self, calls: Calls) -> None:
        self._trains_on_views |= any(len(rows) > 1 for rows in calls.values())

    def note_first_batch(self, source: str, totals: Callable[[], Found]) -> None:
        """Start from a source's first batch, as the features may collapse before its report."""
        if self.is_on:
            with self._warn.instead_of_failing("Looking for a collapse"):
                self._note_start(f"{self._name}_{source}", totals())

    def check(
        self, modules: Mapping[Location, PooledModule], analyses: Mapping[Location, Analysis]
    ) -> list[str]:
        """The new alerts for one report. Each curve that one quotes joins its module's scalars."""
        alerts: list[str] = []
        for location, module in modules.items() if self.is_on else ():
            scalars, kernel, labels, _ = analyses[location]
            of_labels, by_class = labels or ({}, None)
            by_class = by_class if location == list(modules)[-1] else None
            if kernel is not None:
                with self._warn.instead_of_failing("Looking for a collapse"):
                    parts = module.decomposition, of_labels, by_class, scalars
                    alerts += self._check_module(module.prefix, location, *parts)
        if alerts:
            self.given += alerts
            self._warn("\n".join(alerts))
        return alerts

    def _note_start(self, prefix: str, found: Found) -> None:
        for module, (sample, unit, labelled, *_) in found.items():
            alignment = 0.0
            if labelled is not None:
                # On few rows, much of the alignment is chance.
                paired = labelled.paired()
                chance = supervised.chance_alignment(paired)
                alignment = max(float(supervised.alignment(paired) - 2 * chance), 0.0)
            if math.isfinite(sum(vitals := Vitals.of(unit or sample, alignment))):
                self._best.setdefault((tag(prefix, module.layer), module), vitals)

    def _check_module(
        self,
        prefix: str,
        module: Location,
        inside: Decomposition,
        of_labels: Scalars,
        by_class: ByClass | None,
        logged: Scalars,
    ) -> list[str]:
        """What to say of the report under `prefix`. Each curve that it quotes joins `logged`."""
        if inside.moments.num_samples < _LEAST_ROWS:
            return []
        for name in logged.keys() & {"effective_rank", "trace"}:
            curve = tag(prefix, name)
            self._highest[curve] = max(self._highest.get(curve, 0), logged[name])
        alignment = 0.0 if self._trains_on_views else of_labels.get("alignment", 0.0)
        findings = {"all": self._of_features(prefix, module, Vitals.of(inside.moments, alignment))}
        # Where all features collapse, the classes fail with them, and that is no news.
        is_sick = self._streaks[prefix, "sick"] or self._streaks[prefix, "low"]
        if by_class and not is_sick and (module, "all") not in self._alerted:
            findings["class"] = self._of_classes(prefix, by_class)
        alerts, side = [], "input" if module.reads_input else "output"
        for kind, finding in findings.items():
            if finding and (module, kind) not in self._alerted:
                self._alerted.add((module, kind))
                known = of_labels | inside.scalars(finding.curves)
                logged |= {name: known[name] for name in finding.curves}
                quotes = " and ".join(self._quote(tag(prefix, n), known[n]) for n in finding.curves)
                place = f"At the {side} of {module.name!r}"
                alerts.append(f"{place}, {finding.symptom}: {quotes}. {finding.advice}")
        return alerts

    def _of_features(self, prefix: str, module: Location, now: Vitals) -> _Finding | None:
        if not math.isfinite(sum(now)):
            return None
        best = self._best[prefix, module] = self._best.get((prefix, module), now).or_better(now)
        outputs = count_outputs(self._model, self._capture.head) or math.inf
        is_useful = now.alignment > _ALIGNMENT_KEPT * best.alignment
        may_be_enough = is_useful or outputs <= _FEW_OUTPUTS
        has_collapsed = now.rank < min(_LOW_RANK, best.rank / _RANK_FALL) and not may_be_enough
        # A classifier needs about as many directions as it has classes.
        fits_the_head = not now.alignment and 2 * now.rank > outputs
        has_fallen = now.rank < best.rank / _LARGE_FALL and not (may_be_enough or fits_the_head)
        is_sick = _has_died(now, best) or _has_shrunk(now, best) or has_collapsed
        streaks = self._streak(prefix, "sick", is_sick), self._streak(prefix, "low", has_fallen)
        if streaks[0] < _REPORTS and streaks[1] < _REPORTS_OF_A_FALL:
            return None
        shaping = shaping_of(self._model)
        if _has_died(now, best):
            # A dead ReLU passes no gradient, so a penalty behind it could not revive it.
            penalty = "fk.SpectralRegularizer('isotropy', grad_ratio=0.3, layers=[...])"
            is_new = shaping.keys() <= {module.unlabelled}
            more = f", or try {penalty} before their activation" if is_new else ""
            return _Finding("units have died", ("dead_units",), f"Lower the learning rate{more}.")
        if self._trains_on_views and self._capture.head is not None:
            # The loss compares the head's outputs, which could collapse behind any earlier cure.
            module = Location(self._capture.head.location.name, reads_input=False)
        place = f"head={module.name!r}" if module.reads_input else f"layers={[module.name]!r}"
        # This weight measured best against a loss between views, but would drown a supervised one.
        weight = "weight=9, " if self._trains_on_views else ""
        advice = f"Try fk.SpectralRegularizer('isotropy', {weight}{place}, centered=True)."
        if rule := shaping.get(module.unlabelled):
            advice = f"{rule} acts there already. Change its strength, or lower the learning rate."
        if _has_shrunk(now, best):
            symptom = f"the scale has collapsed, to a total variance of {now.variance:.2g}"
            return _Finding(symptom, ("trace", "effective_rank"), advice)
        if not (now.alignment or self._has_targets or self._trains_on_views):
            advice += " If your task needs so few directions, pass the monitor its `targets=`."
        symptom = f"the rank has {'collapsed' if has_collapsed else 'fallen and stayed low'}"
        return _Finding(symptom, ("effective_rank",), advice)

    def _of_classes(self, prefix: str, classes: ByClass) -> _Finding | None:
        is_large, recalls = classes.sizes >= LEAST_ROWS_OF_A_CLASS, classes.recalls
        others_are_known = recalls[recalls > 0].sum() >= _GOOD_RECALL * (len(recalls) - 1)
        is_missed = is_large & (recalls == 0) & others_are_known
        is_a_point = is_large & (classes.spreads < _LOW_SPREAD)
        missed = self._lasting(prefix, "missed", set(classes.labels[is_missed].tolist()))
        points = self._lasting(prefix, "point", set(classes.labels[is_a_point].tolist()))
        if missed:
            advice = "Check its labels. If it is rare, draw it more often or give it more weight."
            symptom = f"the linear probe never recognises {missed}"
            return _Finding(symptom, ("linear_probe_worst_recall",), advice)
        if points:
            advice = "Look for duplicates among its samples, or for a cue that gives it away."
            return _Finding(f"{points} has collapsed to a point", ("min_class_spread",), advice)
        return None

    def _lasting(self, prefix: str, kind: str, labels: set[int]) -> str:
        """Those of `labels` that were also given for the last report, as words."""
        lasting = sorted(labels & self._labels.get((prefix, kind), set()))
        self._labels[prefix, kind] = labels
        return " and ".join(f"class {label}" for label in lasting[:5])

    def _streak(self, prefix: str, kind: str, goes_on: bool) -> int:
        self._streaks[prefix, kind] = self._streaks[prefix, kind] + 1 if goes_on else 0
        return self._streaks[prefix, kind]

    def _quote(self, curve: str, value: float) -> str:
        highest = self._highest.get(curve, 0)
        before = f" (it was {highest:.3g})" if highest > 1.5 * value else ""
        return f"{curve} is {value:.3g}{before}"


def _has_died(now: Vitals, best: Vitals) -> bool:
    return best.dead < 1 and now.dead >= max(_DEAD_SHARE, min(best.dead + _DEAD_RISE, 1))


def _has_shrunk(now: Vitals, best: Vitals) -> bool:
    return now.variance < _VARIANCE_SHARE * min(best.variance, 1.0)
