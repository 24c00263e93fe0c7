"""The state of a Metric, as the plain tensors and lists that torchmetrics shares and copies."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fk._math.sums import Sums, chunk_rows

FIELDS = (*Sums._fields, "waiting")
_MOST_WAITING_BATCHES = 64


class State(NamedTuple):
    """Sums, and the batches that wait to be added. Others may share it, so it is never changed."""

    sums: Sums
    waiting: list[Tensor]

    def plus(self, rows: Tensor) -> State:
        """With `rows` (n, d), which the caller may go on to reuse."""
        sums, waiting = self
        count, width = rows.shape
        if not 0 < count < chunk_rows(width):
            return State(sums.plus(rows), waiting)
        if not sums.width:
            sums = Sums.empty(width, rows.device)
        is_full = sum(batch.shape[0] for batch in waiting) >= chunk_rows(width)
        if is_full or len(waiting) >= _MOST_WAITING_BATCHES:
            sums, waiting = self.total(), []
        copy = sums.mean.new_empty(count, width, dtype=rows.dtype).copy_(rows)
        return State(sums, [*waiting, copy])

    def total(self) -> Sums:
        if not self.waiting:
            return self.sums
        mean = self.sums.mean
        work = mean.new_empty(sum(batch.shape[0] for batch in self.waiting) + 1, self.sums.width)
        torch.cat([batch.to(mean.device) for batch in self.waiting], out=work[:-1])
        return self.sums.consuming(work)
