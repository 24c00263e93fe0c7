"""The Metrics. Equation numbers are those of Marshall (2023)."""

from typing import Any, Literal

import torch
from torch import Tensor

from lightning_fk._math.head import DEFAULT_RELATIVE_RIDGE
from lightning_fk._math.kernel import FeatureKernel
from lightning_fk._math.moments import Moments, affordable, unit_length
from lightning_fk._metrics.base import HeadMetric, MomentMetric


class FeatureKernelSpectrum(MomentMetric):
    """The eigenvalues of K/n, where Kᵢⱼ = ⟨φ(xᵢ), φ(xⱼ)⟩: (d,), descending, float64.

    Args:
        centered: Use the covariance of the features (divided by n) in place of Σφᵢφᵢᵀ/n.
        normalize: Scale each row to unit length first, so that κ = 1 (Remark 4.1).
        num_features: The width d, if it is not to be taken from the first update.
        kwargs: `max_width`, over which features are refused (16,384; None for no limit), and
            those of `torchmetrics.Metric`.

    >>> spectrum = FeatureKernelSpectrum()
    >>> spectrum.update(torch.tensor([[2.0, 0.0]]))
    >>> spectrum.update(torch.tensor([[0.0, 1.0]]))
    >>> spectrum.compute().tolist()
    [2.0, 0.5]
    """

    def __init__(
        self,
        *,
        centered: bool = False,
        normalize: bool = False,
        num_features: int | None = None,
        **kwargs: Any,
    ) -> None:
        self._parts = ("unit",) if normalize else ("sample",)
        super().__init__(num_features=num_features, **kwargs)
        self.centered = centered
        self.normalize = normalize

    def update(self, features: Tensor, *, holdout: bool = False) -> None:
        """Add `features` (..., d), one row for each leading index.

        Rows marked `holdout` are skipped: they are for a bound in the same collection.
        """
        if not holdout:
            rows = affordable(features, self.max_width)
            self._add(Moments.of(unit_length(rows) if self.normalize else rows), *self._parts)

    def compute(self) -> Tensor:
        self._warn_of_nonfinite_rows()
        sample = self._moments(*self._parts)
        if not sample.width:
            return _undefined(self.num_features or 0)
        return FeatureKernel(sample, centered=self.centered).eigenvalues

    @property
    def _returns_vector(self) -> bool:
        return True


class RKHSNorm(HeadMetric):
    """The RKHS norm of the head projected on the sample (eq. 4.4, 4.5), in float64.

    For each output w this is ‖S(S + ρI)⁻¹w‖₂, with S = Σφᵢφᵢᵀ unnormalised and uncentred. A bias
    is one more feature, constant 1.

    Args:
        ridge: ρ. By default, `relative_ridge` × the mean eigenvalue of S.
        reduction: "norm" for the root of the sum of squares over outputs, "none" for all k.
        num_features: The width d, if it is not to be taken from the first update.
        kwargs: `max_width`, over which features are refused (16,384; None for no limit), and
            those of `torchmetrics.Metric`.

    >>> RKHSNorm(ridge=1.0)(torch.eye(2), weight=torch.tensor([[6.0, 8.0]])).item()
    5.0
    """

    def __init__(
        self,
        ridge: float | None = None,
        *,
        relative_ridge: float = DEFAULT_RELATIVE_RIDGE,
        reduction: Literal["norm", "none"] = "norm",
        num_features: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(ridge, relative_ridge=relative_ridge, num_features=num_features, **kwargs)
        if reduction not in ("norm", "none"):
            raise ValueError(
                f"Unknown reduction {reduction!r}. Use 'norm' for one value, or 'none' for one "
                "value for each output."
            )
        self.reduction = reduction

    def update(
        self, features: Tensor, weight: Tensor, bias: Tensor | None = None, *, holdout: bool = False
    ) -> None:
        """Add `features` (..., d), and refer to `weight` (k, d) and `bias` (k,) without a copy.

        Rows marked `holdout` are skipped: they are for a bound in the same collection.
        """
        if not holdout:
            self._add_batch(features, weight, bias, "sample")

    def compute(self) -> Tensor:
        norms = self._norms()
        if self._returns_vector:
            return _undefined(0) if norms is None else norms.per_output
        return _undefined() if norms is None else norms.scalars["rkhs_norm"]

    @property
    def _returns_vector(self) -> bool:
        return self.reduction == "none"


class OperatorNormBound(HeadMetric):
    """The bound ‖α − β‖₂·√‖G‖_op of Proposition 4.1.1 on | ‖f‖ − ‖f̂‖ |, in float64.

    G is the unnormalised Gram matrix of the sample and the holdout rows together. β represents the
    projected head f̂, and α is the representation of f on those points that is nearest to β.
    Squares are summed over outputs. `ridge`, `relative_ridge` and `num_features` are as in
    `RKHSNorm`.

    >>> OperatorNormBound(ridge=3.0)(torch.eye(2), weight=torch.tensor([[12.0, 16.0]])).item()
    15.0
    """

    _parts = ("sample", "holdout")

    def update(
        self, features: Tensor, weight: Tensor, bias: Tensor | None = None, holdout: bool = False
    ) -> None:
        """As `RKHSNorm.update`. Rows marked `holdout` must come from the sample's weights."""
        self._add_batch(features, weight, bias, "holdout" if holdout else "sample")

    def compute(self) -> Tensor:
        norms = self._norms(self._moments("holdout"))
        return _undefined() if norms is None else norms.scalars["norm_bound"]


class MomentStream(MomentMetric):
    """The monitor's accumulator, one for each source and module."""

    def update(self, features: Tensor, keep: Tensor | None) -> None:
        self._add(Moments.of(features, keep))

    def compute(self) -> Moments:
        return self._moments()

    def drain(self) -> Moments:
        """The moments of all ranks since the last call. Works on a rank that has no rows."""
        with self.sync_context(should_sync=self.sync_on_compute):
            moments = self._moments()
        self.reset()
        return moments


def _undefined(*shape: int) -> Tensor:
    return torch.full(shape, torch.nan, dtype=torch.float64)
