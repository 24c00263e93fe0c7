"""Proportional feedback that holds a statistic of the spectrum at a target."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import huber_loss

from lightning_fk._math.moments import Moments
from lightning_fk._math.spectrum import SUMMARIES, eigenvalues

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


class Target(NamedTuple):
    statistic: str  # a key of SUMMARIES
    value: float
    is_cap: bool

    def measure(self, moments: Moments, centered: bool) -> Tensor:
        return SUMMARIES[self.statistic](eigenvalues(moments.second_moment(centered=centered)))

    def distance(self, measured: Tensor) -> Tensor:
        """log(measured/target), or 0 if no feature is left to act on."""
        return torch.where(measured > 0, measured / self.value, 1.0).log()

    def error(self, measured: Tensor) -> Tensor:
        """The `distance`, but not below 0 for a cap."""
        return self.distance(measured).clamp(min=0 if self.is_cap else -math.inf)

    def factor_off(self, measured: float) -> float:
        """By what factor `measured` misses the target. At most 1 under a cap."""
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

    def loss(self, error: Tensor) -> Tensor:
        """A parabola in the error, continued as a straight line beyond the limit."""
        push = _STIFFNESS * error
        return self.gain * huber_loss(push, torch.zeros_like(push), delta=self.limit) / _STIFFNESS

    def weight(self, error: float) -> float:
        """The slope of `loss`, and so the weight on the log statistic."""
        return self.gain * max(-self.limit, min(_STIFFNESS * error, self.limit))

    def moments_with(self, batch: Moments, target: Target) -> Moments:
        """The average once `batch` has joined it, differentiable in the batch."""
        decay = max(_LEAST_DECAY, math.exp(-int(batch.num_samples) / target.memory))
        past = self.moments.to(batch.mean.device)
        past = past._replace(
            num_samples=decay * past.num_samples.double(), scatter=decay * past.scatter
        )
        return past.merge(batch)

    def updated(
        self, target: Target, moments: Moments, error: float, task: float, statistic: float
    ) -> Feedback:
        """The next state, given `moments_with`, its error, and the batch's two gradient norms."""
        limit = self.limit * _LIMIT_GROWTH ** (1 if _STIFFNESS * abs(error) > self.limit else -1)
        return Feedback(
            Moments(*(part.detach() for part in moments)),
            _GRADIENT_DECAY * self.task_gradient + task,
            _GRADIENT_DECAY * self.statistic_gradient + statistic,
            max(_LEAST_LIMIT, min(limit, target.most_push)),
        )

    def as_data(self) -> dict[str, Any]:
        return {
            "rows": float(self.moments.num_samples),
            "mean": self.moments.mean.cpu(),
            "scatter": self.moments.scatter.cpu(),
            "task_gradient": self.task_gradient,
            "statistic_gradient": self.statistic_gradient,
            "limit": self.limit,
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Feedback:
        moments = Moments.empty()._replace(
            num_samples=torch.tensor(data["rows"], dtype=torch.float64),
            mean=data["mean"],
            scatter=data["scatter"],
        )
        return cls(moments, data["task_gradient"], data["statistic_gradient"], data["limit"])
