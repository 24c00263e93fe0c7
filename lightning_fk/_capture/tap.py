"""A forward hook that keeps what passes through a module."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch._dynamo
from torch import Tensor, nn

from lightning_fk._capture.features import (
    check_same_width,
    head_features,
    is_inside_transform,
    layer_features,
)


class Tap:
    """Keeps the input or the output of `module`, for the calls during which `listening()` holds."""

    def __init__(
        self, name: str, module: nn.Module, listening: Callable[[], bool], *, reads_input: bool
    ) -> None:
        self.name = name
        self.width = 0  # until the module has run
        self._listening = listening
        self._reads_input = reads_input
        self._calls: list[Tensor] = []
        self._restore_guards = guard_compiled_hooks()
        self._handle = module.register_forward_hook(self, with_kwargs=True)

    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        # torch.compile traces this, and would recompile for each value of any counter here.
        tensor = (*args, *kwargs.values())[0] if self._reads_input else output
        if self._listening() and not is_inside_transform(tensor):
            if self._reads_input:
                features = head_features(tensor)
            else:
                features = layer_features(self.name, module, tensor)
            # A later in-place activation would overwrite a mere view.
            self._calls.append(features.detach().clone())

    def take(self) -> list[Tensor]:
        """The features (batch, ..., d) of each call since the last `take`."""
        calls, self._calls = self._calls, []
        for features in calls:
            self.width = check_same_width(self.name, features, self.width)
        return calls

    def remove(self) -> None:
        self._handle.remove()
        self._restore_guards()

    def __reduce__(self) -> tuple[Any, ...]:
        # Copying or saving a model takes its hooks along. A copy must not feed our statistics.
        return Deaf, ()


class Deaf:
    """What a tap becomes in a copy of its model."""

    def __call__(self, *_: Any) -> None:
        return None


def guard_compiled_hooks() -> Callable[[], None]:
    """Have torch.compile tell a tapped module from its untapped twins, and return how to undo that.

    By default it would reuse a twin's graph, in which the hook never fires.
    """
    config: Any = torch._dynamo.config
    if not config.skip_nnmodule_hook_guards:
        return lambda: None
    config.skip_nnmodule_hook_guards = False
    return lambda: setattr(config, "skip_nnmodule_hook_guards", True)
