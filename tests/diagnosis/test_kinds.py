"""Each kind of fault is named first, in one warning, and following its remedy mends the run."""

import re

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import lightning_fk as fk
from tests.support.digits import (
    DIGITS,
    IMAGES,
    TRAINING,
    VALIDATION,
    Task,
    agree,
    agree_and_vary,
    classify,
    diagnose,
    in_a_plain_loop,
    in_lightning,
    in_transformers,
)

each_loop = pytest.mark.parametrize(
    "loop",
    [
        in_lightning,
        *(pytest.param(x, marks=pytest.mark.slow) for x in (in_a_plain_loop, in_transformers)),
    ],
)


def found(outcome, kind, module):
    """The message of the one cause, whose warning is the only one and whose curves are logged."""
    first, history = outcome.first, outcome.watcher.history
    assert (outcome.kinds, first.module) == ([kind], module)
    (warning,) = outcome.warnings
    assert first.message in warning
    assert history.findings == outcome.watcher.findings
    quoted = re.findall(r"fk_(\w+)/(?:(\S+)/)?(\w+) is ", first.message)
    assert quoted
    assert all(len(history.curve(source, name, layer)[0]) for source, layer, name in quoted)
    return first.message


def assert_mended(model, **arguments):
    outcome = diagnose(model, **arguments)
    assert (outcome.watcher.findings, outcome.warnings) == ([], [])
    assert model.accuracy() > 0.85


def at_step(step, action):
    def before_step(net, now):
        if now == step:
            with torch.no_grad():
                action(net)

    return before_step


@each_loop
def test_nonfinite_in_a_module(loop):
    def model(function):
        net = Task()
        net.before_step = at_step(30, lambda _: setattr(net.body[2], "function", function))
        return net

    outcome = diagnose(model(torch.log), loop=loop)
    assert "Look in that module for a log" in found(outcome, "nonfinite", "body.2")
    assert outcome.first.step == 30 + (loop is in_transformers)  # which counts from 1
    assert_mended(model(torch.log1p), loop=loop)


def test_nonfinite_in_the_data_the_loss_and_validation():
    images = TRAINING[0].clone()
    images[5, 0] = torch.nan
    message = found(diagnose(Task(), (images, TRAINING[1])), "nonfinite", "body.0")
    assert "in the input of 'body.0', in a training batch" in message
    message = found(diagnose(Task(lambda *x: classify(*x) / 0)), "nonfinite", "head")
    assert "in the loss, after 'head'" in message
    message = found(diagnose(Task(), val=(images, TRAINING[1])), "nonfinite", "body.0")
    assert "in a val batch: fk_val/nonfinite_rows is 1." in message


@each_loop
def test_exploding(loop):
    outcome = diagnose(Task(lr=1), loop=loop)
    message = found(outcome, "exploding", "body.0")
    assert "too high. Divide it by 10 or more" in message
    assert "Regularizer" not in outcome.warnings[0]
    assert {finding.cause for finding in outcome.watcher.findings[1:]} == {"exploding"}
    assert_mended(Task(lr=0.01), loop=loop)


def test_exploding_behind_a_layer_norm_is_said_within_100_steps_of_a_long_epoch():
    model, seen = Task(norm=nn.LayerNorm), []
    model.schedule = lambda step: 1 if step < 150 else 1000
    model.before_step = lambda net, _: seen.append(bool(net.trainer.callbacks[0].findings))
    many = IMAGES.repeat(10, 1), DIGITS.repeat(10)
    found(diagnose(model, many, epochs=1), "exploding", "body.0")
    assert 150 < seen.index(True) < 250


@each_loop
def test_not_learning_behind_a_detach(loop):
    (model := Task()).body[2].function = torch.Tensor.detach
    assert ".detach()" in found(diagnose(model, loop=loop), "not_learning", "body.0")
    assert_mended(Task(), loop=loop)


@each_loop
@pytest.mark.parametrize("left_out", ["body.3", "head"])
def test_not_learning_outside_the_optimiser(loop, left_out):
    model = Task()
    model.optimized = lambda net: [x for n, x in net.named_parameters() if left_out not in n]
    assert "optimiser" in found(diagnose(model, loop=loop), "not_learning", left_out)


@each_loop
def test_not_learning_at_too_low_a_rate(loop):
    message = found(diagnose(Task(lr=3e-7), loop=loop), "not_learning", "body.0")
    assert "far too low. Multiply it by 100 or more" in message
    assert_mended(Task(lr=3e-3), loop=loop)


def test_not_learning_once_a_schedule_has_run_out():
    (model := Task()).schedule = lambda step: step < 10
    message = found(diagnose(model, epochs=6), "not_learning", "body.0")
    assert "Check the learning rate and its schedule" in message


@each_loop
@pytest.mark.parametrize("epochs", [2, pytest.param(15, marks=pytest.mark.slow)])
def test_no_signal(loop, epochs):
    shuffled = TRAINING[0], TRAINING[1][torch.randperm(len(TRAINING[1]))]
    message = found(diagnose(Task(), shuffled, epochs=epochs, loop=loop), "no_signal", "head")
    assert "each input keeps its label" in message
    assert_mended(Task(), loop=loop)


def test_no_signal_where_validation_numbers_its_classes_otherwise():
    outcome = diagnose(Task(), val=(VALIDATION[0], (VALIDATION[1] + 1) % 10))
    assert "number their classes alike" in found(outcome, "no_signal", "head")


@each_loop
@pytest.mark.slow
def test_overfitting(loop):
    labels = TRAINING[1][:256].where(torch.rand(256) < 0.6, torch.randint(10, (256,)))
    noisy, accuracies = (TRAINING[0][:256], labels), []
    (model := Task(lr=2e-2)).before_step = lambda net, step: (
        step % 4 or accuracies.append((net.accuracy(), classify(net.train(), *VALIDATION).item()))
    )
    outcome = diagnose(model, noisy, epochs=60, loop=loop)
    assert "Keep the weights of step" in found(outcome, "overfitting", "head")
    best = min(range(len(accuracies)), key=lambda epoch: accuracies[epoch][1])
    assert outcome.first.step == 4 * best - (loop is not in_transformers)
    assert accuracies[best][0] > model.accuracy() + 0.1


@each_loop
def test_shift_by_other_preprocessing(loop):
    outcome = diagnose(Task(), val=(VALIDATION[0] * 2 - 1, VALIDATION[1]), loop=loop)
    assert "Their root mean square is 0.8" in found(outcome, "shift", "body.0")
    assert_mended(Task(), loop=loop)


def test_shift_by_the_statistics_of_batch_norm():
    def model(momentum):
        net = Task(norm=lambda width: nn.BatchNorm1d(width, momentum=momentum))
        net.body[3].bias.data += 3 * torch.randn(32)
        return net

    assert "Check its momentum" in found(diagnose(model(1e-4)), "shift", "body.4")
    assert_mended(model(0.1))


@pytest.mark.parametrize("loop", [in_lightning, in_a_plain_loop])
@pytest.mark.parametrize("loss", [agree, agree_and_vary])
@pytest.mark.slow
def test_collapse(loop, loss):
    options = {"head": False, "layers": "head"}
    outcome = diagnose(Task(loss, 16, 1e-2), epochs=6, loop=loop, options=options)
    cure = re.search(r"fk\.SpectralRegularizer\(.*?\)", found(outcome, "collapse", "head"))[0]
    assert cure == "fk.SpectralRegularizer('isotropy', weight=9, layers=['head'], centered=True)"
    others = [eval(cure, {"fk": fk})]
    assert diagnose(Task(loss, 16, 1e-2), epochs=6, options=options, others=others).warnings == []


@pytest.mark.slow
def test_no_penalty_is_advised_on_pretrained_weights_or_where_one_acts():
    diagnose(model := Task(outputs=16, lr=1e-2, activation=nn.Identity))
    model.loss = agree
    message = found(diagnose(model, epochs=30, options={"layers": "head"}), "collapse", "head")
    assert "pushes them apart" in message
    assert "Regularizer" not in message
    too_weak = fk.SpectralRegularizer("isotropy", 1e-9, layers=["head"], centered=True)
    options = {"head": False, "layers": "head"}
    outcome = diagnose(Task(agree_and_vary, 16, 1e-2), epochs=6, options=options, others=[too_weak])
    assert "acts there already" in found(outcome, "collapse", "head")


@each_loop
@pytest.mark.parametrize("step", [0, 10])
def test_dead_units(loop, step):
    def model(**arguments):
        net = Task(**arguments)
        net.before_step = at_step(step, lambda _: net.body[3].bias.sub_(3))
        return net

    assert "one that leaks" in found(diagnose(model(), loop=loop), "dead_units", "head")
    assert_mended(model(activation=lambda: nn.LeakyReLU(0.2)), epochs=6, loop=loop)


@each_loop
def test_a_class_that_is_mislabelled(loop):
    wrong = TRAINING[0], TRAINING[1].where(TRAINING[1] != 3, 8)
    outcome = diagnose(Task(), wrong, loop=loop)
    outcome.warnings[:] = [text for text in outcome.warnings if "scores leave out" not in text]
    assert "the head never recognises class 3" in found(outcome, "class", "head")
    assert_mended(Task(), loop=loop)


def test_a_class_that_has_collapsed():
    copies = [(x.where(y[:, None] != 3, IMAGES[0]), y) for x, y in (TRAINING, VALIDATION)]
    assert "all rows of class 3 are the same" in found(diagnose(Task(), *copies), "class", "head")


def test_a_quoted_curve_is_logged_whatever_the_metrics_and_findings_can_be_turned_off():
    found(diagnose(Task(lr=1), options={"metrics": ["trace"]}), "exploding", "body.0")
    outcome = diagnose(Task(lr=1), options={"alerts": False})
    assert (outcome.watcher.findings, outcome.warnings) == ([], [])
    assert outcome.watcher.history.curve("train", "weight_change", "head")[1][-1] > 10


def test_constant_features_that_creep_with_the_weights_are_a_collapse_and_no_shift():
    def kill(net):
        net.body[0].bias.fill_(-100)

    (model := Task(agree, 16, 1e-2, nn.Identity)).before_step = at_step(25, kill)
    outcome = diagnose(model)
    assert outcome.watcher.history.curve("val", "feature_shift")[1][1] > 2
    assert outcome.kinds == ["collapse"]


def test_a_second_encoder_outside_the_optimiser_is_no_target_network():
    model = Task(lambda net, x, y: cross_entropy(net.head(net.body(x) + net.text(x)), y))
    model.text = Task().body
    model.optimized = lambda net: [x for n, x in net.named_parameters() if "text" not in n]
    assert "in no optimiser" in found(diagnose(model), "not_learning", "text.0")


def test_a_classifier_that_creeps_along_at_chance():
    assert "far too low" in found(diagnose(Task(lr=1e-5)), "not_learning", "body.0")


def test_no_signal_without_validation():
    shuffled = TRAINING[0], TRAINING[1][torch.randperm(len(TRAINING[1]))]
    found(diagnose(Task(), shuffled, epochs=8, limit_val_batches=0), "no_signal", "head")
