"""What a FeatureKernel is inside: moments and a head, and their eigenpairs on first use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from lightning_fk._arguments import plain
from lightning_fk._stats import spectrum
from lightning_fk._stats.fallback import or_on_cpu
from lightning_fk._stats.head import Head, Ridge
from lightning_fk._stats.moments import Moments
from lightning_fk._stats.norms import head_norms
from lightning_fk._stats.span import eigenpairs_of_sum
from lightning_fk._stats.summaries import CURVES, Need, curves_that_need

T = TypeVar("T")


class Location(NamedTuple):
    """Where in a model features are read: at the input of a head, or the output of a layer."""

    name: str
    reads_input: bool
    label: str | None = None  # what it is logged as, if not as its name

    @property
    def layer(self) -> str:
        """Its part of a logged name, which is empty for the head."""
        if self.label is not None:
            return self.label
        return "" if self.reads_input else self.name

    @property
    def unlabelled(self) -> Location:
        return Location(self.name, self.reads_input)

    def as_data(self) -> dict[str, Any]:
        return {"name": plain(self.name), "reads_input": self.reads_input}


@dataclass(frozen=True, eq=False)
class Decomposition:
    """The spectrum of C = Σφᵢφᵢᵀ/n, or of the covariance if `centered`, and the head's norms."""

    sample: Moments
    head: Head | None = None
    holdout: Moments | None = None
    ridge: Ridge = field(default_factory=Ridge)
    centered: bool = False
    unit: Moments | None = None  # of the rows φ/‖φ‖, if the spectrum is theirs
    location: Location | None = None

    def as_data(self) -> dict[str, Any]:
        """Plain data, as in a saved kernel of format 1."""
        parts = {"sample": self.sample, "holdout": self.holdout, "unit": self.unit}
        absolute = self.ridge.absolute
        return {
            "width": self.sample.width,
            "head": self.head and self.head.as_data(),
            "ridge": None if absolute is None else float(absolute),
            "relative_ridge": float(self.ridge.relative),
            "centered": bool(self.centered),
            "source": self.location and self.location.as_data(),
            "counts_holdout": self.holdout is not None,
        } | {name: part.as_data() if part and part.width else None for name, part in parts.items()}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Decomposition:
        width = data["width"]
        sample, holdout, unit = (
            data[name] and Moments.from_data(data[name]) for name in ("sample", "holdout", "unit")
        )
        if not sample or any(part and part.width != width for part in (sample, holdout, unit)):
            raise ValueError("the sample is missing, or the widths do not agree")
        return cls(
            sample,
            data["head"] and Head.of(**data["head"], width=width),
            (holdout or Moments.empty()) if data["counts_holdout"] else None,
            Ridge(data["ridge"], data["relative_ridge"]),
            data["centered"],
            unit,
            data["source"] and Location(**data["source"]),
        )

    @property
    def available(self) -> tuple[str, ...]:
        """The names of the scalars that it has."""
        if self.head is None:
            return curves_that_need(Need.FEATURES)
        has_holdout = self.holdout is not None and self.holdout.num_samples > 0
        return curves_that_need(Need.FEATURES | (Need.NORMS if has_holdout else Need.HEAD))

    def scalars(self, names: Sequence[str]) -> dict[str, float]:
        """Those of `names` that are `available`."""
        available = self.available
        functions = {name: CURVES[name].function for name in names if name in available}
        return {name: float(f(self) if f else self.norms[name]) for name, f in functions.items()}

    def adopt(self, eigenvalues: Tensor, norms: dict[str, float] | None) -> None:
        """Take these, which another rank may have computed, in place of computing them."""
        vars(self)["eigenvalues"] = eigenvalues.to(self.sample.mean.device)
        if norms is not None:
            vars(self)["norms"] = {name: eigenvalues.new_tensor(norms[name]) for name in norms}

    @property
    def counts(self) -> dict[str, float]:
        """The numbers of rows, by their logged names."""
        sample = self.sample
        counts = {"num_samples": sample.num_samples, "nonfinite_rows": sample.nonfinite_rows}
        if self.holdout is not None:
            counts["holdout_samples"] = self.holdout.num_samples
        return {name: float(count) for name, count in counts.items()}

    @property
    def moments(self) -> Moments:
        """Those that the spectrum is of."""
        return self.unit or self.sample

    @property
    def origin(self) -> Tensor:
        """The (d,) point that the spectrum is taken around."""
        mean = self.moments.mean
        return mean if self.centered else torch.zeros_like(mean)

    @cached_property
    def eigenvalues(self) -> Tensor:
        """The (d,) eigenvalues λⱼ of C, descending."""
        return self._of_moment(spectrum.eigenvalues)

    @property
    def centred_eigenvalues(self) -> Tensor:
        """The (d,) eigenvalues of the covariance, descending."""
        centred = self if self.centered else Decomposition(self.moments, centered=True)
        return centred.eigenvalues

    @cached_property
    def directions(self) -> Tensor:
        """The eigenvectors vⱼ of C with λⱼ > 0, (d, rank)."""
        _, vectors = self._of_moment(spectrum.eigenpairs)
        return spectrum.signed(vectors)[:, self.eigenvalues != 0]

    @property
    def whitening(self) -> Tensor:
        """The columns vⱼ/√λⱼ, (d, rank)."""
        return self.directions / self.eigenvalues[self.eigenvalues != 0].sqrt()

    @property
    def required_head(self) -> Head:
        if self.head is None:
            raise ValueError(
                "This kernel has no head, so it has no norms. Pass `weight=` to `from_features`, "
                "or take the kernel of the head and not of a layer."
            )
        return self.head

    @cached_property
    def head_basis(self) -> tuple[Tensor, Tensor]:
        """The eigenpairs of the unnormalised S = Σφᵢφᵢᵀ, with the bias's constant feature."""
        has_bias = self.required_head.bias is not None
        return or_on_cpu(eigenpairs_of_sum, self.sample, with_constant=has_bias)

    @cached_property
    def norms(self) -> dict[str, Tensor]:
        """Those of the head, by their logged names."""
        return or_on_cpu(head_norms, self.sample, self.required_head, self.ridge, self.holdout)

    def _of_moment(self, solve: Callable[[Tensor], T]) -> T:
        """What `solve` gives for C. Memory can run out as early as in building C."""
        return or_on_cpu(lambda x: solve(x.second_moment(centered=self.centered)), self.moments)
