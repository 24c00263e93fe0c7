"""Put a hook on a module so that compiled code runs it and no copy of the module has it."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from lightning_fk._capture.compilation import HOOK_GUARDS
from lightning_fk._capture.methods import Surround, owners_on
from lightning_fk._capture.sharding import is_tensor_parallel


class Hook:
    """A forward hook on `module`, or if `before` a pre-hook. Both get keyword arguments.

    With a `method`, it is called in the same way for each call of that. A subclass does nothing
    unless `is_listening`.
    """

    def __init__(self, module: nn.Module, *, before: bool = False, method: str = "") -> None:
        self.is_listening, self._is_before = False, before
        hook: Any = self
        self._handle: Any
        self._tables: list[dict[int, Any]] = []
        if method:
            self._handle = Surround(module, method, self)
        elif before:
            self._handle = module.register_forward_pre_hook(hook, with_kwargs=True)
            self._tables = [module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs]
        else:
            # Tensor parallelism's own hook would turn a DTensor into this rank's bare part.
            first = is_tensor_parallel(module)
            self._handle = module.register_forward_hook(hook, with_kwargs=True, prepend=first)
            self._tables = [module._forward_hooks, module._forward_hooks_with_kwargs]
        # `deepcopy` and `torch.save` would take the hook along. The copy would then feed our
        # statistics, need this package to load, and fail to export.
        for table in self._tables:
            vars(table)["__reduce_ex__"] = partial(_reduce_without_ours, table, self._tables[0])
        self._release_guards = HOOK_GUARDS.held_by(self)

    def around(self, call: Surround, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hook: Any = self
        if self._is_before:
            args, kwargs = hook(call.module, args, kwargs) or (args, kwargs)
            return call.method(*args, **kwargs)
        output = call.method(*args, **kwargs)
        replaced = hook(call.module, args, kwargs, output)
        return output if replaced is None else replaced

    def neighbours(self) -> list[Any]:
        """All hooks at the same place, this one included, in the order in which they run."""
        return list(self._tables[0].values()) if self._tables else [self]

    def remove(self) -> None:
        self.is_listening = False
        self._handle.remove()
        self._release_guards()
        if not any(isinstance(hook, Hook) for hook in self.neighbours()):
            for table in self._tables:
                vars(table).pop("__reduce_ex__", None)


def hooks_on(model: nn.Module) -> list[Any]:
    """Ours, and whatever else of ours surrounds a method of `model`."""
    tables: Any = (t for m in model.modules() for t in (m._forward_pre_hooks, m._forward_hooks))
    hooks = [hook for table in tables for hook in table.values() if isinstance(hook, Hook)]
    return hooks + [owner for module in model.modules() for owner in owners_on(module) if owner]


@contextmanager
def hooks_paused(model: nn.Module) -> Iterator[None]:
    """Keep the calls of `model` from those of our hooks that are listening now."""
    listening = [hook for hook in hooks_on(model) if hook.is_listening]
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
