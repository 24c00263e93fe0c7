"""Read the size of the gradient at some features off the one real backward pass.

A second pass would cost time, fire the user's hooks twice, and fail on a compiled or checkpointed
model.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import _get_current_graph_task_keep_graph as backward_keeps_graph
from torch.autograd.graph import get_gradient_edge

from lightning_fk._capture.features import dense, is_in_backward
from lightning_fk._stats.rows import float64_device


class Gauges(dict[object, "Gauge"]):
    """One gauge for each tensor of a step, so that it knows of all the copies that taps take."""

    def on(self, tensor: Tensor, is_map: bool) -> Gauge:
        # Unlike the tensor itself, its place in the graph tells it from its in-place successor.
        edge = get_gradient_edge(tensor)
        key = edge.node, edge.output_nr, is_map
        if key not in self:
            self[key] = Gauge(edge.node, edge.output_nr, is_map)
        return self[key]

    def remove_all(self) -> None:
        while self:
            self.popitem()[1].remove()


class Gauge:
    """Measures the gradient at one output of `node`, less the parts that come from branches."""

    def __init__(self, node: Any, output: int, is_map: bool) -> None:
        self.squared_norm: Tensor | None = None
        self.graph_is_freed = False
        self.is_from_replay = is_in_backward()
        self._output = output
        self._is_map = is_map
        self._from_branches: Tensor | float = 0.0
        self._handles = [node.register_prehook(self._measure)]

    def leave_out(self, branch: Tensor) -> None:
        self._handles.append(branch.register_hook(self._note_branch))

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _note_branch(self, gradient: Tensor) -> None:
        self._from_branches = self._from_branches + gradient.detach()

    def _measure(self, gradients: tuple[Tensor | None, ...]) -> None:
        self.graph_is_freed = not backward_keeps_graph()
        if (gradient := gradients[self._output]) is not None:
            whole = _at_features(dense(gradient.detach()), self._is_map)
            self.squared_norm = _squared_norm(whole - self._from_branches)


class Sense(torch.autograd.Function):
    """A gauge for a compiled graph, which has no nodes to put hooks on.

    It is the identity, and hands the squared norm of its gradient to `sensor` as a gradient.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, sensor: Tensor, is_map: bool) -> Tensor:
        ctx.is_map = is_map
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, _squared_norm(_at_features(gradient, ctx.is_map)), None


def compiled_graph_is_freed(output: Tensor) -> bool:
    try:
        getattr(output.grad_fn, "_raw_saved_tensors", None)
    except RuntimeError:
        return True
    return False


def _at_features(gradient: Tensor, is_map: bool) -> Tensor:
    """A map's features are its means, and moving a mean moves every position."""
    if not is_map:
        return gradient
    dtype = torch.promote_types(gradient.dtype, torch.float32)
    return gradient.flatten(start_dim=2).sum(dim=2, dtype=dtype)


def _squared_norm(gradient: Tensor) -> Tensor:
    return gradient.to(float64_device(gradient.device)).double().square().sum()
