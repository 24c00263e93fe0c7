"""The frozen result, from which every logged number is derived."""

from __future__ import annotations

from dataclasses import dataclass
from os import PathLike
from typing import Any

import torch
from torch import Tensor

from lightning_fk import _old_pickles
from lightning_fk._figures import new_axes, plot_spectra
from lightning_fk._messages import Warner, check_format_version
from lightning_fk._stats import storage, summaries
from lightning_fk._stats.decomposition import Decomposition
from lightning_fk._stats.head import DEFAULT_RELATIVE_RIDGE, Head, Ridge
from lightning_fk._stats.moments import Moments
from lightning_fk._stats.rows import (
    DEFAULT_MAX_WIDTH,
    affordable,
    as_rows,
    check_width,
    unit_length,
)


@dataclass(frozen=True, eq=False, repr=False)
class FeatureKernel:
    """The kernel K(x, z) = ⟨φ(x), φ(z)⟩ on a sample, and optionally a linear head on it.

    Get one from `feature_kernel`, `FeatureKernelMonitor.latest`, `from_features` or `load`; the
    constructor is private. Values are computed in float64 on first use, and are NaN if no row
    was counted.

    >>> kernel = FeatureKernel.from_features(torch.tensor([[2.0, 0.0], [0.0, 1.0]]))
    >>> kernel.eigenvalues.tolist()
    [2.0, 0.5]
    >>> kernel.summary()["trace"]
    2.5
    """

    __module__ = "lightning_fk"
    _decomposition: Decomposition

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
        normalize: bool = False,
        max_width: int | None = DEFAULT_MAX_WIDTH,
    ) -> FeatureKernel:
        """The kernel of `features` (..., d), one row for each leading index.

        `weight` (k, d) and `bias` (k,) add the norms of a head, as in `RKHSNorm`. `holdout`
        (..., d) holds more features from the same weights, as in `OperatorNormBound`. A width over
        `max_width` is refused. `normalize` takes the spectrum of φ/‖φ‖, and leaves the norms alone.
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
        unit = Moments.of(unit_length(features)) if normalize else None
        projection = Ridge(ridge, relative_ridge)
        return cls(Decomposition(sample, head, held_out, projection, centered, unit))

    def plot(self, ax: Any = None) -> Any:
        """Draw the eigenvalues against their index on log axes, and return (figure, axes)."""
        ax = new_axes() if ax is None else ax
        plot_spectra(ax, [(0, self.eigenvalues)])
        return ax.figure, ax

    def save(self, path: str | PathLike[str]) -> None:
        """Write the kernel as plain tensors, which `torch.load(weights_only=True)` can read."""
        storage.write(path, self._decomposition.as_data())

    @classmethod
    def load(cls, path: str | PathLike[str]) -> FeatureKernel:
        """Read a file that `save` wrote, onto the CPU."""
        stored = storage.read(path)
        try:
            return cls(Decomposition.from_data(stored))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise storage.damaged(path, error) from error

    @property
    def centered(self) -> bool:
        """Whether the spectrum is that of the covariance."""
        return self._decomposition.centered

    @property
    def normalized(self) -> bool:
        """Whether the spectrum is that of the unit-length features φ/‖φ‖."""
        return self._decomposition.unit is not None

    @property
    def rank(self) -> int:
        """How many eigenvalues are not 0, and so how many eigenfunctions there are."""
        return int((self._decomposition.eigenvalues > 0).sum())

    @property
    def num_samples(self) -> int:
        """n, the rows that were counted."""
        return int(self._decomposition.sample.num_samples)

    @property
    def num_features(self) -> int:
        """d, the width of the features."""
        return self._decomposition.sample.width

    @property
    def eigenvalues(self) -> Tensor:
        """The (d,) eigenvalues of K/n, descending. Those at or under d·ε₆₄·λ₁ are 0."""
        return self._decomposition.eigenvalues.clone()

    @property
    def output_norms(self) -> Tensor:
        """The (k,) RKHS norms of the projected head, one for each output (section 4.1.1)."""
        return self._decomposition.norms.per_output.clone()

    def eigenfunctions(self, features: Tensor) -> Tensor:
        """uⱼ(z) = vⱼᵀφ(z)/√λⱼ (eq. 4.16) for each λⱼ > 0: (..., d) to (..., rank), in float64.

        They are orthonormal on the sample, Σᵢuⱼ(xᵢ)uₗ(xᵢ)/n = δⱼₗ. Each vⱼ is signed so that its
        largest entry is positive. A centred kernel first subtracts the sample's mean, and a
        normalised one before that scales φ to unit length.
        """
        rows = as_rows(unit_length(features) if self.normalized else features)
        check_width(rows.shape[1], self.num_features)
        rows = rows - self._decomposition.origin.to(rows.device)
        return torch.unflatten(
            rows @ self._decomposition.whitening.to(rows.device), 0, features.shape[:-1]
        )

    def summary(self, metrics: summaries.Metrics = None) -> dict[str, float]:
        """The counts of rows, and the scalars that `metrics` picks, as for the monitor.

        Those that need labels are not among them. "all" picks all others.
        """
        inside = self._decomposition
        selection = summaries.Selection.of(metrics, inside.available)
        return inside.scalars(selection.names) | selection.call_functions(self) | inside.counts

    def __getstate__(self) -> dict[str, Any]:
        return self._decomposition.as_data() | {"version": storage.FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = state if "version" in state else _old_pickles.kernel_state(state)
        check_format_version("This FeatureKernel", state["version"], storage.FORMAT_VERSION)
        vars(self)["_decomposition"] = Decomposition.from_data(state)

    def __repr__(self) -> str:
        summary = self.summary()
        parts = [f"num_samples={self.num_samples}", f"num_features={self.num_features}"]
        parts.append(f"rank={self.rank}")
        shown = ("effective_rank", "op_norm", "rkhs_norm")
        parts += [f"{name}={summary[name]:.4g}" for name in shown if name in summary]
        parts += [f"{flag}=True" for flag in ("centered", "normalized") if getattr(self, flag)]
        if location := self._decomposition.location:
            parts.append(f"{'head' if location.reads_input else 'layer'}={location.name!r}")
        return f"FeatureKernel({', '.join(parts)})"


def decomposition_of(kernel: FeatureKernel) -> Decomposition:
    """What is inside `kernel`, for the rest of the package."""
    return kernel._decomposition
