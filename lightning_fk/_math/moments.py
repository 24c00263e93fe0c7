"""The one statistic that everything else follows from, in a form that streams and merges."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

DEFAULT_MAX_WIDTH = 16_384


class Moments(NamedTuple):
    """The count n, mean μ and centred scatter Σ(φᵢ − μ)(φᵢ − μ)ᵀ of feature rows, in float64.

    The raw sum Σφᵢφᵢᵀ would cancel badly when centred. No method changes a tensor in place, so
    instances can be shared, and those made in inference mode stay usable outside it.
    """

    num_samples: Tensor  # ()
    nonfinite_rows: Tensor  # ()
    mean: Tensor  # (d,)
    scatter: Tensor  # (d, d)

    @classmethod
    def empty(cls) -> Moments:
        """The moments of no rows, with a width of 0 since it is not known yet."""
        zero, mean = torch.zeros((), dtype=torch.int64), torch.zeros(0, dtype=torch.float64)
        return cls(zero, zero, mean, mean.new_zeros(0, 0))

    @property
    def width(self) -> int:
        return len(self.mean)

    def to(self, device: torch.device) -> Moments:
        return Moments(*(part.to(float64_device(device)) for part in self))

    def merge(self, other: Moments) -> Moments:
        """The moments of both sets of rows: scatters add, plus (n₁n₂/n)·δδᵀ with δ = μ₂ − μ₁."""
        if not self.width or not other.width:
            return self if self.width else other
        check_width(other.width, self.width)
        other = other.to(self.mean.device)
        count = self.num_samples + other.num_samples
        share = other.num_samples.double() / count.clamp(min=1)
        delta = other.mean - self.mean
        scatter = (self.scatter + other.scatter).addr_(self.num_samples * share * delta, delta)
        nonfinite_rows = self.nonfinite_rows + other.nonfinite_rows
        return Moments(count, nonfinite_rows, self.mean + share * delta, scatter)

    def second_moment(self, *, centered: bool = False) -> Tensor:
        """C = Σφᵢφᵢᵀ/n, or the covariance (also over n) if `centered`. (d, d); NaN if n = 0."""
        covariance = self.scatter / self.num_samples
        return covariance if centered else covariance.addr_(self.mean, self.mean)


def refined_mean(sum_deviations: Callable[[Tensor], Tensor], count: Tensor, like: Tensor) -> Tensor:
    """The mean (d,) of `count` rows, given the function c ↦ Σ(φᵢ − c).

    The second pass removes the rounding of the first, so that constant features have a scatter of
    exactly 0, and not one of rounding noise with a rank of its own.
    """
    mean = like.new_zeros(like.shape[-1])
    for _ in range(2):
        mean = mean + sum_deviations(mean) / count.clamp(min=1)
    return mean


def as_rows(features: Tensor) -> Tensor:
    """`features` (..., d) as float64 rows (n, d). Autocast leaves float64 products alone."""
    return flat_rows(features).double()


def flat_rows(features: Tensor) -> Tensor:
    """`features` (..., d) as rows (n, d) of their own dtype, on a device that has float64."""
    if not isinstance(features, Tensor) or features.is_complex():
        found = features.dtype if isinstance(features, Tensor) else type(features).__name__
        raise TypeError(
            f"Features must be a real torch.Tensor, but got {found}. "
            "Convert them with `torch.as_tensor` or `torch.view_as_real`."
        )
    if features.ndim < 2 or features.shape[-1] == 0:
        raise ValueError(
            f"Features must have shape (rows, d) with d ≥ 1, but got {tuple(features.shape)}. "
            "Use `features[None]` for one row, or `features[:, None]` for one feature."
        )
    rows = features if features.ndim == 2 else features.flatten(end_dim=-2)
    return rows if rows.is_cpu else rows.to(float64_device(rows.device))


def unit_length(features: Tensor) -> Tensor:
    """φ/‖φ‖ for each row of `features` (..., d), in float64. A row of zeros stays as it is."""
    rows = as_rows(features)
    lengths = rows.norm(dim=1, keepdim=True)
    return (rows / torch.where(lengths == 0, 1.0, lengths)).reshape(features.shape)


def float64_device(device: torch.device) -> torch.device:
    """`device`, or the CPU if it has no float64."""
    return torch.device("cpu") if device.type == "mps" else device


def check_affordable(width: int, max_width: int | None, where: str = "The features") -> None:
    if max_width is not None and width > max_width:
        raise ValueError(
            f"{where} have width {width:,}, over the limit of {max_width:,}. One d×d float64 "
            f"matrix would take {8 * width**2 / 2**30:.3g} GiB, and several are needed. Take a "
            "narrower layer, pool the features, or lift the limit with `max_width=None`."
        )


def affordable(features: Tensor, max_width: int | None) -> Tensor:
    """`features`, given that they are not too wide. `as_rows` checks the rest."""
    if isinstance(features, Tensor) and features.ndim > 1:
        check_affordable(features.shape[-1], max_width)
    return features


def check_width(found: int, expected: int) -> None:
    if found != expected:
        raise ValueError(
            f"The feature width changed from {expected} to {found}. A kernel has one width: "
            "measure each layer on its own, or call `reset()` on a Metric between models."
        )
