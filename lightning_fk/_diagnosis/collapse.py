"""The rules `collapse` and `dead_units`. Healthy training lowers the rank too."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

from lightning_fk._diagnosis.evidence import LEAST_BATCHES, Evidence, Suspicion
from lightning_fk._diagnosis.measured import Measured
from lightning_fk._features.capture import Calls, Capture
from lightning_fk._features.heads import count_outputs
from lightning_fk._features.taps import Tap
from lightning_fk._features.watchlist import shaping_of
from lightning_fk._output.findings import number
from lightning_fk._stats import spectrum
from lightning_fk._stats.decomposition import Location
from lightning_fk._stats.moments import Moments

LEAST_ROWS = 32
# Early training can pass through such a state, so it has to last for this many reports.
_REPORTS = 2
_DEAD_SHARE, _DEAD_RISE, _DEAD_FROM_THE_START = 0.75, 0.25, 0.9
_VARIANCE_SHARE = 1e-3
_NARROW_CONE, _NARROWING = 0.02, 10
_LOW_RANK, _RANK_FALL = 1.5, 2.0
# One direction can be all that a task needs. It may be if the task has few outputs, and it is if
# the alignment with the targets has held up.
_FEW_OUTPUTS, _ALIGNMENT_KEPT = 5, 0.5
_BATCHES_OF_A_PLATEAU = 1000
_LARGE_FALL, _REPORTS_OF_A_FALL = 10, 3


class Vitals(NamedTuple):
    """Figures of the features that need no decomposition. For each, more is healthier."""

    variance: float  # in total
    spread: float  # the variance over the mean of ‖φ‖², which for unit rows is 1 − mean cosine
    rank: float  # the participation ratio of the centred features
    alive: float  # 1 − dead_units
    alignment: float  # 0 if there are no targets

    @classmethod
    def of(cls, moments: Moments, alignment: float) -> Vitals:
        variance = (variances := moments.variances()).sum()
        spread = spectrum.ratio(variance, moments.mean_square())
        rank = spectrum.ratio(variance.square(), moments.squared_covariance())
        alive = 1 - spectrum.dead_units(variances)
        return cls(float(variance), float(spread), float(rank), float(alive), alignment)


def has_shrunk(variance: float, highest_variance: float) -> bool:
    return variance < _VARIANCE_SHARE * min(highest_variance, 1.0)


class CollapseRule:
    """Compares each report with the best of its source so far, and with that source's first batch.

    Dropout and augmentation change a kernel, so one source says nothing of another.
    """

    def __init__(self, capture: Capture[Tap], evidence: Evidence) -> None:
        self.trains_on_views = False  # Such training is not about labels, which excuse nothing.
        self._capture, self._evidence = capture, evidence
        self._streaks: Counter[tuple[str, str]] = Counter()

    def note_training_calls(self, calls: Calls) -> None:
        """Views are calls of one shape. The levels of a pyramid differ in theirs."""
        for own in calls.values():
            if len(own) > 1 and len({call.features.shape for call in own}) == 1:
                self.trains_on_views = True

    def note(self, prefix: str, now: Vitals) -> Vitals:
        """The best of each figure so far under `prefix`, with `now`."""
        best = self._evidence.best_vitals
        if math.isfinite(sum(now)):
            best[prefix] = tuple(map(max, now, best.get(prefix, now)))
        return Vitals(*best.get(prefix, now))

    def check(self, module: Measured, *, follows_weights: bool) -> Suspicion | None:
        """It `follows_weights` if training could have revived a unit that was dead at the start."""
        alignment = 0.0 if self.trains_on_views else module.of_labels.get("alignment", 0.0)
        if not math.isfinite(sum(now := Vitals.of(module.kernel.moments, alignment))):
            return None
        best = self.note(module.prefix, now)
        outputs = count_outputs(self._capture.host.model, self._capture.head) or math.inf
        is_useful = now.alignment > _ALIGNMENT_KEPT * best.alignment
        may_be_enough = is_useful or outputs <= _FEW_OUTPUTS
        # A classifier needs about as many directions as it has classes.
        fits_the_head = not now.alignment and 2 * now.rank > outputs
        has_died = best.alive > 0 and now.alive <= min(
            1 - _DEAD_SHARE, max(best.alive - _DEAD_RISE, 0)
        )
        if follows_weights and module.location.reads_input and not may_be_enough:
            has_died |= now.alive <= 1 - _DEAD_FROM_THE_START
        signs = {
            f"the scale has collapsed, to a total variance of {now.variance:.2g}": (
                has_shrunk(now.variance, best.variance)
            ),
            f"all rows have come to point one way, with a mean cosine of {1 - now.spread:.3f}": (
                now.spread < min(_NARROW_CONE, best.spread / _NARROWING) and not may_be_enough
            ),
            f"the rank has collapsed, from about {number(best.rank)} directions": (
                now.rank < min(_LOW_RANK, best.rank / _RANK_FALL) and not may_be_enough
            ),
        }
        has_fallen = now.rank < best.rank / _LARGE_FALL and not (may_be_enough or fits_the_head)
        sick = self._streak(module.prefix, "sick", has_died or any(signs.values()))
        low = self._streak(module.prefix, "low", has_fallen)
        is_sure = sick >= _REPORTS or low >= _REPORTS_OF_A_FALL
        if not (is_sure or (sick and self._evidence.batches >= LEAST_BATCHES)):
            return None
        # A language model first learns how frequent each token is, for which one direction does.
        head = self._capture.head
        is_of_tokens = head is not None and head.has_tokens and not self.trains_on_views
        if is_of_tokens and not has_died and self._evidence.batches < _BATCHES_OF_A_PLATEAU:
            is_sure = False
        # A loss between views kills units on its way to a collapse.
        if has_died and not (self.trains_on_views and any(signs.values())):
            curves = module.kernel.scalars(["dead_units"])
            remedy = (
                "A unit that never fires gets no gradient. Lower the learning rate, look for a "
                "large negative bias before the activation, or use one that leaks, such as GELU."
            )
            return module.suspicion(
                "dead_units", "units have died", curves, remedy, is_sure=is_sure
            )
        fallen = f"the rank has fallen from about {number(best.rank)} directions and stayed low"
        symptom = next((text for text, holds in signs.items() if holds), fallen)
        curves = module.kernel.scalars(["effective_rank", "trace"])
        remedy = self._remedy(module.location, has_labels=bool(best.alignment))
        return module.suspicion("collapse", symptom, curves, remedy, is_sure=is_sure)

    def _remedy(self, location: Location, *, has_labels: bool) -> str:
        head, is_of_views = self._capture.head, self.trains_on_views
        if is_of_views and head is not None:
            # The loss compares the head's outputs, which could collapse behind any earlier cure.
            location = Location(head.location.name, reads_input=False)
        if rule := shaping_of(self._capture.host.model).get(location.unlabelled):
            return f"{rule} acts there already. Change its strength, or lower the learning rate."
        remedy = (
            "A loss that only pulls embeddings together is least when all are the same. Give it a "
            "term that pushes them apart, such as negatives or a stop-gradient"
        )
        if not self._evidence.is_pretrained and (is_of_views or not has_labels):
            place = (
                f"head={location.name!r}" if location.reads_input else f"layers={[location.name]!r}"
            )
            # 9 measured best against a loss between views. The default ratio is only a precaution.
            where = f"weight={9 if is_of_views else 0.3}, {place}"
            remedy += f", or add fk.SpectralRegularizer('isotropy', {where}, centered=True)"
        if is_of_views:
            return f"{remedy}."
        few = "" if has_labels else " If your task needs so few directions, pass `targets=`."
        first = "Lower the learning rate, the weight decay or any penalty on the features."
        return f"{first} {remedy}.{few}"

    def _streak(self, prefix: str, kind: str, goes_on: bool) -> int:
        self._streaks[prefix, kind] = self._streaks[prefix, kind] + 1 if goes_on else 0
        return self._streaks[prefix, kind]
