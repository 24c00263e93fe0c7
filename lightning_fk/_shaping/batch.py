"""One step's rows on all ranks, from which each penalty takes no more than it needs.

Values are found outside autograd, or on several ranks, and then given their known gradient.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from lightning_fk._ranks import Ranks, common_width
from lightning_fk._stats.head import Head
from lightning_fk._stats.moments import Moments, refined_mean
from lightning_fk._stats.rows import pieces


@dataclass(frozen=True)
class Batch:
    """n rows φᵢ of width d, and their second moment C = FᵀF/n in float64.

    F holds the rows, less their mean μ if `centered`. μ needs no gradient, since Σ(φᵢ − μ) = 0.
    A row that `keep` leaves out does not count in n, and is 0 in F.
    """

    own_rows: Tensor  # this rank's, in float32 or float64
    rows: Tensor  # all, unless they are spread over `ranks`: then `own_rows`
    keep: Tensor | None  # of bool for each of `rows`, or None if all count
    ranks: Ranks
    size: int  # the rows of all ranks, whether or not they count
    count: Tensor  # n
    mean: Tensor  # μ, (d,)
    variance: Tensor  # Σ‖φᵢ − μ‖²/n
    mean_square: Tensor  # Σ‖φᵢ‖²/n
    centered: bool
    head: Head | None = None

    @classmethod
    def of(cls, rows: Tensor, centered: bool, ranks: Ranks, keep: Tensor | None = None) -> Batch:
        """`rows` (n, d), joined with those of all `ranks`, by two all-reduces.

        DDP divides gradients by the number of ranks, but only this rank has the gradient for these
        rows, so it is multiplied by that number. A rank that does not know d passes shape (0, 0).
        `keep` is for a process that is alone, and the rows that it leaves out must be finite.
        """
        sizes, widths = ranks.gather(*rows.shape)
        size, width = sum(sizes), common_width(widths)
        # In half precision, the gradient of a penalty that has no weight yet could underflow.
        rows = rows.reshape(len(rows), width).to(torch.promote_types(rows.dtype, torch.float32))
        own_rows = rows = scale_gradient(rows, len(sizes))
        if not ranks.is_alone and size <= width:  # The rows are less to send than their moment.
            rows, ranks = _joined(rows.double(), sizes, ranks), Ranks(ranks.device)

        weights = rows.new_ones(len(rows), dtype=torch.float64) if keep is None else keep.double()
        mean, spread = _mean_and_spread(rows.detach(), weights)
        if not ranks.is_alone:
            table = _joined(torch.cat([mean, spread[None]])[None], [1] * len(sizes), ranks)
            weights = table.new_tensor(sizes)
            mean, between_ranks = _mean_and_spread(table[:, :-1], weights)
            spread = table[:, -1].sum() + between_ranks
        count = weights.sum()
        variance = spread / count.clamp(min=1)
        mean_square = variance + mean @ mean
        return cls(own_rows, rows, keep, ranks, size, count, mean, variance, mean_square, centered)

    @property
    def width(self) -> int:
        return len(self.mean)

    @property
    def divisor(self) -> Tensor:
        """n, or 1 if there is no row."""
        return self.count.clamp(min=1)

    @property
    def has_overflowed(self) -> bool:
        """Whether a row or a sum is not finite. All ranks get the same answer."""
        return not (self.count * self.mean_square).isfinite()

    @property
    def is_wide(self) -> bool:
        """Whether F has fewer rows than columns. They are then all at hand."""
        return self.size < self.width

    @cached_property
    def factor(self) -> Tensor:
        """F, for the `rows` at hand."""
        return deviations(self.rows, self.mean if self.centered else None, self.keep)

    @cached_property
    def head_norm(self) -> Tensor:
        """‖W‖_F."""
        assert self.head is not None
        weight = self.head.weight.to(self.mean.device)
        norm: Tensor = torch.linalg.vector_norm(weight, dtype=torch.float64)
        return norm

    def with_head(self, head: Head) -> Batch:
        return replace(self, head=head)

    def with_constant_feature(self) -> Batch:
        """The rows (φᵢ, 1), which is how a bias enters."""
        rows, mean = (pad(part, (0, 1), value=1.0) for part in (self.rows, self.mean))
        return replace(self, rows=rows, mean=mean, mean_square=self.mean_square + 1)

    def trace(self) -> Tensor:
        """tr C, with no matrix and no float64 copy of the rows."""
        value, centre = (self.variance, self.mean) if self.centered else (self.mean_square, None)
        pull_back = partial(_through_trace, centre, self.keep, self.divisor)
        return with_pull_back(value, self.rows, pull_back)

    def second_moment(self) -> Tensor:
        """C, (d, d); 0 if n = 0. All ranks must call."""
        return self._mean_product(self.factor)

    def smaller_moment(self) -> Tensor:
        """FFᵀ/n if the batch `is_wide`, and otherwise C. Their nonzero eigenvalues are the same."""
        return self._mean_product(self.factor.T if self.is_wide else self.factor)

    def added_to(self, past: Moments) -> Moments:
        """The moments of these rows and of `past`, with no gradient. All ranks must call."""
        if self.ranks.is_alone and self.keep is None:
            return past.plus(self.rows)
        scatter = self._product(deviations(self.rows.detach(), self.mean, self.keep))
        return past.merge(Moments.of_scatter(self.count.long(), self.mean, scatter))

    def not_a_number(self) -> Tensor:
        """NaN, with a gradient of NaN for every row, which makes GradScaler skip the step."""
        return self.rows.sum() * torch.nan

    def _mean_product(self, factor: Tensor) -> Tensor:
        """Unlike autograd's, its backward pass takes only one product."""
        product = with_pull_back(self._product(factor.detach()), factor, _through_product)
        return product / self.divisor

    def _product(self, factor: Tensor) -> Tensor:
        return self.ranks.sum(factor.T @ factor)


def deviations(rows: Tensor, centre: Tensor | None, keep: Tensor | None) -> Tensor:
    """`rows` (n, d) in float64, less the `centre` (d,), and 0 where they are not to `keep` (n,)."""
    rows = rows.double() if centre is None else rows - centre
    return rows if keep is None else rows * keep[:, None]


def _through_trace(
    centre: Tensor | None, keep: Tensor | None, count: Tensor, by_trace: Tensor, rows: Tensor
) -> Tensor:
    gradient, scale = torch.empty_like(rows), 2 * by_trace / count
    for at in pieces(rows):
        gradient[at] = scale * deviations(rows[at], centre, None if keep is None else keep[at])
    return gradient


def _joined(rows: Tensor, counts: list[int], ranks: Ranks) -> Tensor:
    """The `rows` of all ranks, which have `counts` of them. This rank's keep their gradient."""
    before, after = sum(counts[: ranks.rank]), sum(counts[ranks.rank + 1 :])
    joined = pad(rows.detach(), (0, 0, before, after))
    if joined.numel():
        joined = ranks.sum(joined)
    return torch.cat([joined[:before], rows, joined[before + len(rows) :]])


def _mean_and_spread(points: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The mean μ of `points` (m, d) under `weights` (m,), and Σwᵢ‖pᵢ − μ‖²."""

    def total(centre: Tensor, term: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        parts = [weights[at] @ term(points[at] - centre) for at in pieces(points)]
        return torch.stack(parts).sum(dim=0)

    mean = refined_mean(total, weights.sum(), weights.new_empty(points.shape[1]))
    return mean, total(mean, torch.square).sum()


def with_slope(value: Tensor, source: Tensor, slope: Tensor) -> Tensor:
    """The scalar `value`, with the gradient `slope` in `source`. Those two have one shape."""
    return _Attach.apply(value, source, slope, torch.mul)  # type: ignore[no-any-return, no-untyped-call]


def with_pull_back(
    value: Tensor, source: Tensor, pull_back: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """`value`, whose gradient g gives `source` the gradient `pull_back(g, source)`."""
    return _Attach.apply(value, source, source, pull_back)  # type: ignore[no-any-return, no-untyped-call]


def scale_gradient(tensor: Tensor, scale: float) -> Tensor:
    """`tensor`, whose gradient is multiplied by `scale` and cannot be differentiated again."""
    return _ScaleGradient.apply(tensor, scale)  # type: ignore[no-any-return, no-untyped-call]


def _through_product(by_product: Tensor, factor: Tensor) -> Tensor:
    return factor @ (by_product + by_product.T)


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        value: Tensor,
        source: Tensor,
        known: Tensor,
        pull_back: Callable[[Tensor, Tensor], Tensor],
    ) -> Tensor:
        ctx.save_for_backward(known)
        ctx.pull_back = pull_back
        return value.detach()

    @staticmethod
    def backward(ctx: Any, by_value: Tensor) -> tuple[None, Tensor, None, None]:
        return None, ctx.pull_back(by_value, *ctx.saved_tensors), None, None


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        return tensor.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient if ctx.scale == 1 else ctx.scale * gradient, None
