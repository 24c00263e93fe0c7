"""All that is accumulated for one module in one source."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fk._math.distributed import pool_sums
from lightning_fk._math.labels import Labelled, LabelStream
from lightning_fk._math.moments import flat_rows, unit_length
from lightning_fk._math.sums import Sums, chunk_rows


class Totals(NamedTuple):
    sample: Sums
    unit: Sums | None  # of the rows φ/‖φ‖, if the spectrum is to be theirs
    labelled: Labelled | None  # of the rows that the spectrum is of


class Tally:
    """Under `normalize`, the rows as they are are kept too only if `has_head`, for its norms."""

    def __init__(
        self, *, normalize: bool, has_head: bool, labels: LabelStream | None = None
    ) -> None:
        self._sums = Sums.empty()  # of the rows that the spectrum is of
        self._normalize = normalize
        self._raw = Sums.empty() if normalize and has_head else None
        self._labels = labels
        self._waiting: list[tuple[Tensor, Tensor | None, Tensor | None]] = []
        self._waiting_rows = 0
        self._waiting_kind: object = None

    def add(self, features: Tensor, keep: Tensor | None, targets: Tensor | None) -> None:
        """Add `features` (..., d) where `keep` (..., 1) holds. Targets are (...) or (..., k).

        None of them may change afterwards. After a training step the caches are cold and each torch
        call is slow, so for most batches this makes none.
        """
        rows = flat_rows(features)
        outputs = None if targets is None else targets.shape[features.ndim - 1 :]
        if (kind := (rows.dtype, keep is None, outputs)) != self._waiting_kind:
            self._settle()
            self._waiting_kind = kind
        if targets is not None and features.ndim > 2:
            targets = targets.flatten(end_dim=features.ndim - 2)
        self._waiting.append((rows, None if keep is None else keep.flatten(), targets))
        self._waiting_rows += rows.shape[0]
        if self._waiting_rows >= chunk_rows(rows.shape[1]):
            self._settle()

    def totals(self, device: torch.device | None = None) -> Totals:
        """So far: of this rank, or with a `device` to communicate on, of all. All must call."""

        def pool(sums: Sums) -> Sums:
            return sums if device is None else pool_sums(sums, device)

        self._settle()
        pooled = pool(self._sums)
        labelled = self._labels.result(self._sums, pooled, device) if self._labels else None
        sample = pooled if self._raw is None else pool(self._raw)
        return Totals(sample, pooled if self._normalize else None, labelled)

    def _settle(self) -> None:
        if not self._waiting:
            return
        batches, self._waiting, self._waiting_rows = self._waiting, [], 0
        rows, keep, targets = map(_joined, zip(*batches, strict=True))
        assert rows is not None
        if self._raw is not None:
            self._raw = self._raw.plus(rows, keep)
        if self._normalize:
            rows = unit_length(rows)
        if self._labels is not None:
            self._labels.add(rows, keep, targets, self._sums)
        self._sums = self._sums.plus(rows, keep)


def _joined(parts: tuple[Tensor, ...]) -> Tensor | None:
    if len(parts) == 1 or parts[0] is None:
        return parts[0]
    # Autocast on the CPU refuses to join tensors of the other half precision.
    with torch.autocast("cpu", enabled=False):
        return torch.cat(parts)
