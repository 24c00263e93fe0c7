"""Pooling across ranks. Every rank of the group must call these together, with or without rows."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_fk._math.head import Head
from lightning_fk._math.moments import refined_mean
from lightning_fk._math.sums import Sums
from lightning_fk._math.triangle import plus_products


def gather_integers(
    values: Sequence[int], device: torch.device, group: dist.ProcessGroup | None = None
) -> Tensor:
    """The `values` of every rank, as a (ranks, len(values)) tensor."""
    table = torch.zeros(dist.get_world_size(group), len(values), dtype=torch.int64)
    table[dist.get_rank(group)] = torch.tensor(values)
    return sum_over_ranks(table.to(device), group)


def common_width(widths: Sequence[int]) -> int:
    """The width of the ranks that know theirs, or 0 if none does."""
    if len(known_widths := sorted(set(widths) - {0})) > 1:
        raise ValueError(
            f"The feature width differs between ranks: {known_widths}. "
            "Measure the same layer of the same model on every rank."
        )
    return max(widths)


def pool_sums(local: Sums, device: torch.device, group: dist.ProcessGroup | None = None) -> Sums:
    """The sums of the rows of all ranks, by four all-reduces of which one is half of d×d."""
    own = [local.width, int(local.num_samples), int(local.nonfinite_rows)]
    widths, counts, nonfinite_rows = gather_integers(own, device, group).T
    if not (width := common_width(widths.tolist())):
        return local
    local = local.to(device) if local.width else Sums.empty(width, device)

    count = counts.sum()
    mean = refined_mean(
        lambda centre: sum_over_ranks(local.num_samples * (local.mean - centre), group),
        count,
        local.mean,
    )
    offset = local.num_samples.double().sqrt() * (local.mean - mean)
    triangle = sum_over_ranks(plus_products(local.triangle, offset[None]), group)
    return Sums(count, nonfinite_rows.sum(), mean, triangle)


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
    matrix = sum_over_ranks(matrix, group)
    return local or Head(matrix[:, :width], matrix[:, width] if has_bias else None)


def sum_over_ranks(tensor: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """The sum of every rank's `tensor`, which it may overwrite."""
    # gloo writes from a thread of its own, where a tensor made in inference mode is read-only.
    with torch.inference_mode(False):
        tensor = tensor.clone() if tensor.is_inference() else tensor
        tensor = tensor.contiguous()  # The ranks must agree on the order in memory.
        dist.all_reduce(tensor, group=group)
    return tensor
