"""The Metrics. Equation numbers are those of Marshall (2023)."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_fk._arguments import plain
from lightning_fk._figures import new_axes, plot_spectra
from lightning_fk._messages import Warner
from lightning_fk._metrics.base import HeadMetric, SpectrumMetric
from lightning_fk._stats.head import DEFAULT_RELATIVE_RIDGE
from lightning_fk._stats.kernel import FeatureKernel
from lightning_fk._stats.summaries import OF_FEATURES, Metrics, Selection


class FeatureKernelSpectrum(SpectrumMetric):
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

    __module__ = "lightning_fk"

    def compute(self) -> Tensor:
        found = self._decomposition()
        return _undefined(self.num_features or 0) if found is None else found.eigenvalues

    def plot(self, val: Tensor | Sequence[Tensor] | None = None, ax: Any = None) -> Any:
        """Plot `compute()` or `val` on log axes; of a list, the last with the others faded.

        Returns (figure, axes).
        """
        val = self.compute() if val is None else val
        spectra = [val] if isinstance(val, Tensor) else val
        ax = new_axes() if ax is None else ax
        plot_spectra(ax, list(enumerate(spectra)))
        return ax.figure, ax

    @property
    def _returns_vector(self) -> bool:
        return True


class FeatureKernelSummary(SpectrumMetric):
    """Named summaries of the features, such as their ranks, as a dict of float64 scalars.

    Args:
        metrics: As in `FeatureKernelMonitor`, less the names that need a head or labels.
        kwargs: Those of `FeatureKernelSpectrum`.

    >>> summary = FeatureKernelSummary(["stable_rank", "dead_units"])
    >>> summary.update(torch.tensor([[2.0, 0.0], [0.0, 1.0]] * 4))
    >>> {name: value.item() for name, value in summary.compute().items()}
    {'stable_rank': 1.25, 'dead_units': 0.0}
    """

    __module__ = "lightning_fk"

    def __init__(self, metrics: Metrics = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        Selection.of(metrics, OF_FEATURES)  # for the error, if there is one
        self._chosen = plain(metrics)

    def compute(self) -> dict[str, Tensor]:
        found, selection = self._decomposition(), Selection.of(self._chosen, OF_FEATURES)
        if found is None:
            return {name: _undefined() for name in (*selection.names, *selection.functions)}
        kernel = FeatureKernel(found)
        rows, width = kernel.num_samples, kernel.num_features
        selection.warn_of_few_rows(rows, width, type(self).__name__, Warner(self._warned))
        values = found.scalars(selection.names) | selection.call_functions(kernel)
        return {name: found.sample.mean.new_tensor(value) for name, value in values.items()}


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

    __module__ = "lightning_fk"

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
        self.reduction: str = plain(reduction)

    def update(
        self, features: Tensor, weight: Tensor, bias: Tensor | None = None, *, holdout: bool = False
    ) -> None:
        """Add `features` (..., d), and refer to `weight` (k, d) and `bias` (k,) without a copy.

        Rows marked `holdout` are skipped: they are for a bound in the same collection.
        """
        if not holdout:
            self._add_batch(features, weight, bias, "sample")

    def compute(self) -> Tensor:
        found = self._decomposition()
        if self._returns_vector:
            return _undefined(0) if found is None else FeatureKernel(found).output_norms
        return _undefined() if found is None else found.norms["rkhs_norm"]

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

    __module__ = "lightning_fk"

    _parts = ("sample", "holdout")

    def update(
        self, features: Tensor, weight: Tensor, bias: Tensor | None = None, holdout: bool = False
    ) -> None:
        """As `RKHSNorm.update`. Rows marked `holdout` must come from the sample's weights."""
        self._add_batch(features, weight, bias, "holdout" if holdout else "sample")

    def compute(self) -> Tensor:
        found = self._decomposition()
        return _undefined() if found is None else found.norms["norm_bound"]


def _undefined(*shape: int) -> Tensor:
    return torch.full(shape, torch.nan, dtype=torch.float64)
