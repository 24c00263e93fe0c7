"""Put a hook on a module so that compiled code runs it and no copy of the module has it."""

import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

from torch import nn


class Hook:
    """A forward hook on `module`, or if `before` a pre-hook. Both get keyword arguments.

    A subclass does nothing unless `is_listening`.
    """

    def __init__(self, module: nn.Module, *, before: bool = False) -> None:
        self.is_listening = False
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
        _GUARDS.hold()
        self._release_guards = weakref.finalize(self, _GUARDS.release)

    def neighbours(self) -> list[Any]:
        """All hooks at the same place, this one included, in the order in which they run."""
        return list(self._tables[0].values())

    def remove(self) -> None:
        self.is_listening = False
        self._handle.remove()
        self._release_guards()
        if not any(isinstance(hook, Hook) for hook in self.neighbours()):
            for table in self._tables:
                vars(table).pop("__reduce_ex__", None)


@contextmanager
def hooks_paused(model: nn.Module) -> Iterator[None]:
    """Keep the calls of `model` from those of our hooks that are listening now."""
    tables: Any = (t for m in model.modules() for t in (m._forward_pre_hooks, m._forward_hooks))
    hooks = [hook for table in tables for hook in table.values() if isinstance(hook, Hook)]
    listening = [hook for hook in hooks if hook.is_listening]
    try:
        for hook in listening:
            hook.is_listening = False
        yield
    finally:
        for hook in listening:
            hook.is_listening = True


def _reduce_without_ours(
    table: dict[int, Any], hooks: dict[int, Any], protocol: int
) -> tuple[Any, ...]:
    others = [item for item in table.items() if not isinstance(hooks.get(item[0]), Hook)]
    return OrderedDict, (), None, None, iter(others)


class _CompileGuards:
    """While any of our hooks exists, has torch.compile tell a hooked module from its twins.

    By default it would reuse a twin's graph, in which the hook never fires.
    """

    def __init__(self) -> None:
        self._holders = 0

    def hold(self) -> None:
        self._config: Any = import_module("torch._dynamo").config  # It takes a second to import.
        if not self._holders:
            self._setting_before = self._config.skip_nnmodule_hook_guards
        self._holders += 1
        self._config.skip_nnmodule_hook_guards = False

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            self._config.skip_nnmodule_hook_guards = self._setting_before


_GUARDS = _CompileGuards()
