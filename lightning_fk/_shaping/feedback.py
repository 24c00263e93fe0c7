"""Proportional feedback that holds a statistic of the spectrum at a setpoint."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_fk._shaping.batch import Batch
from lightning_fk._stats import blas
from lightning_fk._stats.leading import top_eigenvector
from lightning_fk._stats.moments import Moments
from lightning_fk._stats.spectrum import effective_rank, zero_noise

_LEAST_DECAY = 0.8
_GRADIENT_DECAY = 0.9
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


class Setpoint(NamedTuple):
    """A cap on λ₁, or else an effective rank."""

    value: float
    is_cap: bool

    def measure(self, moments: Moments, rows: Tensor, centered: bool) -> tuple[float, Tensor]:
        """The statistic s of `moments`, and ∂log s/∂φᵢ for `rows` (n, d) that have just joined.

        That is 2·G(φᵢ − μ)/N for N rows in all, with G = ∂log s/∂C, and no μ unless `centered`.
        G = V·diag(g)·Vᵀ is applied to the rows factor by factor, and never formed.
        """
        statistic = _op_norm if self.is_cap else _effective_rank
        measured, vectors, slopes = statistic(moments.second_moment(centered=centered))
        rows = rows - moments.mean if centered else rows
        return measured.item(), (rows @ vectors * (2 * slopes / moments.num_samples)) @ vectors.T

    def error(self, measured: float) -> float:
        """log(measured/setpoint), but not below 0 for a cap, and 0 if no feature is left."""
        error = math.log(measured) - math.log(self.value) if measured > 0 else 0.0
        return max(error, 0.0) if self.is_cap else error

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
    """The controller's state for one module: decaying sums, and the limit on its push.

    The count in `moments` decays with the rows' weight. Every average is a ratio of two sums that
    decay alike, so none is biased towards its start at 0.
    """

    moments: Moments
    task_gradient: float = 0.0
    statistic_gradient: float = 0.0
    limit: float = _LEAST_LIMIT

    @property
    def gain(self) -> float:
        """The factor that gives the gradient of the log statistic the size of the task's."""
        return self.task_gradient / self.statistic_gradient if self.statistic_gradient else 0.0

    def loss(self, error: float) -> float:
        """A parabola in the error, continued as a straight line beyond the limit."""
        push = _STIFFNESS * abs(error)
        limited = min(push, self.limit)
        return self.gain * limited * (push - limited / 2) / _STIFFNESS

    def weight(self, error: float) -> float:
        """The slope of `loss`, and so the weight on the log statistic."""
        return self.gain * max(-self.limit, min(_STIFFNESS * error, self.limit))

    def moments_with(self, batch: Batch, setpoint: Setpoint) -> Moments:
        """The average once `batch` has joined it."""
        decay = max(_LEAST_DECAY, math.exp(-batch.count / setpoint.memory))
        return batch.added_to(self.moments.to(batch.mean.device).decayed(decay))

    def updated(
        self, setpoint: Setpoint, moments: Moments, error: float, task: float, statistic: float
    ) -> Feedback:
        """The next state, given `moments_with`, its error, and the batch's two gradient norms."""
        limit = self.limit * _LIMIT_GROWTH ** (1 if _STIFFNESS * abs(error) > self.limit else -1)
        return Feedback(
            moments,
            _GRADIENT_DECAY * self.task_gradient + task,
            _GRADIENT_DECAY * self.statistic_gradient + statistic,
            max(_LEAST_LIMIT, min(limit, setpoint.most_push)),
        )

    def as_data(self) -> dict[str, Any]:
        return {
            "rows": float(self.moments.num_samples),
            "mean": self.moments.mean.cpu(),
            "scatter": self.moments.scatter().cpu(),
            "task_gradient": self.task_gradient,
            "statistic_gradient": self.statistic_gradient,
            "limit": self.limit,
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Feedback:
        count = torch.tensor(data["rows"], dtype=torch.float64)
        moments = Moments.of_scatter(count, data["mean"], data["scatter"])
        return cls(moments, data["task_gradient"], data["statistic_gradient"], data["limit"])


def _op_norm(moment: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """λ₁, its eigenvector (d, 1), and ∂log λ₁/∂λ₁."""
    vector = top_eigenvector(moment)
    value = vector @ moment @ vector
    return value, vector[:, None], torch.where(value > 0, 1 / value, 0.0)


def _effective_rank(moment: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The rank r, the eigenvectors (d, d), and ∂log r/∂λᵢ = −log(r·λᵢ/Σλ)/Σλ, or 0 where λᵢ is."""
    ascending, vectors = blas.eigh(moment)
    spectrum = zero_noise(ascending.flip(0)).flip(0)
    rank, total = effective_rank(spectrum), spectrum.sum()
    return rank, vectors, torch.where(spectrum > 0, -(rank * spectrum / total).log() / total, 0.0)
