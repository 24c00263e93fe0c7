"""Models whose weights or features are spread over ranks, by FSDP2 or by tensor parallelism."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_fk._ranks import Ranks

# Of their norm. Ranks that do the same work may still round it differently.
_SAME_FEATURES = 0.02


def is_sharded(model: nn.Module) -> bool:
    """Whether any of the weights are spread over the ranks."""
    return bool(_fsdp_modules(model)) or any(map(_is_dtensor, model.parameters()))


def whole(tensor: Tensor) -> Tensor:
    """All of a DTensor, with its gradient. The ranks that share it must all call."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def own_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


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


def _fsdp_modules(model: nn.Module) -> list[Any]:
    """Told by name, since the class has moved between versions of torch."""
    return [m for m in model.modules() if any(k.__name__ == "FSDPModule" for k in type(m).__mro__)]
