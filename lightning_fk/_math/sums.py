"""Moments that are cheap to add to and to hold. Nothing here makes a GPU's host wait."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_fk._math import triangle as triangles
from lightning_fk._math.moments import Moments, check_width, flat_rows, float64_device

# More numbers than this are taken in pieces, which bounds the float64 copy.
PIECE_SIZE = 2**22


class Sums(NamedTuple):
    """`Moments` with the scatter as a triangle. Likewise, no method changes a field in place."""

    num_samples: Tensor  # ()
    nonfinite_rows: Tensor  # ()
    mean: Tensor  # (d,)
    triangle: Tensor

    @classmethod
    def empty(cls, width: int = 0, device: torch.device | None = None) -> Sums:
        """The sums of no rows. A width of 0 means that it is not known yet."""
        zero = torch.zeros((), dtype=torch.int64, device=device)
        mean = torch.zeros(width, dtype=torch.float64, device=device)
        return cls(zero, zero, mean, triangles.zeros(width, device))

    @classmethod
    def of(cls, features: Tensor) -> Sums:
        return cls.empty().plus(features)

    @classmethod
    def packing(cls, moments: Moments) -> Sums:
        count, nonfinite_rows, mean, scatter = moments
        return cls(count, nonfinite_rows, mean, triangles.pack(scatter))

    @property
    def width(self) -> int:
        return self.mean.shape[0]

    def plus(self, features: Tensor, keep: Tensor | None = None) -> Sums:
        """With the rows of `features` (..., d) for which `keep` (...) holds.

        Rows with NaN or inf are left out and counted.
        """
        rows = flat_rows(features).detach()
        sums = self if self.width else Sums.empty(rows.shape[1], rows.device)
        check_width(rows.shape[1], sums.width)
        keep = None if keep is None else keep.flatten().to(sums.mean.device)
        if keep is not None and rows.is_cpu:
            rows, keep = rows[keep.cpu()], None
        step = max(4096, PIECE_SIZE // sums.width)
        for start in range(0, len(rows), step):
            piece = slice(start, start + step)
            work = sums.mean.new_empty(len(rows[piece]) + 1, sums.width)
            work[:-1] = rows[piece]
            sums = sums.consuming(work, None if keep is None else keep[piece, None])
        return sums

    def consuming(self, work: Tensor, keep: Tensor | None = None) -> Sums:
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
        return Sums(num_samples, self.nonfinite_rows + offered - count, mean, triangle)

    def merge(self, other: Sums) -> Sums:
        """The sums of both sets of rows."""
        if not self.width or not other.width:
            return self if self.width else other
        check_width(other.width, self.width)
        other = other.to(self.mean.device)
        count, mean, link = self._joined_with(other.num_samples, other.mean)
        triangle = triangles.plus_products(self.triangle + other.triangle, link[None])
        return Sums(count, self.nonfinite_rows + other.nonfinite_rows, mean, triangle)

    def to(self, device: torch.device) -> Sums:
        return Sums(*(part.to(float64_device(device)) for part in self))

    def moments(self) -> Moments:
        scatter = triangles.unpack(self.triangle, self.width)
        return Moments(self.num_samples, self.nonfinite_rows, self.mean, scatter)

    def second_moment(self, *, centered: bool = False, with_constant: bool = False) -> Tensor:
        """As for `Moments`. `with_constant` takes the rows (φᵢ, 1), which is how a bias enters."""
        count, _, mean, scatter = self.moments()
        if with_constant:
            mean, scatter = pad(mean, (0, 1), value=1.0), pad(scatter, (0, 1, 0, 1))
        covariance = scatter.div_(count)
        return covariance if centered else covariance.addr_(mean, mean)

    def variances(self) -> Tensor:
        """The (d,) variance of each feature, over n."""
        return triangles.diagonal(self.triangle, self.width) / self.num_samples

    def _joined_with(self, count: Tensor, mean: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The joint count and mean, and the link √(n₁n₂/n)·δ, whose square the scatter gains."""
        total = self.num_samples + count
        share, delta = count.double() / total.clamp(min=1), mean - self.mean
        return total, self.mean + share * delta, (self.num_samples * share).sqrt() * delta


def chunk_rows(width: int) -> int:
    """How many rows to let wait, since BLAS is slow on a few and each call has a fixed cost."""
    return 2048 if width <= 1024 else 1024


def is_known_finite(total: Tensor) -> bool:
    """Whether a sum shows all its terms to be finite. A GPU is not asked, since that waits."""
    return total.is_cpu and bool(total.isfinite().all())
