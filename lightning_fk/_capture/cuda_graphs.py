"""Act after each call of a model's compiled parts, before the next can reuse their memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lightning_fk._capture.compilation import compiled_methods
from lightning_fk._capture.methods import Surround


class AfterCompiledCalls:
    """Calls `action()`, outside any graph, after each compiled method of the modules of `model`.

    Under CUDA graphs, a compiled call overwrites what earlier ones returned, unless a backward pass
    is still to come. A hook cannot copy its rows in time, since it is itself part of the graph.
    """

    is_listening = True

    def __init__(self, model: nn.Module, action: Callable[[], None]) -> None:
        self._action = action
        self._surrounds = [
            Surround(module, name, self)
            for module, name in compiled_methods(model)
            # Lightning's steps are called once for a batch.
            if not name.endswith("_step")
        ]

    def around(self, call: Surround, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = call.method(*args, **kwargs)
        if not torch.compiler.is_compiling():
            self._action()
        return output

    def remove(self) -> None:
        while self._surrounds:
            self._surrounds.pop().remove()
