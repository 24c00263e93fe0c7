"""A hook that keeps features with their graph, and then knows the gradient that reached them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from lightning_fk._capture.features import (
    Width,
    dense,
    first_tensor,
    head_features,
    is_inside_transform,
    is_map,
    layer_features,
    with_replaced,
)
from lightning_fk._capture.gauge import Gauge, Gauges, Sense, compiled_graph_is_freed
from lightning_fk._capture.hooks import Hook
from lightning_fk._stats.rows import float64_device


class LiveTap(Hook):
    """Keeps the input or the output of `module`. For each step: `start`, `take`, `stop`."""

    def __init__(
        self,
        name: str,
        module: nn.Module,
        gauges: Gauges,
        device: torch.device,
        *,
        reads_input: bool,
    ) -> None:
        super().__init__(module, before=reads_input)
        self.name = name
        self._module = module
        self.has_run = False  # in this step, with or without gradients
        self.has_ever_run = False
        self.features: list[Tensor] = []  # (batch, ..., d) for each call that has gradients
        self._reads_input = reads_input
        self._width = Width(name)
        self._is_listening = False
        self._gauges = gauges
        self._eager_calls: dict[Gauge, Tensor] = {}
        self._compiled_calls: list[Tensor] = []
        self._sensor = torch.zeros((), dtype=torch.float64, device=float64_device(device))
        self._sensor.requires_grad_()

    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any = None
    ) -> Any:
        if not self._is_listening or is_inside_transform():
            return None
        self.has_run = True
        if not self._reads_input:
            original = first_tensor(self.name, output)
            tensor = _unviewed(original)
            tensor = self._keep(tensor, layer_features(module, tensor), is_map(module, tensor))
            return with_replaced(output, original, tensor)
        tensor = (*args, *kwargs.values())[0]
        tensor = self._keep(tensor, dense(tensor), is_map=False)
        if args:
            return (tensor, *args[1:]), kwargs
        return (), kwargs | {next(iter(kwargs)): tensor}

    def start(self) -> None:
        self.clear()
        self._is_listening = True

    def take(self) -> None:
        """Once the forward pass is over, fill `features`."""
        # The step may have run a backward pass of its own, to make adversarial inputs, say.
        self._eager_calls = {
            gauge: features
            for gauge, features in self._eager_calls.items()
            if not gauge.graph_is_freed and not gauge.is_from_replay
        }
        compiled = [call for call in self._compiled_calls if not compiled_graph_is_freed(call)]
        calls = [*self._eager_calls.values(), *compiled]
        if self._reads_input:
            calls = [head_features(self._module, call) for call in calls]
        self.features = [self._width.checked(call) for call in calls]
        for gauge in self._eager_calls:
            gauge.squared_norm = None
        self._compiled_calls, self._sensor.grad = [], None

    def stop(self) -> None:
        self._is_listening = False

    def squared_gradient(self) -> Tensor | float:
        """After backward, Σ‖∂loss/∂φᵢ‖² less what came back through any tap's `features`."""
        parts = [self._sensor.grad, *(gauge.squared_norm for gauge in self._eager_calls)]
        return sum((part for part in parts if part is not None), 0.0)

    def was_replayed(self) -> bool:
        """After backward, whether a call got its graph only then, as under reentrant checkpointing.

        The other kind of checkpointing also calls again, but sends no gradient to those calls.
        """
        if self._sensor.grad is not None and not self.features:
            return True
        return any(g.is_from_replay and g.squared_norm is not None for g in self._eager_calls)

    def clear(self) -> None:
        self.stop()
        self._gauges.remove_all()
        self.has_ever_run |= self.has_run
        self.has_run, self.features, self._eager_calls, self._compiled_calls = False, [], {}, []

    def remove(self) -> None:
        self.clear()
        super().remove()

    def _keep(self, tensor: Tensor, features: Tensor, is_map: bool) -> Tensor:
        """Keep a copy of `features`, and return what the model goes on with for `tensor`."""
        if not (torch.is_grad_enabled() and features.requires_grad):
            return tensor
        if torch.compiler.is_compiling():
            self._compiled_calls.append(features.clone())
            return Sense.apply(tensor, self._sensor, is_map)  # type: ignore[no-any-return, no-untyped-call]
        gauge = self._gauges.on(tensor, is_map)
        if gauge not in self._eager_calls:
            self._eager_calls[gauge] = features.clone()
            gauge.leave_out(self._eager_calls[gauge])
        return tensor


def _unviewed(output: Tensor) -> Tensor:
    """A copy if `output` is a view, whose node an in-place activation would bypass."""
    if torch.compiler.is_compiling():
        return output
    return output.clone() if output.requires_grad and output._is_view() else output
