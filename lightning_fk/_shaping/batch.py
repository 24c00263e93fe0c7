"""One step's rows on all ranks, from which each penalty takes no more than it needs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_fk._shaping.differentiable import as_product, scale_gradient, with_slope
from lightning_fk._stats.head import Head
from lightning_fk._stats.moments import Moments, refined_mean
from lightning_fk._stats.ranks import Ranks, common_width


@dataclass(frozen=True)
class Batch:
    """n rows φᵢ of width d, in float64, and their second moment C = FᵀF/n.

    F holds the rows, less their mean μ if `centered`. μ needs no gradient, since Σ(φᵢ − μ) = 0.
    """

    own_rows: Tensor  # this rank's
    rows: Tensor  # all n, unless they are spread over `ranks`: then `own_rows`
    ranks: Ranks
    count: int  # n
    mean: Tensor  # μ, (d,)
    variance: Tensor  # Σ‖φᵢ − μ‖²/n
    mean_square: Tensor  # Σ‖φᵢ‖²/n
    centered: bool
    head: Head | None = None

    @classmethod
    def of(cls, rows: Tensor, centered: bool, ranks: Ranks) -> Batch:
        """`rows` (n, d), joined with those of all `ranks`, by two all-reduces.

        DDP divides gradients by the number of ranks, but only this rank has the gradient for these
        rows, so it is multiplied by that number. A rank that does not know d passes shape (0, 0).
        """
        counts, widths = ranks.gather(*rows.shape)
        count, width = sum(counts), common_width(widths)
        own_rows = rows = scale_gradient(rows.reshape(len(rows), width), len(counts))
        if not ranks.is_alone and count <= width:  # The rows are less to send than their moment.
            rows, ranks = _joined(rows, counts, ranks), Ranks(ranks.device)

        mean, spread = _mean_and_spread(rows.detach(), rows.new_ones(len(rows)))
        if not ranks.is_alone:
            table = _joined(torch.cat([mean, spread[None]])[None], [1] * len(counts), ranks)
            mean, between_ranks = _mean_and_spread(table[:, :-1], rows.new_tensor(counts))
            spread = table[:, -1].sum() + between_ranks
        variance = spread / max(count, 1)
        return cls(own_rows, rows, ranks, count, mean, variance, variance + mean @ mean, centered)

    @property
    def width(self) -> int:
        return len(self.mean)

    @property
    def has_overflowed(self) -> bool:
        """Whether a row or a sum is not finite. All ranks get the same answer."""
        return not (self.count * self.mean_square).isfinite()

    @property
    def is_wide(self) -> bool:
        """Whether n < d. All the rows are then at hand."""
        return self.count < self.width

    @cached_property
    def factor(self) -> Tensor:
        """F, for the `rows` at hand."""
        return self.rows - self.mean if self.centered else self.rows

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
        """tr C, with no matrix."""
        value = self.variance if self.centered else self.mean_square
        return with_slope(value, self.rows, 2 / self.count * self.factor)

    def second_moment(self) -> Tensor:
        """C, (d, d); 0 if n = 0. All ranks must call."""
        return self._mean_product(self.factor)

    def smaller_moment(self) -> Tensor:
        """FFᵀ/n if the batch `is_wide`, and otherwise C. Their nonzero eigenvalues are the same."""
        return self._mean_product(self.factor.T if self.is_wide else self.factor)

    def added_to(self, past: Moments) -> Moments:
        """The moments of these rows and of `past`, with no gradient. All ranks must call."""
        if self.ranks.is_alone:
            return past.plus(self.rows)
        count = self.mean.new_full((), self.count, dtype=torch.int64)
        scatter = self._product(self.rows.detach() - self.mean)
        return past.merge(Moments.of_scatter(count, self.mean, scatter))

    def not_a_number(self) -> Tensor:
        """NaN, with a gradient of NaN for every row, which makes GradScaler skip the step."""
        return self.rows.sum() * torch.nan

    def _mean_product(self, factor: Tensor) -> Tensor:
        return as_product(self._product(factor.detach()), factor) / max(self.count, 1)

    def _product(self, factor: Tensor) -> Tensor:
        return self.ranks.sum(factor.T @ factor)


def _joined(rows: Tensor, counts: list[int], ranks: Ranks) -> Tensor:
    """The `rows` of all ranks, which have `counts` of them. This rank's keep their gradient."""
    before, after = sum(counts[: ranks.rank]), sum(counts[ranks.rank + 1 :])
    joined = pad(rows.detach(), (0, 0, before, after))
    if joined.numel():
        joined = ranks.sum(joined)
    return torch.cat([joined[:before], rows, joined[before + len(rows) :]])


def _mean_and_spread(points: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The mean μ of `points` (m, d) under `weights` (m,), and Σwᵢ‖pᵢ − μ‖²."""
    mean = refined_mean(lambda centre: weights @ (points - centre), weights.sum(), points)
    return mean, weights @ (points - mean).square().sum(dim=1)
