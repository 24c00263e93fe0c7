"""Make fewer rows of those that count: one for each sequence, no repeated call, and a cap."""

import torch
from torch import Tensor

from lightning_fk._stats.rows import Rows


def pooled(rows: Rows, pool: str) -> Rows:
    """From (batch, tokens, ..., d), the "mean", "first" or "last" of each sequence's real rows.

    A sequence that has none does not count.
    """
    features = rows.features.flatten(1, -2)
    keep = _mask_of(rows).flatten(1)
    if pool == "mean":
        dtype = torch.promote_types(features.dtype, torch.float32)
        total = torch.where(keep[..., None], features, 0).sum(dim=1, dtype=dtype)
        features = total / keep.sum(dim=1, keepdim=True).clamp(min=1)
    else:
        places = torch.arange(1, keep.shape[1] + 1, device=keep.device)
        index = (keep * (places if pool == "last" else places.flip(0))).argmax(dim=1)
        features = features[torch.arange(len(features), device=keep.device), index]
    return Rows(features, None if rows.keep is None else keep.any(dim=1))


def distinct(calls: list[Rows]) -> list[Rows]:
    """`calls`, less each whose features are those of an earlier one."""
    kept: dict[tuple[torch.Size, float], list[Rows]] = {}
    found = []
    for call in calls:
        alike = kept.setdefault((call.features.shape, float(call.features.sum())), [])
        if not any(torch.equal(call.features, other.features) for other in alike):
            alike.append(call)
            found.append(call)
    return found


def capped(calls: list[Rows], max_rows: int, seed: int) -> list[Rows]:
    """At most `max_rows` of the rows that count in `calls`, drawn evenly."""
    total = sum(call.features.shape[:-1].numel() for call in calls)
    if total <= max_rows:
        return calls
    calls = [call.flat() for call in calls]
    features = torch.cat([call.features for call in calls])
    keep = torch.cat([_mask_of(call).to(features.device) for call in calls])
    targets = [call.targets.to(keep.device) for call in calls if call.targets is not None]
    rows = Rows(features, keep, torch.cat(targets) if len(targets) == len(calls) else None)
    generator = torch.Generator().manual_seed(seed)
    lots = torch.rand(total, generator=generator, device="cpu", dtype=torch.float32)
    lots = lots.to(keep.device, non_blocking=not keep.is_mps)
    return [rows.at((lots + 2 * keep).topk(max_rows).indices)]


def _mask_of(rows: Rows) -> Tensor:
    features, keep, _ = rows
    return features.new_ones(features.shape[:-1], dtype=torch.bool) if keep is None else keep
