"""A hook that keeps features with their graph, and then knows the gradient that reached them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from lightning_fk._capture.features import (
    check_same_width,
    head_features,
    is_inside_transform,
    is_map,
    layer_features,
)
from lightning_fk._capture.gauge import Gauge, Gauges, Sense, compiled_graph_is_freed
from lightning_fk._capture.tap import Deaf, guard_compiled_hooks
from lightning_fk._math.moments import float64_device


class LiveTap:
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
        self.name = name
        self.has_run = False  # in this step, with or without gradients
        self.has_ever_run = False
        self.features: list[Tensor] = []  # (batch, ..., d) for each call that has gradients
        self._reads_input = reads_input
        self._width = 0
        self._is_listening = False
        self._gauges = gauges
        self._eager_calls: dict[Gauge, Tensor] = {}
        self._compiled_calls: list[Tensor] = []
        self._sensor = torch.zeros((), dtype=torch.float64, device=float64_device(device))
        self._sensor.requires_grad_()
        self._restore_guards = guard_compiled_hooks()
        register = module.register_forward_pre_hook if reads_input else module.register_forward_hook
        self._handle = register(self, with_kwargs=True)

    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any = None
    ) -> Any:
        if not self._is_listening:
            return None
        self.has_run = True
        tensor = (*args, *kwargs.values())[0] if self._reads_input else output
        if is_inside_transform(tensor):
            return None
        if not self._reads_input:
            tensor = _unviewed(tensor)
            features = layer_features(self.name, module, tensor)
            return self._keep(tensor, features, is_map(module, tensor))
        tensor = self._keep(tensor, head_features(tensor), is_map=False)
        return (
            ((tensor, *args[1:]), kwargs) if args else ((), kwargs | {next(iter(kwargs)): tensor})
        )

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
        self.features = [*self._eager_calls.values(), *compiled]
        for features in self.features:
            self._width = check_same_width(self.name, features, self._width)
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
        self._handle.remove()
        self._restore_guards()

    def __reduce__(self) -> tuple[Any, ...]:
        return Deaf, ()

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


def _unviewed(output: Any) -> Any:
    """A copy if `output` is a view, whose node an in-place activation would bypass."""
    if torch.compiler.is_compiling() or not isinstance(output, Tensor):
        return output
    return output.clone() if output.requires_grad and output._is_view() else output
