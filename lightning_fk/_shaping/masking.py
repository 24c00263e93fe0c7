"""Leave padding and overflowed rows out by a mask, since to drop them makes a GPU's host wait."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fk._shaping.batch import Batch
from lightning_fk._shaping.differentiable import with_slope
from lightning_fk._shaping.rule import Term
from lightning_fk._stats.ranks import Ranks
from lightning_fk._stats.rows import Rows


class Masked(NamedTuple):
    """A batch on one device. If a row that counts is not finite, then none counts."""

    batch: Batch
    is_finite: Tensor
    total: Tensor  # of the rows before the mask, which lets no gradient through

    @classmethod
    def of(cls, calls: list[Rows], centered: bool, ranks: Ranks) -> Masked:
        calls = [call.flat() for call in calls]
        rows = stacked([call.features for call in calls])
        keep = torch.cat([_mask_of(call) for call in calls])
        largest = torch.linalg.vector_norm(rows.detach(), torch.inf, dim=1).where(keep, 0.0)
        is_finite = (rows.shape[1] * largest.double().square().sum()).isfinite()
        keep = keep & is_finite
        batch = Batch.of(rows.where(keep[:, None], 0.0), centered, ranks, keep)
        return cls(batch, is_finite, rows.sum())

    def guarded(self, term: Term, has_scaler: bool) -> Term:
        """`term` if it is sound. Otherwise its loss is 0, or NaN for a scaler to see."""
        is_finite = self.is_finite & term.value.isfinite()
        loss = term.loss.where(is_finite & (self.batch.count > 0), 0.0)
        if has_scaler:
            alarm = torch.zeros_like(loss).where(is_finite, torch.nan)
            loss = loss + with_slope(alarm, self.total, alarm)
            term = term._replace(weight=term.weight + alarm)
        return term._replace(loss=loss, value=term.value.where(is_finite, torch.nan))


def stacked(parts: list[Tensor]) -> Tensor:
    """The rows of all `parts`, with no copy if there is only one."""
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _mask_of(call: Rows) -> Tensor:
    features, keep, _ = call
    if keep is None:
        return features.new_ones(len(features), dtype=torch.bool)
    return keep.to(features.device)
