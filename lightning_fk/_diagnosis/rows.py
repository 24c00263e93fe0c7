"""A few rows of training and of validation, and what a comparison of the two shows."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad
from torch.special import entr

from lightning_fk._features.batches import tensors_of_batch
from lightning_fk._stats.head import Head
from lightning_fk._stats.rows import Rows, finite_rows, unit_length

_RECENT_ROWS, _RECENT_BATCHES, _VALIDATION_ROWS, _VALIDATION_NUMBERS = 1000, 64, 8192, 2**22
_LATEST_SHARE, _LATEST_BATCHES = 0.256, 4
# The tokens of one batch have much in common, so few are taken from each.
_ROWS_OF_A_CALL, _TOKENS_OF_A_CALL = 1024, 128
_MOST_PRODUCTS, _LEAST_SCORED_ROWS = 2**33, 256


class RecentRows:
    """The last 1,000 training rows of a module or a few more, of which each rank has its share."""

    def __init__(self, ranks: int) -> None:
        self._wanted, self._count = _RECENT_ROWS / ranks, 0
        self._calls: deque[Rows] = deque()

    def add(self, calls: Sequence[Rows]) -> None:
        kept = self._calls
        for call in calls:
            kept.append(rows := _thinned(call))
            self._count += len(rows.features)
        while kept and (
            self._count - len(kept[0].features) >= self._wanted or len(kept) > _RECENT_BATCHES
        ):
            self._count -= len(kept.popleft().features)

    def rows(self) -> Rows | None:
        return joined(self._calls)

    def latest_rows(self) -> Rows | None:
        """The last 256 rows or 4 batches, since small batches take many updates to make 1,000."""
        sizes = accumulate(len(call.features) for call in reversed(self._calls))
        count = 1 + sum(size < self._wanted * _LATEST_SHARE for size in sizes)
        return joined(list(self._calls)[-max(count, _LATEST_BATCHES) :])


class SpreadRows:
    """The rows of evenly spaced batches of one pass, of which each rank has its share."""

    def __init__(self, ranks: int) -> None:
        self._ranks, self._batches, self._stride = ranks, 0, 1
        self._kept: list[list[Rows]] = []

    def add(self, calls: Sequence[Rows]) -> None:
        if calls and self._batches % self._stride == 0:
            self._kept.append([_thinned(call) for call in calls])
            count, width = self._kept[0][0].features.shape
            most = max(min(_VALIDATION_ROWS, _VALIDATION_NUMBERS // width), _RECENT_ROWS)
            if len(self._kept) > max(most / self._ranks / (count * len(calls) or 1), 2):
                self._kept, self._stride = self._kept[::2], 2 * self._stride
        self._batches += 1

    def rows(self) -> Rows | None:
        return joined([rows for batch in self._kept for rows in batch])


def with_next_tokens(call: Rows, batch: Any) -> Rows:
    """Token rows (batch, tokens, d) with what a language model would be asked to predict there.

    This is a guess, so the rules use it only once the head has been seen to predict those tokens.
    """
    if call.targets is not None or call.features.ndim != 3:
        return call
    count, length = call.features.shape[:2]
    shapes = (count, length), (count, length + 1)
    found = [x for x in tensors_of_batch(batch) if x.shape in shapes and x.dtype is torch.int64]
    if isinstance(batch, list | tuple) and len(found) == 2 and found[1].shape[1] == length:
        return call._replace(targets=found[1])
    if not found:
        return call
    following = pad(found[0], (0, 1), value=-1)[:, 1 : length + 1]
    return call._replace(targets=following)


def _thinned(call: Rows) -> Rows:
    """The flat rows of `call`, or a copy of evenly spaced ones if there are many."""
    shape = call.features.shape
    most = _ROWS_OF_A_CALL if len(shape) == 2 else _TOKENS_OF_A_CALL
    if len(shape) == 2 and shape[0] <= most:
        return call
    stride = math.ceil(shape[:-1].numel() / most) or 1
    while math.gcd(stride, shape[-2] or 1) > 1:  # Otherwise all would be at a few positions.
        stride += 1
    parts = call.flat().at(slice(None, None, stride))
    return Rows(*(None if part is None else part.clone() for part in parts))  # type: ignore[arg-type]


def joined(parts: Sequence[Rows | None]) -> Rows | None:
    """The finite, unmasked rows of flat `parts` on the CPU. A row without a class gets −1."""
    calls = [call for call in parts if call is not None]
    features, labels = [], []
    for rows, keep, targets in calls:
        if rows.shape[1] == calls[-1].features.shape[1]:
            rows = rows.cpu().to(torch.promote_types(rows.dtype, torch.float32))
            is_kept = finite_rows(rows) if keep is None else finite_rows(rows) & keep.cpu()
            has_classes = targets is not None and not targets.is_floating_point()
            classes = targets.cpu() if targets is not None and has_classes else is_kept.long() * -1
            features.append(rows[is_kept])
            labels.append(classes[is_kept].long())
    return Rows(torch.cat(features), None, torch.cat(labels)) if features else None


def feature_shift(training: Rows | None, mean: Tensor, *, normalize: bool = False) -> float:
    """‖mean − μ_train‖²/tr Σ_train. NaN if the `training` rows are missing or do not vary."""
    if training is None or not len(training.features):
        return math.nan
    rows = unit_length(training.features) if normalize else training.features.double()
    variance, own_mean = torch.var_mean(rows, dim=0, correction=0)
    if own_mean.shape != mean.shape or not variance.any():
        return math.nan
    return float((mean.cpu() - own_mean).square().sum() / variance.sum())


def like_weights(first: Tensor, second: Tensor) -> list[Tensor]:
    """For two sets of labels (n,), weights (n,) that sum to 1 and give them like shares of classes.

    A class gets the smaller of its two shares, so that no few rows get much of the weight.
    """
    classes, labels = torch.cat([first, second]).unique(return_inverse=True)
    both = labels.split([len(first), len(second)])
    sizes = [own.bincount(minlength=len(classes)).double() for own in both]
    shares = torch.minimum(*(size / size.sum() for size in sizes))
    return [(shares / shares.sum() / size)[own] for own, size in zip(both, sizes, strict=True)]


def shift_within_classes(training: Rows, validation: Rows) -> float:
    """As `feature_shift`, once both are weighted to have the same shares of their classes."""
    assert training.targets is not None
    assert validation.targets is not None
    weights = like_weights(training.targets, validation.targets)
    means = [
        x @ rows.features.double() for x, rows in zip(weights, (training, validation), strict=True)
    ]
    variance = training.features.double().var(dim=0, correction=0).sum()
    return float((means[0] - means[1]).square().sum() / variance)


class HeadScore(NamedTuple):
    """How well the head's own outputs, taken as logits, predict the classes of some rows."""

    cross_entropy: float
    labels: Tensor  # (n,)
    is_right: Tensor  # (n,)
    information: float  # the mean KL divergence of a row's prediction from the mean prediction

    @property
    def accuracy(self) -> float:
        return float(self.is_right.double().mean())

    @property
    def label_entropy(self) -> float:
        """The least cross-entropy of a prediction that is the same for all rows."""
        counts = self.labels.unique(return_counts=True)[1]
        return float(entr(counts / counts.sum()).sum())

    @classmethod
    def of(cls, head: Head | None, rows: Rows | None) -> HeadScore | None:
        """None if the head has no output for some class. One output is the logit of class 1."""
        if head is None or rows is None or rows.targets is None:
            return None
        stride = len(rows.targets) // max(_MOST_PRODUCTS // head.weight.numel(), _LEAST_SCORED_ROWS)
        features, _, labels = rows.at(rows.targets >= 0).at(slice(None, None, stride + 1))
        assert labels is not None
        if not len(labels) or labels.max() >= max(len(head.weight), 2):
            return None
        # In pieces, since a vocabulary's weights may have another dtype.
        parts = [features @ part.to(features).T for part in head.weight.split(4096)]
        logits = torch.cat(parts, dim=1) + (0 if head.bias is None else head.bias.to(features))
        if len(head.weight) == 1:
            logits = torch.cat([torch.zeros_like(logits), logits], dim=1)
        chances = logits.softmax(dim=1)
        information = entr(chances.mean(dim=0)).sum() - entr(chances).sum(dim=1).mean()
        is_right = logits.argmax(dim=1) == labels
        return cls(float(cross_entropy(logits, labels)), labels, is_right, float(information))
