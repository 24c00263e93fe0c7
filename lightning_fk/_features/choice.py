"""Choose the head and the backbone, from what a step did."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_fk._features import layers
from lightning_fk._features.calls import Call, Sample
from lightning_fk._features.flow import Pick, union
from lightning_fk._features.host import Host
from lightning_fk._features.inputs import DirectCall, Form
from lightning_fk._features.lent_heads import LanguageModels, lent_heads, source_of_chunks
from lightning_fk._features.modules import WHOLE_MODEL, find_place, is_within, module_at
from lightning_fk._features.trace import Trace
from lightning_fk._features.values import Key
from lightning_fk._messages import listed
from lightning_fk._stats.decomposition import Location

# How timm and transformers models name their own head.
_HEAD_GETTERS = ("get_classifier", "get_output_embeddings")
_TEACHER = re.compile(r"teacher|target|momentum|(\b|_)ema(\b|_)")
_NAMED_AS_BACKBONE = re.compile(r"backbone|encoder")
_NARROWING = 3

Declared = dict[Any, list[nn.Module]]  # for each module of the model, the heads that it names


class Stage(IntEnum):
    """A kind of step. The higher it is, the more it tells of a model."""

    REHEARSAL = 1  # a sanity check, which is not reported
    PROBE = 2
    EVALUATION = 3
    UNCONFIRMED = 4  # a training step that was not seen to reach its loss
    EARLIER_TRAINING = 5
    TRAINING = 6


class Choice(NamedTuple):
    location: Location
    reason: str
    source: str | None = None  # the layer whose output is the input of a head that does not run
    token: Pick | None = None  # the only one in each sequence at which a head's output is used


class Plan(NamedTuple):
    """What to watch beyond the modules that the user named."""

    chosen: tuple[Choice, ...]
    rivals: tuple[str, ...]  # other modules that could be the head
    stage: Stage
    is_conclusive: bool  # whether the step had one end, and used every layer that trains
    has_idle_layers: bool  # whether a layer that trains did not run at all
    form: Form  # of the step's batch
    direct_call: DirectCall | None  # by which the step gave that batch to the model, if it did
    keeps_order: bool = False  # whether training showed all watched rows in the batch's order


def choose(trace: Trace, host: Host, head: str | bool, backbone: bool, stage: Stage) -> Plan | None:
    """`head` is True to find it, False for none, or a name. None if no weighted layer was used."""
    model, outcome = host.model, trace.outcome()
    if not (used := trace.calls_in(outcome.live or outcome.behind)):
        return None
    # A model's `get_classifier` may turn out to build a layer, and so draw random numbers.
    with torch.random.fork_rng([]):
        declared = {module: _declared_heads(module) for module in model.modules()}
    language_models = {x: heads[-1] for x, heads in declared.items() if heads and _has_words(x)}
    last_calls = {call.module or call: call for call in _ends(trace, model, used, language_models)}
    ends = _ranked(trace, list(last_calls.values()), declared)
    chosen, rivals = [], []
    has_loss = bool(outcome.live) and stage is Stage.TRAINING
    place = find_place(model, head) if isinstance(head, str) else None
    heads = [call for call in trace.calls if call.module is place.module] if place else ends[:1]
    if head is True:
        main = _main_choice(trace, ends[0], declared, has_loss=has_loss)
        if main and _is_head(trace, ends[0], declared):
            main = _as_it_is_used(trace, main, ends[0], language_models)
        elif lent := next(lent_heads(trace, model, ends[:1], language_models), None):
            main = Choice(Location(lent.path, True), "its weights are applied last", *lent[1:])
        rivals = [call.path for call in ends[1:] if main and _is_head(trace, call, declared)]
        more = f"; others: {listed(rivals, 4)}" if rivals else ""
        chosen += [main._replace(reason=main.reason + more)] if main else []
    elif place and isinstance(head, str):
        named = Choice(Location(head, True), "")
        if heads and not (place.method or isinstance(place.module, nn.Embedding)):
            chosen.append(_as_it_is_used(trace, named, heads[-1], language_models))
        else:
            found = lent_heads(trace, model, used, language_models)
            found = (x for x in found if module_at(model, x.path) is place.module)
            chosen += [named._replace(source=x.source, token=x.token) for x in found][-1:]
    if backbone and heads and (place or not _is_inner(trace, heads[-1], declared)):
        layer = _backbone(trace, model, heads[-1])
        # A hook within a checkpointed region would break a compiled graph.
        checkpointed = {call.path for call in trace.calls if call.is_checkpointed}
        is_inside = layer and layer.location.name.partition("[")[0] in checkpointed
        if layer and not (is_inside and host.is_compiled):
            chosen.append(layer)
    unused = filter(layers.has_matrix, trace.layers - {call.module for call in used})
    is_conclusive = len(ends) == 1 and not any(map(layers.trains, unused))
    about_step = not trace.has_run_all_layers, trace.form, trace.direct_call
    return Plan(tuple(chosen), tuple(rivals), stage, is_conclusive, *about_step)


def _ends(
    trace: Trace, model: nn.Module, used: list[Call], language_models: LanguageModels
) -> list[Call]:
    """The calls that no other follows, passing over a frozen network that only judges the output.

    Such a network, as in a perceptual loss, also runs on the targets, or has several layers.
    """
    learned = union(call.bit for call in trace.weighted if _trains(call))
    judges = {call.module for call in trace.weighted if not call.behind & learned}
    # Where adapters or a prompt train, what trains says nothing of where the model ends.
    has_language_model = any(x.module in language_models for x in trace.calls)
    if not (has_language_model or any(map(layers.has_adapter, model.modules()))):
        owners = [
            next((c for c in call.enclosing() if c.module is not model), call) for call in used
        ]
        sizes = Counter(owners)
        judges |= {
            call.module
            for call, owner in zip(used, owners, strict=True)
            if sizes[owner] > 1 and not _trains(owner)
        }
    own = [call for call in used if _trains(call) or call.module not in judges] or used
    followed = union(call.behind for call in own)
    return [call for call in own if not call.bit & followed]


def _ranked(trace: Trace, ends: list[Call], declared: Declared) -> list[Call]:
    """`ends` with the likeliest head first."""
    positions = {module: index for index, module in enumerate(declared)}
    declared_heads = {head for heads in declared.values() for head in heads}

    def likelihood(call: Call) -> tuple[int, ...]:
        behind = trace.calls_in(call.behind)
        # The graph cannot say which of two separate networks learns, so only there a name counts.
        is_apart = not any(call.behind & other.behind for other in ends if other is not call)
        return (
            bool(behind),
            not _is_inner(trace, call, declared),
            any(map(_trains, [call, *behind])),
            call.module in declared_heads,
            not (is_apart and _TEACHER.search(call.path)),
            _count_parameters(behind),
            positions[call.module] if call.module else -1,
        )

    return sorted(ends, key=likelihood, reverse=True)


def _main_choice(trace: Trace, end: Call, declared: Declared, *, has_loss: bool) -> Choice | None:
    if _is_head(trace, end, declared):
        outcome = "the loss" if has_loss else "the step's result"
        caveat = "" if end.behind else ", though its input is not learned"
        return Choice(Location(end.path, True), f"the last weighted layer before {outcome}{caveat}")
    if narrowing := _start_of_a_prediction(trace, end):
        return Choice(Location(narrowing.path, True), "it makes the map that later layers refine")
    if end.module is None and end.input is not None:
        last, width = end.input.flow.last, end.input.shape[-1:]
        for call in reversed(trace.calls):
            for key, sample in call.outputs.items():
                feeds = sample.flow.last and not sample.flow.last & ~last
                if feeds and len(sample.shape) > 1 and sample.shape[-1:] == width:
                    return _output(call, key, "", "it feeds the last weights, which are no module")
    for call in end.enclosing():
        for key, sample in call.outputs.items():
            if sample.flow.last & end.bit and len(sample.shape) > 1:
                return _output(call, key, "", "there is no head, and the model returns this")
    return None


def _as_it_is_used(
    trace: Trace, head: Choice, call: Call, language_models: LanguageModels
) -> Choice:
    """`head`, with the token that is picked from its `call`, or the source of all its chunks."""
    chunks = [x.input for x in trace.calls if x.module is call.module and x.input]
    if len(chunks) == 1 and len(chunks[0].shape) == 3:
        return head._replace(token=trace.picked_token(call.bit, trace.outcome()))
    scores_words = call.module in language_models.values()
    return head._replace(source=source_of_chunks(trace, chunks, may_skip_tokens=scores_words))


def _start_of_a_prediction(trace: Trace, end: Call) -> Call | None:
    """The convolution that narrows the features to the map of `end`, if that is a prediction.

    A prediction for each position has the size of the model's input. A backbone's map is smaller.
    """
    if not isinstance(end.module, layers.CONVOLUTIONS) or not end.outputs:
        return None
    shape = next(iter(end.outputs.values())).shape
    is_returned = any(x.shape == shape for x in end.enclosing()[0].outputs.values())
    has_size_of_input = any(shape[2:] == data[2:] for data in trace.data_shapes)
    if not (len(shape) > 3 and is_returned and has_size_of_input):
        return None
    for call in reversed(trace.calls_in(end.behind | end.bit)):
        if call.input and call.input.shape[1:2] != shape[1:2]:
            is_convolution = isinstance(call.module, layers.CONVOLUTIONS)
            return call if is_convolution and call.input.shape[1] > shape[1] else None
    return None


def _is_head(trace: Trace, call: Call, declared: Declared) -> bool:
    return call.module is not None and not _is_inner(trace, call, declared)


def _is_inner(trace: Trace, call: Call, declared: Declared) -> bool:
    """Whether `call` only makes features, even if no weighted layer follows it."""
    module = call.module
    if isinstance(module, layers.FUSED + layers.RECURRENT) or not (
        call.input and call.input.is_real
    ):
        return True
    if module is None or not call.outputs:
        return False
    outers = call.enclosing()[:-1]
    if any(isinstance(head, nn.Identity) for c in outers for head in declared[c.module]):
        return True
    return _is_a_branch(trace, call) or _makes_a_backbones_map(trace, call)


def _is_a_branch(trace: Trace, call: Call) -> bool:
    """Whether the result of `call` is added to a residual stream, which a module then returns."""
    axis = 1 if isinstance(call.module, layers.CONVOLUTIONS) else -1

    def width(sample: Sample | None) -> int | None:
        return sample.shape[axis] if sample and len(sample.shape) > 1 else None

    own = width(next(iter(call.outputs.values())))
    for outer, sample in _returned(call):
        earlier = trace.calls_in(sample.flow.last & call.behind)
        stream = [c for c in earlier if own in map(width, c.outputs.values())]
        # One earlier term alone may be a first guess at the output, which this call refines.
        if width(sample) == own and len(stream) > (width(outer.input) != own):
            return True
    return False


def _makes_a_backbones_map(trace: Trace, call: Call) -> bool:
    """Whether `call` is a convolution whose result is normalised, or unless 1×1, pooled."""
    if not isinstance(call.module, layers.CONVOLUTIONS):
        return False
    norms = (other.input for other in trace.calls if isinstance(other.module, layers.MAP_NORMS))
    if any(sample and sample.flow.last & call.bit for sample in norms):
        return True
    own = next(iter(call.outputs.values())).shape
    shapes = (sample.shape for _, sample in _returned(call))
    # A map of one channel is a prediction, whatever shape it is returned in.
    is_pooled = any(x[1] >= own[1] > 1 and x[2:].numel() == 1 < own[2:].numel() for x in shapes)
    return is_pooled and not layers.is_pointwise_convolution(call.module)


def _returned(call: Call) -> Iterator[tuple[Call, Sample]]:
    """The enclosing calls' outputs that no later weights have touched."""
    for outer in call.enclosing()[:-1]:
        for sample in outer.outputs.values():
            if sample.flow.last & call.bit and len(sample.shape) > 1:
                yield outer, sample


def _backbone(trace: Trace, model: nn.Module, head: Call) -> Choice | None:
    """The child that has most of the weights behind `head`, if other weights come between them."""
    behind = trace.calls_in(head.behind)
    parent, prefix = model, ""
    while True:
        children = {prefix + name: child for name, child in parent.named_children()}
        holder = next((path for path in children if is_within(head.path, path)), None)
        sizes = {
            path: _count_parameters(call for call in behind if is_within(call.path, path))
            for path in children
            if path != holder and not path.endswith("prompt_encoder")  # peft's sees no data.
        }
        path = max(sizes, key=sizes.__getitem__, default="")
        # A masked autoencoder's decoder can be the larger.
        if named := [name for name in sizes if sizes[name] and name.endswith("backbone")]:
            return _features_of(trace, max(named, key=sizes.__getitem__), head)
        # A projector can be far larger than its backbone, and so can a model than its stem.
        is_large = 10 * sizes.get(path, 0) > _count_parameters(behind)
        has_most = 2 * sizes.get(path, 0) > sum(sizes.values())
        is_one_of_a_row = isinstance(parent, nn.ModuleList)
        if has_most and not is_one_of_a_row and (is_large or _NAMED_AS_BACKBONE.search(path)):
            return _features_of(trace, path, head)
        if holder is None:
            return None
        parent, prefix = children[holder], f"{holder}."


def _features_of(trace: Trace, path: str, head: Call) -> Choice | None:
    """The output of the module `path` that has most of the network behind it.

    If only a method of that module was called, such as `encode`, its last part stands in for it.
    """
    own = [call for call in trace.calls if call.path == path]
    own = [
        x for x in own if not x.is_layer or isinstance(x.module, layers.FUSED + layers.RECURRENT)
    ]
    if not any(call.path == path for call in trace.calls):
        own = [call for call in reversed(trace.calls) if is_within(call.path, path)]
    found = [
        (sample.flow.behind.bit_count(), call, key, sample.flow.last)
        for call in own
        for key, sample in call.outputs.items()
        if sample.flow.last and not sample.flow.behind & ~head.behind and len(sample.shape) > 1
    ]
    if not found or head.input is None:
        return None
    _, call, key, last = max(found, key=lambda candidate: candidate[0])
    if last & head.input.flow.last:
        return None
    if _is_an_action(trace, call.outputs[key]) and not _NAMED_AS_BACKBONE.search(path):
        return None
    return _output(call, key, path, "the backbone")


def _is_an_action(trace: Trace, output: Sample) -> bool:
    """Whether a Linear narrows its features to `output`, and the next layer gets more than that.

    So it is with an actor, whose critic also gets the state.
    """
    last, width = output.flow.last, output.shape[-1]
    makers = [x.input for x in trace.calls_in(last) if isinstance(x.module, nn.Linear)]
    takers = [x.input for x in trace.weighted if x.input and x.input.flow.last & last]
    is_narrow = any(x and x.shape[-1] >= _NARROWING * width for x in makers)
    return len(output.shape) == 2 and is_narrow and all(x.shape[-1] > width for x in takers)


def _output(call: Call, key: Key, label: str, reason: str) -> Choice:
    name, label = call.name_of(key), label.removeprefix(WHOLE_MODEL)
    return Choice(Location(name, False, None if label == name else label), reason)


def _count_parameters(calls: Iterable[Call]) -> int:
    return sum(map(layers.count_parameters, {call.module for call in calls if call.module}))


def _trains(call: Call) -> bool:
    return call.module is None or layers.trains(call.module)


def _has_words(module: nn.Module) -> bool:
    return hasattr(module, "get_output_embeddings")


def _declared_heads(module: nn.Module) -> list[nn.Module]:
    heads: list[object] = []
    for getter in _HEAD_GETTERS:
        # A backbone may inherit the method and have no head to return.
        with suppress(AttributeError, NotImplementedError, TypeError):
            head = getattr(module, getter)()
            # A distilled model returns its own head, and then the one that mimics a teacher.
            heads.extend(head[:1] if isinstance(head, tuple) else [head])
    return [head for head in heads if isinstance(head, nn.Module)]
