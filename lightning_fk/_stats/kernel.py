"""The frozen result, from which every logged number is derived."""

from __future__ import annotations

from dataclasses import dataclass
from os import PathLike
from typing import Any

import torch
from torch import Tensor

from lightning_fk import _stored
from lightning_fk._figures import new_axes, plot_spectra
from lightning_fk._messages import Warner
from lightning_fk._stats import summaries
from lightning_fk._stats.decomposition import Decomposition
from lightning_fk._stats.fallback import or_on_cpu
from lightning_fk._stats.head import DEFAULT_RELATIVE_RIDGE, Head, Ridge
from lightning_fk._stats.moments import Moments
from lightning_fk._stats.norms import output_norms
from lightning_fk._stats.rows import (
    DEFAULT_MAX_WIDTH,
    Array,
    as_rows,
    as_tensor,
    check_width,
    flat_rows,
    unit_length,
)


@dataclass(frozen=True, eq=False, repr=False)
class FeatureKernel:
    """The kernel K(x, z) = ⟨φ(x), φ(z)⟩ on a sample of n rows, and optionally a linear head on it.

    It is a frozen result. Get one from `feature_kernel`, from a monitor's `latest`, or from
    `from_features` or `load`. The constructor is private. Values are computed in float64 on first
    use, and are NaN if no row was counted.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> kernel = fk.FeatureKernel.from_features(torch.tensor([[2.0, 0.0], [0.0, 1.0]]))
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
        features: Array,
        *,
        weight: Array | None = None,
        bias: Array | None = None,
        holdout: Array | None = None,
        ridge: float | None = None,
        relative_ridge: float = DEFAULT_RELATIVE_RIDGE,
        centered: bool = False,
        normalize: bool = False,
        max_width: int | None = DEFAULT_MAX_WIDTH,
    ) -> FeatureKernel:
        """Make the kernel of features that you have computed yourself.

        Args:
            features: A tensor (..., d), with one row for each leading index.
            weight: The weight (k, d) of a linear head. Without it there is only the spectrum.
            bias: The bias (k,) of that head.
            holdout: More features (..., d) from the same weights, for the bound.
            ridge: The ridge ρ with which the head is projected on the rows (eq. 4.4).
            relative_ridge: If `ridge` is None, ρ is this times the mean eigenvalue of Σφᵢφᵢᵀ.
            centered: Takes the spectrum of the covariance. The norms do not change.
            normalize: Takes the spectrum of the unit-length φ/‖φ‖. The norms do not change.
            max_width: Features that are wider than this are refused. None lifts the limit.

        Returns:
            The kernel of those rows.
        """
        if weight is None and (bias is not None or holdout is not None):
            raise ValueError("`bias` and `holdout` belong to a head. Pass its `weight` too.")
        sample = Moments.of(rows := flat_rows(as_tensor(features), max_width))
        head, held_out, left_out = None, None, int(sample.nonfinite_rows)
        if weight is not None:
            bias = None if bias is None else as_tensor(bias)
            head = Head.of(as_tensor(weight), bias, sample.width).snapshot()
        if holdout is not None:
            held_out = Moments.of(flat_rows(as_tensor(holdout), max_width))
            check_width(held_out.width, sample.width)
            left_out += int(held_out.nonfinite_rows)
        Warner().nonfinite_rows(left_out, "`from_features`")
        unit = Moments.of(unit_length(rows)) if normalize else None
        projection = Ridge(ridge, relative_ridge)
        return cls(Decomposition(sample, head, held_out, projection, centered, unit))

    def plot(self, ax: Any = None) -> Any:
        """Draw the eigenvalues against their index, on log axes. This needs matplotlib.

        Args:
            ax: The matplotlib axes to draw on. None makes a new figure.

        Returns:
            The figure and the axes.
        """
        ax = new_axes() if ax is None else ax
        plot_spectra(ax, [(0, self.eigenvalues)])
        return ax.figure, ax

    def save(self, path: str | PathLike[str]) -> None:
        """Write the kernel as plain tensors with a format version.

        `torch.load(weights_only=True)` can read the file.

        Args:
            path: The file to write.
        """
        _stored.write_kernel(path, self._decomposition.as_data())

    @classmethod
    def load(cls, path: str | PathLike[str]) -> FeatureKernel:
        """Read a saved kernel. A file that is damaged, or from a newer format, is an error.

        Args:
            path: A file that `save` wrote.

        Returns:
            The kernel, on the CPU.
        """
        stored = _stored.read_kernel(path)
        try:
            return cls(Decomposition.from_data(stored))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise _stored.damaged(path, error) from error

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
        """The number n of rows that were counted."""
        return int(self._decomposition.sample.num_samples)

    @property
    def num_features(self) -> int:
        """The width d of the features."""
        return self._decomposition.sample.width

    @property
    def eigenvalues(self) -> Tensor:
        """The (d,) eigenvalues of K/n, descending. Those at or under d·2.2e-16·λ₁ are 0."""
        return self._decomposition.eigenvalues.clone()

    @property
    def output_norms(self) -> Tensor:
        """The (k,) RKHS norms of the projected head, one for each output (section 4.1.1)."""
        inside = self._decomposition
        return or_on_cpu(output_norms, inside.sample, inside.required_head, inside.ridge)

    def eigenfunctions(self, features: Array) -> Tensor:
        """Evaluate the eigenfunctions uⱼ(z) = vⱼᵀφ(z)/√λⱼ (eq. 4.16), one for each λⱼ > 0.

        They are orthonormal on the sample, Σᵢuⱼ(xᵢ)uₗ(xᵢ)/n = δⱼₗ. Each eigenvector vⱼ is signed so
        that its largest entry is positive. A centred kernel first subtracts the sample's mean, and
        a normalised one before that scales φ to unit length.

        Args:
            features: The features φ(z), as a tensor (..., d).

        Returns:
            A tensor (..., rank) in float64.
        """
        features = as_tensor(features)
        rows = as_rows(unit_length(features) if self.normalized else features)
        check_width(rows.shape[1], self.num_features)
        rows = rows - self._decomposition.origin.to(rows.device)
        values = rows @ self._decomposition.whitening.to(rows.device)
        return torch.unflatten(values, 0, features.shape[:-1])

    def summary(self, metrics: summaries.Metrics = None) -> dict[str, float]:
        """Compute the scalars that the monitor would log, but for those that need labels or drift.

        Args:
            metrics: Which scalars, as for `FeatureKernelMonitor`. "all" picks all that there are.

        Returns:
            Those scalars and the counts of rows, by name.
        """
        inside = self._decomposition
        selection = summaries.Selection.of(metrics, inside.available)
        return inside.scalars(selection.names) | selection.call_functions(self) | inside.counts

    def __getstate__(self) -> dict[str, Any]:
        return self._decomposition.as_data() | {"version": _stored.KERNEL_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = state if "version" in state else _stored.kernel_state(state)
        _stored.check_format_version("This FeatureKernel", state["version"], _stored.KERNEL_VERSION)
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
