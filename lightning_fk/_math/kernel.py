"""The frozen result, from which every logged number is derived."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fk._math import spectrum, storage, summaries
from lightning_fk._math.head import DEFAULT_RELATIVE_RIDGE, Head, Ridge
from lightning_fk._math.moments import (
    DEFAULT_MAX_WIDTH,
    affordable,
    as_rows,
    check_width,
    unit_length,
)
from lightning_fk._math.norms import HeadNorms, decompose, head_norms
from lightning_fk._math.sums import Sums
from lightning_fk._messages import Warner


class Source(NamedTuple):
    """Where in a model the features were read."""

    name: str
    reads_input: bool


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

    _sample: Sums
    _head: Head | None = None
    _holdout: Sums | None = None
    _ridge: Ridge = field(default_factory=Ridge)
    centered: bool = False
    _unit: Sums | None = None  # of the rows φ/‖φ‖, if the spectrum is theirs
    _source: Source | None = None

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
        sample = Sums.of(affordable(features, max_width))
        head = None if weight is None else Head.of(weight, bias, sample.width).snapshot()
        held_out = None if holdout is None else Sums.of(affordable(holdout, max_width))
        left_out = int(sample.nonfinite_rows)
        if held_out is not None:
            check_width(held_out.width, sample.width)
            left_out += int(held_out.nonfinite_rows)
        Warner().nonfinite_rows(left_out, "`from_features`")
        unit = Sums.of(unit_length(features)) if normalize else None
        return cls(sample, head, held_out, Ridge(ridge, relative_ridge), centered, unit)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the kernel as plain tensors, which `torch.load(weights_only=True)` can read."""
        parts = {"sample": self._sample, "holdout": self._holdout, "unit": self._unit}
        absolute = self._ridge.absolute
        content = {
            "width": self.num_features,
            "head": self._head and self._head._asdict(),
            "ridge": None if absolute is None else float(absolute),
            "relative_ridge": float(self._ridge.relative),
            "centered": bool(self.centered),
            "source": self._source and self._source._asdict(),
            "counts_holdout": self._holdout is not None,
        }
        storage.write(path, content | {name: storage.pack(part) for name, part in parts.items()})

    @classmethod
    def load(cls, path: str | PathLike[str]) -> FeatureKernel:
        """Read a file that `save` wrote, onto the CPU."""
        stored = storage.read(path)
        try:
            width = stored["width"]
            sample, holdout, unit = (
                storage.unpack(stored[name], width) for name in ("sample", "holdout", "unit")
            )
            if sample is None:
                raise ValueError("there is no sample")
            return cls(
                sample,
                stored["head"] and Head.of(**stored["head"], width=width),
                (holdout or Sums.empty()) if stored["counts_holdout"] else None,
                Ridge(stored["ridge"], stored["relative_ridge"]),
                stored["centered"],
                unit,
                stored["source"] and Source(**stored["source"]),
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise storage.damaged(path, error) from error

    @property
    def normalized(self) -> bool:
        """Whether the spectrum is that of the unit-length features φ/‖φ‖."""
        return self._unit is not None

    @property
    def rank(self) -> int:
        """How many eigenvalues are not 0, and so how many eigenfunctions there are."""
        return int((self._eigenvalues > 0).sum())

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
        largest entry is positive. A centred kernel first subtracts the sample's mean, and a
        normalised one before that scales φ to unit length.
        """
        rows = as_rows(unit_length(features) if self.normalized else features)
        check_width(rows.shape[1], self.num_features)
        rows = rows - self._origin.to(rows.device)
        return torch.unflatten(rows @ self._whitening.to(rows.device), 0, features.shape[:-1])

    def summary(self, metrics: summaries.Metrics = None) -> dict[str, float]:
        """The counts of rows, and the scalars that `metrics` picks, as for the monitor.

        Those that need labels are not among them. "all" picks all others.
        """
        return self._selected(summaries.Selection.of(metrics, self._available)) | self._counts

    def __repr__(self) -> str:
        summary = self.summary()
        parts = [f"num_samples={self.num_samples}", f"num_features={self.num_features}"]
        parts.append(f"rank={self.rank}")
        shown = ("effective_rank", "op_norm", "rkhs_norm")
        parts += [f"{name}={summary[name]:.4g}" for name in shown if name in summary]
        parts += [f"{flag}=True" for flag in ("centered", "normalized") if getattr(self, flag)]
        if self._source is not None:
            parts.append(f"{'head' if self._source.reads_input else 'layer'}={self._source.name!r}")
        return f"FeatureKernel({', '.join(parts)})"

    @property
    def _available(self) -> tuple[str, ...]:
        return summaries.OF_FEATURES + (() if self._head is None else summaries.OF_HEAD)

    def _selected(self, selection: summaries.Selection) -> dict[str, float]:
        """The named scalars, and the values of the user's functions."""
        own = {name: summaries.call(name, f, self) for name, f in selection.functions.items()}
        return self._scalars(selection.names) | own

    def _scalars(self, names: Sequence[str]) -> dict[str, float]:
        """Those of `names` that this kernel has."""
        return {name: float(self._scalar(name)) for name in names if name in self._available}

    def _scalar(self, name: str) -> Tensor:
        if name in summaries.OF_HEAD:
            return self._norms.scalars[name]
        if name == "dead_units":
            return spectrum.dead_units(self._rows.variances())
        if name == "saturation":
            centred = self if self.centered else FeatureKernel(self._rows, centered=True)
            return spectrum.saturation(centred._eigenvalues)
        return spectrum.SUMMARIES[name](self._eigenvalues)

    @property
    def _counts(self) -> dict[str, float]:
        sample = self._sample
        counts = {"num_samples": sample.num_samples, "nonfinite_rows": sample.nonfinite_rows}
        if self._holdout is not None:
            counts["holdout_samples"] = self._holdout.num_samples
        return {name: float(count) for name, count in counts.items()}

    @property
    def _rows(self) -> Sums:
        """Those that the spectrum is of."""
        return self._unit or self._sample

    @property
    def _origin(self) -> Tensor:
        """The (d,) point that the spectrum is taken around."""
        mean = self._rows.mean
        return mean if self.centered else torch.zeros_like(mean)

    def _second_moment(self) -> Tensor:
        return self._rows.second_moment(centered=self.centered)

    @cached_property
    def _eigenvalues(self) -> Tensor:
        return spectrum.eigenvalues(self._second_moment())

    @cached_property
    def _directions(self) -> Tensor:
        """The eigenvectors vⱼ with λⱼ > 0, (d, rank)."""
        _, vectors = spectrum.eigenpairs(self._second_moment())
        return spectrum.signed(vectors)[:, self._eigenvalues != 0]

    @property
    def _whitening(self) -> Tensor:
        """The columns vⱼ/√λⱼ, (d, rank)."""
        return self._directions / self._eigenvalues[self._eigenvalues != 0].sqrt()

    @property
    def _required_head(self) -> Head:
        if self._head is None:
            raise ValueError(
                "This kernel has no head, so it has no norms. Pass `weight=` to `from_features`, "
                "or take the kernel of the head and not of a layer."
            )
        return self._head

    @cached_property
    def _head_basis(self) -> tuple[Tensor, Tensor]:
        """The eigenpairs of the unnormalised S, with the bias's constant feature."""
        return decompose(self._sample, self._required_head)

    @cached_property
    def _norms(self) -> HeadNorms:
        # This does not keep `_head_basis`, which would double the memory of a monitor's result.
        return head_norms(self._sample, self._required_head, self._ridge, self._holdout)
