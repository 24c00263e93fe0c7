"""Find a batch's targets, and fit them to rows of features."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_fk._capture.options import BatchFunction

LABEL_KEYS = ("label", "labels", "target", "targets", "y")


class Targets(NamedTuple):
    values: Tensor  # a copy: int64 classes, of which negative ones are ignored, or floats
    name: str


def find_targets(batch: Any, option: BatchFunction, ignore_index: int | None) -> Targets | None:
    """As the `targets=` of the monitor says."""
    if option is None:
        name, values = _plain_labels(batch)
    else:
        name, values = "`targets=`", option(batch) if option else None
    if values is None:
        return None
    if not isinstance(values, Tensor):
        raise TypeError(
            f"`targets` returned {type(values).__name__}. Return a tensor of integer classes "
            "or of floats to regress on, or None for a batch that has neither."
        )
    if values.is_floating_point():
        return Targets(values.detach().clone(), name)
    values = values.clone() if values.dtype == torch.int64 else values.long()
    if ignore_index is not None:
        values.masked_fill_(values == ignore_index, -1)
    return Targets(values, name)


def fitted_targets(targets: Tensor, rows: torch.Size, *, may_be_swapped: bool) -> Tensor | None:
    """Labels (...) or floats (..., k) for features (..., d), if they fit.

    One side may be flattened, unless its batch and time axes `may_be_swapped`.
    """

    def fits(shape: torch.Size) -> bool:
        if shape.numel() != rows.numel() or 1 not in (len(shape), len(rows)):
            return shape == rows
        axes = max(sum(size > 1 for size in side) for side in (shape, rows))
        return axes < 2 or not may_be_swapped

    is_class = not targets.is_floating_point()
    if fits(targets.shape):
        return targets.reshape(rows if is_class else (*rows, 1))
    if targets.ndim > 1 and fits(targets.shape[:-1]):
        if not is_class:
            return targets.reshape(*rows, targets.shape[-1])
        if targets.shape[-1] == 1:
            return targets.reshape(rows)
    return None


def check_affordable_targets(count: int, max_width: int | None) -> None:
    if max_width is not None and count > max_width:
        raise ValueError(
            f"`targets` gave {count:,} floats for each row, over the limit of {max_width:,}. Their "
            f"moments would take {8 * count**2 / 2**30:.3g} GiB. For soft labels, return the "
            "classes by `argmax`. Otherwise return fewer, or pass `max_width=None`."
        )


def _plain_labels(batch: Any) -> tuple[str, Tensor | None]:
    """The only vector after the inputs, or under a usual key, if it is one of integers."""
    candidates: list[tuple[Any, Any]] = []
    if isinstance(batch, list | tuple):
        candidates = list(enumerate(batch))[1:]
    elif isinstance(batch, Mapping):
        candidates = [(key, batch[key]) for key in LABEL_KEYS if key in batch]
    vectors = [(key, x) for key, x in candidates if isinstance(x, Tensor) and x.ndim == 1]
    if len(vectors) != 1 or vectors[0][1].is_floating_point() or vectors[0][1].is_sparse:
        return "", None
    return f"batch[{vectors[0][0]!r}]", vectors[0][1]
