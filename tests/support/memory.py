"""A device that is nearly full."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class NoRoomFor(TorchDispatchMode):
    """Runs out of memory at each new tensor of at least `size` bytes, also one that torch makes."""

    MAKERS = ("zeros", "new_zeros", "empty", "new_empty", "cat", "all_gather_into_tensor")

    def __init__(self, size):
        super().__init__()
        self.size = size

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if name == "all_gather_into_tensor" and args[0].nbytes * args[1] >= self.size:
            raise torch.OutOfMemoryError("planted")
        result = function(*args, **kwargs or {})
        if name in self.MAKERS and result.nbytes >= self.size:
            raise torch.OutOfMemoryError("planted")
        return result
