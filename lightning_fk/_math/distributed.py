"""Pooling across ranks. Every rank of the group must call these together, with or without rows."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_fk._math.head import Head
from lightning_fk._math.moments import Moments, refined_mean


def gather_integers(
    values: Sequence[int], device: torch.device, group: dist.ProcessGroup | None = None
) -> Tensor:
    """The `values` of every rank, as a (ranks, len(values)) tensor."""
    table = torch.zeros(dist.get_world_size(group), len(values), dtype=torch.int64)
    table[dist.get_rank(group)] = torch.tensor(values)
    return _sum(table.to(device), group)


def sum_floats(values: Sequence[Tensor | float], device: torch.device) -> list[float]:
    """Each of `values`, summed over the world."""
    local = torch.tensor([float(value) for value in values], dtype=torch.float64, device=device)
    return _sum(local, None).tolist()


def pool_moments(
    local: Moments, device: torch.device, group: dist.ProcessGroup | None = None
) -> Moments:
    """The moments of the rows of all ranks, by four all-reduces of which one is d×d."""
    own = [local.width, int(local.num_samples), int(local.nonfinite_rows)]
    widths, counts, nonfinite_rows = gather_integers(own, device, group).T
    known_widths = sorted(set(widths.tolist()) - {0})
    if len(known_widths) > 1:
        raise ValueError(
            f"The feature width differs between ranks: {known_widths}. "
            "Measure the same layer of the same model on every rank."
        )
    if not known_widths:
        return local
    local = local.to(device) if local.width else Moments.empty(known_widths[0], device)

    count = counts.sum()
    mean = refined_mean(
        lambda centre: _sum(local.num_samples * (local.mean - centre), group), count, local.mean
    )
    offset = local.mean - mean
    scatter = _sum(local.scatter.addr(local.num_samples * offset, offset), group)
    return Moments(count, nonfinite_rows.sum(), mean, scatter)


def share_head(
    local: Head | None, device: torch.device, group: dist.ProcessGroup | None = None
) -> Head | None:
    """`local`, or on a rank that has no head, that of the first rank that has one."""
    shape = (0, 0, 0) if local is None else (*local.weight.shape, int(local.bias is not None))
    shapes = gather_integers(shape, device, group).tolist()
    owners = [rank for rank, (outputs, _, _) in enumerate(shapes) if outputs]
    if len(owners) in (0, len(shapes)):
        return local

    outputs, width, has_bias = shapes[owners[0]]
    matrix = torch.zeros(outputs, width + has_bias, dtype=torch.float64, device=device)
    if local is not None and dist.get_rank(group) == owners[0]:
        torch.cat(list(local.blocks(device)), out=matrix)
    matrix = _sum(matrix, group)
    return local or Head(matrix[:, :width], matrix[:, width] if has_bias else None)


def _sum(tensor: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    # gloo writes from a thread of its own, where a tensor made in inference mode is read-only.
    with torch.inference_mode(False):
        tensor = tensor.clone() if tensor.is_inference() else tensor
        dist.all_reduce(tensor, group=group)
    return tensor
