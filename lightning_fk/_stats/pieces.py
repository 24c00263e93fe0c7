"""Work in float64 on a large tensor, with no float64 copy of the whole."""

import torch
from torch import Tensor

from lightning_fk._stats.rows import float64_device

_NUMBERS_IN_A_PIECE = 2**20


def pieces(tensor: Tensor) -> list[slice]:
    """Slices that cover the first axis of `tensor`. There is at least one."""
    step = max(1, _NUMBERS_IN_A_PIECE // max(1, tensor.shape[1:].numel()))
    return [slice(start, start + step) for start in range(0, max(1, len(tensor)), step)]


def squared_norm(tensor: Tensor, less: Tensor | None = None) -> Tensor:
    """‖tensor − less‖² in float64, with no gradient. The two have one shape."""
    longest, device = tensor.shape.index(max(tensor.shape)), float64_device(tensor.device)
    tensor = tensor.detach().movedim(longest, 0)
    less = None if less is None else less.movedim(longest, 0)
    parts = (tensor[at] if less is None else tensor[at] - less[at] for at in pieces(tensor))
    return torch.stack([part.to(device).double().square().sum() for part in parts]).sum()
