"""The moments of a batch, with a gradient that DDP averages to that of the global batch."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from lightning_fk._math.distributed import pool_moments
from lightning_fk._math.moments import Moments


def batch_moments(rows: Tensor, group: dist.ProcessGroup | None = None) -> Moments:
    """The moments of float64 `rows` (n, d), joined with those of all ranks if `group` is given.

    The mean and scatter are differentiable in `rows`. DDP divides gradients by the number of
    ranks, but only this rank has the gradient for these rows, so it is multiplied by that number.
    A rank that has no rows, and so may not know d, passes shape (0, 0).
    """
    moments = Moments.of(rows) if rows.shape[1] else Moments.empty()
    ranks = 1
    if group is not None:
        moments, ranks = pool_moments(moments, rows.device, group), dist.get_world_size(group)
    mean, scatter = _AttachGradient.apply(rows, moments, ranks)  # type: ignore[no-untyped-call]
    return moments._replace(mean=mean, scatter=scatter)


def has_overflowed(moments: Moments) -> bool:
    """Whether a row or a sum is not finite. Pooled moments give all ranks the same answer."""
    energy = moments.scatter.detach().trace() + moments.mean.detach().square().sum()
    return bool((moments.nonfinite_rows > 0) | ~energy.isfinite())


def not_a_number(moments: Moments) -> Tensor:
    """NaN, with a gradient of NaN for every row, which makes GradScaler skip the step."""
    return moments.mean.sum() * torch.nan


class _AttachGradient(torch.autograd.Function):
    """∂μ/∂φᵢ = I/n. The scatter's gradient has no term through μ, since Σ(φᵢ − μ) = 0."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, moments: Moments, ranks: int) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(rows)
        ctx.mean, ctx.count, ctx.ranks = moments.mean, moments.num_samples, ranks
        return moments.mean.clone(), moments.scatter.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_mean: Tensor, by_scatter: Tensor) -> tuple[Tensor, None, None]:
        (rows,) = ctx.saved_tensors
        if not len(rows):
            return torch.zeros_like(rows), None, None
        gradient = (rows - ctx.mean) @ (by_scatter + by_scatter.T) + by_mean / ctx.count
        return ctx.ranks * gradient, None, None
