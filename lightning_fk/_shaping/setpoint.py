"""The rule by which the user names the spectrum, and feedback sets the weight."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from lightning_fk._arguments import is_finite_number
from lightning_fk._capture.tap import Tap
from lightning_fk._messages import Warner
from lightning_fk._shaping.batch import Batch
from lightning_fk._shaping.differentiable import with_slope
from lightning_fk._shaping.feedback import Feedback, Setpoint
from lightning_fk._shaping.rule import GradientNorms, Progress, Rule, Term
from lightning_fk._stats.moments import Moments

# A setpoint counts as missed once the statistic has been this far off for this many batches on end.
_MISSED_FACTOR = 1.25
_MISSED_BATCHES = 500
_IDLE_BATCHES = 20


class HoldSetpoint(Rule):
    """Pushes a statistic of each module towards a setpoint, as `SpectrumController` describes."""

    def __init__(self, owner: str, arguments: Mapping[str, Any]) -> None:
        self._setpoint = _checked_setpoint(arguments["effective_rank"], arguments["max_op_norm"])
        self._owner, self.centered = owner, arguments["centered"]
        self.label = "max_op_norm" if self._setpoint.is_cap else "effective_rank"
        self.load({})

    def __repr__(self) -> str:
        return f"{self._owner}({self.label}={self._setpoint.value:g})"

    def as_data(self) -> dict[str, Any]:
        return {name: feedback.as_data() for name, feedback in self._feedback.items()}

    def load(self, data: dict[str, Any]) -> None:
        self._feedback = {name: Feedback.from_data(data[name]) for name in data}
        self._streaks: Counter[tuple[str, str]] = Counter()

    def term(self, name: str, batch: Batch, head: Tap | None, progress: Progress) -> Term:
        setpoint = self._setpoint
        if not setpoint.is_cap and setpoint.value > batch.width:
            raise ValueError(
                f"{self} cannot be reached: the features of {name!r} have only "
                f"{batch.width} dimensions. Lower the setpoint, or widen the layer."
            )
        feedback = self._feedback.get(name)
        if feedback is None or feedback.moments.width != batch.width:  # as for a replaced module
            feedback = Feedback(Moments.empty())
        moments = feedback.moments_with(batch, setpoint)
        measured, slope = setpoint.measure(moments, batch.own_rows.detach(), self.centered)
        error = setpoint.error(measured)
        weight = feedback.weight(error)
        loss = with_slope(slope.new_full((), feedback.loss(error)), batch.own_rows, weight * slope)

        def learn(norms: GradientNorms, warn: Warner) -> None:
            updated = feedback.updated(setpoint, moments, error, norms.task, norms.slope)
            self._feedback[name] = updated
            self._watch_for_a_miss(name, measured, norms.task, warn)

        return Term(loss, measured, weight, slope=slope, learn=learn)

    def value_and_weight(self, terms: list[Term]) -> tuple[float, float]:
        furthest = max(terms, key=lambda term: self._setpoint.factor_off(term.value))
        return furthest.value, furthest.weight

    def remedy_for_dead_features(self, term: Term) -> str:
        return f"Its weight is {term.weight:.3g}. Choose a setpoint nearer to the unshaped value."

    def _watch_for_a_miss(self, name: str, measured: float, task: float, warn: Warner) -> None:
        factor_off = self._setpoint.factor_off(measured)
        if self._streak(name, "idle", factor_off > 1 and not task) == _IDLE_BATCHES:
            warn(
                f"{self} cannot act: it pushes in proportion to the task's gradient at "
                f"{name!r}, and has found none for {_IDLE_BATCHES} batches. Name a module "
                "whose output the loss depends on, or use a penalty with a weight."
            )
        if self._streak(name, "off", factor_off > _MISSED_FACTOR) == _MISSED_BATCHES:
            warn(
                f"{self} has been off its target for {_MISSED_BATCHES} batches: {name!r} is "
                f"at {measured:.3g}. A narrower layer before it, dead units, a normalisation or "
                "too few samples can put a setpoint out of reach. Choose a nearer one.",
                topic=f"{name} is off target",
            )

    def _streak(self, name: str, kind: str, goes_on: bool) -> int:
        key = name, kind
        self._streaks[key] = self._streaks[key] + 1 if goes_on else 0
        return self._streaks[key]


def _checked_setpoint(effective_rank: float | None, max_op_norm: float | None) -> Setpoint:
    if effective_rank is not None and max_op_norm is None:
        if not is_finite_number(effective_rank) or effective_rank < 1:
            raise ValueError(
                f"`effective_rank={effective_rank!r}` cannot be reached. "
                "Pass a number from 1 to the width of the features."
            )
        return Setpoint(effective_rank, is_cap=False)
    if max_op_norm is not None and effective_rank is None:
        if not is_finite_number(max_op_norm) or max_op_norm <= 0:
            raise ValueError(
                f"`max_op_norm={max_op_norm!r}` cannot be reached. Pass a positive, finite number."
            )
        return Setpoint(max_op_norm, is_cap=True)
    raise ValueError(
        "A controller needs one target value, its setpoint: pass `effective_rank=` or "
        "`max_op_norm=`. For both, use two controllers."
    )
