"""Choose the head and the backbone, from what a step did."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import IntEnum
from typing import NamedTuple

from torch import nn

from lightning_fk._capture import layers
from lightning_fk._capture.features import Key
from lightning_fk._capture.flow import union
from lightning_fk._capture.modules import WHOLE_MODEL, find_place, is_within, listed
from lightning_fk._capture.samples import Sample
from lightning_fk._capture.survey import Call, Survey
from lightning_fk._stats.decomposition import Location

# How timm and transformers models name their own head.
_HEAD_GETTERS = ("get_classifier", "get_output_embeddings")
# Without gradients, nothing else tells a teacher from the student whose shape it has.
_TEACHER = re.compile(r"teacher|target|momentum|(\b|_)ema(\b|_)")
_SPARE_HEADS = 3
_NAMED_AS_BACKBONE = re.compile(r"backbone|encoder")


class Stage(IntEnum):
    """A kind of step. The higher it is, the more it tells of a model."""

    PROBE = 1
    EVALUATION = 2
    EARLIER_TRAINING = 3
    TRAINING = 4


class Choice(NamedTuple):
    location: Location
    reason: str


class Plan(NamedTuple):
    """What to watch beyond the modules that the user named."""

    chosen: tuple[Choice, ...]
    spares: tuple[Location, ...]  # what a step of a higher stage may lead to instead
    stage: Stage
    is_conclusive: bool  # whether the step had one end, and used every layer that trains


def choose(
    survey: Survey,
    model: nn.Module,
    head: str | bool,
    backbone: bool,
    stage: Stage,
    *,
    compiles: bool,
) -> Plan | None:
    """`head` is True to find it, False for none, or a name. None if no weighted layer was used."""
    outcome = survey.outcome()
    used = [call for call in survey.weighted if call.bit & (outcome.live or outcome.behind)]
    if not used:
        return None
    ends = sorted(_ends(survey, model, used), key=_Ranking(survey, model), reverse=True)
    chosen, others = [], []
    if head is True and (main := _main_choice(survey, ends[0], has_gradient=bool(outcome.live))):
        rivals = (
            call
            for call in ends[1:]
            if _is_head(survey, call) and call.module is not ends[0].module
        )
        others = list(dict.fromkeys(Location(call.name, True) for call in rivals))
        more = f"; others: {listed([at.name for at in others], 4)}" if others else ""
        chosen.append(main._replace(reason=main.reason + more))
    place = find_place(model, head) if isinstance(head, str) else None
    heads = [c for c in survey.calls if c.module is place.module] if place else ends[:1]
    if backbone and heads and (place or not _is_inner(survey, heads[-1])):
        found = _backbone(survey, model, heads[-1])
        # A hook within a checkpointed region would break the graph.
        checkpointed = {call.name for call in survey.calls if compiles and call.is_checkpointed}
        if found and found.location.name.partition("[")[0] not in checkpointed:
            chosen.append(found)
    latest = [Location(call.name, True) for call in used[-_SPARE_HEADS:] if _is_head(survey, call)]
    children = (c for c in survey.calls if backbone and "." not in c.path and c.outputs)
    outputs = [Location(call.name, False) for call in children if not call.is_layer]
    unused = filter(layers.has_matrix, survey.layers - {call.module for call in used})
    is_conclusive = len({call.module for call in ends}) == 1 and not any(map(layers.trains, unused))
    spares = tuple(dict.fromkeys([*others, *latest, *outputs]))
    return Plan(tuple(chosen), spares, stage, is_conclusive)


def _ends(survey: Survey, model: nn.Module, used: list[Call]) -> list[Call]:
    """The calls that no other follows, passing over a frozen network that only judges the output.

    Such a network, as in a perceptual loss, also runs on the targets, or has several layers.
    """
    learned = union(call.bit for call in survey.weighted if _trains(call))
    judges = {call.module for call in survey.weighted if not call.behind & learned}
    # Where adapters train, what trains says nothing of where the model ends.
    if not any(map(layers.has_adapter, model.modules())):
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


class _Ranking:
    """A key under which the likeliest head is the greatest."""

    def __init__(self, survey: Survey, model: nn.Module) -> None:
        self._survey = survey
        self._positions = {module: index for index, module in enumerate(model.modules())}
        self._declared = [head for owner in model.modules() for head in _declared_heads(owner)]

    def __call__(self, call: Call) -> tuple[int, ...]:
        behind = _calls_in(self._survey, call.behind)
        return (
            bool(behind),
            not _is_inner(self._survey, call),
            any(map(_trains, [call, *behind])),
            call.module in self._declared,
            not _TEACHER.search(call.path),
            _count_parameters(behind),
            self._positions[call.module] if call.module else -1,
        )


def _main_choice(survey: Survey, end: Call, *, has_gradient: bool) -> Choice | None:
    if _is_head(survey, end):
        outcome = "the loss" if has_gradient else "the step's result"
        caveat = "" if end.behind else ", though its input is not learned"
        return Choice(Location(end.name, True), f"the last weighted layer before {outcome}{caveat}")
    if end.module is None and end.input is not None:
        last, width = end.input.flow.last, end.input.shape[-1]
        for call in reversed(survey.calls):
            for key, sample in call.outputs.items():
                feeds = sample.flow.last and not sample.flow.last & ~last
                if feeds and sample.shape[-1] == width and len(sample.shape) > 1:
                    return _output(call, key, "", "it feeds the last weights, which are no module")
    for call in end.enclosing():
        for key, sample in call.outputs.items():
            if sample.flow.last & end.bit and len(sample.shape) > 1:
                return _output(call, key, "", "there is no head, and the model returns this")
    return None


def _is_head(survey: Survey, call: Call) -> bool:
    return call.module is not None and not _is_inner(survey, call)


def _is_inner(survey: Survey, call: Call) -> bool:
    """Whether `call` only makes features, even if no weighted layer follows it."""
    module = call.module
    if isinstance(module, layers.FUSED + layers.RECURRENT) or not (
        call.input and call.input.is_real
    ):
        return True
    if module is None or not call.outputs:
        return False
    outers = call.enclosing()[:-1]
    if any(isinstance(head, nn.Identity) for c in outers for head in _declared_heads(c.module)):
        return True
    return _is_a_branch(survey, call) or _makes_a_backbones_map(survey, call)


def _is_a_branch(survey: Survey, call: Call) -> bool:
    """Whether its result is added to a residual stream, which a module then returns."""
    axis = 1 if isinstance(call.module, layers.CONVOLUTIONS) else -1

    def width(sample: Sample | None) -> int | None:
        return sample.shape[axis] if sample and len(sample.shape) > 1 else None

    own = width(next(iter(call.outputs.values())))
    for outer, sample in _returned(call):
        earlier = _calls_in(survey, sample.flow.last & call.behind)
        stream = [c for c in earlier if own in map(width, c.outputs.values())]
        # One earlier term alone may be a first guess at the output, which this call refines.
        if width(sample) == own and len(stream) > (width(outer.input) != own):
            return True
    return False


def _makes_a_backbones_map(survey: Survey, call: Call) -> bool:
    """Whether it is a convolution whose result is normalised, or unless it is 1×1, pooled."""
    if not isinstance(call.module, layers.CONVOLUTIONS):
        return False
    norms = (other.input for other in survey.calls if isinstance(other.module, layers.MAP_NORMS))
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


def _backbone(survey: Survey, model: nn.Module, head: Call) -> Choice | None:
    """The child that has most of the weights behind `head`, if other weights come between them."""
    behind = _calls_in(survey, head.behind)
    parent, prefix = model, ""
    while True:
        children = {prefix + name: child for name, child in parent.named_children()}
        holder = next((path for path in children if is_within(head.path, path)), None)
        sizes = {
            path: _count_parameters(call for call in behind if is_within(call.path, path))
            for path in children
            if path != holder
        }
        path = max(sizes, key=sizes.__getitem__, default="")
        # A masked autoencoder's decoder can be the larger.
        if named := [name for name in sizes if sizes[name] and name.endswith("backbone")]:
            return _features_of(survey, max(named, key=sizes.__getitem__), head)
        # A projector can be far larger than its backbone, and so can a model than its stem.
        is_large = 10 * sizes.get(path, 0) > _count_parameters(behind)
        has_most = 2 * sizes.get(path, 0) > sum(sizes.values())
        is_one_of_a_row = isinstance(parent, nn.ModuleList)
        if has_most and not is_one_of_a_row and (is_large or _NAMED_AS_BACKBONE.search(path)):
            return _features_of(survey, path, head)
        if holder is None:
            return None
        parent, prefix = children[holder], f"{holder}."


def _features_of(survey: Survey, path: str, head: Call) -> Choice | None:
    """The output of the module `path` that has most of the network behind it."""
    found = [
        (sample.flow.behind.bit_count(), call, key, sample.flow.last)
        for call in survey.calls
        if call.path == path
        and (not call.is_layer or isinstance(call.module, layers.FUSED + layers.RECURRENT))
        for key, sample in call.outputs.items()
        if sample.flow.last and not sample.flow.behind & ~head.behind and len(sample.shape) > 1
    ]
    if not found or head.input is None:
        return None
    _, call, key, last = max(found, key=lambda candidate: candidate[0])
    if last & head.input.flow.last:
        return None
    return _output(call, key, path, "the backbone")


def _output(call: Call, key: Key, label: str, reason: str) -> Choice:
    name = call.name if key == next(iter(call.outputs)) else f"{call.name}[{key}]"
    label = label.removeprefix(WHOLE_MODEL)
    return Choice(Location(name, False, None if label == name else label), reason)


def _calls_in(survey: Survey, bits: int) -> list[Call]:
    return [call for call in survey.weighted if call.bit & bits]


def _count_parameters(calls: Iterable[Call]) -> int:
    return sum(map(layers.count_parameters, {call.module for call in calls if call.module}))


def _trains(call: Call) -> bool:
    return call.module is None or layers.trains(call.module)


def _declared_heads(module: nn.Module | None) -> list[object]:
    heads: list[object] = []
    for getter in _HEAD_GETTERS:
        # A backbone may inherit the method and have no head to return.
        with suppress(AttributeError, NotImplementedError, TypeError):
            head = getattr(module, getter)()
            # A distilled model returns its own head, and then the one that mimics a teacher.
            heads.extend(head[:1] if isinstance(head, tuple) else [head])
    return [head for head in heads if isinstance(head, nn.Module)]
