"""Watch one step as it runs, and note what each module was given and what it returned."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.weak import WeakIdKeyDictionary

from lightning_fk._capture import features
from lightning_fk._capture.compilation import UNCOMPILED, keep_backward_uncompiled
from lightning_fk._capture.flow import Flow, FlowTracer, tensors_in, union, unobtrusively
from lightning_fk._capture.layers import FUSED, RECURRENT, is_single_layer
from lightning_fk._capture.methods import Surround, is_called_by_torch, is_called_from, own_methods
from lightning_fk._capture.modules import WHOLE_MODEL, Place, is_within
from lightning_fk._capture.order import Order
from lightning_fk._capture.recipe import Recorder
from lightning_fk._capture.samples import Sample, SampleStore
from lightning_fk._stats.decomposition import Location

# The methods of modules this far from the model are seen, and their outputs always kept.
_SHALLOW = 2


@dataclass(eq=False)
class Call:
    """One call of a module, or with no module, a product with weights that no layer made."""

    path: str
    module: nn.Module | None
    method: str  # "" if the module itself was called
    outer: Call | None
    batch: int  # which of the step's batches it belongs to
    counts: bool  # whether its rows do
    input: Sample | None = None
    outputs: dict[features.Key, Sample] = field(default_factory=dict)
    is_layer: bool = False
    is_weighted: bool = False
    is_checkpointed: bool = False
    bit: int = 0
    behind: int = 0  # the weighted calls before its inputs

    @property
    def name(self) -> str:
        """As `head=` and `layers=` take it."""
        is_plain = not self.method or (self.path, self.method) == (WHOLE_MODEL, "forward")
        return self.path if is_plain else f"{self.path}.{self.method}"

    def enclosing(self) -> list[Call]:
        """From the outermost call down to this one."""
        return [*(self.outer.enclosing() if self.outer else []), self]


class Survey:
    """From its making until `stop`, compiled code runs uncompiled, and nothing else changes.

    `samples` keeps the rows that pass, for the modules that will be chosen.
    """

    def __init__(self, model: nn.Module, samples: SampleStore) -> None:
        self.calls: list[Call] = []  # in the order in which they ended
        self.weighted: list[Call] = []  # the call of bit i is at i
        self.spent = 0  # the calls whose graph a backward pass has freed
        self.is_listening = self.counts = True
        self.only_if: Callable[[], bool] | None = None
        self.batch = 0
        self.recorder: Recorder | None = None
        self._samples, self._tracer = samples, FlowTracer(model, self)
        self._running: Call | None = None
        self._losses: list[Flow] = []
        self._scalars: list[Flow] = []
        # The results of each call outside the model's modules, until one of them is used.
        self._unused: dict[object, list[Flow]] = {}
        self._made_by = WeakIdKeyDictionary()
        self._paths: dict[nn.Module, str] = {}
        for path, module in _traced(model, WHOLE_MODEL):
            self._paths.setdefault(module, path)
        self.layers = {module for module in self._paths if is_single_layer(module)}
        self.layers -= set() if isinstance(model, nn.Linear) else {model}
        self._surrounds = [
            Surround(module, method, self)
            for module, path in self._paths.items()
            for method in ["forward", *(own_methods(module) if self._has_methods(path) else [])]
        ]
        self._compile_again = UNCOMPILED.held_by(self)
        self._tracer.start()

    @property
    def is_active(self) -> bool:
        return self.is_listening and (self.only_if is None or self.only_if())

    def stop(self, loss: Tensor | None = None) -> None:
        if not self._surrounds:
            return
        self._tracer.stop()
        self._compile_again()
        while self._surrounds:
            self._surrounds.pop().remove()
        self._losses += [] if loss is None else [self._tracer.flow_of(loss)]

    def outcome(self) -> Flow:
        """The flow of the loss, or as there is none, of the step's scalars, or of its results."""
        unused = [flow for flows in self._unused.values() for flow in flows]
        scalars, logged = self._scalars, self._modules_behind(self._scalars)
        if not any(flow.live for flow in scalars):  # They may be mere statistics of inner features.
            scalars = scalars + [flow for flow in unused if logged <= self._modules_behind([flow])]
        for flows in (self._losses, scalars, unused):
            if behind := union(flow.behind for flow in flows):
                return Flow(behind, live=union(flow.live for flow in flows))
        return Flow()

    def values_at(self, location: Location, place: Place, batch: int, *, live: bool) -> list[Any]:
        """What a tap would have kept of each call on `batch`, or None for one that is gone.

        `live` leaves out the calls whose graph has been freed.
        """
        return [
            sample.value()
            for call, sample in self._samples_at(location, place)
            if call.counts and call.batch == batch
            if not (live and self.spent & (call.bit or sample.flow.last))
        ]

    def order_at(self, location: Location, place: Place, transform: object) -> Order | None:
        """That of the rows in the first call. The parts of a fused layer have the layer's."""
        samples = [sample for _, sample in self._samples_at(location, place)]
        fused = (call for call in self.calls if isinstance(call.module, FUSED))
        samples += [c.input for c in fused if c.input and is_within(place.path, c.path)]
        if not samples:
            return None
        flow = samples[0].flow
        order = flow.order if transform is None else Order(flow.order.shuffles)
        embedded = [c.input for c in self.weighted if c.input and c.input.flow.has_ids]
        shapes = () if flow.has_ids else tuple(x.shape for x in embedded if not x.is_real)
        return order._replace(other_tokens=shapes)

    def around(self, method: Surround, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module, outer = method.module, self._running
        is_seen = self.is_active and not features.is_in_backward()
        if not is_seen or (outer is not None and outer.module is module):
            with self._tracer.suspended() if isinstance(module, FUSED) else nullcontext():
                return method.method(*args, **kwargs)
        name = "" if method.name == "forward" and is_called_by_torch() else method.name
        counts = self.counts and not features.is_inside_transform()
        call = Call(self._paths[module], module, name, outer, self.batch, counts)
        call.is_layer = module in self.layers
        call.is_checkpointed = not call.is_layer and is_called_from("torch.utils.checkpoint")
        call.is_weighted = call.is_layer and isinstance(module, (nn.Linear, *FUSED, *RECURRENT))
        inputs, before = tensors_in((args, kwargs)), Flow()
        with unobtrusively():
            before = self._before(call, features.first_input(args, kwargs), inputs)
        self._running, earlier_calls = call, len(self.calls)
        try:
            with self._tracer.suspended() if isinstance(module, FUSED) else nullcontext():
                output = method.method(*args, **kwargs)
        finally:
            self._running = outer
        with unobtrusively():
            self._after(call, before, inputs, output, (*args, *kwargs.values()))
            if self.recorder is not None and outer is None:
                self.recorder.note(name, call.path, args, kwargs, output)
                self.recorder.note_modules(inner.path for inner in self.calls[earlier_calls:])
        return output

    def on_function(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        if self.recorder is not None and self._running is None:
            self.recorder.note(function, None, args, kwargs, result)

    def on_product(self, operand: Tensor | None, flow: Flow) -> Flow:
        running = self._running
        if running is not None and running.is_layer:
            running.is_weighted = True
        elif operand is not None:
            call = Call("", None, "", running, self.batch, counts=False, behind=flow.behind)
            call.input = Sample(self._tracer.flow_of(operand), operand.shape)
            return flow.after(self._new_bit(call))
        return flow

    def on_results(self, inputs: list[Tensor], results: list[Tensor]) -> None:
        if self._running is not None:
            return
        flows = [self._tracer.flow_of(result) for result in results]
        for tensor in inputs:
            self._unused.pop(self._made_by.get(tensor), None)
        self._scalars += [f for f, x in zip(flows, results, strict=True) if not x.ndim]
        maker = object()
        self._unused[maker] = flows
        for result in results:
            self._made_by[result] = maker

    def on_backward(self, losses: list[Tensor], *, is_step: bool, frees_graph: bool) -> None:
        flow = self._tracer.joint_flow(losses)
        self._losses += [flow] if is_step else []
        self.spent |= flow.live if frees_graph else 0

    def _modules_behind(self, flows: list[Flow]) -> set[nn.Module | None]:
        behind = union(flow.behind for flow in flows)
        return {call.module for call in self.weighted if call.bit & behind}

    def _samples_at(self, location: Location, place: Place) -> Iterator[tuple[Call, Sample]]:
        for call in self.calls:
            is_its_method = call.method == place.method or (
                not call.method and place.method == "forward"
            )
            if call.module is place.module and is_its_method:
                outputs = (s for key, s in call.outputs.items() if place.key in ("", str(key)))
                if sample := call.input if location.reads_input else next(outputs, None):
                    yield call, sample

    def _before(self, call: Call, value: Any, inputs: list[Tensor]) -> Flow:
        before = self._tracer.joint_flow(inputs)
        call.behind = before.behind
        if isinstance(value, Tensor | PackedSequence):
            call.input = self._sample(value)
            before = before._replace(order=call.input.flow.order)
        return before

    def _after(
        self, call: Call, before: Flow, inputs: list[Tensor], output: Any, given: tuple[Any, ...]
    ) -> None:
        tracer, results = self._tracer, tensors_in(output)
        made = [result for result in results if not any(result is x for x in inputs)]
        if call.is_weighted and made:
            self._new_bit(call)
        for result in made:
            # Fused and custom kernels hide how they came by their results.
            flow = tracer.flow_of(result) if tracer.knows(result) else before
            tracer.set_flow(result, flow.after(call.bit) if call.bit else flow)
        if call.bit and call.input and call.counts:
            self._samples.keep(call.input, features.first_input(given, {}), call.bit)
        is_shallow = call.path.count(".") < _SHALLOW
        for key, value in features.candidates_in(output, given).items():
            sample = call.outputs[key] = self._sample(value)
            is_wanted = (
                call.outer is None or not call.bit or isinstance(call.module, FUSED + RECURRENT)
            )
            if call.counts and is_wanted and sample.flow.behind:
                is_lasting = is_shallow and not call.is_layer
                self._samples.keep(sample, value, 0 if is_lasting else sample.flow.last)
        self.calls.append(call)
        if call.outer is None and results:
            self.on_results(inputs, results)
            for result in filter(lambda tensor: tensor.grad_fn is not None, made):
                keep_backward_uncompiled(result)

    def _sample(self, value: Any) -> Sample:
        tensor = features.tensor_of(value)
        flow = self._tracer.flow_of(tensor)
        if (index := getattr(value, "unsorted_indices", None)) is not None:
            flow = flow._replace(order=flow.order.shuffled(index))  # as unpacking will
        shape = features.dense(tensor).shape if tensor.is_nested else tensor.shape
        return Sample(flow, shape, tensor.is_floating_point())

    def _new_bit(self, call: Call) -> int:
        call.bit = 1 << len(self.weighted)
        self.weighted.append(call)
        self._samples.followed |= call.behind
        return call.bit

    def _has_methods(self, path: str) -> bool:
        return path != WHOLE_MODEL and path.count(".") < _SHALLOW


def _traced(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """The modules whose calls can be seen, less the parts of a single layer."""
    # A replica would call the original's method, and a Metric is no part of the network.
    if isinstance(module, torch.jit.ScriptModule | nn.DataParallel) or hasattr(module, "_defaults"):
        return
    yield path, module
    if path == WHOLE_MODEL or not is_single_layer(module):
        for name, child in module.named_children():
            yield from _traced(child, name if path == WHOLE_MODEL else f"{path}.{name}")
