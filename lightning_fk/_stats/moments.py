"""The one statistic that everything else follows from, in a form that streams and merges."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_fk._ranks import Ranks, common_width
from lightning_fk._stats import triangle as triangles
from lightning_fk._stats.rows import check_width, finite_rows, flat_rows
from lightning_fk._torch import float64_device

# More numbers than this are taken in pieces, which bounds the float64 copy.
PIECE_SIZE = 2**22


def rows_per_chunk(width: int) -> int:
    """BLAS is slow on a few rows, and each call has a fixed cost, so this many wait together."""
    return 2048 if width <= 1024 else 1024


def rows_per_piece(width: int) -> int:
    return max(4096, PIECE_SIZE // width)


class Workspace:
    """A float64 copy of `batches` (n, d) as `rows`, which `Moments` overwrites as it adds them."""

    def __init__(self, batches: Sequence[Tensor], device: torch.device | None = None) -> None:
        counts, first = [batch.shape[0] for batch in batches], batches[0]
        shape = sum(counts) + 1, first.shape[1]
        self.with_spare_row = torch.empty(shape, dtype=torch.float64, device=device or first.device)
        self.rows = self.with_spare_row[:-1]
        for part, batch in zip(self.rows.split(counts), batches, strict=True):
            part.copy_(batch)
        # Float64 has room for the sum of millions of equal numbers of fewer bits.
        self.sums_constants_exactly = all(batch.element_size() < 8 for batch in batches)


class Centre(NamedTuple):
    """One rank's `Moments` without the scatter, as plain data for the other ranks."""

    num_samples: int
    nonfinite_rows: int
    mean: np.ndarray[Any, Any]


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

    def plus(self, features: Tensor) -> Moments:
        """With the rows of `features` (..., d). Those with NaN or inf are left out and counted."""
        rows = flat_rows(features).detach()
        moments = self._of_width(rows.shape[1], rows.device)
        for piece in torch.split(rows, rows_per_piece(moments.width)) if len(rows) else ():
            moments = moments.plus_batches([piece])
        return moments

    def plus_batches(self, batches: Sequence[Tensor]) -> Moments:
        """As `plus` for a few `batches` (n, d) of this width, each of which is copied once."""
        work = Workspace(batches, self.mean.device)
        if work.rows.is_cpu:  # To ask a GPU whether the sum is finite would make its host wait.
            total = work.rows.new_ones(len(work.rows)) @ work.rows
            if total.isfinite().all():
                return self._consuming(work, total)
        is_left_out = ~finite_rows(work.rows)
        weights = (~is_left_out).double()
        total = weights @ work.rows.masked_fill_(is_left_out[:, None], 0.0)
        noted = self._replace(nonfinite_rows=self.nonfinite_rows + is_left_out.sum())
        return noted._consuming(work, total, weights)

    def plus_finite(self, work: Workspace) -> Moments:
        """With the rows of `work`, which are known to be finite."""
        rows = work.rows
        moments = self._of_width(rows.shape[1], rows.device)
        return moments._consuming(work, rows.new_ones(len(rows)) @ rows)

    def of_first(self, width: int) -> Moments:
        """The moments of the first `width` features alone."""
        part = triangles.pack(self.scatter()[:width, :width])
        return self._replace(mean=self.mean[:width], triangle=part)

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
        """The moments of the rows of all `ranks`, by a gather and a sum of half of d×d."""
        if ranks.is_alone:
            return self
        part = self.part_of(ranks.gather_objects(self.centre()), ranks.device)
        return part._replace(triangle=ranks.sum(part.triangle)) if part.width else part

    def centre(self) -> Centre:
        return Centre(int(self.num_samples), int(self.nonfinite_rows), self.mean.cpu().numpy())

    def part_of(self, centres: Sequence[Centre], device: torch.device) -> Moments:
        """The count and mean of all `centres`, with a new scatter of these rows about that mean.

        The sum of the ranks' scatters is then the scatter of all rows.
        """
        if not (width := common_width([len(centre.mean) for centre in centres])):
            return self
        known = (centre for centre in centres if len(centre.mean))
        counts, nonfinite, means = (torch.from_numpy(np.array(x)) for x in zip(*known, strict=True))
        mean = refined_mean(lambda at: (counts[:, None] * (means - at)).sum(0), counts.sum(), means)
        count, nonfinite_rows, mean = (x.to(device) for x in (counts.sum(), nonfinite.sum(), mean))
        own = self.to(device) if self.width else Moments.empty(width, device)
        offset = own.num_samples.double().sqrt() * (own.mean - mean)
        triangle = triangles.plus_products(own.triangle, offset[None])
        return Moments(count, nonfinite_rows, mean, triangle)

    def decayed(self, factor: Tensor | float) -> Moments:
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

    def _of_width(self, width: int, device: torch.device) -> Moments:
        moments = self if self.width else Moments.empty(width, device)
        check_width(width, moments.width)
        return moments

    def _consuming(self, work: Workspace, total: Tensor, weights: Tensor | None = None) -> Moments:
        """With the rows of `work`, whose sum is `total`. Any with a weight of 0 are all zeros."""
        rows = work.rows
        count = (
            self.num_samples.new_full((), len(rows)) if weights is None else weights.sum().long()
        )
        weights = rows.new_ones(len(rows)) if weights is None else weights

        def move_centre(total: Tensor) -> Tensor:
            shift = total / count.clamp(min=1)
            rows.addcmul_(weights[:, None], shift, value=-1)
            return shift

        mean = move_centre(total)
        # A constant feature must have a scatter of exactly 0, and not one of rounding noise with a
        # rank of its own.
        if not work.sums_constants_exactly:
            mean = mean + move_centre(weights @ rows)

        # With the link in the spare row, one product does all.
        num_samples, mean, work.with_spare_row[-1] = self._joined_with(count, mean)
        triangle = triangles.plus_products(self.triangle, work.with_spare_row)
        return Moments(num_samples, self.nonfinite_rows, mean, triangle)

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
