"""A hook that keeps features with their graph, and then knows the gradient that reached them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from lightning_fk._capture import features as found
from lightning_fk._capture.features import Packing, with_replaced
from lightning_fk._capture.gradients import GradientMeter, GradientNorm, compiled_graph_is_freed
from lightning_fk._capture.hooks import hooks_on
from lightning_fk._capture.tap import Tap
from lightning_fk._stats.decomposition import Location
from lightning_fk._stats.rows import Rows

Copy = tuple[Any, Packing]  # the features, or all that a transform gets


class GradientTap(Tap):
    """Keeps the calls that have gradients. Each `listen` starts a pass, with a `meter` of its own.

    A transform's result is no part of the task, so with one, or with pooling, the meter
    is on the layer's output.
    The tap goes on listening after `take`, to see the calls that backward makes.
    """

    keeps_graph = _runs_before_a_head = True
    meter: GradientMeter
    rule = ""  # that it serves

    def listen(self, only_if: Callable[[], bool] | None = None) -> None:
        self.is_listening, self._is_taken = True, False
        self.meter = GradientMeter(self._host.ranks.device)
        self._eager_calls: dict[tuple[GradientNorm, ...], Copy] = {}
        self._compiled_calls: list[tuple[Tensor, Copy]] = []
        self._peers = [hook for hook in self.neighbours() if isinstance(hook, GradientTap)]

    def __call__(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any = None
    ) -> Any:
        if not self.is_listening or found.is_inside_transform():
            return None
        is_compiling = torch.compiler.is_compiling()
        if not is_compiling and self._is_taken and not found.is_in_backward():
            return None
        if not (is_compiling or self.location.reads_input):
            # An in-place activation would bypass the node of a view.
            for view in filter(
                Tensor._is_view, self._tensors(self._value_in(args, kwargs, output))
            ):
                output = with_replaced(output, view, view.clone())
        self.keep(self._value_in(args, kwargs, output))
        if is_compiling:
            # A sensor must come after every tap's copy, or it takes that gradient for the task's.
            peers = [peer for peer in self._peers if peer.is_listening]
            for peer in peers if peers[-1] is self else ():
                args, kwargs, output = peer.with_sensor(args, kwargs, output)
        return (args, kwargs) if self.location.reads_input else output

    def keep(self, value: Any) -> None:
        self.meter.has_run = True
        if not (tensors := self._tensors(value)):
            return
        if self.transform is None:
            parts = [self._averaged(tensors[0]).clone()]
            copy: Copy = parts[0], found.packing_of(value)
        else:
            parts = [tensor.clone() for tensor in tensors]
            for tensor, part in zip(tensors, parts, strict=True):
                value = with_replaced(value, tensor, part)
            copy = value, None
        if torch.compiler.is_compiling():
            self._compiled_calls.append((parts[0], copy))
            return
        pairs = zip(tensors, parts, strict=True)
        norms = tuple(self.meter.measure(x, part, self.axes_of_space(x)) for x, part in pairs)
        if not self._is_taken:
            self._eager_calls.setdefault(norms, copy)  # The very same tensors count once.

    def take(self) -> list[Rows]:
        # The step may have run a backward pass of its own, to make adversarial inputs, say.
        calls = self._eager_calls.items()
        kept = [copy for norms, copy in calls if all(norm.is_still_to_come for norm in norms)]
        kept += [copy for part, copy in self._compiled_calls if not compiled_graph_is_freed(part)]
        self._eager_calls, self._compiled_calls, self._is_taken = {}, [], True
        self.is_listening, measured = True, self.meter.as_transform_input
        if self.transform is None:
            kept = [(measured(x) if self.is_pooled else x, packing) for x, packing in kept]
            kept = [(self._with_features_last(features), packing) for features, packing in kept]
        else:
            kept = [self._features_of(pytree.tree_map_only(Tensor, measured, v)) for v, _ in kept]
        rows = [self._rows_of(*copy) for copy in kept if copy[0].requires_grad]
        self.meter.await_backward(has_features=bool(rows))
        return rows

    def discard(self) -> None:
        self._eager_calls, self._compiled_calls, self.is_listening = {}, [], False

    def with_sensor(self, args: Any, kwargs: dict[str, Any], output: Any) -> tuple[Any, Any, Any]:
        """In a compiled graph, the parts of a call with the meter's sensor on the features."""
        for tensor in self._tensors(self._value_in(args, kwargs, output)):
            sensed = self.meter.sense(tensor, self.axes_of_space(tensor))
            if self.location.reads_input:
                args, kwargs = with_replaced((args, kwargs), tensor, sensed)
            else:
                output = with_replaced(output, tensor, sensed)
        return args, kwargs, output

    def _tensors(self, value: Any) -> list[Tensor]:
        """Those of `value` that the features are made from, if they have gradients."""
        if self.transform is not None:
            tensors = [x for x in pytree.tree_leaves(value) if isinstance(x, Tensor) and x.ndim]
        else:
            tensors = [found.tensor_of(value)]
        return [tensor for tensor in tensors if tensor.requires_grad and torch.is_grad_enabled()]


def shaping_of(model: nn.Module) -> dict[Location, str]:
    """The rule that acts on each of the features of `model` that are being shaped."""
    taps = (hook for hook in hooks_on(model) if isinstance(hook, GradientTap))
    return {tap.location.unlabelled: tap.rule for tap in taps}
