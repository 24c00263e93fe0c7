"""Put a hook on a module so that compiled code runs it and no copy of the module has it."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch._dynamo
from torch import nn


class Hook:
    """A forward hook on `module`, or if `before` a pre-hook. Both get keyword arguments."""

    def __init__(self, module: nn.Module, *, before: bool = False) -> None:
        hook: Any = self
        if before:
            self._handle = module.register_forward_pre_hook(hook, with_kwargs=True)
            self._tables = module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs
        else:
            self._handle = module.register_forward_hook(hook, with_kwargs=True)
            self._tables = module._forward_hooks, module._forward_hooks_with_kwargs
        # `deepcopy` and `torch.save` would take the hook along. The copy would then feed our
        # statistics, need this package to load, and fail to export.
        for table in self._tables:
            vars(table)["__reduce_ex__"] = partial(_reduce_without_ours, table, self._tables[0])
        self._restore_guards = _guard_compiled_hooks()

    def remove(self) -> None:
        self._handle.remove()
        self._restore_guards()
        if not any(isinstance(hook, Hook) for hook in self._tables[0].values()):
            for table in self._tables:
                vars(table).pop("__reduce_ex__", None)


def _reduce_without_ours(
    table: dict[int, Any], hooks: dict[int, Any], protocol: int
) -> tuple[Any, ...]:
    others = [item for item in table.items() if not isinstance(hooks.get(item[0]), Hook)]
    return OrderedDict, (), None, None, iter(others)


def _guard_compiled_hooks() -> Callable[[], None]:
    """Have torch.compile tell a hooked module from its twins, and return how to undo that.

    By default it would reuse a twin's graph, in which the hook never fires.
    """
    config: Any = torch._dynamo.config
    if not config.skip_nnmodule_hook_guards:
        return lambda: None
    config.skip_nnmodule_hook_guards = False
    return lambda: setattr(config, "skip_nnmodule_hook_guards", True)
