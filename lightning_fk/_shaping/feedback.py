"""Proportional feedback that holds a statistic of the spectrum at a setpoint."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_fk._shaping.batch import Batch
from lightning_fk._shaping.task_gradient import TaskGradient
from lightning_fk._stats import blas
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


class Setpoint(NamedTuple):
    """A cap on λ₁, or else an effective rank."""

    value: float
    is_cap: bool

    def proxy(self, moment: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The statistic p of C = `moment` (d, d) that is pushed on, and `rows` (n, d) × ∂log p/∂C.

        For a cap p is λ₁. For a rank it is the participation ratio (tr C)²/‖C‖²_F, which rises and
        falls with the effective rank but needs no decomposition.
        """
        if self.is_cap:
            vector = top_eigenvector(moment)
            value = vector @ moment @ vector
            return value, torch.outer(rows @ vector, vector * _inverse(value))
        scale = _inverse(moment.trace())
        unit = moment * scale
        value = _inverse(unit.flatten() @ unit.flatten())
        return value, 2 * scale * (rows - value * (rows @ unit))

    def calibration(self, moment: Tensor, proxy: Tensor) -> Tensor:
        """The statistic of `moment` (d, d) that is to be held, over its `proxy`."""
        if self.is_cap:
            return torch.ones_like(proxy)
        rank = effective_rank(zero_noise(blas.eigvalsh(moment).flip(0)))
        return torch.where(proxy > 0, rank / proxy, 1.0)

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
    task: TaskGradient
    limit: Tensor
    calibration: Tensor
    batches: int = 0

    @classmethod
    def at_start(cls, width: int) -> Feedback:
        return cls(Moments.empty(width), TaskGradient.of(), _scalar(_LEAST_LIMIT), _scalar(1.0))

    def to(self, device: torch.device) -> Feedback:
        moments, task, limit, calibration, batches = self
        return Feedback(
            moments.to(device), task.to(device), limit.to(device), calibration.to(device), batches
        )

    @property
    def is_due_for_calibration(self) -> bool:
        return self.batches % _BATCHES_PER_CALIBRATION == 0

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
        return batch.added_to(self.moments.decayed(decay))  # type: ignore[arg-type]

    def after_batch(self, setpoint: Setpoint, error: Tensor, task: Tensor) -> Feedback:
        """The next state, given a batch's error and the norm of its task's gradient."""
        binds = _STIFFNESS * error.abs() > self.limit
        limit = torch.where(binds, self.limit * _LIMIT_GROWTH, self.limit / _LIMIT_GROWTH)
        limit = limit.clamp(_LEAST_LIMIT, setpoint.most_push)
        return self._replace(
            task=self.task.followed_by(task), limit=limit, batches=self.batches + 1
        )

    def as_data(self) -> dict[str, Any]:
        return {
            "rows": float(self.moments.num_samples),
            "mean": self.moments.mean.cpu(),
            "scatter": self.moments.scatter().cpu(),
            "task_gradients": self.task.as_data(),
            "limit": float(self.limit),
            "calibration": float(self.calibration),
            "batches": self.batches,
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Feedback:
        moments = Moments.of_scatter(_scalar(data["rows"]), data["mean"], data["scatter"])
        if "task_gradient" in data:  # Format 1 has the sum of the norms, decaying by 0.9.
            norms = [data["task_gradient"] / 10]
            data = data | {"task_gradients": norms, "calibration": 1.0, "batches": 0}
        limit, calibration = _scalar(data["limit"]), _scalar(data["calibration"])
        task = TaskGradient.of(data["task_gradients"])
        return cls(moments, task, limit, calibration, data["batches"])


def _scalar(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float64)


def _inverse(value: Tensor) -> Tensor:
    """1/value, or 0 for 0."""
    return torch.where(value > 0, 1 / value, 0.0)
