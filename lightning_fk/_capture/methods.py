"""Surround a method of one module, where a forward hook would not see the call."""

from __future__ import annotations

import functools
import inspect
import operator
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn


class Surround:
    """Stands in for the method `name` of `module`, and calls `owner.around(self, args, kwargs)`.

    Unlike a hook, it does not turn off torch's fused transformer kernels. A copy or a pickle of the
    module gets the plain method.
    """

    def __init__(self, module: nn.Module, name: str, owner: Any) -> None:
        self.module, self.name, self.owner = module, name, owner
        self._method: Callable[..., Any] = getattr(module, name)
        self._inlined = _as_inlined(self._method)
        self._was_attribute = name in vars(module)
        functools.update_wrapper(self, self.method, updated=())
        vars(module)[name] = self

    @property
    def method(self) -> Callable[..., Any]:
        return self._inlined if torch.compiler.is_compiling() else self._method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.owner is None or not self.owner.is_listening:
            return self.method(*args, **kwargs)
        return self.owner.around(self, args, kwargs)

    def remove(self) -> None:
        """Others may have surrounded this since, and may be removed in any order."""
        self.owner, attributes = None, vars(self.module)
        while isinstance(top := attributes.get(self.name), Surround) and top.owner is None:
            attributes[self.name] = top.method
            if not top._was_attribute:
                del attributes[self.name]

    def __reduce__(self) -> tuple[Any, ...]:
        if self._was_attribute:
            return operator.getitem, ([self.method], 0)
        # The copy of the module has no attributes yet, so this finds the method of its class.
        return getattr, (self.module, self.name)


def _as_inlined(method: Callable[..., Any]) -> Callable[..., Any]:
    """What a graph runs in place of a compiled method. torch 2.5 finds it only on its module."""
    marks = vars(method) if inspect.isfunction(method) else {}
    # A decorator around a compiled function copies its mark. That case is left to torch.
    is_compiled = marks.get("_torchdynamo_inline", method) is marks.get("__wrapped__")
    return marks["__wrapped__"] if is_compiled else method


def owners_on(module: nn.Module) -> Iterator[Any]:
    """The owner of each Surround on any method of `module`."""
    for attribute in list(vars(module).values()):
        while isinstance(attribute, Surround):
            yield attribute.owner
            attribute = attribute.method


def own_methods(module: nn.Module) -> list[str]:
    """The public methods that the class of `module` adds to those of any module."""
    added = (name for name in dir(type(module)) if name[0] != "_" and not hasattr(nn.Module, name))
    return [
        name for name in added if inspect.isfunction(inspect.getattr_static(type(module), name))
    ]


def is_called_from(module_name: str) -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return any(frame.f_globals.get("__name__") == module_name for frame in frames)


def is_called_by_torch() -> bool:
    """Within `around`, whether `module(...)` made the call, so that forward hooks see it too."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("lightning_fk."):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__") == nn.Module.__module__
