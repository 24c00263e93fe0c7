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

    def factor_off(self, measured: float) -> float:
        """By what factor `measured` misses the setpoint. At most 1 under a cap."""
        ratio = measured / self.value
        return ratio if self.is_cap or ratio >= 1 else 1 / ratio if ratio else math.inf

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
    task: TaskGradient = TaskGradient()
    limit: float = _LEAST_LIMIT
    calibration: Tensor | float = 1.0
    batches: int = 0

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
        decay = max(_LEAST_DECAY, math.exp(-batch.count / setpoint.memory))
        return batch.added_to(self.moments.to(batch.mean.device).decayed(decay))

    def after_batch(self, setpoint: Setpoint, measured: float, task: float) -> Feedback:
        """The next state, given a batch's statistic and the norm of its task's gradient."""
        error = setpoint.error(torch.tensor(measured, dtype=torch.float64)).item()
        limit = self.limit * _LIMIT_GROWTH ** (1 if _STIFFNESS * abs(error) > self.limit else -1)
        limit = max(_LEAST_LIMIT, min(limit, setpoint.most_push))
        return self._replace(
            task=self.task.followed_by(task), limit=limit, batches=self.batches + 1
        )

    def as_data(self) -> dict[str, Any]:
        return {
            "rows": float(self.moments.num_samples),
            "mean": self.moments.mean.cpu(),
            "scatter": self.moments.scatter().cpu(),
            "task_gradients": list(self.task.norms),
            "limit": self.limit,
            "calibration": float(self.calibration),
            "batches": self.batches,
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Feedback:
        count = torch.tensor(data["rows"], dtype=torch.float64)
        moments = Moments.of_scatter(count, data["mean"], data["scatter"])
        if "task_gradient" in data:  # Format 1 has the sum of the norms, decaying by 0.9.
            return cls(moments, TaskGradient((data["task_gradient"] / 10,)), data["limit"])
        task = TaskGradient(tuple(data["task_gradients"]))
        return cls(moments, task, data["limit"], data["calibration"], data["batches"])


def _inverse(value: Tensor) -> Tensor:
    """1/value, or 0 for 0."""
    return torch.where(value > 0, 1 / value, 0.0)
