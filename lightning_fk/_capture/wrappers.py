"""Find the user's own model inside what DDP, torch.compile and Fabric wrap it in."""

from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_fk._capture.host import Host
from lightning_fk._capture.sharding import tensor_parallel_group
from lightning_fk._stats.ranks import ProcessGroup

# By class name, so that none of their packages is imported.
_INNER_ATTRIBUTES = {
    "DistributedDataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "_FabricModule": "_forward_module",
}
_UNSUPPORTED = {"DataParallel", "DeepSpeedEngine", "FullyShardedDataParallel"}


def host_of(model: Any, process_group: ProcessGroup) -> Host:
    """For `model` with or without wrappers. By default it pools over the ranks that DDP does."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module, but got {type(model).__name__}.")
    ddp, outermost = None, model
    while True:
        kinds = {kind.__name__ for kind in type(model).__mro__}
        if kinds & _UNSUPPORTED:
            raise ValueError(
                f"{type(model).__name__} is not supported: it splits a batch or the head's weights "
                "where they cannot be followed. Use DistributedDataParallel, or FSDP2."
            )
        if "ScriptModule" in kinds:
            raise ValueError("A TorchScript module takes no hooks. Pass the one it was made from.")
        ddp = model if isinstance(model, DistributedDataParallel) else ddp
        if not (wrappers := kinds & _INNER_ATTRIBUTES.keys()):
            break
        model = getattr(model, _INNER_ATTRIBUTES[wrappers.pop()])
    if process_group is None and ddp is not None:
        process_group = ddp.process_group
    peer_group = tensor_parallel_group(model)
    if peer_group is not None and process_group is None:
        if peer_group.size() < dist.get_world_size():
            raise ValueError(
                "Tensor-parallel ranks share their rows, so a sum over all ranks would count each "
                "several times. Pass the data-parallel ones, as in "
                "`process_group=mesh['data_parallel'].get_group()`."
            )
        process_group = False
    host = Host(model, process_group, ddp)
    host.outermost, host.peer_group = outermost, peer_group
    return host
