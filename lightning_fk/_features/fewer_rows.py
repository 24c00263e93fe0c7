"""Make rows fewer: one for each sequence, no repeated call, and a cap."""

import torch
from torch import Tensor

from lightning_fk._features.values import unpacked
from lightning_fk._stats.rows import Rows


def by_sequence(rows: Rows, positions: Tensor | None) -> Rows:
    """Token `rows` (batch, tokens, d), with each packed sequence at a first index of its own.

    A sequence starts where a real token has position 0. To count them makes a GPU's host wait.
    """
    keep = mask_of(rows)
    if positions is None or positions.shape != keep.shape:
        return rows
    starts = (positions.to(keep.device) == 0) & keep & (keep.cumsum(dim=1) > 1)
    starts[:, 0] = True
    places = starts.flatten().nonzero()[:, 0].cpu()
    if len(places) == len(keep):
        return rows
    lengths = places.diff(append=places.new_tensor([keep.numel()])).tolist()
    keep = unpacked(keep.flatten()[:, None], lengths).features[..., 0]
    return Rows(unpacked(rows.features.flatten(0, 1), lengths).features, keep)


def pooled(rows: Rows, pool: str) -> Rows:
    """From (batch, tokens, ..., d), the "mean", "first" or "last" of each sequence's real rows.

    A sequence that has none does not count.
    """
    features = rows.features.flatten(1, -2)
    keep = mask_of(rows).flatten(1)
    if pool == "mean":
        dtype = torch.promote_types(features.dtype, torch.float32)
        total = torch.where(keep[..., None], features, 0).sum(dim=1, dtype=dtype)
        features = total / keep.sum(dim=1, keepdim=True).clamp(min=1)
    else:
        places = torch.arange(1, keep.shape[1] + 1, device=keep.device)
        index = (keep * (places if pool == "last" else places.flip(0))).argmax(dim=1)
        features = features[torch.arange(len(features), device=keep.device), index]
    return Rows(features, None if rows.keep is None else keep.any(dim=1))


def distinct(calls: list[Rows]) -> list[int]:
    """The indices of those `calls` whose features are not those of an earlier one."""
    kept: dict[tuple[torch.Size, float], list[Tensor]] = {}
    found = []
    for index, (features, _, _) in enumerate(calls):
        alike = kept.setdefault((features.shape, float(features.sum())), [])
        if not any(torch.equal(features, other) for other in alike):
            alike.append(features)
            found.append(index)
    return found


def capped(calls: list[Rows], max_rows: int, seed: int) -> list[Rows]:
    """At most `max_rows` of the rows that count in `calls`, drawn evenly."""
    total = sum(call.features.shape[:-1].numel() for call in calls)
    if total <= max_rows:
        return calls
    calls = [call.flat() for call in calls]
    features = torch.cat([call.features for call in calls])
    keep = torch.cat([mask_of(call).to(features.device) for call in calls])
    targets = [call.targets.to(keep.device) for call in calls if call.targets is not None]
    rows = Rows(features, keep, torch.cat(targets) if len(targets) == len(calls) else None)
    generator = torch.Generator().manual_seed(seed)
    lots = torch.rand(total, generator=generator, device="cpu", dtype=torch.float32)
    lots = moved(lots, keep.device)
    return [rows.at((lots + 2 * keep).topk(max_rows).indices)]


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`, with no wait where that is safe."""
    return tensor.to(device, non_blocking=device.type not in ("cpu", "mps"))


def mask_of(rows: Rows) -> Tensor:
    features, keep, _ = rows
    return features.new_ones(features.shape[:-1], dtype=torch.bool) if keep is None else keep
