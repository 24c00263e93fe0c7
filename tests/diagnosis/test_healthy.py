"""Runs that look like a fault in one sign, and are none."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from tests.support.digits import (
    DIGITS,
    IMAGES,
    TRAINING,
    VALIDATION,
    Task,
    classify,
    contrast,
    diagnose,
    in_a_plain_loop,
    in_lightning,
    regress,
)

both_loops = pytest.mark.parametrize("loop", [in_lightning, in_a_plain_loop])
TASKS = {
    "ten classes": (classify, 10, DIGITS),
    "three classes": (classify, 3, DIGITS % 3),
    "two classes": (classify, 2, DIGITS % 2),
    "one common class of ten": (classify, 10, DIGITS * (DIGITS < 2)),
    "ten ordered classes": (classify, 10, IMAGES.sum(dim=1).argsort().argsort() // 180),
    "regression": (regress, 1, DIGITS.float()),
    "contrastive": (contrast, 16, DIGITS),
}


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_tasks_that_need_few_directions(task):
    loss, outputs, targets = TASKS[task]
    sets = (TRAINING[0], targets[:1408]), (VALIDATION[0], targets[1408:])
    options = {"layers": ["body.*", "head"]}
    assert diagnose(Task(loss, outputs, 1e-2), *sets, epochs=12, options=options).warnings == []


def frozen(model):
    model.body[0].requires_grad_(False)


def under_no_grad(model):
    model.body[0].forward = torch.no_grad()(model.body[0].forward)


def with_an_unused_branch(model):
    model.pooler = nn.Linear(32, 5)
    model.body.register_forward_hook(lambda _, __, features: (model.pooler(features), None)[1])


def with_a_module_that_never_runs(model):
    model.spare = nn.Linear(5, 5)


def with_a_detached_target(model):
    model.target = copy.deepcopy(model.body)
    model.loss = lambda net, x, y: classify(net, x, y) + 0 * net.target(x).detach().mean()


def with_masked_logits(model):
    model.mask = type(model.body[2])(
        lambda logits: nn.functional.pad(logits, (0, 1), value=-torch.inf)
    )
    model.loss = lambda net, x, y: cross_entropy(net.mask(net(x)), y)


def with_strong_noise(model):
    model.loss = lambda net, x, y: classify(net, x + net.training * torch.randn_like(x) / 2, y)


@both_loops
@pytest.mark.parametrize(
    "change",
    [
        frozen,
        under_no_grad,
        with_an_unused_branch,
        with_a_module_that_never_runs,
        with_a_detached_target,
        with_masked_logits,
        with_strong_noise,
    ],
)
def test_what_is_done_on_purpose(loop, change):
    change(model := Task())
    assert diagnose(model, loop=loop, options={"head": "head"}).warnings == []


@pytest.mark.parametrize("start", [0, 1e-5])
@pytest.mark.slow
def test_a_warm_up_that_holds_the_rate_down_for_long(start):
    (model := Task()).schedule = lambda step: start if step < 130 else 1
    assert diagnose(model, epochs=9).warnings == []


@both_loops
def test_classes_that_are_rare_in_training_alone_are_no_shift(loop):
    kept = (DIGITS[:1408] == 0).nonzero()[:, 0].repeat(30)
    unbalanced = [torch.cat([part, part[kept]]) for part in TRAINING]
    outcome = diagnose(Task(), unbalanced, epochs=3, loop=loop)
    assert outcome.watcher.history.curve("val", "feature_shift")[1][-1] > 0.3
    assert outcome.warnings == []


def test_a_layer_that_never_varied_has_not_died():
    model = Task(lambda net, x, y: cross_entropy(net(x) + net.offset(0 * y), y))
    model.offset = nn.Embedding(1, 10)
    assert diagnose(model, options={"head": "head", "layers": "offset"}).warnings == []


def test_classes_that_the_probe_lacks_are_not_blamed():
    is_early = TRAINING[1] < 8
    probe = [(TRAINING[0][is_early], TRAINING[1][is_early])]
    assert diagnose(Task(), options={"probe": probe}).watcher.findings == []


def test_a_warm_up_that_ends_with_an_epoch():
    (model := Task()).schedule = lambda step: float(step >= 6 * 22)
    assert diagnose(model, epochs=9).warnings == []


def test_many_batches_in_one_update():
    many = IMAGES.repeat(5, 1), DIGITS.repeat(5)
    assert diagnose(Task(), many, epochs=1, accumulate_grad_batches=128).watcher.findings == []


@pytest.mark.slow
def test_weights_that_must_grow_to_reach_large_targets():
    sets = [(x, 2e5 + 1e4 * y) for x, y in (TRAINING, VALIDATION)]
    outcome = diagnose(Task(regress, 1, lr=3e-2), *sets, epochs=20)
    assert outcome.watcher.history.curve("train", "weight_change", "head")[1][-1] > 20
    assert outcome.watcher.findings == []
