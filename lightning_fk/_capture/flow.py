"""Follow which weighted calls each tensor of a step was computed from, with or without gradients.

A weighted call is one of a layer that multiplies by its weights. Each has a bit of its own, so a
set of them is an integer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass
from functools import reduce
from operator import or_
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils.weak import WeakIdKeyDictionary

from lightning_fk._capture.order import Order, order_after

_PRODUCTS = {
    *("linear", "bilinear", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "mv", "addmm"),
    *("baddbmm", "einsum", "tensordot", "cdist", "embedding", "embedding_bag"),
    *(f"{kind}{axes}d" for kind in ("conv", "conv_transpose") for axes in (1, 2, 3)),
}


class Flow(NamedTuple):
    """What a tensor was computed from."""

    behind: int = 0  # all weighted calls
    last: int = 0  # those with no other between them and the tensor
    live: int = 0  # those that its gradient would reach
    has_data: bool = False
    has_parameters: bool = False
    has_ids: bool = False  # integers such as tokens, or a mask
    has_gradient: bool = False
    order: Order = Order()

    @property
    def is_weight(self) -> bool:
        return self.has_parameters and not (self.has_data or self.behind)

    def after(self, bit: int) -> Flow:
        """Having passed through the weighted call `bit`."""
        return self._replace(behind=self.behind | bit, last=bit, live=self.live | bit)


class Listener(Protocol):
    @property
    def is_active(self) -> bool: ...

    def on_product(self, operand: Tensor | None, flow: Flow) -> Flow:
        """Weights were multiplied with `operand`. Returns the flow of the result."""

    def on_function(self, function: Any, args: Any, kwargs: Any, result: Any) -> None: ...

    def on_results(self, inputs: list[Tensor], results: list[Tensor]) -> None: ...

    def on_backward(self, losses: list[Tensor], *, is_step: bool, frees_graph: bool) -> None: ...


class FlowTracer(TorchFunctionMode):
    """Sees each torch function from `start` to `stop`, and changes none."""

    def __init__(self, model: nn.Module, listener: Listener) -> None:
        self._listener = listener
        self._flows = WeakIdKeyDictionary()
        for buffer in model.buffers():
            self._flows[buffer] = Flow()

    def start(self) -> None:
        torch._C._push_on_torch_function_stack(self)

    def stop(self) -> None:
        """Others may have started since, and still be running."""
        modes = _get_current_function_mode_stack()
        if self in modes:
            for _ in modes[modes.index(self) :]:
                torch._C._pop_torch_function_stack()
            for later in modes[modes.index(self) + 1 :]:
                torch._C._push_on_torch_function_stack(later)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        self.stop()
        try:
            yield
        finally:
            self.start()

    def flow_of(self, tensor: Tensor) -> Flow:
        if isinstance(tensor, nn.Parameter):
            return Flow(has_parameters=True)
        has_ids = tensor.ndim > 1 and not tensor.is_floating_point()
        flow: Flow = self._flows.get(_holder(tensor), Flow(has_data=True, has_ids=has_ids))
        if tensor.grad_fn is None:  # Also for a detached tensor that is to get a gradient.
            return flow._replace(live=0)
        # The result of an autograd.Function gets its gradient only after it was computed.
        return flow if flow.has_gradient else flow._replace(live=flow.behind)

    def joint_flow(self, tensors: Iterable[Tensor]) -> Flow:
        return _joined([self.flow_of(tensor) for tensor in tensors])

    def knows(self, tensor: Tensor) -> bool:
        return _holder(tensor) in self._flows

    def set_flow(self, tensor: Tensor, flow: Flow) -> None:
        if not isinstance(tensor, nn.Parameter):
            self._flows[_holder(tensor)] = flow._replace(has_gradient=tensor.requires_grad)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("backward", "grad") and args:
            with unobtrusively():
                frees = not (kwargs.get("retain_graph") or kwargs.get("create_graph"))
                losses = tensors_in(args[0])
                self._listener.on_backward(losses, is_step=name == "backward", frees_graph=frees)
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        results = tensors_in(args[0] if name == "__setitem__" else result)
        # A framework may scale the loss after the step.
        if results and (self._listener.is_active or _is_a_number(results[0])):
            with unobtrusively():
                self._listener.on_function(func, args, kwargs, result)
                self._follow(func, args, kwargs, results)
        return result

    def _follow(self, func: Any, args: Any, kwargs: dict[str, Any], results: list[Tensor]) -> None:
        name, inputs = getattr(func, "__name__", ""), tensors_in((args, kwargs))
        # These take only a shape or a type from some of their arguments.
        if name.endswith("_like") or name.startswith("new_"):
            inputs = []
        elif name.endswith("_as") or name == "to":
            inputs = inputs[:1]
        flows = [self.flow_of(tensor) for tensor in inputs]
        flow = _joined(flows)
        data = [(x, f) for x, f in zip(inputs, flows, strict=True) if f.has_data or f.behind]
        if name in _PRODUCTS and any(part.is_weight for part in flows):
            flow = self._listener.on_product(data[0][0] if data else None, flow)
        for result in results:
            order = Order(has_lost_places=True)
            with suppress(Exception):
                order = order_after(func, args, kwargs, [(x, f.order) for x, f in data], result)
            self.set_flow(result, flow._replace(order=order))
            if inputs and result is inputs[0] and (base := result._base) is not None:
                before = self.flow_of(base)  # A write to a view changes its base.
                self.set_flow(base, _joined([before, flow])._replace(order=before.order))
        self._listener.on_results(inputs, results)


@contextmanager
def unobtrusively() -> Iterator[None]:
    """For bookkeeping within a user's step: no tracer sees it, and no failure ends the step."""
    with torch._C.DisableTorchFunction(), suppress(Exception):
        yield


def tensors_in(value: Any) -> list[Tensor]:
    """Those in nested sequences, mappings, dataclasses and distributions."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif isinstance(value, torch.distributions.Distribution):
        value = list(vars(value).values())
    elif is_dataclass(value):
        value = [getattr(value, field.name, None) for field in fields(value)]
    if not isinstance(value, list | tuple):
        return []
    return [tensor for part in value for tensor in tensors_in(part)]


def union(sets: Iterable[int]) -> int:
    return reduce(or_, sets, 0)


def _holder(tensor: Tensor) -> Tensor:
    """What holds the values. A DTensor is wrapped and unwrapped where no function mode sees it."""
    local: Tensor = getattr(tensor, "_local_tensor", tensor)
    return getattr(local, "elem", local)  # That of an AsyncCollectiveTensor.


def _is_a_number(tensor: Tensor) -> bool:
    with torch._C.DisableTorchFunction():
        return not tensor.is_nested and tensor.numel() == 1


def _joined(flows: list[Flow]) -> Flow:
    parts: list[Any] = [union(part) for part in zip(*(flow[:6] for flow in flows), strict=True)]
    return Flow(*parts)
