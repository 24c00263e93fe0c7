"""The frozen result, from which every logged number is derived."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from lightning_fk._math import spectrum
from lightning_fk._math.head import DEFAULT_RELATIVE_RIDGE, Head, Ridge
from lightning_fk._math.moments import DEFAULT_MAX_WIDTH, Moments, affordable, as_rows, check_width
from lightning_fk._math.norms import HeadNorms, head_norms
from lightning_fk._messages import Warner


@dataclass(frozen=True, eq=False, repr=False)
class FeatureKernel:
    """The kernel K(x, z) = ⟨φ(x), φ(z)⟩ on a sample, and optionally a linear head on it.

    Get one from `from_features` or `FeatureKernelMonitor.latest`; the constructor is private.
    Values are computed in float64 on first use. They are NaN if no row was counted.

    >>> kernel = FeatureKernel.from_features(torch.tensor([[2.0, 0.0], [0.0, 1.0]]))
    >>> kernel.eigenvalues.tolist()
    [2.0, 0.5]
    >>> kernel.summary()["trace"]
    2.5
    """

    _sample: Moments
    _head: Head | None = None
    _holdout: Moments | None = None
    _ridge: Ridge = field(default_factory=Ridge)
    centered: bool = False

    @classmethod
    def from_features(
        cls,
        features: Tensor,
        *,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        holdout: Tensor | None = None,
        ridge: float | None = None,
        relative_ridge: float = DEFAULT_RELATIVE_RIDGE,
        centered: bool = False,
        max_width: int | None = DEFAULT_MAX_WIDTH,
    ) -> FeatureKernel:
        """The kernel of `features` (..., d), one row for each leading index.

        `weight` (k, d) and `bias` (k,) add the norms of a head, as in `RKHSNorm`. `holdout`
        (..., d) holds more features from the same weights, as in `OperatorNormBound`. A width over
        `max_width` is refused.
        """
        if weight is None and (bias is not None or holdout is not None):
            raise ValueError("`bias` and `holdout` belong to a head. Pass its `weight` too.")
        sample = Moments.of(affordable(features, max_width))
        head = None if weight is None else Head.of(weight, bias, sample.width).snapshot()
        held_out = None if holdout is None else Moments.of(affordable(holdout, max_width))
        left_out = int(sample.nonfinite_rows)
        if held_out is not None:
            check_width(held_out.width, sample.width)
            left_out += int(held_out.nonfinite_rows)
        Warner().nonfinite_rows(left_out, "`from_features`")
        return cls(sample, head, held_out, Ridge(ridge, relative_ridge), centered)

    @property
    def num_samples(self) -> int:
        """n, the rows that were counted."""
        return int(self._sample.num_samples)

    @property
    def num_features(self) -> int:
        """d, the width of the features."""
        return self._sample.width

    @property
    def eigenvalues(self) -> Tensor:
        """The (d,) eigenvalues of K/n, descending. Those at or under d·ε₆₄·λ₁ are 0."""
        return self._eigenvalues.clone()

    @property
    def output_norms(self) -> Tensor:
        """The (k,) RKHS norms of the projected head, one for each output (section 4.1.1)."""
        return self._norms.per_output.clone()

    def eigenfunctions(self, features: Tensor) -> Tensor:
        """uⱼ(z) = vⱼᵀφ(z)/√λⱼ (eq. 4.16) for each λⱼ > 0: (..., d) to (..., rank), in float64.

        They are orthonormal on the sample, Σᵢuⱼ(xᵢ)uₗ(xᵢ)/n = δⱼₗ. Each vⱼ is signed so that its
        largest entry is positive. A centred kernel first subtracts the sample's mean.
        """
        rows = as_rows(features)
        check_width(rows.shape[1], self.num_features)
        if self.centered:
            rows = rows - self._sample.mean.to(rows.device)
        return torch.unflatten(rows @ self._whitening.to(rows.device), 0, features.shape[:-1])

    def summary(self) -> dict[str, float]:
        """The scalars that the monitor logs, by name, apart from the single eigenvalues."""
        scalars = {name: of(self._eigenvalues) for name, of in spectrum.SUMMARIES.items()}
        if self._head is not None:
            scalars |= self._norms.scalars
        scalars["num_samples"] = self._sample.num_samples
        scalars["nonfinite_rows"] = self._sample.nonfinite_rows
        if self._holdout is not None:
            scalars["holdout_samples"] = self._holdout.num_samples
        return {name: float(value) for name, value in scalars.items()}

    def __repr__(self) -> str:
        return (
            f"FeatureKernel(num_samples={self.num_samples}, num_features={self.num_features}, "
            f"centered={self.centered})"
        )

    @cached_property
    def _eigenvalues(self) -> Tensor:
        return spectrum.eigenvalues(self._sample.second_moment(centered=self.centered))

    @cached_property
    def _whitening(self) -> Tensor:
        """The columns vⱼ/√λⱼ, (d, rank)."""
        _, vectors = spectrum.eigenpairs(self._sample.second_moment(centered=self.centered))
        signs = vectors.gather(0, vectors.abs().argmax(dim=0, keepdim=True)).sign()
        return (vectors * signs / self._eigenvalues.sqrt())[:, self._eigenvalues != 0]

    @cached_property
    def _norms(self) -> HeadNorms:
        if self._head is None:
            raise ValueError(
                "This kernel has no head, so it has no norms. Pass `weight=` to `from_features`, "
                "or take the monitor's result for the head and not for a layer."
            )
        return head_norms(self._sample, self._head, self._ridge, self._holdout)
