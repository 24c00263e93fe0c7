"""A hook that keeps features with their graph, and then knows the gradient that reached them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from lightning_fk._capture.features import (
    dense,
    first_tensor,
    is_in_backward,
    is_inside_transform,
    is_map,
    with_replaced,
)
from lightning_fk._capture.gradients import GradientMeter, GradientNorm, compiled_graph_is_freed
from lightning_fk._capture.tap import Tap


class GradientTap(Tap):
    """Keeps the calls that have gradients. Each `listen` starts a pass, with a `meter` of its own.

    A transform's result is no part of the task, so with one the meter is on the layer's output.
    The tap goes on listening after `take`, to see the calls that backward makes.
    """

    _runs_before_a_head = True
    meter: GradientMeter

    def listen(self, only_if: Callable[[], bool] | None = None) -> None:
        self.is_listening, self._is_taken = True, False
        self.meter = GradientMeter(self._host.ranks.device)
        self._eager_calls: dict[tuple[GradientNorm, ...], Any] = {}
        self._compiled_calls: list[tuple[Tensor, Any]] = []
        self._peers = [hook for hook in self.neighbours() if isinstance(hook, GradientTap)]

    def __call__(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any = None
    ) -> Any:
        if not self.is_listening or is_inside_transform():
            return None
        if not torch.compiler.is_compiling() and self._is_taken and not is_in_backward():
            return None
        self.meter.has_run = True
        if not self.location.reads_input:
            return self._metered(output)
        tensor = self._metered((*args, *kwargs.values())[0])
        if args:
            return (tensor, *args[1:]), kwargs
        return (), kwargs | {next(iter(kwargs)): tensor}

    def take(self) -> list[Tensor]:
        # The step may have run a backward pass of its own, to make adversarial inputs, say.
        calls = self._eager_calls.items()
        kept = [copy for norms, copy in calls if all(norm.is_still_to_come for norm in norms)]
        kept += [copy for part, copy in self._compiled_calls if not compiled_graph_is_freed(part)]
        self._eager_calls, self._compiled_calls, self._is_taken = {}, [], True
        self.is_listening = True
        if self.transform is not None:
            kept = [pytree.tree_map_only(Tensor, self.meter.as_transform_input, c) for c in kept]
        if self.transform is not None or self.location.reads_input:
            kept = [self.features_of(copy) for copy in kept]
        features = [self.width.checked(copy) for copy in kept if copy.requires_grad]
        self.meter.await_backward(has_features=bool(features))
        return features

    def discard(self) -> None:
        self._eager_calls, self._compiled_calls, self.is_listening = {}, [], False

    def with_sensor(self, value: Any) -> Any:
        """In a compiled graph, `value` with the meter's sensor on it."""
        for tensor in self._tensors(value):
            value = with_replaced(value, tensor, self.meter.sense(tensor, self._is_map(tensor)))
        return value

    def _metered(self, value: Any) -> Any:
        """Keep a copy of `value`, or of its features, and return what the model goes on with."""
        is_compiling = torch.compiler.is_compiling()
        if not (is_compiling or self.location.reads_input):
            # An in-place activation would bypass the node of a view.
            for view in filter(Tensor._is_view, self._tensors(value)):
                value = with_replaced(value, view, view.clone())
        if tensors := self._tensors(value):
            self._keep_copy(value, tensors)
        if is_compiling:
            # A sensor must come after every tap's copy, or it takes that gradient for the task's.
            peers = [peer for peer in self._peers if peer.is_listening]
            if peers[-1] is self:
                for peer in peers:
                    value = peer.with_sensor(value)
        return value

    def _keep_copy(self, value: Any, tensors: list[Tensor]) -> None:
        if self.transform is None:
            copy = (dense(value) if self.location.reads_input else self.features_of(value)).clone()
            parts = [copy]
        else:
            copy, parts = value, [tensor.clone() for tensor in tensors]
            for tensor, part in zip(tensors, parts, strict=True):
                copy = with_replaced(copy, tensor, part)
        if torch.compiler.is_compiling():
            self._compiled_calls.append((parts[0], copy))
            return
        pairs = zip(tensors, parts, strict=True)
        norms = tuple(self.meter.measure(x, part, self._is_map(x)) for x, part in pairs)
        if not self._is_taken:
            self._eager_calls.setdefault(norms, copy)  # The very same tensors count once.

    def _tensors(self, value: Any) -> list[Tensor]:
        """Those of `value` that the features are made from, if they have gradients."""
        if self.transform is not None:
            found = [x for x in pytree.tree_leaves(value) if isinstance(x, Tensor) and x.ndim]
        else:
            found = [first_tensor(self.location.name, value)]
        return [tensor for tensor in found if tensor.requires_grad and torch.is_grad_enabled()]

    def _is_map(self, tensor: Tensor) -> bool:
        is_plain_layer = self.transform is None and not self.location.reads_input
        return is_plain_layer and is_map(self.module, tensor)
