"""A second attempt on the CPU, for a decomposition that fails on an accelerator."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor
from torch.utils import _pytree as pytree

T = TypeVar("T")


def or_on_cpu(function: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """`function(*arguments, **options)`, from copies of `arguments` on the CPU if need be.

    The result's tensors are on the accelerator either way. cuSOLVER's faults, a lack of memory and
    a failure to converge are all RuntimeErrors. `function` must make no collective.
    """
    try:
        return function(*arguments, **options)
    except RuntimeError:
        leaves = pytree.tree_leaves(arguments)
        devices = [leaf.device for leaf in leaves if isinstance(leaf, Tensor) and not leaf.is_cpu]
        if not devices:
            raise
    # Only past the handler does the traceback let go of the first attempt's memory.
    result = function(*pytree.tree_map_only(Tensor, Tensor.cpu, arguments), **options)
    return cast(T, pytree.tree_map_only(Tensor, lambda tensor: tensor.to(devices[0]), result))
