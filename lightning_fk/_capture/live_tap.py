"""A hook that keeps features with their graph, and then measures the gradient that reaches them.

The gradient is read off the one real backward pass. A second pass would cost time, fire the user's
hooks twice, and fail on a compiled or checkpointed model.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch._C._autograd import _get_current_graph_task_keep_graph as backward_keeps_graph
from torch.utils.hooks import RemovableHandle

from lightning_fk._capture.features import (
    check_same_width,
    dense,
    head_features,
    is_inside_transform,
    is_map,
    layer_features,
)
from lightning_fk._capture.tap import Deaf
from lightning_fk._math.moments import float64_device


class LiveTap:
    """Keeps the input or the output of `module`. For each step: `start`, `take`, `stop`."""

    def __init__(
        self, name: str, module: nn.Module, device: torch.device, *, reads_input: bool
    ) -> None:
        self.name = name
        self.has_run = False  # in this step, with or without gradients
        self.has_ever_run = False
        self.features: list[Tensor] = []  # (batch, ..., d) for each call that has gradients
        self._reads_input = reads_input
        self._width = 0
        self._is_listening = False
        self._heard: list[tuple[Tensor, _Gauge | None]] = []
        self._gauges: list[_Gauge] = []
        self._sensor = torch.zeros((), dtype=torch.float64, device=float64_device(device))
        self._sensor.requires_grad_()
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
        if self._reads_input:
            features = head_features(tensor)
        else:
            features = layer_features(self.name, module, tensor)
        if not (torch.is_grad_enabled() and features.requires_grad):
            return None
        tensor = self._watch(tensor, features, not self._reads_input and is_map(module, tensor))
        return ((tensor,), {}) if self._reads_input else tensor

    def start(self) -> None:
        self.clear()
        self._is_listening = True

    def take(self) -> None:
        """Once the forward pass is over, fill `features`."""
        for features, gauge in self._heard:
            # The step may have run a backward pass of its own, to make adversarial inputs, say.
            if gauge is None or not gauge.graph_is_freed:
                self._width = check_same_width(self.name, features, self._width)
                self.features.append(features)
        for gauge in self._gauges:
            gauge.squared_norm = None
        self._sensor.grad = None
        self._heard = []

    def stop(self) -> None:
        self._is_listening = False

    def squared_gradient(self) -> Tensor | float:
        """After backward, Σ‖∂loss/∂φᵢ‖² less what came back through `features` themselves."""
        parts = [self._sensor.grad, *(gauge.squared_norm for gauge in self._gauges)]
        return sum((part for part in parts if part is not None), 0.0)

    def was_replayed(self) -> bool:
        """After backward, whether a call got its graph only then, as under reentrant checkpointing.

        The other kind of checkpointing also calls again, but sends no gradient to those calls.
        """
        late = [gauge for _, gauge in self._heard if gauge is not None]
        sensed_without_features = self._sensor.grad is not None and not self.features
        return sensed_without_features or any(gauge.squared_norm is not None for gauge in late)

    def clear(self) -> None:
        self.stop()
        for gauge in self._gauges:
            gauge.remove()
        self.has_ever_run |= self.has_run
        self.has_run, self.features, self._heard, self._gauges = False, [], [], []

    def remove(self) -> None:
        self.clear()
        self._handle.remove()

    def __reduce__(self) -> tuple[Any, ...]:
        return Deaf, ()

    def _watch(self, tensor: Tensor, features: Tensor, is_map: bool) -> Tensor:
        """Keep `features`, and return what the model goes on with in place of `tensor`."""
        if torch.compiler.is_compiling():
            # Inside a compiled graph there are no tensors to put hooks on.
            self._heard.append((features.clone(), None))
            return _Sense.apply(tensor, self._sensor, is_map)  # type: ignore[no-any-return, no-untyped-call]
        features = features.clone()
        if self._reads_input:
            gauge = _Gauge(tensor, is_map, branch=features)
        else:
            # An in-place activation on a view would take the gradient past the view's hook.
            tensor = tensor.clone()
            gauge = _Gauge(tensor, is_map)
        self._heard.append((features, gauge))
        self._gauges.append(gauge)
        return tensor


class _Gauge:
    """Measures the gradient of `tensor`, less the part that comes from its copy `branch`."""

    def __init__(self, tensor: Tensor, is_map: bool, branch: Tensor | None = None) -> None:
        self.squared_norm: Tensor | None = None
        self.graph_is_freed = False
        self._is_map = is_map
        self._from_branch: Tensor | float = 0.0
        self._handles: list[RemovableHandle] = [tensor.register_hook(self._measure)]
        if branch is not None:
            self._handles.append(branch.register_hook(self._note_branch))

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _note_branch(self, gradient: Tensor) -> None:
        self._from_branch = gradient.detach().clone()

    def _measure(self, gradient: Tensor | None) -> None:
        self.graph_is_freed = not backward_keeps_graph()
        if gradient is not None:
            rest = dense(gradient.detach()) - self._from_branch
            self.squared_norm = _squared_norm(rest, self._is_map)


class _Sense(torch.autograd.Function):
    """The identity, which hands the squared norm of its gradient to `sensor` as a gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, sensor: Tensor, is_map: bool) -> Tensor:
        ctx.is_map = is_map
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, _squared_norm(gradient, ctx.is_map), None


def _squared_norm(gradient: Tensor, is_map: bool) -> Tensor:
    """In float64. A map's features are its means, and moving a mean moves every position."""
    if is_map:
        dtype = torch.promote_types(gradient.dtype, torch.float32)
        gradient = gradient.flatten(start_dim=2).sum(dim=2, dtype=dtype)
    return gradient.to(float64_device(gradient.device)).double().square().sum()
