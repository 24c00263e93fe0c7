"""Sort some waiting rows into those with a target, those without, and those that do not count."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_fk._stats.rows import Rows, finite_rows
from lightning_fk._torch import sent_to_the_host

_WITH_TARGET, _WITHOUT_TARGET, _NOT_FINITE, _MASKED = _KINDS = range(4)


class Chunk:
    """Flat `batches` of one dtype and one kind of mask and targets.

    Only the host can pick rows out, and to ask a GPU how many there are would make it wait. So the
    counts set off for the host now, and have arrived by the next step, when `sorted` is called.
    """

    def __init__(self, batches: Sequence[Rows]) -> None:
        features, keep, targets = map(_joined, zip(*batches, strict=True))
        assert features is not None
        device = features.device
        kinds = torch.full((len(features),), _WITHOUT_TARGET, device=device)
        highest = kinds.new_full((1,), -1)
        if targets is not None:
            targets = targets.to(device, non_blocking=not features.is_cpu)
            is_usable = finite_rows(targets) if targets.is_floating_point() else targets >= 0
            kinds.masked_fill_(is_usable, _WITH_TARGET)
        kinds.masked_fill_(~finite_rows(features), _NOT_FINITE)
        if keep is not None:
            kinds.masked_fill_(~keep.to(device, non_blocking=not features.is_cpu), _MASKED)
        if targets is not None and not targets.is_floating_point():
            highest = torch.cat([highest, targets.where(kinds == _WITH_TARGET, -1)]).amax(0, True)
        counts = (kinds == torch.arange(len(_KINDS), device=device)[:, None]).sum(dim=1)
        self._rows, self._kinds = Rows(features, None, targets), kinds
        self._read = sent_to_the_host(torch.cat([counts, highest]))

    def sorted(self) -> tuple[Rows, Rows, int, int]:
        """The rows that count, with targets and without; the non-finite rows; the highest label.

        The first two are finite and have no mask. The label is −1 if there is none.
        """
        with_targets, without_targets, nonfinite_rows, _, highest_label = self._read().tolist()
        rows, counted = self._rows, with_targets + without_targets
        if max(with_targets, without_targets) < len(self._kinds):
            order = self._kinds.argsort(stable=True)[:counted]
            targets = None if rows.targets is None else rows.targets.index_select(0, order)
            rows = Rows(rows.features.index_select(0, order), None, targets)
        others = Rows(rows.features[with_targets:])
        return rows.at(slice(with_targets)), others, nonfinite_rows, highest_label


def _joined(parts: Sequence[Tensor | None]) -> Tensor | None:
    if len(tensors := [part for part in parts if part is not None]) < 2:
        return parts[0]
    # Autocast on the CPU refuses to join tensors of the other half precision.
    with torch.autocast("cpu", enabled=False):
        return torch.cat(tensors)
