"""A forward hook that keeps what passes through a module."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fk._capture.features import (
    Width,
    first_tensor,
    head_features,
    is_in_backward,
    is_inside_transform,
    layer_features,
    transformed,
)
from lightning_fk._capture.hooks import Hook


class Tap(Hook):
    """Keeps the input or the output of `module`, for the calls during which `listening()` holds."""

    def __init__(
        self,
        name: str,
        module: nn.Module,
        listening: Callable[[], bool],
        *,
        reads_input: bool,
        transform: Callable[[Any], Tensor] | None = None,
    ) -> None:
        super().__init__(module)
        self.name = name
        self.width = Width(name)
        self._listening = listening
        self._reads_input = reads_input
        self._transform = transform
        self._calls: list[tuple[Tensor, bool]] = []

    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        # torch.compile traces this, and would recompile for each value of any counter here.
        if not self._listening() or is_inside_transform() or is_in_backward():
            return
        if self._reads_input:
            features = head_features(module, (*args, *kwargs.values())[0])
        elif self._transform is not None:
            features = transformed(self.name, self._transform, output)
        else:
            features = layer_features(module, first_tensor(self.name, output).detach())
        # A later in-place activation would overwrite a mere view.
        self._calls.append((features.detach().clone(), torch.compiler.is_compiling()))

    def take(self) -> list[Tensor]:
        """The features (batch, ..., d) of each call since the last `take`."""
        calls, self._calls = self._calls, []
        # A compiled graph may return a view of a larger tensor, or memory that it will reuse.
        return [
            self.width.checked(features.clone() if is_from_graph else features)
            for features, is_from_graph in calls
        ]
