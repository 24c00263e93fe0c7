"""Keep a bounded draw of labelled rows, which is the same on any number of ranks."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fk._ranks import Ranks
from lightning_fk._stats.rows import Rows, finite_rows

MOST_KEPT_ROWS = 8192


class KeptRows(NamedTuple):
    """On the CPU. Each row has a lot, and those with the lowest are kept."""

    features: Tensor  # (m, d)
    targets: Tensor  # (m,) labels, or (m, k) floats
    indices: Tensor  # (m,) of each row's sample in the data set, or −1 if that is not known
    lots: Tensor  # (m,)

    def lowest(self) -> KeptRows:
        order = self.lots.argsort()[:MOST_KEPT_ROWS]
        return KeptRows(*(part[order] for part in self))


def is_scorable(rows: Rows) -> Tensor:
    """(n,) on the CPU, whether each of the flat `rows` counts, is finite and has a target."""
    features, keep, targets = rows
    assert targets is not None
    has_target = targets.isfinite().all(dim=1) if targets.ndim > 1 else targets >= 0
    return has_target.cpu() & finite_rows(features).cpu() & (True if keep is None else keep.cpu())


class RowSampler:
    def __init__(self) -> None:
        self._parts: list[KeptRows] = []

    def add(self, calls: list[Rows], batch_number: int, indices: Tensor | None = None) -> None:
        """Offer the finite rows of one batch that count and have a target.

        `indices` are those of its samples, if the rows are in their order.
        """
        generator = torch.Generator().manual_seed(batch_number)
        for features, keep, targets in (call.flat() for call in calls if call.targets is not None):
            assert targets is not None
            features, targets = features.cpu(), targets.cpu()
            counts = is_scorable(Rows(features, keep, targets))
            lots = torch.rand(len(counts), generator=generator, dtype=torch.float64, device="cpu")
            if indices is None or len(calls) > 1 or len(indices) != len(features):
                indices = torch.full_like(lots, -1, dtype=torch.int64)
            self._parts.append(KeptRows(*(x[counts] for x in (features, targets, indices, lots))))
        if sum(len(part.lots) for part in self._parts) > 2 * MOST_KEPT_ROWS:
            self._parts = [_joined(self._parts)]

    def of_all(self, ranks: Ranks, outputs: int) -> KeptRows:
        """From all `ranks`, each of which must call. `outputs` is 0 for classes."""
        self._parts = [x for x in self._parts if x.targets.shape[1:] == (outputs,) * bool(outputs)]
        own = [_joined(self._parts)] if self._parts else []
        if ranks.is_alone:
            return own[0]
        lots = torch.cat([*chain(*ranks.gather_objects([rows.lots for rows in own]))])
        highest = lots.sort().values[:MOST_KEPT_ROWS][-1]
        own = [KeptRows(*(part[rows.lots <= highest] for part in rows)) for rows in own]
        return _joined(chain(*ranks.gather_objects(own)))


def _joined(parts: Iterable[KeptRows]) -> KeptRows:
    return KeptRows(*map(torch.cat, zip(*parts, strict=True))).lowest()
