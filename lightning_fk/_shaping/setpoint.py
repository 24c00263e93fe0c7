"""The controller's rule: proportional feedback holds a statistic of the spectrum at a setpoint."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_fk._arguments import is_finite_number
from lightning_fk._messages import Warner
from lightning_fk._shaping.batch import Batch, deviations, with_slope
from lightning_fk._shaping.rule import (
    FIRST_TASK_GRADIENTS,
    IDLE_BATCHES,
    Context,
    Reading,
    Rule,
    Streaks,
    Term,
    Window,
    cannot_act,
    gain,
    if_sound,
    moved,
)
from lightning_fk._stats import blas
from lightning_fk._stats.fallback import or_on_cpu
from lightning_fk._stats.leading import top_eigenvector
from lightning_fk._stats.moments import Moments
from lightning_fk._stats.spectrum import effective_rank, zero_noise

_LEAST_DECAY = 0.8
# An average that decays over m rows is as good as 2m, and a rank r read off 2m rows is low by
# about r/4m. A longer one would lag behind the weights.
_LEAST_MEMORY = 300
_MEMORY_PER_RANK = 12
# The push, as a share of the task's gradient, for each unit of error.
_STIFFNESS = 3.0
# The error is large at first, and a push in proportion to it kills ReLU units. So the push is
# limited, to a share of the task's gradient that grows for as long as it holds the push back.
_LEAST_LIMIT = 0.04
_LIMIT_GROWTH = 1.01
_BATCHES_PER_CALIBRATION = 16
_UNCALIBRATED = 1.0, 0.0
# A setpoint counts as missed once the statistic has been this far off for this many batches on end.
_MISSED_FACTOR = 1.25
_MISSED_BATCHES = 500
_BLOCK = 128


class Setpoint(NamedTuple):
    """A cap on λ₁, or else an effective rank."""

    value: float
    is_cap: bool

    def error(self, measured: Tensor) -> Tensor:
        """log(measured/setpoint), but not below 0 for a cap, and 0 if no feature is left."""
        error = torch.where(measured > 0, measured.log() - math.log(self.value), 0.0)
        return error.relu() if self.is_cap else error

    def factor_off(self, measured: Tensor) -> Tensor:
        """By what factor `measured` misses the setpoint. At most 1 under a cap."""
        ratio = measured / self.value
        return ratio if self.is_cap else ratio.maximum(1 / ratio)

    @property
    def memory(self) -> float:
        """The rows over which the average of the moments falls to 1/e."""
        return max(_LEAST_MEMORY, 0 if self.is_cap else _MEMORY_PER_RANK * self.value)

    @property
    def most_push(self) -> float:
        """The highest limit. A harder push on a rank drowns the task and arrives no sooner."""
        return 2.0 if self.is_cap else 0.5


class Feedback(NamedTuple):
    """The controller's state for one module. The count in `moments` decays with its rows."""

    moments: Moments
    task: Window
    limit: Tensor
    calibration: Tensor  # as from `calibration_of`
    batches: int = 0

    @classmethod
    def at_start(cls, width: int) -> Feedback:
        task = Window.of(FIRST_TASK_GRADIENTS)
        return cls(Moments.empty(width), task, _float64(_LEAST_LIMIT), _float64(_UNCALIBRATED))

    def push(self, error: Tensor) -> Tensor:
        """The signed share of the task's gradient with which to push the statistic down."""
        return (_STIFFNESS * error).clamp(-self.limit, self.limit)

    def potential(self, error: Tensor) -> Tensor:
        """The integral of `push`: a parabola, continued as a straight line beyond the limit."""
        push = self.push(error)
        return push * (error - push / (2 * _STIFFNESS))

    def moments_with(self, batch: Batch, setpoint: Setpoint) -> Moments:
        """The average once `batch` has joined it."""
        decay = (-batch.count / setpoint.memory).exp().clamp(min=_LEAST_DECAY)
        return batch.added_to(self.moments.decayed(decay))

    def after_batch(self, setpoint: Setpoint, error: Tensor, task: Tensor) -> Feedback:
        """The next state, given a batch's error and the norm of its task's gradient."""
        binds = _STIFFNESS * error.abs() > self.limit
        limit = torch.where(binds, self.limit * _LIMIT_GROWTH, self.limit / _LIMIT_GROWTH)
        limit = limit.clamp(_LEAST_LIMIT, setpoint.most_push)
        window = self.task.followed_by(task)
        return self._replace(task=window, limit=limit, batches=self.batches + 1)

    def as_data(self) -> dict[str, Any]:
        return {
            "rows": float(self.moments.num_samples),
            "mean": self.moments.mean.cpu(),
            "scatter": self.moments.scatter().cpu(),
            "task_gradients": self.task.as_data(),
            "limit": float(self.limit),
            "calibration": self.calibration.tolist(),
            "batches": self.batches,
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Feedback:
        moments = Moments.of_scatter(_float64(data["rows"]), data["mean"], data["scatter"])
        if "task_gradient" in data:  # Format 1 has the sum of the norms, decaying by 0.9.
            norms = [data["task_gradient"] / 10]
            data = data | {"task_gradients": norms, "calibration": _UNCALIBRATED, "batches": 0}
        limit, calibration = _float64(data["limit"]), _float64(data["calibration"])
        task = Window.of(data["task_gradients"])
        return cls(moments, task, limit, calibration, data["batches"])


def _float64(value: float | Sequence[float]) -> Tensor:
    return torch.tensor(value, dtype=torch.float64)


class HoldSetpoint(Rule):
    """Pushes a statistic of each module towards a setpoint, as `SpectrumController` describes."""

    format_version = 2

    def __init__(self, owner: str, arguments: Mapping[str, Any]) -> None:
        self._setpoint = _checked_setpoint(arguments["effective_rank"], arguments["max_op_norm"])
        self._owner, self.centered = owner, arguments["centered"]
        self.label = "max_op_norm" if self._setpoint.is_cap else "effective_rank"
        self.load()

    def __repr__(self) -> str:
        return f"{self._owner}({self.label}={self._setpoint.value:g})"

    def state(self) -> dict[str, Any]:
        modules = {name: x.as_data() for name, x in self._feedback.items() if x.moments.num_samples}
        return {"version": self.format_version, "modules": modules}

    def load(self, state: dict[str, Any] | None = None) -> None:
        modules = state["modules"] if state else {}
        self._feedback = {name: Feedback.from_data(data) for name, data in modules.items()}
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
        feedback = moved(feedback, batch.mean.device)
        moments = feedback.moments_with(batch, setpoint)
        moment = moments.second_moment(centered=self.centered)
        if batch.keep is not None:  # It may have left no row at all.
            moment = moment.nan_to_num_()
        centre = moments.mean if self.centered else None
        rows = deviations(batch.own_rows.detach(), centre, batch.keep)
        if setpoint.is_cap:
            found = top_eigenvalue(moment, rows)
        else:
            if feedback.batches % _BATCHES_PER_CALIBRATION == 0:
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


class Statistic(NamedTuple):
    """What the controller finds of the second moment C."""

    value: Tensor  # s, which it holds
    height: Tensor  # h, on which it pushes, and which moves about as log s does
    slope: Tensor  # the batch's rows (n, d) × ∂h/∂C


def top_eigenvalue(moment: Tensor, rows: Tensor) -> Statistic:
    """s = λ₁ of `moment` (d, d), and h = log s."""
    vector = top_eigenvector(moment)
    value = vector @ moment @ vector
    return Statistic(value, _log(value), torch.outer(rows @ vector, vector * _inverse(value)))


def calibration_of(moment: Tensor, rank: float) -> Tensor:
    """The two numbers that `estimated_rank` takes from the eigenvalues of `moment` (d, d).

    c is the effective rank over the participation ratio, and κ = Σpᵢ/(1 + r·pᵢ) with p = λ/Σλ.
    """
    spectrum = zero_noise(blas.eigvalsh(moment).flip(0))
    shares = spectrum * _inverse(spectrum.sum())
    factor = torch.where(spectrum[0] > 0, effective_rank(spectrum) * shares.square().sum(), 1.0)
    return torch.stack([factor, (shares / (1 + rank * shares)).sum()])


def estimated_rank(
    moment: Tensor, rows: Tensor, rank: float, calibration: Tensor, first_trace: Tensor
) -> Statistic:
    """s = c·(tr C)²/‖C‖²_F and h = 4·(log det(I + r·C/t)/r − κ·log tr C), with no eigenvalues.

    r is the `rank` to hold, and t is tr C in the batch's first pass. κ keeps h free of the scale.
    The gradient of log s itself would bear almost wholly on the top directions, and cost accuracy.
    It overwrites C, the `moment`.
    """
    (factor, centre), trace, scale = calibration, moment.trace(), _inverse(first_trace)
    scaled = moment.mul_(rank * scale)
    value = factor * scaled.trace().square() * _inverse(scaled.flatten() @ scaled.flatten())
    scaled.diagonal().add_(1)
    root = _cholesky_in_place(scaled)
    half = torch.linalg.solve_triangular(root.T, rows, upper=True, left=False)
    solved = torch.linalg.solve_triangular(root, half, upper=False, left=False)
    height = 4 * (2 * root.diagonal().log().sum() / rank - centre * _log(trace))
    slope = 4 * (scale * solved - centre * _inverse(trace) * rows)
    return Statistic(value, height, slope)


def _cholesky_in_place(matrix: Tensor) -> Tensor:
    """With the factor in its lower triangle. On a CPU, torch's copies cost as much as its sums."""
    size = _BLOCK if matrix.is_cpu else len(matrix)
    for start in range(0, len(matrix), size):
        done, strip = matrix[start:, :start], matrix[start:, start : start + size]
        strip.addmm_(done, done[:size].T, alpha=-1)
        strip[:size] = root = or_on_cpu(torch.linalg.cholesky_ex, strip[:size]).L
        strip[size:] = torch.linalg.solve_triangular(root.T, strip[size:], upper=True, left=False)
    return matrix


def _inverse(value: Tensor) -> Tensor:
    """1/value, or 0 for 0."""
    return torch.where(value > 0, 1 / value, 0.0)


def _log(value: Tensor) -> Tensor:
    """log(value), or 0 for 0."""
    return torch.where(value > 0, value.log(), 0.0)
