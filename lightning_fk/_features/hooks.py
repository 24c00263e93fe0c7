"""Hooks that are on a model for one step at a time, and that no copy of the model gets."""

from __future__ import annotations

import functools
import itertools
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from lightning_fk._features.sharding import is_tensor_parallel
from lightning_fk._torch import as_inlined, hook_tables

H = TypeVar("H", bound="Hook")
# torch counts the keys of other hooks upwards from 0.
_KEYS = itertools.count(-1, -1)


class Hook:
    """A subclass is called as a forward hook with keyword arguments, while it `is_listening`.

    It has the same key each time that it is attached, so torch.compile does not compile again.
    """

    def __init__(self) -> None:
        self.is_listening = False
        self._key = next(_KEYS)
        self._tables: list[tuple[Any, Any]] = []
        self._wrappers: list[MethodWrapper] = []
        # Compiled code that calls a wrapper is compiled again for each new one, so they are reused.
        self._earlier_wrappers: dict[tuple[nn.Module, str], MethodWrapper] = {}

    def __enter__(self: H) -> H:
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()

    def attach(
        self, module: nn.Module, *, before: bool = False, method: str = "", is_first: bool = False
    ) -> None:
        """Run after each call of `module` or of its `method`, or `before` it.

        Unless it `is_first`, this runs after the user's own hooks, and so sees what they return.
        """
        if method:
            wrapper = self._earlier_wrappers.get((module, method))
            if wrapper is None or wrapper.method != getattr(module, method):
                wrapper = MethodWrapper(module, method, before=before)
            self._earlier_wrappers[module, method] = wrapper
            self._wrappers.append(wrapper)
            wrapper.install(self)
            return
        hooks, with_kwargs = tables = hook_tables(module, before=before)
        hooks[self._key], with_kwargs[self._key] = self, True
        # Tensor parallelism's own hook would turn a DTensor into this rank's bare part.
        if is_first or (not before and max(hooks) >= 0 and is_tensor_parallel(module)):
            hooks.move_to_end(self._key, last=False)
        # Another callback may copy or save the model before the step is over.
        for table in tables:
            vars(table)["__reduce_ex__"] = functools.partial(_reduce_without_ours, table, hooks)
        self._tables.append(tables)

    def detach(self) -> None:
        """Come off all modules."""
        while self._wrappers:
            self._wrappers.pop().remove()
        while self._tables:
            tables = self._tables.pop()
            for table in tables:
                table.pop(self._key, None)
            if min(tables[0], default=0) >= 0:  # None of ours is left.
                for table in tables:
                    vars(table).pop("__reduce_ex__", None)

    def around(self, wrapper: MethodWrapper, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a wrapped method, with this hook before or after it."""
        hook: Any = self
        if wrapper.hook_is_before:
            args, kwargs = hook(wrapper.module, args, kwargs) or (args, kwargs)
            return wrapper.method(*args, **kwargs)
        output = wrapper.method(*args, **kwargs)
        replaced = hook(wrapper.module, args, kwargs, output)
        return output if replaced is None else replaced

    def neighbours(self) -> list[Any]:
        """All hooks at the same place, this one included, in the order in which they run."""
        return list(self._tables[0][0].values()) if self._tables else [self]


class MethodWrapper:
    """Stands in for the method `name` of `module`, whose calls no forward hook would see.

    A copy or a pickle of the module gets the plain method.
    """

    def __init__(self, module: nn.Module, name: str, *, before: bool) -> None:
        self.module, self.name, self.hook_is_before = module, name, before
        self.hook: Hook | None = None
        self._method: Callable[..., Any] = getattr(module, name)
        self._inlined = as_inlined(self._method)
        self._was_attribute = name in vars(module)
        functools.update_wrapper(self, self.method, updated=())

    def install(self, hook: Hook) -> None:
        """Take the method's place, and have `hook` see its calls."""
        self.hook, vars(self.module)[self.name] = hook, self

    @property
    def method(self) -> Callable[..., Any]:
        return self._inlined if torch.compiler.is_compiling() else self._method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.hook is None or not self.hook.is_listening:
            return self.method(*args, **kwargs)
        return self.hook.around(self, args, kwargs)

    def remove(self) -> None:
        """Put the method back. Wrappers of one method may be removed in any order."""
        self.hook, attributes = None, vars(self.module)
        while isinstance(top := attributes.get(self.name), MethodWrapper) and top.hook is None:
            attributes[self.name] = top.method
            if not top._was_attribute:
                del attributes[self.name]

    def __reduce__(self) -> tuple[Any, ...]:
        if self._was_attribute:
            return operator.getitem, ([self.method], 0)
        # The copy of the module has no attributes yet, so this finds the method of its class.
        return getattr, (self.module, self.name)


@contextmanager
def hooks_paused(model: nn.Module) -> Iterator[None]:
    """Keep the calls of `model` from those of our hooks that are listening now."""
    listening = [hook for hook in _hooks_on(model) if hook.is_listening]
    try:
        for hook in listening:
            hook.is_listening = False
        yield
    finally:
        for hook in listening:
            hook.is_listening = True


def _hooks_on(model: nn.Module) -> Iterator[Hook]:
    for module in model.modules():
        for before in (True, False):
            hooks, _ = hook_tables(module, before=before)
            yield from (hook for hook in hooks.values() if isinstance(hook, Hook))
        for attribute in list(vars(module).values()):
            while isinstance(attribute, MethodWrapper):
                yield from filter(None, [attribute.hook])
                attribute = attribute.method


def _reduce_without_ours(
    table: dict[int, Any], hooks: dict[int, Any], protocol: int
) -> tuple[Any, ...]:
    others = [item for item in table.items() if not isinstance(hooks.get(item[0]), Hook)]
    return OrderedDict, (), None, None, iter(others)
