"""Let rows wait, and then add many by one product."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fk._stats.energy import RowEnergy
from lightning_fk._stats.labels import LabelAccumulator, Labelled
from lightning_fk._stats.moments import Moments
from lightning_fk._stats.ranks import Ranks
from lightning_fk._stats.rows import Rows, unit_length
from lightning_fk._stats.sample import KeptRows

_ALONE = Ranks()


class Totals(NamedTuple):
    """All that was accumulated for one module."""

    sample: Moments
    unit: Moments | None  # of the rows φ/‖φ‖, if the spectrum is to be theirs
    labelled: Labelled | None  # of the rows that the spectrum is of
    effective_rows: float | None = None  # likewise
    lidar: float | None = None
    kept: KeptRows | None = None  # some of the rows that are `labelled`, as they came


class Accumulator:
    """The moments of a stream of batches, starting from `moments` and the batches in `waiting`.

    BLAS is slow on a few rows, and each call has a fixed cost, so batches wait until they fill a
    chunk. `normalize` takes the rows φ/‖φ‖, and `keeps_raw` then also the rows as they are.
    """

    def __init__(
        self,
        moments: Moments | None = None,
        waiting: Sequence[Tensor] = (),
        *,
        normalize: bool = False,
        keeps_raw: bool = False,
        labels: LabelAccumulator | None = None,
        energy: RowEnergy | None = None,
    ) -> None:
        self.moments = moments or Moments.empty()  # of the rows that the spectrum is of
        self.waiting = list(waiting)  # (n, d) each
        self._masks: list[Tensor] = []
        self._targets: list[Tensor] = []
        self._waiting_rows = sum(batch.shape[0] for batch in waiting)
        self._waiting_kind = _kind(Rows(waiting[-1])) if waiting else None
        self._normalize = normalize
        self._raw = Moments.empty() if normalize and keeps_raw else None
        self._labels, self._energy = labels, energy

    def add(self, rows: Rows, *, copy: bool = False) -> None:
        """Add `rows`, none of whose tensors may change afterwards, except the features if `copy`.

        After a training step the caches are cold and each torch call is slow, so for most batches
        this makes none.
        """
        rows = rows.flat()
        features, keep, targets = rows
        (count, width), kind = features.shape, _kind(rows)
        chunk = 2048 if width <= 1024 else 1024
        if kind != self._waiting_kind or max(self._waiting_rows, count) >= chunk:
            self.flush()
        if not self.moments.width:
            self.moments = Moments.empty(width, features.device)
        if copy and count < chunk:
            features = self.moments.mean.new_empty(count, width, dtype=features.dtype).copy_(
                features
            )
        self.waiting.append(features)
        self._masks += [] if keep is None else [keep]
        self._targets += [] if targets is None else [targets]
        self._waiting_rows, self._waiting_kind = self._waiting_rows + count, kind
        if count >= chunk:
            self.flush()

    def flush(self) -> None:
        """Add the rows that wait to `moments`."""
        batches, keep, targets = self.waiting, _joined(self._masks), _joined(self._targets)
        self.waiting, self._masks, self._targets, self._waiting_rows = [], [], [], 0
        needs_rows = self._normalize or self._labels or self._energy
        if len(batches) > 1 and keep is None and not needs_rows:
            self.moments = self.moments.plus_batches(batches)
        elif (rows := _joined(batches)) is not None:
            if self._raw is not None:
                self._raw = self._raw.plus(rows, keep)
            rows = unit_length(rows) if self._normalize else rows
            if self._labels is not None:
                self._labels.add(rows, keep, targets, self.moments)
            if self._energy is not None:
                self._energy.add(rows, keep)
            self.moments = self.moments.plus(rows, keep)

    def totals(self, ranks: Ranks = _ALONE) -> Totals:
        """Those of the rows so far on all `ranks`, each of which must call."""
        self.flush()
        pooled = self.moments.pooled(ranks)
        labelled = self._labels.totals(self.moments, pooled, ranks) if self._labels else None
        sample = pooled if self._raw is None else self._raw.pooled(ranks)
        share = self._energy.effective_rows(pooled, ranks) if self._energy else None
        return Totals(sample, pooled if self._normalize else None, labelled, share)


def _kind(rows: Rows) -> object:
    """What flat batches must have in common to be joined."""
    features, keep, targets = rows
    return features.dtype, keep is None, None if targets is None else targets.shape[1:]


def _joined(parts: list[Tensor]) -> Tensor | None:
    if len(parts) < 2:
        return parts[0] if parts else None
    # Autocast on the CPU refuses to join tensors of the other half precision.
    with torch.autocast("cpu", enabled=False):
        return torch.cat(parts)
