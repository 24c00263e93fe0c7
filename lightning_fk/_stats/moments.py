"""The one statistic that everything else follows from, in a form that streams and merges."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_fk._stats import triangle as triangles
from lightning_fk._stats.ranks import Ranks, common_width
from lightning_fk._stats.rows import check_width, flat_rows, float64_device

# More numbers than this are taken in pieces, which bounds the float64 copy.
PIECE_SIZE = 2**22


class Moments(NamedTuple):
    """The count n, mean μ and centred scatter Σ(φᵢ − μ)(φᵢ − μ)ᵀ of feature rows, in float64.

    The raw sum Σφᵢφᵢᵀ would cancel badly when centred. No method changes a tensor in place, so
    instances can be shared, and those made in inference mode stay usable outside it. Adding rows
    never makes a GPU's host wait.
    """

    num_samples: Tensor  # ()
    nonfinite_rows: Tensor  # ()
    mean: Tensor  # (d,)
    triangle: Tensor  # the scatter, in a layout that only this class reads

    @classmethod
    def empty(cls, width: int = 0, device: torch.device | None = None) -> Moments:
        """The moments of no rows. A width of 0 means that it is not known yet."""
        zero = torch.zeros((), dtype=torch.int64, device=device)
        mean = torch.zeros(width, dtype=torch.float64, device=device)
        return cls(zero, zero, mean, triangles.zeros(width, device))

    @classmethod
    def of(cls, features: Tensor) -> Moments:
        return cls.empty().plus(features)

    @classmethod
    def of_scatter(cls, count: Tensor, mean: Tensor, scatter: Tensor) -> Moments:
        if (count.shape, scatter.shape) != ((), (*mean.shape, *mean.shape)) or mean.ndim != 1:
            raise ValueError("the shapes of the count, the mean and the scatter do not agree")
        return cls(count, torch.zeros_like(count), mean, triangles.pack(scatter))

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Moments:
        moments = cls.of_scatter(data["num_samples"], data["mean"], data["scatter"])
        return moments._replace(nonfinite_rows=data["nonfinite_rows"].reshape(()))

    def as_data(self) -> dict[str, Tensor]:
        """With the whole scatter, so that what is stored does not depend on the layout."""
        counts = {"num_samples": self.num_samples, "nonfinite_rows": self.nonfinite_rows}
        return counts | {"mean": self.mean, "scatter": self.scatter()}

    @property
    def width(self) -> int:
        return self.mean.shape[0]

    def plus(self, features: Tensor, keep: Tensor | None = None) -> Moments:
        """With the rows of `features` (..., d) for which `keep` (...) holds.

        Rows with NaN or inf are left out and counted.
        """
        rows = flat_rows(features).detach()
        moments = self if self.width else Moments.empty(rows.shape[1], rows.device)
        check_width(rows.shape[1], moments.width)
        keep = None if keep is None else keep.flatten().to(moments.mean.device)
        if keep is not None and rows.is_cpu:
            rows, keep = rows[keep.cpu()], None
        step = max(4096, PIECE_SIZE // moments.width)
        for start in range(0, len(rows), step):
            piece = slice(start, start + step)
            work = moments.mean.new_empty(len(rows[piece]) + 1, moments.width)
            work[:-1] = rows[piece]
            moments = moments._consuming(work, None if keep is None else keep[piece, None])
        return moments

    def plus_batches(self, batches: Sequence[Tensor]) -> Moments:
        """As `plus` for a few `batches` (n, d) of this width, each of which is copied once."""
        work = self.mean.new_empty(sum(batch.shape[0] for batch in batches) + 1, self.width)
        torch.cat([batch.to(work.device) for batch in batches], out=work[:-1])
        return self._consuming(work)

    def merge(self, other: Moments) -> Moments:
        """The moments of both sets of rows: scatters add, plus (n₁n₂/n)·δδᵀ with δ = μ₂ − μ₁."""
        if not self.width or not other.width:
            return self if self.width else other
        check_width(other.width, self.width)
        other = other.to(self.mean.device)
        count, mean, link = self._joined_with(other.num_samples, other.mean)
        triangle = triangles.plus_products(self.triangle + other.triangle, link[None])
        return Moments(count, self.nonfinite_rows + other.nonfinite_rows, mean, triangle)

    def pooled(self, ranks: Ranks) -> Moments:
        """The moments of the rows of all `ranks`, by four all-reduces, one of half of d×d."""
        if ranks.is_alone:
            return self
        widths, *counts = ranks.gather(self.width, int(self.num_samples), int(self.nonfinite_rows))
        if not (width := common_width(widths)):
            return self
        own = self.to(ranks.device) if self.width else Moments.empty(width, ranks.device)
        count, nonfinite_rows = torch.tensor(counts, device=ranks.device).sum(dim=1)
        mean = refined_mean(
            lambda centre: ranks.sum(own.num_samples * (own.mean - centre)), count, own.mean
        )
        offset = own.num_samples.double().sqrt() * (own.mean - mean)
        triangle = ranks.sum(triangles.plus_products(own.triangle, offset[None]))
        return Moments(count, nonfinite_rows, mean, triangle)

    def decayed(self, factor: float) -> Moments:
        """With every row weighing `factor` times as much. The count is then a float."""
        count = factor * self.num_samples.double()
        return self._replace(num_samples=count, triangle=factor * self.triangle)

    def to(self, device: torch.device) -> Moments:
        return Moments(*(part.to(float64_device(device)) for part in self))

    def scatter(self, units: Tensor | None = None, size: int = 0) -> Tensor:
        """Σ(φᵢ − μ)(φᵢ − μ)ᵀ as a new (d, d) matrix, or only its part for the ascending `units`.

        Rows and columns of zeros fill it up to `size`.
        """
        if units is None or len(units) == self.width:
            return triangles.unpack(self.triangle, self.width, max(size, self.width))
        more = max(size - len(units), 0)
        return pad(self.scatter()[units[:, None], units], (0, more, 0, more))

    def second_moment(self, *, centered: bool = False, with_constant: bool = False) -> Tensor:
        """C = Σφᵢφᵢᵀ/n, or the covariance (also over n) if `centered`. (d, d); NaN if n = 0.

        `with_constant` takes the rows (φᵢ, 1), which is how a bias enters.
        """
        mean = pad(self.mean, (0, 1), value=1.0) if with_constant else self.mean
        covariance = self.scatter(size=len(mean)).div_(self.num_samples)
        return covariance if centered else covariance.addr_(mean, mean)

    def mean_square(self) -> Tensor:
        """Σ‖φᵢ‖²/n, which is tr C."""
        return self.variances().sum() + self.mean.square().sum()

    def variances(self) -> Tensor:
        """The (d,) variance of each feature, over n."""
        return triangles.diagonal(self.triangle, self.width) / self.num_samples

    def squared_covariance(self) -> Tensor:
        """The sum of the squares of the covariance's d² entries, with no d×d matrix."""
        count = self.num_samples
        return triangles.squared_norm(self.triangle, self.width) / count / count

    def _consuming(self, work: Tensor, keep: Tensor | None = None) -> Moments:
        """As `plus` for float64 rows, which it overwrites, and a last row that is spare room."""
        rows, ones = work[:-1], work.new_ones(len(work) - 1)
        total, left_out = ones @ rows, None
        offered = count = self.num_samples.new_full((), len(rows))
        if keep is not None or not is_known_finite(total):
            counted = rows.isfinite().all(dim=1, keepdim=True)
            if keep is not None:
                counted, offered = counted & keep, keep.sum()
            left_out, count = ~counted, counted.sum()
            total = ones @ rows.masked_fill_(left_out, 0.0)

        def move_centre(total: Tensor) -> Tensor:
            shift = total / count.clamp(min=1)
            rows.sub_(shift)
            if left_out is not None:
                rows.masked_fill_(left_out, 0.0)
            return shift

        mean = move_centre(total)
        # A constant feature must have a scatter of exactly 0, and not one of rounding noise with a
        # rank of its own. If the mean's rounding has left it any, the first row shows it.
        if left_out is not None or ((rows[0] != 0) & (rows[0].abs() < 1e-10 * mean.abs())).any():
            mean = mean + move_centre(ones @ rows)

        # With the link in the spare row, one product does all.
        num_samples, mean, work[-1] = self._joined_with(count, mean)
        triangle = triangles.plus_products(self.triangle, work)
        return Moments(num_samples, self.nonfinite_rows + offered - count, mean, triangle)

    def _joined_with(self, count: Tensor, mean: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The joint count and mean, and the link √(n₁n₂/n)·δ, whose square the scatter gains."""
        total = self.num_samples + count
        share, delta = count.double() / total.clamp(min=1), mean - self.mean
        return total, self.mean + share * delta, (self.num_samples * share).sqrt() * delta


def refined_mean(sum_deviations: Callable[[Tensor], Tensor], count: Tensor, like: Tensor) -> Tensor:
    """The mean (d,) of `count` rows, given the function c ↦ Σ(φᵢ − c).

    The second pass removes the rounding of the first, so that constant features have a scatter of
    exactly 0, and not one of rounding noise with a rank of its own.
    """
    mean = like.new_zeros(like.shape[-1])
    for _ in range(2):
        mean = mean + sum_deviations(mean) / count.clamp(min=1)
    return mean


def is_known_finite(total: Tensor) -> bool:
    """Whether a sum shows all its terms to be finite. A GPU is not asked, since that waits."""
    return total.is_cpu and bool(total.isfinite().all())
