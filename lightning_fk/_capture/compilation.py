"""The settings of torch.compile that reading features needs, each held only while it is needed."""

import inspect
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from lightning_fk._capture.methods import Surround


class _Setting:
    """Is within `context()` for as long as anyone holds it. They may let go in any order."""

    def __init__(self, context: Callable[[], AbstractContextManager[Any]]) -> None:
        self._context, self._holders, self._stack = context, 0, ExitStack()

    def held_by(self, holder: object) -> Callable[[], object]:
        """Returns the function that lets go. So does the end of `holder`."""
        if not self._holders:
            self._stack.enter_context(self._context())
        self._holders += 1
        return weakref.finalize(holder, self._release)

    def _release(self) -> None:
        self._holders -= 1
        if not self._holders:
            self._stack.close()


def _dynamo() -> Any:
    return import_module("torch._dynamo")  # It takes a second to import.


def _uncompiled() -> Any:
    if hasattr(torch.compiler, "set_stance"):
        return torch.compiler.set_stance("force_eager")
    return patch.object(_dynamo().eval_frame, "_maybe_set_eval_frame", lambda _: None)  # torch 2.5


def _guarding_hooks() -> ExitStack:
    config, stack = _dynamo().config, ExitStack()
    stack.callback(setattr, config, "skip_nnmodule_hook_guards", config.skip_nnmodule_hook_guards)
    config.skip_nnmodule_hook_guards = False
    return stack


# Has torch.compile tell a hooked module from its twins. By default it would reuse a twin's graph,
# in which the hook never fires.
HOOK_GUARDS = _Setting(_guarding_hooks)
# Has compiled code run as it is written.
UNCOMPILED = _Setting(_uncompiled)


def keep_backward_uncompiled(result: Tensor) -> None:
    """Activation checkpointing repeats calls during backward, and they must run as they did."""

    def hold(_: Tensor) -> None:
        def release() -> None:
            once()

        # A backward pass that fails drops its callbacks without calling them.
        once = UNCOMPILED.held_by(release)
        torch.autograd.Variable._execution_engine.queue_callback(release)

    result.register_hook(hold)


def compiled_methods(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Each module of `model` that has a compiled function as an attribute, with that name."""
    return [
        (module, name)
        for module in model.modules()
        for name, value in (vars(type(module)) | vars(module)).items()
        if _is_compiled(value)
    ]


def _is_compiled(value: object) -> bool:
    while isinstance(value, Surround):
        value = value.method
    marks = vars(value) if inspect.isfunction(value) else {}
    return "_torchdynamo_orig_callable" in marks and not marks.get("_torchdynamo_disable")
