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
from lightning_fk._stats.summaries import Metrics, Need, Selection, curves_that_need

_CURVES = curves_that_need(Need.FEATURES)


class FeatureKernelSpectrum(SpectrumMetric):
    """A Metric for the eigenvalues of K/n, where Kᵢⱼ = ⟨φ(xᵢ), φ(xⱼ)⟩ on n rows of features.

    Args:
        centered: Uses the covariance of the features (divided by n) in place of Σφᵢφᵢᵀ/n.
        normalize: Scales each row to unit length first (Remark 4.1).
        num_features: The width d. None takes it from the first update.
        **kwargs: `max_width`, over which features are refused (16,384, or None for no limit), and
            the arguments of `torchmetrics.Metric`.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> spectrum = fk.FeatureKernelSpectrum()
        >>> spectrum.update(torch.tensor([[2.0, 0.0]]))
        >>> spectrum.update(torch.tensor([[0.0, 1.0]]))
        >>> spectrum.compute().tolist()
        [2.0, 0.5]
    """

    __module__ = "lightning_fk"

    def compute(self) -> Tensor:
        """Decompose the rows so far.

        Returns:
            The (d,) eigenvalues, descending, in float64.
        """
        found = self._decomposition()
        return _undefined(self.num_features or 0) if found is None else found.eigenvalues

    def plot(self, val: Tensor | Sequence[Tensor] | None = None, ax: Any = None) -> Any:
        """Draw a spectrum on log axes. This needs matplotlib.

        Args:
            val: A spectrum, or a list of them, of which all but the last are faded. None draws
                the result of `compute()`.
            ax: The matplotlib axes to draw on. None makes a new figure.

        Returns:
            The figure and the axes.
        """
        val = self.compute() if val is None else val
        spectra = [val] if isinstance(val, Tensor) else val
        ax = new_axes() if ax is None else ax
        plot_spectra(ax, list(enumerate(spectra)))
        return ax.figure, ax

    def _returns_vector(self) -> bool:
        return True


class FeatureKernelSummary(SpectrumMetric):
    """A Metric for named summaries of the features, such as their ranks.

    Args:
        metrics: Which scalars, as for `FeatureKernelMonitor`. Those that need a head or labels are
            not available.
        **kwargs: The arguments of `FeatureKernelSpectrum`, such as `centered` and `normalize`.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> summary = fk.FeatureKernelSummary(["stable_rank", "dead_units"])
        >>> summary.update(torch.tensor([[2.0, 0.0], [0.0, 1.0]] * 4))
        >>> {name: value.item() for name, value in summary.compute().items()}
        {'stable_rank': 1.25, 'dead_units': 0.0}
    """

    __module__ = "lightning_fk"

    def __init__(self, metrics: Metrics = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        Selection.of(metrics, _CURVES)  # for the error, if there is one
        self._chosen = plain(metrics)

    def compute(self) -> dict[str, Tensor]:
        """Summarise the rows so far.

        Returns:
            A float64 scalar for each name.
        """
        found, selection = self._decomposition(), Selection.of(self._chosen, _CURVES)
        if found is None:
            return {name: _undefined() for name in (*selection.names, *selection.functions)}
        kernel = FeatureKernel(found)
        rows, width = kernel.num_samples, kernel.num_features
        selection.warn_of_few_rows(rows, width, type(self).__name__, Warner(self._warned))
        values = found.scalars(selection.names) | selection.call_functions(kernel)
        return {name: found.sample.mean.new_tensor(value) for name, value in values.items()}


class RKHSNorm(HeadMetric):
    """A Metric for the RKHS norm of a linear head that is projected on the rows (eq. 4.4, 4.5).

    For the weights w of one output this is ‖S(S + ρI)⁻¹w‖₂, where S = Σφᵢφᵢᵀ is neither divided by
    n nor centred. A bias counts as the weight of one more feature, which is always 1.

    Args:
        ridge: The ridge ρ, which is added to S = Σφᵢφᵢᵀ.
        relative_ridge: If `ridge` is None, ρ is this times the mean eigenvalue of S.
        reduction: "norm" gives the root of the sum of squares over the k outputs, and "none" gives
            one value for each.
        num_features: The width d. None takes it from the first update.
        **kwargs: `max_width`, over which features are refused (16,384, or None for no limit), and
            the arguments of `torchmetrics.Metric`.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> norm = fk.RKHSNorm(ridge=1.0)
        >>> round(norm(torch.eye(2), weight=torch.tensor([[6.0, 8.0]])).item(), 6)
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
        """Add a batch of rows.

        Args:
            features: A tensor (..., d), with one row for each leading index.
            weight: The head's weight (k, d). The Metric keeps a copy of the latest.
            bias: The head's bias (k,), if it has one.
            holdout: Skips these rows, which are meant for a bound in the same collection.
        """
        if not holdout:
            self._add_batch(features, weight, bias, "sample")

    def compute(self) -> Tensor:
        """Measure the head of the last update on the rows so far.

        Returns:
            `rkhs_norm` as a float64 scalar, or with `reduction="none"` a tensor (k,).
        """
        found = self._decomposition()
        if self._returns_vector():
            return _undefined(0) if found is None else FeatureKernel(found).output_norms
        return _undefined() if found is None else found.norms["rkhs_norm"]

    def _returns_vector(self) -> bool:
        return self.reduction == "none"


class OperatorNormBound(HeadMetric):
    """A Metric for the bound ‖α − β‖₂·√‖G‖_op of Proposition 4.1.1.

    It limits how far the norm of the projected head f̂ is from that of the head f. G is the Gram
    matrix of the sample's and the holdout's rows together, not divided by their number. β
    represents f̂ on those points, and α is the representation of f that is nearest to β. Squares
    are summed over the outputs.

    Its arguments are those of `RKHSNorm`, without `reduction`.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> bound = fk.OperatorNormBound(ridge=3.0)
        >>> round(bound(torch.eye(2), weight=torch.tensor([[12.0, 16.0]])).item(), 6)
        15.0
    """

    __module__ = "lightning_fk"

    _parts = ("sample", "holdout")

    def update(
        self, features: Tensor, weight: Tensor, bias: Tensor | None = None, holdout: bool = False
    ) -> None:
        """Add a batch of rows.

        Args:
            features: A tensor (..., d), with one row for each leading index.
            weight: The head's weight (k, d). The Metric keeps a copy of the latest.
            bias: The head's bias (k,), if it has one.
            holdout: Marks rows that are not of the sample. They must come from the same weights.
        """
        self._add_batch(features, weight, bias, "holdout" if holdout else "sample")

    def compute(self) -> Tensor:
        """Measure the head of the last update on the rows so far.

        Returns:
            `norm_bound` as a float64 scalar.
        """
        found = self._decomposition()
        return _undefined() if found is None else found.norms["norm_bound"]


def _undefined(*shape: int) -> Tensor:
    return torch.full(shape, torch.nan, dtype=torch.float64)
