"""A hook that keeps features with their graph, and then knows the gradient that reached them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils import _pytree as pytree

from lightning_fk._features import values
from lightning_fk._features.taps import Tap
from lightning_fk._features.values import Packing, with_replaced
from lightning_fk._shaping.gradients import GradientMeter, GradientNorm, compiled_graph_is_freed
from lightning_fk._stats.rows import Rows
from lightning_fk._torch import is_in_backward, is_inside_transform, run_before_earlier_nodes

Copy = tuple[Any, Packing]  # the features, or all that a transform gets
# Given the nodes that made the features of each call, whether to take that call.
Chooser = Callable[[Sequence[Sequence[Node]]], Sequence[bool]]
_CHOOSER: ContextVar[Chooser | None] = ContextVar("chooser", default=None)


@contextmanager
def choosing_calls(chooser: Chooser) -> Iterator[None]:
    """Within this, a tap's `take` keeps the calls that `chooser` refuses for its next pass.

    It holds for all taps, since in the first step `take` is what makes some of them.
    """
    token = _CHOOSER.set(chooser)
    try:
        yield
    finally:
        _CHOOSER.reset(token)


class _Call(NamedTuple):
    copy: Copy
    first_part: Tensor  # of the copy
    # Of each tensor that was copied. A compiled call has neither.
    norms: tuple[GradientNorm, ...] = ()
    nodes: tuple[Node, ...] = ()

    @property
    def has_graph(self) -> bool:
        """The step may have run a backward pass of its own, to make adversarial inputs, say."""
        if not self.norms:
            return not compiled_graph_is_freed(self.first_part)
        return all(norm.is_still_to_come for norm in self.norms)


class GradientTap(Tap):
    """Keeps the calls that have gradients. Each pass has a `meter` of its own.

    A transform's result is no part of the task, so with one, or with pooling, the meter
    is on the layer's output.
    The tap goes on listening after `take`, to see the calls that backward makes.
    """

    keeps_graph = _runs_before_a_head = True
    meter: GradientMeter
    _peers: list[GradientTap]  # all of this kind at the same place, in the order in which they run
    _kept_back: tuple[GradientMeter, list[_Call]] | None = None
    _has_meter = False  # of this step

    def listen(self, only_if: Callable[[], bool] | None = None) -> None:
        self.is_listening, self._is_taken = True, False
        # A pass goes on until its backward, and may have several batches with a `take` for each.
        goes_on = self._has_meter and self.meter.awaits_backward
        meter = self.meter if goes_on else GradientMeter(self._host.ranks.device)
        self.meter, calls = self._kept_back or (meter, [])
        self._kept_back, self._has_meter = None, True
        self._eager_calls = {call.norms: call for call in calls if call.norms}
        self._compiled_calls = [call for call in calls if not call.norms]
        peers = [hook for hook in self.neighbours() if isinstance(hook, GradientTap)]
        for peer in peers:  # Those that came first did not see this one.
            peer._peers = peers

    def __call__(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any = None
    ) -> Any:
        if not self.is_listening or is_inside_transform():
            return None
        is_compiling = torch.compiler.is_compiling()
        if not is_compiling and self._is_taken and not is_in_backward():
            return None
        if not (is_compiling or self.reads_input):
            # An in-place activation would bypass the node of a view.
            tensors = self._tensors(self._value_in(args, kwargs, output))
            for view in filter(Tensor._is_view, tensors):
                output = with_replaced(output, view, view.clone())
        self.keep(self._value_in(args, kwargs, output))
        if is_compiling:
            # A sensor must come after every tap's copy, or it takes that gradient for the task's.
            peers = [peer for peer in self._peers if peer.is_listening]
            for peer in peers if peers[-1] is self else ():
                args, kwargs, output = peer.with_sensor(args, kwargs, output)
        return (args, kwargs) if self.reads_input else output

    def keep(self, value: Any) -> None:
        self.meter.has_run = True
        if not (tensors := self._tensors(value)):
            return
        self.meter.has_graph = True
        if self.transform is None:
            parts = [self._averaged(tensors[0]).clone()]
            copy: Copy = parts[0], values.packing_of(value)
        else:
            parts = [tensor.clone() for tensor in tensors]
            for tensor, part in zip(tensors, parts, strict=True):
                value = with_replaced(value, tensor, part)
            copy = value, None
        if torch.compiler.is_compiling():
            self._compiled_calls.append(_Call(copy, parts[0]))
            return
        pairs = zip(tensors, parts, strict=True)
        norms = tuple(self.meter.measure(x, part, self.axes_of_space(x)) for x, part in pairs)
        if not self._is_taken:
            nodes = tuple(get_gradient_edge(tensor).node for tensor in tensors)
            # The very same tensors count once.
            self._eager_calls.setdefault(norms, _Call(copy, parts[0], norms, nodes))

    def take(self) -> list[Rows]:
        calls = [x for x in (*self._eager_calls.values(), *self._compiled_calls) if x.has_graph]
        calls = self._chosen(calls)
        # The step that finds the head copies its features only now. Gradients must add up in that
        # order in every step, or a resumed run would round differently from an unbroken one.
        for call in (call for call in calls if call.norms):
            run_before_earlier_nodes(call.first_part.grad_fn)
        kept = [call.copy for call in calls]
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
        self._kept_back, self._has_meter = None, False

    def with_sensor(self, args: Any, kwargs: dict[str, Any], output: Any) -> tuple[Any, Any, Any]:
        """In a compiled graph, the parts of a call with the meter's sensor on the features."""
        for tensor in self._tensors(self._value_in(args, kwargs, output)):
            sensed = self.meter.sense(tensor, self.axes_of_space(tensor))
            if self.reads_input:
                args, kwargs = with_replaced((args, kwargs), tensor, sensed)
            else:
                output = with_replaced(output, tensor, sensed)
        return args, kwargs, output

    def _chosen(self, calls: list[_Call]) -> list[_Call]:
        if (chooser := _CHOOSER.get()) is None:
            return calls
        nodes = [call.nodes or [get_gradient_edge(call.first_part).node] for call in calls]
        verdicts = list(zip(calls, chooser(nodes), strict=True))
        if refused := [call for call, is_chosen in verdicts if not is_chosen]:
            norms = (norm for call in refused for norm in call.norms)
            self._kept_back = self.meter.hand_over(norms), refused
        return [call for call, is_chosen in verdicts if is_chosen]

    def _tensors(self, value: Any) -> list[Tensor]:
        """Those of `value` that the features are made from, if they have gradients."""
        if self.transform is not None:
            tensors = [x for x in pytree.tree_leaves(value) if isinstance(x, Tensor) and x.ndim]
        else:
            tensors = [values.tensor_of(value)]
        return [tensor for tensor in tensors if tensor.requires_grad and torch.is_grad_enabled()]
