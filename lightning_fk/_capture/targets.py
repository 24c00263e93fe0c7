"""Find a batch's targets, and pair them with rows of features."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fk._capture.masks import may_put_time_first
from lightning_fk._capture.options import BatchFunction

_LABEL_KEYS = ("label", "labels", "target", "targets", "y")


class TargetFinder:
    """Finds the targets of each batch that it is given to `look_at`, and fits them to features."""

    def __init__(self, model: nn.Module, function: BatchFunction, ignore_index: int | None) -> None:
        self._may_put_time_first = may_put_time_first(model)
        self._function = function
        self._ignore_index = ignore_index
        self._targets: Tensor | None = None

    def look_at(self, batch: Any) -> None:
        if self._function is None:
            targets = _plain_labels(batch)
        else:
            targets = self._function(batch) if self._function else None
        if not isinstance(targets, Tensor | None):
            raise TypeError(
                f"`targets` returned {type(targets).__name__}. Return a tensor of integer classes "
                "or of floats to regress on, or None for a batch that has neither."
            )
        if targets is not None and targets.is_floating_point():
            targets = targets.detach().clone()
        elif targets is not None:
            targets = targets.clone() if targets.dtype == torch.int64 else targets.long()
            if self._ignore_index is not None:
                targets.masked_fill_(targets == self._ignore_index, -1)
        self._targets = targets

    def paired_with(self, features: Tensor, calls: int) -> Tensor | None:
        """Labels (...) or floats (..., k) that fit `features` (..., d), from one of `calls`."""
        targets, rows = self._targets, features.shape[:-1]
        if targets is None:
            return None
        if self._function is None:
            # Other calls may be on other samples, as with the negatives of a triplet.
            return targets if calls == 1 and targets.shape == rows else None
        is_class = not targets.is_floating_point()
        if self._fits(targets.shape, rows):
            return targets.reshape(rows if is_class else (*rows, 1))
        if targets.ndim > 1 and self._fits(targets.shape[:-1], rows):
            if not is_class:
                return targets.reshape(*rows, targets.shape[-1])
            if targets.shape[-1] == 1:
                return targets.reshape(rows)
        return None

    def _fits(self, shape: torch.Size, rows: torch.Size) -> bool:
        """The same, or flattened on one side, if the order of the axes is not in doubt."""
        if shape.numel() != rows.numel() or 1 not in (len(shape), len(rows)):
            return shape == rows
        axes = max(sum(size > 1 for size in side) for side in (shape, rows))
        return axes < 2 or not self._may_put_time_first


def _plain_labels(batch: Any) -> Tensor | None:
    """The only vector after the inputs, or under a usual key, if it is one of integers."""
    if isinstance(batch, list | tuple):
        candidates = batch[1:]
    elif isinstance(batch, Mapping):
        candidates = [batch[key] for key in _LABEL_KEYS if key in batch]
    else:
        return None
    vectors = [item for item in candidates if isinstance(item, Tensor) and item.ndim == 1]
    if len(vectors) != 1 or vectors[0].is_floating_point() or vectors[0].is_sparse:
        return None
    return vectors[0]
