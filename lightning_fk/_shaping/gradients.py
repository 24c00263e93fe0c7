"""Read the size of the gradient at some features off the one real backward pass.

A second pass would cost time, fire the user's hooks twice, and fail on a compiled or checkpointed
model.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from lightning_fk._features.layers import Axes
from lightning_fk._features.sharding import whole
from lightning_fk._features.values import dense
from lightning_fk._stats.rows import squared_norm
from lightning_fk._torch import backward_keeps_graph, float64_device, is_in_backward


class GradientMeter:
    """The task's gradient at the features of one module, over all its calls in one pass."""

    def __init__(self, device: torch.device) -> None:
        self.has_run = False  # with or without gradients
        self.has_graph = False  # whether a call had gradients when it was made
        self.has_features = self.awaits_backward = False
        # What a transform was given. Its result is measured by the gradient at these.
        self.transform_inputs: list[Tensor] = []
        self._norms: dict[GradientNorm, None] = {}
        self._sensor = torch.zeros((), dtype=torch.float64, device=device, requires_grad=True)

    def measure(self, tensor: Tensor, copy: Tensor, axes: Axes) -> GradientNorm:
        """Count the gradient at `tensor`, less what comes from `copy` or any other meter's copy."""
        # Unlike the tensor itself, its place in the graph tells it from its in-place successor.
        edge = get_gradient_edge(tensor)
        key = "lightning_fk", edge.output_nr, axes
        shared: Any = edge.node.metadata
        norm = shared.get(key) or GradientNorm(edge.node, key)
        norm.leave_out(copy)
        self._norms[norm] = None
        return norm

    def sense(self, tensor: Tensor, axes: Axes) -> Tensor:
        """As `measure`, in a compiled graph. The model must go on with the result."""
        return _Sensor.apply(tensor, self._sensor, axes)  # type: ignore[no-any-return, no-untyped-call]

    def as_transform_input(self, copy: Tensor) -> Tensor:
        """A view of `copy`, whose gradient can be asked for without setting off `copy`'s hooks."""
        view = copy.view_as(copy)
        # The task's gradient is not measured at a scalar, such as a learnt temperature.
        self.transform_inputs += [view] if view.requires_grad and view.ndim else []
        return view

    def await_backward(self, *, has_features: bool) -> None:
        """Forget any backward pass so far."""
        self.has_features |= has_features
        self.awaits_backward, self._sensor.grad = True, None
        for norm in self._norms:
            norm.squared = None

    def hand_over(self, norms: Iterable[GradientNorm]) -> GradientMeter:
        """A meter for the next pass, which takes `norms` over from this one."""
        heir = GradientMeter(self._sensor.device)
        heir.has_run = heir.has_graph = True
        heir._norms, heir._sensor = dict.fromkeys(norms), self._sensor
        self._norms = {norm: None for norm in self._norms if norm not in heir._norms}
        return heir

    def squared_norm(self) -> Tensor:
        """After backward, Σ‖∂loss/∂φᵢ‖² less what came back through the taps' copies."""
        parts = [self._sensor.grad, *(norm.squared for norm in self._norms)]
        zero = torch.zeros_like(self._sensor)
        return sum((part.to(zero.device) for part in parts if part is not None), zero)

    def replayed_by(self) -> str | None:
        """After backward, the node that gave a call its graph only then, if there was one.

        Its name is "" if it is not known. Non-reentrant checkpointing also calls again, but sends
        no gradient to those calls.
        """
        if self._sensor.grad is not None and not self.has_features:
            return ""
        reached = (norm for norm in self._norms if norm.squared is not None)
        return next((norm.replayed_by for norm in reached if norm.replayed_by is not None), None)

    def close(self) -> None:
        for norm in self._norms:
            norm.remove()
        self._norms, self.transform_inputs, self.awaits_backward = {}, [], False


class GradientNorm:
    """The norm of the gradient at one output of `node`, less the parts that come from branches.

    It is noted on the node under `key`, so that all meters on a tensor know of each other's copies.
    """

    def __init__(self, node: Any, key: tuple[str, int, Axes]) -> None:
        self.squared: Tensor | None = None
        self.replayed_by = _running_node() if is_in_backward() else None
        self.is_still_to_come = self.replayed_by is None  # until backward has freed the graph
        _, self._output, self._axes = self._key = key
        self._noted_in = node.metadata
        self._noted_in[key] = self
        self._from_branches: Tensor | None = None
        self._handles = [node.register_prehook(self._measure)]

    def leave_out(self, branch: Tensor) -> None:
        self._handles.append(branch.register_hook(self._note_branch))

    def remove(self) -> None:
        self._noted_in.pop(self._key, None)
        for handle in self._handles:
            handle.remove()

    def _note_branch(self, gradient: Tensor) -> None:
        earlier, gradient = self._from_branches, dense(gradient.detach())
        self._from_branches = gradient if earlier is None else earlier + gradient

    def _measure(self, gradients: tuple[Tensor | None, ...]) -> None:
        self.is_still_to_come &= backward_keeps_graph()
        if (gradient := gradients[self._output]) is not None:
            at_features = _at_features(dense(gradient.detach()), self._axes)
            self.squared = squared_norm(at_features, less=self._from_branches)
        self._from_branches = None


class _Sensor(torch.autograd.Function):
    """A GradientNorm for a compiled graph, which has no nodes to put hooks on.

    It is the identity, and hands the squared norm of its gradient to `sensor` as a gradient.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, sensor: Tensor, axes: Axes) -> Tensor:
        # torch 2.5 cannot trace `is_nested` in backward.
        ctx.axes, ctx.is_nested = axes, tensor.is_nested
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        plain = torch.cat(gradient.unbind()) if ctx.is_nested else whole(gradient)
        at_features = _at_features(plain, ctx.axes).to(float64_device(gradient.device))
        return gradient, at_features.double().square().sum(), None  # The compiler fuses these.


def compiled_graph_is_freed(output: Tensor) -> bool:
    try:
        getattr(output.grad_fn, "_raw_saved_tensors", None)
    except RuntimeError:
        return True
    return False


def _running_node() -> str:
    node = torch._C._current_autograd_node()
    return "" if node is None else node.name()


def _at_features(gradient: Tensor, axes: Axes) -> Tensor:
    """A map's features are its means, and moving a mean moves every position."""
    if not axes:
        return gradient
    dtype = torch.promote_types(gradient.dtype, torch.float32)
    return gradient.flatten(axes[0], axes[-1]).sum(dim=axes[0], dtype=dtype)
