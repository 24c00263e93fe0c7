"""Models that are spread over ranks by FSDP2, tensor parallelism or DeepSpeed's ZeRO.

Under the first two a weight is a DTensor. Under ZeRO stage 3 it is empty unless its module is
running, and each rank has a stretch of its flat entries as the attribute `ds_tensor`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_fk._ranks import Ranks
from lightning_fk._torch import hook_tables

# Of their norm. Ranks that do the same work may still round it differently.
_SAME_FEATURES = 0.02


def is_sharded(model: nn.Module) -> bool:
    """Whether any of the weights are spread over the ranks."""
    return bool(_fsdp_modules(model)) or any(map(is_spread, model.parameters()))


def is_spread(weight: Tensor) -> bool:
    """Whether this weight is spread over the ranks. FSDP2 swaps in a whole one while it is used."""
    return _is_dtensor(weight) or _is_partitioned(weight)


def shows_gradient(weight: Tensor) -> bool:
    """False if ZeRO trains `weight`, which moves it and its gradient into buffers of its own."""
    return not (_is_partitioned(weight) or hasattr(weight, "_hp_mapping"))


def whole_shape(weight: Tensor) -> torch.Size:
    return getattr(weight, "ds_shape", weight.shape)


def whole(tensor: Any) -> Tensor:
    """All of a tensor that may be spread, with its gradient. Those who share it must all call."""
    is_read_only = isinstance(tensor, nn.Parameter) and not torch.is_grad_enabled()
    if _is_partitioned(tensor) or (is_read_only and _is_dtensor(tensor)):
        return _gathered(tensor)
    gathered: Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return gathered


def own_part(tensor: Any) -> Tensor:
    """What this rank holds of a tensor that may be spread."""
    if type(tensor) is Tensor:
        return tensor
    part: Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return tensor.ds_tensor if _is_partitioned(tensor) else part


def own_entries(tensor: Any, places: Tensor) -> Tensor:
    """(2, m): 1 and the entry for each of the flat `places` (m,) that this rank has, else 0."""
    part, shape, corner = own_part(tensor).detach(), tensor.shape, [0] * tensor.ndim
    if _is_partitioned(tensor):
        shape, corner = [tensor.ds_numel], [len(part) * dist.get_rank(tensor.ds_process_group)]
    elif _is_dtensor(tensor):
        corner = tensor.__create_chunk_list__()[0].offsets
    rest = places.to(part.device)
    own_places, is_own = torch.zeros_like(rest), torch.ones_like(rest, dtype=torch.bool)
    stride = 1
    for length, start, own_length in reversed(list(zip(shape, corner, part.shape, strict=True))):
        index, rest = rest % length - start, rest // length
        is_own &= (index >= 0) & (index < own_length)
        own_places, stride = own_places + stride * index, stride * own_length
    entries = part.take(own_places * is_own) if part.numel() else part.new_zeros(len(places))
    return torch.stack([is_own.to(entries), entries.where(is_own, 0.0)])


@contextmanager
def as_one_call(model: nn.Module) -> Iterator[None]:
    """Have ZeRO take the block for a call of `model`, and so gather the weights that it reads."""

    def run_hooks(*output: None) -> None:
        hooks, with_kwargs = hook_tables(model, before=not output)
        for key, hook in list(hooks.items()):
            if str(getattr(hook, "__module__", "")).startswith("deepspeed."):
                hook(model, (), *([{}] if key in with_kwargs else []), *output)

    run_hooks()
    try:
        yield
    finally:
        run_hooks(None)


def reshard(model: nn.Module) -> None:
    """Free the whole weights that FSDP2 keeps after a forward pass with no backward pass."""
    for module in _fsdp_modules(model):
        module.reshard()


def is_tensor_parallel(module: nn.Module) -> bool:
    """Whether `parallelize_module` has put its hook on the output of this very module."""
    homes = (getattr(hook, "__module__", "") for hook in module._forward_hooks.values())
    return any(home.startswith("torch.distributed.tensor") for home in homes)


def tensor_parallel_group(model: nn.Module) -> dist.ProcessGroup | None:
    """The ranks that work on the same rows as this one, if there are others."""
    weights: Any = (w for m in model.modules() if is_tensor_parallel(m) for w in m.parameters())
    mesh = next((weight.device_mesh for weight in weights if _is_dtensor(weight)), None)
    if mesh is None or mesh.shape[-1] == 1:
        return None
    group: dist.ProcessGroup = mesh.get_group(mesh.ndim - 1)  # FSDP2's dimensions come before it.
    return group


def is_shown_to_be_whole(name: str, features: Tensor, peers: Ranks) -> bool:
    """Raise unless all `peers`, which must all call, have these features. Zeros show nothing."""
    values = features.detach().to(peers.device, torch.float64).nan_to_num(0, 0, 0).flatten()
    (sizes,) = peers.gather(len(values))
    if len(set(sizes)) == 1:
        mean = peers.sum(values / peers.size)
        if not peers.any(bool((values - mean).norm() > _SAME_FEATURES * mean.norm())):
            return bool(mean.any())
    raise ValueError(
        f"The features of {name!r} differ between the tensor-parallel ranks, so each holds only a "
        "part of them, and nothing says which. Name a layer that is itself in the parallel plan, "
        "or one whose output is whole, or pass `use_local_output=False` to the style before it."
    )


def _is_dtensor(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def _is_partitioned(tensor: Tensor) -> bool:
    return hasattr(tensor, "ds_tensor")


def _gathered(weight: Any) -> Tensor:
    """The sum of each rank's part among zeros, once all have found the memory for it.

    `full_tensor` allocates as it goes, so a rank with no memory would leave the others waiting.
    DeepSpeed's own gathering would change what it has noted of the weights in flight.
    """
    if weight.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "Under ZeRO stage 3, a weight can get a gradient only within its own module, so no "
            "penalty can use the head's weights. Use a penalty on the features alone, such as "
            "'op_norm' or 'trace', or freeze the head, or use stage 2."
        )
    part, shape = own_part(weight).detach(), whole_shape(weight)
    if _is_partitioned(weight):
        groups = [weight.ds_process_group]
        room = [len(part) * dist.get_world_size(groups[0])]
        corner = [len(part) * dist.get_rank(groups[0])]
    else:
        axes = [axis for axis, kind in enumerate(weight.placements) if not kind.is_replicate()]
        groups = [weight.device_mesh.get_group(axis) for axis in axes]
        room, corner = list(shape), weight.__create_chunk_list__()[0].offsets

    def among_zeros() -> Tensor:
        total: Tensor = part.new_zeros(room, device=weight.device)
        total[tuple(slice(at, at + n) for at, n in zip(corner, part.shape, strict=True))] = part
        return total

    first, second, *_ = *groups, None, None
    total = Ranks(weight.device, first, peer_group=second).allocated(among_zeros)
    for group in groups:
        dist.all_reduce(total, group=group)
    return total.flatten()[: shape.numel()].view(shape)


def _fsdp_modules(model: nn.Module) -> list[Any]:
    """Told by name, since the class has moved between versions of torch."""
    return [m for m in model.modules() if any(k.__name__ == "FSDPModule" for k in type(m).__mro__)]
