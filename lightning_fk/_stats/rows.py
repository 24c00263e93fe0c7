"""Rows of features: their shapes, the limits on their width, and float64 work on them in pieces."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_fk._torch import float64_device

DEFAULT_MAX_WIDTH = 16_384
Array = Tensor | NDArray[Any] | Sequence[Any]  # as users may give numbers


class Rows(NamedTuple):
    """Features, each row still paired with its mask and its target.

    The mask is kept beside the features, since indexing by it would make a GPU's host wait.
    """

    features: Tensor  # (..., d)
    keep: Tensor | None = None  # (...) of bool, or None if all rows count
    targets: Tensor | None = None  # labels (...), or floats (..., k)

    def flat(self) -> Rows:
        """With one leading axis, and the features on a device that has float64."""
        features, (_, *others) = flat_rows(self.features), self
        if last := self.features.ndim - 2:
            others = [None if part is None else part.flatten(end_dim=last) for part in others]
        return Rows(features, *others)

    def at(self, index: slice | Tensor) -> Rows:
        """Those at `index` of the first axis."""
        features, *others = self
        return Rows(features[index], *(None if part is None else part[index] for part in others))

    def kept(self) -> Tensor:
        """The (n, d) features of the rows that count."""
        return self.features.flatten(end_dim=-2) if self.keep is None else self.features[self.keep]


def as_tensor(values: Array | float) -> Tensor:
    """A tensor as it is, and a NumPy array or nested lists as a tensor with the same precision."""
    if isinstance(values, Tensor):
        return values
    try:
        if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
            return torch.stack(values)
        return torch.from_numpy(np.array(values, order="C"))
    except (RuntimeError, TypeError, ValueError) as error:
        raise TypeError(
            f"This {type(values).__name__} is no array of numbers ({error}). Pass a tensor, a "
            "NumPy array, or lists of equal lengths."
        ) from error


def as_rows(features: Tensor) -> Tensor:
    """`features` (..., d) as float64 rows (n, d). Autocast leaves float64 products alone."""
    return flat_rows(features).double()


def flat_rows(features: Tensor, max_width: int | None = None) -> Tensor:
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
    check_affordable(features.shape[-1], max_width)
    rows = features if features.ndim == 2 else features.flatten(end_dim=-2)
    return rows if rows.is_cpu else rows.to(float64_device(rows.device))


def finite_rows(rows: Tensor) -> Tensor:
    """(n,), whether each of `rows` (n, d) is free of NaN and inf. It makes no (n, d) mask."""
    if not rows.is_floating_point() or (rows.is_cpu and rows.sum().isfinite()):
        return rows.new_ones(len(rows), dtype=torch.bool)
    largest: Tensor = torch.linalg.vector_norm(rows, torch.inf, dim=1)
    return largest < torch.inf


def unit_length(features: Tensor) -> Tensor:
    """φ/‖φ‖ for each row of `features` (..., d), in float64. A row of zeros stays as it is."""
    rows = as_rows(features)
    lengths = rows.norm(dim=1, keepdim=True)
    return (rows / torch.where(lengths == 0, 1.0, lengths)).reshape(features.shape)


def check_affordable(width: int, max_width: int | None, where: str = "The features") -> None:
    if max_width is not None and width > max_width:
        raise ValueError(
            f"{where} have width {width:,}, over the limit of {max_width:,}. One d×d float64 "
            f"matrix would take {8 * width**2 / 2**30:.3g} GiB, and several are needed. Take a "
            "narrower layer, pool the features, or lift the limit with `max_width=None`."
        )


def check_width(found: int, expected: int) -> None:
    if found != expected:
        raise ValueError(
            f"The feature width changed from {expected} to {found}. A kernel has one width: "
            "measure each layer on its own, or call `reset()` on a Metric between models."
        )


_NUMBERS_IN_A_PIECE = 2**20


def pieces(tensor: Tensor) -> list[slice]:
    """Slices that cover the first axis of `tensor`. There is at least one."""
    step = max(1, _NUMBERS_IN_A_PIECE // max(1, tensor.shape[1:].numel()))
    return [slice(start, start + step) for start in range(0, max(1, len(tensor)), step)]


def squared_norm(tensor: Tensor, less: Tensor | None = None) -> Tensor:
    """‖tensor − less‖² in float64, with no gradient. The two have one shape."""
    longest, device = tensor.shape.index(max(tensor.shape)), float64_device(tensor.device)
    tensor = tensor.detach().movedim(longest, 0)
    less = None if less is None else less.movedim(longest, 0)
    parts = (tensor[at] if less is None else tensor[at] - less[at] for at in pieces(tensor))
    return torch.stack([part.to(device).double().square().sum() for part in parts]).sum()
