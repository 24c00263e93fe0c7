"""Watch one step through forward hooks, and note how the modules that it calls are joined.

The joins are read from autograd's graph. A tensor with no graph is known by its storage, and
otherwise is taken to come from the latest results that nothing has used yet.
"""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.rnn import PackedSequence
from torch.utils.weak import WeakIdKeyDictionary

from lightning_fk import _torch
from lightning_fk._features import layers, values
from lightning_fk._features.calls import Call, Sample, SampleStore, bytes_of
from lightning_fk._features.flow import (
    Flow,
    GraphReader,
    Origin,
    Pick,
    Product,
    joined,
    origin_of,
    union,
)
from lightning_fk._features.hooks import Hook
from lightning_fk._features.inputs import DirectCall, StepInputs, form_of
from lightning_fk._features.modules import WHOLE_MODEL, Place, is_within
from lightning_fk._features.order import Order, order_of_input
from lightning_fk._features.references import Referee, are_own

_SHALLOW = 2  # The outputs of modules this far from the model may be those of a backbone.
_MOST_UNUSED = 32
_MOST_COMPARED_INPUTS = 4  # Each comparison with the batch makes a GPU's host wait.
_MOST_BYTES_OF_LOGITS = 4 * 2**20

ModuleCall = tuple[nn.Module, tuple[Any, ...], dict[str, Any]]


@dataclass(eq=False)
class _Frame:
    """A call that is running, or with no call, the step itself."""

    call: Call | None = None
    first_node: int = 0
    given: list[Sample] = field(default_factory=list)
    unused: list[Sample] = field(default_factory=list)  # results of the calls within it
    has_product: bool = False


class Trace(Hook):
    """The calls of `model` between `start` and `stop`. It changes nothing, and never raises.

    `samples` keeps what may turn out to be features. With None, no tensor is kept.
    """

    def __init__(self, model: nn.Module, batch: Any, samples: SampleStore | None) -> None:
        super().__init__()
        self.calls: list[Call] = []  # in the order in which they ended
        self.weighted: list[Call] = []  # the call of bit i is at i
        self.first_call: ModuleCall | None = None
        self.direct_call: DirectCall | None = None  # the first call, if it is one
        self.form = form_of(batch)
        self.met_compiled_code = self.has_moved_data = False
        self._model, self._samples, self._inputs = model, samples, StepInputs(batch)
        self._counts, self._batch_number = False, 0
        self._only_if: Callable[[], bool] | None = None
        self._thread, self._referee = threading.get_ident(), Referee(model)
        self._frames = [_Frame()]
        self._graph = GraphReader(self._on_product)
        self._storages = WeakIdKeyDictionary()
        self.data_shapes: set[torch.Size] = set()  # of the floats before the first weighted call
        self._compared_inputs = 0
        self._losses: list[Flow] = []
        self._scalars: list[Flow] = []
        self._result_flows: list[Flow] = []
        self._reached: list[tuple[Flow, bool]] = []  # by a backward pass, and if it kept the graph
        self._paths: dict[nn.Module, str] = {}
        for path, module in _traced(model, WHOLE_MODEL):
            self._paths.setdefault(module, path)
        self.layers = {module for module in self._paths if layers.is_single_layer(module)}
        self.layers -= set() if isinstance(model, nn.Linear) else {model}
        self._multiplying = set(filter(layers.multiplies_by_weights, self.layers))
        self._training_layers = set(filter(layers.trains, self._multiplying))

    def start(self, *, is_users_step: bool, but: Iterable[nn.Module | None] = ()) -> None:
        """Put hooks on all modules `but` those given."""
        self.detach()
        self.is_listening, self._frames = True, self._frames[:1]
        for module in self._paths.keys() - set(but):
            # A hook would turn off the fused kernel of this layer, which rounds differently.
            is_fused = isinstance(module, nn.TransformerEncoderLayer) and not module.training
            if not (is_users_step and is_fused):
                self.attach(module, before=True)
                self.attach(module)

    def count(self, counts: bool, only_if: Callable[[], bool] | None) -> None:
        """Say whether rows count from now on. Calls are seen only while `only_if()` holds."""
        self._counts, self._only_if = counts, only_if

    def next_batch(self) -> None:
        self._batch_number += 1

    def stop(self) -> None:
        self.is_listening = False
        self.detach()

    def let_go(self) -> None:
        """Stop, and hold no tensor any longer."""
        self.stop()
        self.first_call, self._inputs = None, StepInputs(None)
        if self._samples is not None:
            self._samples.clear()

    @property
    def is_between_calls(self) -> bool:
        return len(self._frames) == 1

    @property
    def has_graph(self) -> bool:
        return any(sample.flow.live for call in self.calls for sample in call.results)

    @property
    def activated(self) -> int:
        """The weighted calls that the graph shows to feed an activation such as ReLU."""
        return self._graph.activated

    @property
    def knows_loss(self) -> bool:
        return bool(self._losses)

    @property
    def has_reached_loss(self) -> bool:
        return bool(self._losses or self._reached)

    @property
    def has_run_all_layers(self) -> bool:
        """Whether each layer with a matrix that trains has been called."""
        return self._training_layers <= {call.module for call in self.weighted}

    def note_loss(self, loss: Tensor) -> None:
        self._losses += self._flows_of([loss])

    def note_scalars(self, tensors: Iterable[Tensor]) -> None:
        """Note results that may be the loss."""
        self._scalars += self._flows_of(tensors)

    def note_results(self, tensors: Iterable[Tensor]) -> None:
        """Note what a step returned, which may have left the modules by a product of its own."""
        self._result_flows += self._flows_of(tensors)

    def note_held_scalars(self) -> None:
        """In a loop that does not say what its loss is, note each scalar that it still holds."""
        scalars = []
        with _torch.hidden_from_all_modes():
            for held in (part for part in gc.get_objects() if issubclass(type(part), Tensor)):
                with suppress(RuntimeError):  # Another library's tensor may have no data at all.
                    scalars += [held] if held.grad_fn is not None and held.numel() == 1 else []
            self.note_scalars(scalars)

    def stand_in(self, output: Any, traced_output: Any) -> None:
        """Give the tensors of a call that was not traced the flows of the same call that was."""
        pairs = zip(values.tensors_in(output), values.tensors_in(traced_output), strict=False)
        with _torch.hidden_from_all_modes(), suppress(Exception):
            for tensor, traced in pairs:
                self._set_flow(tensor, flow := self._sample(traced).flow)
                self._await_backward(tensor, flow)

    def outcome(self) -> Flow:
        """The flow of the loss, or if that is unknown, of the step's scalars and its results."""
        if self._losses:
            return joined(self._losses)
        scalars = joined(self._scalars)
        if (reached := joined(flow for flow, _ in self._reached)).behind:
            # A backward pass is noticed at the outputs of modules, and a product may follow those.
            products = (call for call in self.calls_in(scalars.live) if call.module is None)
            bits = union(call.bit for call in products if not call.behind & ~reached.behind)
            whole = scalars.whole if scalars.behind else reached.whole
            return Flow(reached.behind | bits, live=reached.live | bits, whole=whole)
        # The scalars may be mere statistics of inner features.
        modules = self._modules_in(scalars.behind)
        unused = self._result_flows or self._unused_results(scalars.behind)
        return joined([scalars, *(x for x in unused if modules <= self._modules_in(x.behind))])

    def calls_in(self, bits: int) -> list[Call]:
        digits = reversed(f"{bits:b}")
        return [call for call, digit in zip(self.weighted, digits, strict=False) if digit == "1"]

    def picked_token(self, source: int, flow: Flow) -> Pick | None:
        """How `flow` takes one token of each sequence from the calls `source`, if it does."""
        picks = self._graph.picks.get(source, set())
        return next(iter(picks)) if len(picks) == 1 and not flow.whole & source else None

    def values_at(
        self, place: Place, reads_input: bool, batch: int, *, live: bool, is_training: bool
    ) -> list[Any]:
        """What a tap would have kept of each call on `batch`, or None for a value that is gone.

        `live` leaves out the calls whose graph has been freed.
        """
        freed = union(flow.live for flow, was_kept in self._reached if live and not was_kept)
        found = [(call, x) for call, x in self._samples_at(place, reads_input) if call.counts]
        own = are_own([call.standing for call, _ in found], is_training=is_training)
        return [
            sample.value()
            for call, sample in compress(found, own)
            if call.batch == batch and not freed & (call.bit or sample.flow.last)
        ]

    def order_at(self, place: Place, reads_input: bool) -> Order | None:
        """The order of the rows in the first own call. A part of a fused layer has the layer's."""
        calls = list(self._samples_at(place, reads_input))
        calls.sort(key=lambda pair: pair[0].standing, reverse=True)
        samples = [sample for _, sample in calls]
        fused = (call for call in self.calls if isinstance(call.module, layers.FUSED))
        samples += [call.input for call in fused if call.input and is_within(place.path, call.path)]
        if not samples:
            return None
        flow = samples[0].flow
        # A graph does not show what a frozen embedding has added to it.
        shown = (
            x for x in self.weighted if x.module and (layers.trains(x.module) or not flow.live)
        )
        tokens = [(x.bit, x.input.shape) for x in shown if x.input and not x.input.is_real]
        own = {shape for bit, shape in tokens if bit & flow.behind}
        own |= {shape[::-1] for shape in own} if flow.order.is_time_first else set()
        others = {shape for _, shape in tokens if len(shape) > 1 and flow.behind} - own
        is_shared = not reads_input and self._serves_several_layers([call for call, _ in calls])
        return flow.order._replace(other_tokens=tuple(others), is_shared=is_shared)

    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], *output: Any
    ) -> None:
        if not self.is_listening or not (self._only_if is None or self._only_if()):
            return
        # Under DDP, Lightning and Fabric run a whole step as a call of the model.
        if getattr(module.forward, "__name__", "") == "wrapped_forward":
            return
        if self.first_call is None:
            self.first_call = module, args, kwargs
        if torch.compiler.is_compiling():
            self.met_compiled_code = True
        elif threading.get_ident() == self._thread and not _torch.is_in_backward():
            with _torch.hidden_from_all_modes(), suppress(Exception):
                if output:
                    self._after(module, args, kwargs, *output)
                else:
                    self._before(module, args, kwargs)

    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        counts = self._counts and not _torch.is_inside_transform()
        call = Call(self._paths[module], module, self._frames[-1].call, self._batch_number, counts)
        if not self.calls and call.outer is None:
            with suppress(RuntimeError):  # Sparse and nested tensors cannot be compared.
                self.direct_call = self._inputs.direct_call(call.path, args, kwargs)
        call.is_layer = module in self.layers
        call.is_checkpointed = not call.is_layer and _torch.is_in_checkpoint()
        given = [self._sample(tensor) for tensor in values.tensors_in((args, kwargs))]
        call.behind = union(sample.flow.behind for sample in given)
        if isinstance(first := values.first_input(args, kwargs), Tensor | PackedSequence):
            call.input = self._sample(first)
            if call.is_layer and not call.input.flow.behind:
                self._compare_with_batch(call.input, first)
        self._frames.append(_Frame(call, _torch.next_node_number(), given))

    def _after(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        # A call that raised an error, which the model then caught, has left its frame behind.
        depth = max(i for i, x in enumerate(self._frames) if x.call and x.call.module is module)
        del self._frames[depth + 1 :]
        frame, outer = self._frames[depth], self._frames[depth - 1]
        call, inputs = frame.call, values.tensors_in((args, kwargs))
        assert call is not None
        results = values.tensors_in(output)
        try:
            if call.is_layer:
                made = [result for result in results if not any(result is x for x in inputs)]
                self._after_layer(frame, call, made, values.first_input(args, kwargs))
            call.results = [self._sample(result) for result in results]
            for key, value in values.candidates_in(output, (*args, *kwargs.values())).items():
                call.outputs[key] = self._sample(value)
                self._keep_output(call, call.outputs[key], value)
        finally:
            del self._frames[depth:]
        call.activated, call.standing = self.activated, self._referee.standing(output)
        self.calls.append(call)
        flow = joined(sample.flow for sample in call.results)
        not_behind = ~flow.behind
        unused = [x for x in outer.unused[-_MOST_UNUSED:] if x.flow.last & not_behind]
        outer.unused = unused + [sample for sample in call.results if sample.flow.behind]
        if _torch.is_in_custom_function() and flow.behind:
            self._graph.note_within_function(flow._replace(order=call.results[0].flow.order))
        if call.outer is None:
            self._scalars += [sample.flow for sample in call.results if not sample.shape]
            for result, sample in zip(results, call.results, strict=True) if call.counts else ():
                self._await_backward(result, sample.flow)

    def _after_layer(self, frame: _Frame, call: Call, made: list[Tensor], first: Any) -> None:
        """Give a weighted layer its bit. Only the graph shows if one with no matrix is weighted."""
        if call.module not in self._multiplying:
            self._flows_of(made)
        if not made or not (call.module in self._multiplying or frame.has_product):
            return
        flow = joined(sample.flow for sample in frame.given)
        flow = flow.after(self._new_bit(call), is_live=any(x.grad_fn is not None for x in made))
        self._graph.set_flow_since(frame.first_node, flow)
        source = self._sample(first.data) if isinstance(first, PackedSequence) else call.input
        source = source or Sample(Flow(), torch.Size())
        for result in made:
            after = source.flow.order.through(source.shape, values.shape_of(result))
            self._set_flow(result, flow._replace(order=after))
        if self._samples is not None and call.input and call.counts:
            self._samples.keep(call.input, first, call.bit)

    def _keep_output(self, call: Call, sample: Sample, value: Any) -> None:
        makes_features = not call.bit or isinstance(call.module, layers.FUSED + layers.RECURRENT)
        is_wanted = call.counts and sample.flow.behind and (call.outer is None or makes_features)
        if self._samples is None or not is_wanted:
            return
        # To hold a language model's logits through the backward pass would raise its peak.
        fed = self.weighted[sample.flow.last.bit_length() - 1]
        is_widened = isinstance(fed.module, nn.Linear) and fed.module.in_features < sample.shape[-1]
        if not (is_widened and bytes_of(sample, values.tensor_of(value)) > _MOST_BYTES_OF_LOGITS):
            is_lasting = call.outer is None or (
                call.path.count(".") < _SHALLOW and not call.is_layer
            )
            self._samples.keep(sample, value, sample.flow.last, is_lasting=is_lasting)

    def _on_product(self, product: Product) -> int:
        frame, (operand, shape, origin, weights) = self._frames[-1], product
        if frame.call is not None and frame.call.is_layer:
            frame.has_product = True
            return 0
        holders = (x for x in self.layers if (-1, id(x._parameters.get("weight"))) in weights)
        lenders = [layer for layer in holders if weights == _trained_weights(layer)]
        # A head and the embedding that it is tied to both hold the weight.
        lender = min(
            lenders, key=lambda x: (isinstance(x, nn.Embedding), self._paths[x]), default=None
        )
        call = Call("", None, frame.call, input=Sample(operand, shape, origin=origin))
        call.behind, call.lender = operand.behind, None if lender is None else self._paths[lender]
        return self._new_bit(call)

    def _new_bit(self, call: Call) -> int:
        call.bit = 1 << len(self.weighted)
        self.weighted.append(call)
        if self._samples is not None:
            self._samples.note_followed(call.behind)
        return call.bit

    def _await_backward(self, tensor: Tensor, flow: Flow) -> None:
        # An in-place change to a view would bypass the view's own node.
        if (node := (tensor if tensor._base is None else tensor._base).grad_fn) is not None:
            node.register_prehook(partial(_note_reached, self._reached, flow))

    def _compare_with_batch(self, sample: Sample, value: Any) -> None:
        if isinstance(value, Tensor) and self._compared_inputs < _MOST_COMPARED_INPUTS:
            self._compared_inputs += 1
            with suppress(RuntimeError, TypeError):  # Sparse and nested tensors have no such rows.
                sample.flow = sample.flow._replace(
                    order=order_of_input(value, self._inputs.tensors.values())
                )
            self.has_moved_data |= not sample.flow.order.is_plain

    def _flows_of(self, tensors: Iterable[Tensor]) -> list[Flow]:
        """The flows of those `tensors` that come from a weighted call by way of the graph."""
        flows = []
        with _torch.hidden_from_all_modes(), suppress(Exception):
            flows = [self._graph.flow_of(x) for x in tensors if x.grad_fn is not None]
        return [flow for flow in flows if flow.behind]

    def _sample(self, value: Any) -> Sample:
        tensor = values.tensor_of(value)
        shape, flow = values.shape_of(tensor), Flow()
        if tensor.grad_fn is not None:
            flow = self._graph.flow_of(tensor)
        if not flow.behind and not isinstance(tensor, nn.Parameter):
            flow = self._flow_without_graph(tensor, shape)
        self._set_flow(tensor, flow)
        if tensor.is_floating_point() and not self.weighted:
            self.data_shapes.add(shape)
        if (index := getattr(value, "unsorted_indices", None)) is not None:
            # Unpacking will put the sequences in this order.
            flow = flow._replace(order=flow.order.shuffled(index.cpu().numpy()))
        origin = None if tensor.grad_fn is None else origin_of(tensor.grad_fn, tensor.output_nr)
        return Sample(flow, shape, tensor.is_floating_point() or tensor.is_complex(), origin)

    def _set_flow(self, tensor: Tensor, flow: Flow) -> None:
        if tensor.grad_fn is not None:
            self._graph.set_flow(tensor, flow)
        self._storages[_torch.storage_of(tensor)] = flow, _torch.version_of(tensor)

    def _flow_without_graph(self, tensor: Tensor, shape: torch.Size) -> Flow:
        known, version = self._storages.get(_torch.storage_of(tensor), (None, None))
        if known is not None and version == _torch.version_of(tensor):
            flow: Flow = known._replace(live=0)
            return flow
        sources = self._likely_sources(shape) if tensor.is_floating_point() else []
        flow = joined([known or Flow(), *(sample.flow for sample in sources)])
        shuffles = min((sample.flow.order.shuffles for sample in sources), key=len, default=())
        return flow._replace(live=0, order=Order(shuffles))

    def _likely_sources(self, shape: torch.Size) -> list[Sample]:
        """The results that nothing has used yet, and the stream that they may be added to."""
        frame = next((x for x in reversed(self._frames) if x.unused or x.given), self._frames[0])
        # What is computed from a tensor with a graph has a graph too.
        unused = [x for x in frame.unused if not (x.flow.live and torch.is_grad_enabled())]
        is_alike = any(sample.shape == shape for sample in unused)
        if unused and shape in self.data_shapes and not is_alike:
            return []
        return unused + [x for x in frame.given if not unused or (is_alike and x.shape == shape)]

    def _unused_results(self, used: int) -> Iterator[Flow]:
        """The results of each outermost call, unless one of them has led to a later call."""
        seen = set()
        for call in reversed([call for call in self.calls if call.outer is None]):
            if call.module not in seen and not any(x.flow.last & used for x in call.results):
                seen.add(call.module)
                yield from (sample.flow for sample in call.results)
            used |= call.behind

    def _modules_in(self, bits: int) -> set[nn.Module | None]:
        return {call.module for call in self.calls_in(bits)}

    def _serves_several_layers(self, calls: list[Call]) -> bool:
        """Whether a module with no matrix is called again, at a later place in the model.

        In a recurrent loop it also follows itself, but each time it is fed by the same layer.
        """
        if not calls or calls[0].input is None or calls[0].module is None:
            return False
        if layers.has_matrix(calls[0].module):
            return False
        first, made = calls[0].input.flow, joined(x.flow for x in calls[0].results)
        later = [x.input.flow for x in calls[1:] if x.input and x.input.flow.behind & made.last]
        feeders = self._modules_in(first.last)
        return any(not self._modules_in(flow.last) & feeders for flow in later)

    def _samples_at(self, place: Place, reads_input: bool) -> Iterator[tuple[Call, Sample]]:
        for call in self.calls if place.method in ("", "forward") else ():
            if call.module is place.module:
                outputs = (x for key, x in call.outputs.items() if place.key in ("", str(key)))
                if sample := call.input if reads_input else next(outputs, None):
                    yield call, sample


def _trained_weights(layer: nn.Module) -> dict[Origin, int]:
    """As in a `Product` that uses all of them, and no others."""
    trained = (weight for weight in layer.parameters() if weight.requires_grad)
    return {(-1, id(weight)): weight.numel() for weight in trained if not is_lazy(weight)}


def _note_reached(reached: list[tuple[Flow, bool]], flow: Flow, gradients: object) -> None:
    reached.append((flow, _torch.backward_keeps_graph()))


def _traced(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """The modules whose calls can be seen, less the parts of a single layer."""
    # A replica would run the original's hooks, and a Metric is no part of the network.
    if isinstance(module, torch.jit.ScriptModule | nn.DataParallel) or hasattr(module, "_defaults"):
        return
    yield path, module
    if path == WHOLE_MODEL or not layers.is_single_layer(module):
        for name, child in module.named_children():
            yield from _traced(child, name if path == WHOLE_MODEL else f"{path}.{name}")
