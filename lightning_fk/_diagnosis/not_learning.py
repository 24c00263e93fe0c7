"""The rule `not_learning`: weights that never move, or a model in which all move far too little."""

import re
from collections.abc import Mapping

import numpy as np
from torch import nn

from lightning_fk._diagnosis.course import Course
from lightning_fk._diagnosis.evidence import LEAST_BATCHES, Suspicion
from lightning_fk._diagnosis.weights import ENTRIES, Weight
from lightning_fk._features.sharding import shows_gradient
from lightning_fk._output.findings import number

IDLE_BATCHES = 10
_SURE_IDLE_BATCHES, _SURE_SLOW_BATCHES, _REPORTS_OF_A_WARM_UP = 50, 100, 3
# The `weight_change` that some block reaches within 200 batches in any run that learns.
_LEAST_CHANGE, _LEAST_CHANGE_WITHOUT_LOSS, _LEAST_PRETRAINED_CHANGE = 1e-2, 3e-3, 2e-4
_LEAST_CHANGE_AT_CHANCE, _BATCHES_OF_LEAST_CHANGE = 5e-2, 200
_NAMES_OF_A_COPY = re.compile("target|teacher|ema|momentum|ref|old")
_ACCELERATION, _LOSS_FALL = 1.3, 0.1

Fault = tuple[str, bool]  # a remedy, and whether it is sure


def not_learning(
    course: Course,
    starts_graph: Mapping[str, bool],
    head: str | None,
    reports: int,
    *,
    is_at_chance: bool,
) -> Suspicion | None:
    """`starts_graph` is the BlockWatcher's, and `reports` counts those of the training rows.

    A classifier `is_at_chance` if its loss is, although its features tell the classes apart.
    """
    # A rate of 0 from the start is how a few batches are run with fixed weights.
    is_held = course.host.parameter_groups() is not None and not course.highest_rate
    if is_held and course.batches < _SURE_SLOW_BATCHES:
        return None
    trainable = {n: w for n, w in course.weights.by_name.items() if w.tensor.requires_grad}
    moving = {name: weight for name, weight in trainable.items() if name in course.moving}
    least = max(IDLE_BATCHES, course.batches // 2)
    idle = [n for n in trainable if course.idle[n] >= least and _is_telling(course, n)]
    if idle and not moving:
        return _all_idle(course, idle, reports)
    if slow := _too_slow(course, reports, is_at_chance=is_at_chance):
        return slow
    busy = {weight.block for weight in moving.values() if weight.is_matrix}
    faults: dict[str, tuple[str, Fault]] = {}
    for name in idle:
        weight = trainable[name]
        # If a block's input has a graph, the block may be on a branch that the loss does not use.
        is_first = starts_graph.get(weight.block, not starts_graph) or weight.block == head
        fault = _why_idle(course, name, is_needed=is_first and weight.block not in busy)
        if fault and not _has_twin(course, name, moving):
            module = name.rpartition(".")[0] if weight.block in busy else weight.block
            faults.setdefault(module, (name, fault))
    if not faults:
        return None
    name, (why, is_sure) = faults[module := course.first_of(faults)]
    others = len({trainable[name].block for name in idle} - busy - {module})
    verb = "do not move any more" if module in course.moved else "do not move"
    symptom = f"The weights of {module!r} require a gradient, but {verb}"
    symptom += f", and nor do those of {others} more block{'s' * (others > 1)}" if others else ""
    remedy = f"{why} If they are meant to be frozen, call `requires_grad_(False)` on them."
    is_sure &= course.idle[name] >= _SURE_IDLE_BATCHES
    found = Suspicion("not_learning", module, course.step, symptom, remedy, is_sure)
    return course.quoting(found, trainable[name].block)


def _is_telling(course: Course, name: str) -> bool:
    """A bias may have no gradient, and the sample of a large table may lie in unused rows."""
    weight = course.weights.by_name[name]
    owner = course.host.model.get_submodule(name.rpartition(".")[0])
    is_table = isinstance(owner, nn.Embedding | nn.EmbeddingBag)
    return weight.is_matrix and not (is_table and weight.shape[0] > ENTRIES)


def _why_idle(course: Course, name: str, *, is_needed: bool) -> Fault | None:
    """None if the weight seems to rest on purpose. One that `is_needed` must get a gradient."""
    groups, weight = course.host.parameter_groups(), course.weights.by_name[name]
    if not shows_gradient(weight.tensor):
        return None
    gradient = weight.tensor.grad
    has_gradient = gradient is not None or name in course.with_gradient
    own = [group for group in groups or () if any(x is weight.tensor for x in group["params"])]
    if groups is not None and not own:
        why = "They are in no optimiser. Make it after the whole model, from all its parameters."
        return (why, True) if has_gradient else None
    if own and not any(group.get("lr", 1) for group in own):
        return None
    if not has_gradient:
        why = (
            "No gradient reaches them. Look after that module for `.detach()`, `.data` or a tensor "
            "that is made anew, and check that the loss uses its output."
        )
        return (why, True) if is_needed else None
    if groups is None and (
        gradient is None or gradient.is_sparse or weight.entries(gradient).any()
    ):
        return "They get a gradient, so check that they are in the optimiser.", True
    why = "Their gradient or their learning rate is about 0. Look for weights that start at 0."
    return (why, False) if is_needed else None


def _has_twin(course: Course, name: str, moving: Mapping[str, Weight]) -> bool:
    """Whether a weight mirrors a moving one in another network, as a target's or teacher's does.

    Their names then differ in one part, which is not the layer's own, and not just by a number. One
    that gets a gradient may be a second encoder's, so it must have started equal or be so named.
    """
    parts, start = name.split("."), course.evidence.start_weights
    for other_name, other in moving.items():
        others = other_name.split(".")
        if other.shape != course.weights.by_name[name].shape or len(others) != len(parts):
            continue
        pairs = [pair for pair in zip(parts, others, strict=True) if pair[0] != pair[1]]
        if len(pairs) != 1 or parts[-2:] != others[-2:]:
            continue
        is_copy = np.array_equal(start[name], start[other_name]) or _NAMES_OF_A_COPY.search(
            pairs[0][0]
        )
        is_numbered = len({re.sub(r"\d+", "", part) for part in pairs[0]}) == 1
        if not is_numbered and (is_copy or name not in course.with_gradient):
            return True
    return False


def _all_idle(course: Course, idle: list[str], reports: int) -> Suspicion | None:
    batches = max(course.idle[name] for name in idle)
    if (updates := batches / course.batches_of_update) < LEAST_BATCHES:
        return None
    block = course.first_of([course.weights.by_name[name].block for name in idle])
    symptom = f"No weight has moved in the last {batches:,} batches, from {block!r} on"
    remedy = (
        "Check the learning rate and its schedule, that the loss depends on the weights, that "
        "`backward` and then `step` are called, and that the optimiser has this model's parameters."
    )
    is_overdue = bool(course.moved) or not _may_warm_up(course, reports)
    is_sure = updates >= _SURE_SLOW_BATCHES and is_overdue
    found = Suspicion("not_learning", block, course.step, symptom, remedy, is_sure)
    return course.quoting(found, block)


def _too_slow(course: Course, reports: int, *, is_at_chance: bool) -> Suspicion | None:
    evidence, first, loss = course.evidence, course.evidence.first_loss, course.loss
    has_fallen = first is not None and loss is not None and loss < first - _LOSS_FALL * abs(first)
    least = _LEAST_CHANGE_WITHOUT_LOSS if first is None else _LEAST_CHANGE
    # One batch's loss is a noisy start, so a fall excuses only what a fine-tune would move.
    least = _LEAST_PRETRAINED_CHANGE if evidence.is_pretrained or has_fallen else least
    updates, changes = evidence.batches / course.batches_of_update, course.changes.values()
    if updates < LEAST_BATCHES or not course.moved or not changes:
        return None
    share = min(updates / _BATCHES_OF_LEAST_CHANGE, 1)
    is_plain = all(change < share * least for change in changes)
    if not (
        is_plain or (is_at_chance and all(x < share * _LEAST_CHANGE_AT_CHANCE for x in changes))
    ):
        return None
    block, most = course.first_of(course.changes), number(max(changes))
    symptom = f"In {evidence.batches:,} batches, no block has moved by more than {most} of its size"
    remedy = f"The {course.learning_rate()} is far too low. Multiply it by 100 or more."
    is_sure = is_plain and updates >= _SURE_SLOW_BATCHES and not _may_warm_up(course, reports)
    found = Suspicion("not_learning", block, course.step, symptom, remedy, is_sure)
    return course.quoting(found, block)


def _may_warm_up(course: Course, reports: int) -> bool:
    """Whether the updates are growing, or a schedule may yet raise the rate or has only just."""
    is_accelerating = course.speed > _ACCELERATION * course.first_speed
    updates = (course.batches - course.warm_up_end) / course.batches_of_update
    # A loop may also set the rate by hand at each epoch.
    return is_accelerating or updates < _SURE_SLOW_BATCHES or reports < _REPORTS_OF_A_WARM_UP
