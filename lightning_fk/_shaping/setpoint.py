"""The rule by which the user names the spectrum, and feedback sets the weight."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_fk._arguments import is_finite_number
from lightning_fk._messages import Warner
from lightning_fk._shaping.batch import Batch, deviations
from lightning_fk._shaping.differentiable import with_slope
from lightning_fk._shaping.feedback import Feedback, Setpoint
from lightning_fk._shaping.rule import Context, Reading, Rule, Streaks, Term, if_sound
from lightning_fk._shaping.statistic import calibration_of, estimated_rank, top_eigenvalue
from lightning_fk._shaping.task_gradient import IDLE_BATCHES, cannot_act, gain

# A setpoint counts as missed once the statistic has been this far off for this many batches on end.
_MISSED_FACTOR = 1.25
_MISSED_BATCHES = 500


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
        states = self._feedback.items()
        return {
            name: feedback.as_data() for name, feedback in states if feedback.moments.num_samples
        }

    def load(self, data: dict[str, Any]) -> None:
        self._feedback = {name: Feedback.from_data(data[name]) for name in data}
        self._streaks = Streaks()

    def term(self, batch: Batch, context: Context) -> Term:
        setpoint, name = self._setpoint, context.name
        if not setpoint.is_cap and setpoint.value > batch.width:
            raise ValueError(
                f"{self} cannot be reached: the features of {name!r} have only "
                f"{batch.width} dimensions. Lower the setpoint, or widen the layer."
            )
        feedback = self._feedback.get(name)
        if feedback is None or feedback.moments.width != batch.width:  # as for a replaced module
            feedback = Feedback.at_start(batch.width)
        feedback = feedback.to(batch.mean.device)
        moments = feedback.moments_with(batch, setpoint)
        moment = moments.second_moment(centered=self.centered)
        if batch.keep is not None:  # It may have left no row at all.
            moment = moment.nan_to_num_()
        centre = moments.mean if self.centered else None
        rows = deviations(batch.own_rows.detach(), centre, batch.keep)
        if setpoint.is_cap:
            found = top_eigenvalue(moment, rows)
        else:
            if feedback.is_due_for_calibration:
                calibrate = partial(calibration_of, moment, setpoint.value)
                feedback = feedback._replace(calibration=context.constant("calibration", calibrate))
            trace = context.constant("trace", moment.trace)
            found = estimated_rank(moment, rows, setpoint.value, feedback.calibration, trace)
        slope = found.slope * (2 / moments.num_samples.clamp(min=1))  # ∂h/∂φᵢ
        # In a line search the statistic must move with h, whose gradient the term has.
        value, height = context.constant("start", lambda: torch.stack(found[:2]))
        measured, usual_task = value * (found.height - height).exp(), feedback.task.median()
        error = setpoint.error(measured)
        # This batch's own slope sets the gain, so that no earlier one can take it past the limit.
        factor = gain(usual_task, context.constant("norm", lambda: context.norm_of(slope)))
        weight = factor * feedback.push(error)
        loss = with_slope(factor * feedback.potential(error), batch.own_rows, weight * slope)

        def learn(task: Tensor, is_sound: Tensor) -> None:
            # Until a batch has counted, the host must know, so that it calibrates on the next.
            is_sound = is_sound.to(error.device if feedback.batches else "cpu")
            later = feedback._replace(moments=moments).after_batch(setpoint, error, task)
            self._feedback[name] = if_sound(is_sound, later, feedback)

        return Term(loss, measured, weight, usual_task, learn)

    def value_and_weight(self, values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        furthest = self._setpoint.factor_off(values).argmax()
        return values.take(furthest), weights.take(furthest)

    def remedy_for_dead_features(self, weight: float) -> str:
        return f"Its weight is {weight:.3g}. Choose a setpoint nearer to the unshaped value."

    def watch(self, name: str, reading: Reading, warn: Warner) -> None:
        measured, streaks = reading.value, self._streaks
        factor_off = self._setpoint.factor_off(torch.tensor(measured, dtype=torch.float64)).item()
        if streaks.length(name, "idle", factor_off > 1 and not reading.usual_task) == IDLE_BATCHES:
            warn(cannot_act(self, name))
        if streaks.length(name, "off", factor_off > _MISSED_FACTOR) == _MISSED_BATCHES:
            warn(
                f"{self} has been off its target for {_MISSED_BATCHES} batches: {name!r} is "
                f"at {measured:.3g}. A narrower layer before it, dead units, a normalisation or "
                "too few samples can put a setpoint out of reach. Choose a nearer one.",
                topic=f"{name} is off target",
            )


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
