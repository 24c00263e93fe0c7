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
from lightning_fk._capture.host import Host
from lightning_fk._capture.options import Function
from lightning_fk._stats.decomposition import Location


class Tap(Hook):
    """While it listens, keeps a copy of the features at `location`, with no graph."""

    _runs_before_a_head = False

    def __init__(
        self, host: Host, location: Location, module: nn.Module, transform: Function | None
    ) -> None:
        super().__init__(module, before=location.reads_input and self._runs_before_a_head)
        self.location = location
        self.module = module
        self.transform = transform
        self.width = Width(location.name)
        self._host = host
        self._only_if: Callable[[], bool] | None = None
        self._calls: list[tuple[Tensor, bool]] = []

    def listen(self, only_if: Callable[[], bool] | None = None) -> None:
        self.is_listening, self._only_if = True, only_if

    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any = None
    ) -> Any:
        # torch.compile traces this, and would recompile for each value of any counter here.
        if self.is_listening and (self._only_if is None or self._only_if()):
            self._keep((*args, *kwargs.values())[0] if self.location.reads_input else output)

    def take(self) -> list[Tensor]:
        """Stop listening, and return the features (batch, ..., d) of each call since last time."""
        calls = self._calls
        self.discard()
        # A compiled graph may return a view of a larger tensor, or memory that it will reuse.
        return [
            self.width.checked(features.clone() if is_from_graph else features)
            for features, is_from_graph in calls
        ]

    def discard(self) -> None:
        self._calls, self.is_listening = [], False

    def features_of(self, value: Any) -> Tensor:
        """The features (batch, ..., d) in a head's input or a layer's whole output."""
        if self.location.reads_input:
            return head_features(self.module, value)
        if self.transform is not None:
            return transformed(self.location.name, self.transform, value)
        return layer_features(self.module, first_tensor(self.location.name, value))

    def _keep(self, value: Any) -> None:
        if not (is_inside_transform() or is_in_backward()):
            with torch.no_grad():
                # A later in-place activation would overwrite a mere view.
                features = self.features_of(value).detach().clone()
            self._calls.append((features, torch.compiler.is_compiling()))


class DifferentiableTap(Tap):
    """Keeps every call's features with their graph."""

    def _keep(self, value: Any) -> None:
        self._calls.append((self.features_of(value).clone(), False))
