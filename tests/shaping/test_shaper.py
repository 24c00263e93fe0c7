"""The Shaper in a plain loop gives the weights of the same term written by hand."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from torch.utils.tensorboard import SummaryWriter

import lightning_fk as fk
from tests.support.handwritten import (
    NAMES,
    Controller,
    Overflowing,
    adding,
    assert_same_weights,
    migrated,
    penalty,
    weights,
)
from tests.support.loops import shaped, task_loss
from tests.support.models import TRAIN, Net, count_hooks, loader, read_events, trained
from tests.support.processes import ROOT
from tests.support.shaping import LineSearch, by_hand, ratio

X, Y = BATCH = TRAIN.tensors


def with_penalty(*arguments):
    return by_hand(lambda model, features, _: adding(*arguments)(model, features))


def compare(make_shaper, loss_of, make_model=Net, tolerance=1e-9, settings=dict):
    ours = shaped(model := make_model(), make_shaper(model), **settings())
    theirs = shaped(make_model(), loss_of=loss_of, **settings())
    plain = shaped(make_model(), **settings())
    assert_same_weights(ours, theirs, unlike=plain, tolerance=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_every_penalty(name, accumulate):
    compare(
        lambda model: fk.Shaper(model, name, 0.2, centered=True, warmup=0),
        with_penalty(name, 0.2, True),
        settings=lambda: {"accumulate": accumulate},
    )


@pytest.mark.parametrize("setpoint", [{"effective_rank": 4.5}, {"max_op_norm": 0.05}])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_setpoint(setpoint, accumulate):
    controller = Controller(centered=False, **setpoint)
    compare(
        lambda model: fk.Shaper(model, **setpoint),
        by_hand(lambda _, features, task: controller(features, task)),
        settings=lambda: {"accumulate": accumulate, "epochs": 5},
    )


def scaler(scale=1024.0):
    return torch.amp.GradScaler("cpu", init_scale=scale)


@pytest.mark.parametrize("scale", [1024.0, 2.0**20], ids=["fp16", "overflows at first"])
def test_a_penalty_under_a_scaler_gives_the_same_bits(scale):
    compare(
        lambda model: fk.Shaper(model, "isotropy", 0.5),
        with_penalty("isotropy", 0.5),
        lambda: Net().float(),
        tolerance=0,
        settings=lambda: {"scaler": scaler(scale), "half": True, "accumulate": 2, "epochs": 5},
    )


def test_a_setpoint_does_not_depend_on_the_scaler():
    def run(**settings):
        shaper = fk.Shaper(model := Net().float(), effective_rank=4.5)
        return shaped(model, shaper, epochs=5, **settings)

    assert_same_weights(run(scaler=scaler()), run(), unlike=shaped(Net(), epochs=5), tolerance=0)


def overflowing(steps, **options):
    model, batches = Overflowing(batch_idx=1), list(enumerate(loader(TRAIN, 8)))[:steps]
    shaper = fk.Shaper(model, effective_rank=3, layers="pre", **options)
    settings = {"batches": batches, "epochs": 1, "scaler": options.get("scaler")}
    shaped(model, shaper, loss_of=lambda model, b: model.training_step(b[1], b[0]), **settings)
    return weights(model), shaper.state_dict()["modules"]


def test_features_that_overflow():
    before = overflowing(1, scaler=scaler())
    torch.testing.assert_close(overflowing(2, scaler=(used := scaler())), before, rtol=0, atol=0)
    assert used.get_scale() == scaler().get_scale() / 2
    with pytest.warns(UserWarning, match="left out a batch"):
        assert overflowing(2)[0].isfinite().all()


@pytest.mark.parametrize("options", [{"warmup": 3}, {"warmup": 0.5, "max_steps": 6}])
def test_the_warmup_counts_the_steps_that_it_is_given(options):
    settings = {"max_epochs": 3, "accumulate_grad_batches": 2}
    theirs = trained(Net(), fk.SpectralRegularizer("capacity", warmup=3), **settings)
    shaper = fk.Shaper(model := Net(), "capacity", **options)
    assert_same_weights(shaped(model, shaper, epochs=3, accumulate=2), theirs, unlike=Net())
    shaper.close()


def test_a_warmup_that_outlasts_training():
    shaped(model := Net(), shaper := fk.Shaper(model, "trace", warmup=50))
    with pytest.warns(UserWarning, match="ended at step 6 of a warm-up of 50"):
        shaper.close()


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("where", [{}, {"layers": "body"}], ids=["head", "layer"])
def test_stacked_terms_are_each_set_against_the_task_alone(where, is_compiled):
    torch.compiler.reset()
    net, terms = Net(lr=0), {"trace": 2, "op_norm": 5}
    features = (twin := Net()).body(X)
    task = cross_entropy(twin.head(features), Y)
    model = torch.compile(net, backend="aot_eager", fullgraph=True) if is_compiled else net
    shapers = [fk.Shaper(model, *term, **where) for term in terms.items()]
    shaped(model, *shapers, batches=[BATCH], accumulate=4, scaler=scaler())
    for shaper, (name, weight) in zip(shapers, terms.items(), strict=True):
        shaper.close()
        value = penalty(name, features)
        truth = {"value": value.item(), "weight": weight}
        truth["grad_ratio"] = ratio(weight * value, task, features)
        assert shaper.latest == pytest.approx(
            {f"fk_shaping/{name}/{key}": truth[key] for key in truth}, rel=1e-9
        )
    assert count_hooks(net) == 0


def test_calls_outside_the_block_and_under_no_grad_add_nothing():
    shaper = fk.Shaper(model := Net(), "trace", 2)
    with shaper.watch():
        loss = task_loss(model, BATCH)
    model(2 * X)
    term = shaper.loss()
    model(3 * X)
    (loss + term).backward()
    assert term.item() == pytest.approx(2 * penalty("trace", model.body(X)).item(), rel=1e-9)
    with torch.no_grad(), shaper.watch():
        model(X)
    assert shaper.loss() == 0


def test_two_forward_passes_may_share_a_backward_pass():
    shaper, total = fk.Shaper(model := Net(), "trace", 2), 0
    for batch in loader(TRAIN, 10):
        with shaper.watch(batch):
            total = total + task_loss(model, batch) + shaper.loss()
    total.backward()
    other = Net()
    sum(with_penalty("trace", 2)(other, batch) for batch in loader(TRAIN, 10)).backward()
    for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
    assert shaper.state_dict()["batches"] == 2


@pytest.mark.parametrize(
    ("make_callback", "options"),
    [
        (fk.SpectrumController, {"effective_rank": 4.9}),
        (fk.SpectralRegularizer, {"penalty": "trace", "weight": 1, "max_rows": 5, "warmup": 2}),
    ],
)
def test_a_line_search_sees_one_function_as_under_lightning(make_callback, options):
    shaper = fk.Shaper(model := LineSearch(), **options)
    optimizer = model.configure_optimizers()
    for batch in loader(TRAIN, 5):

        def closure(batch=batch):
            optimizer.zero_grad()
            with shaper.watch(batch):
                loss = task_loss(model, batch)
            (loss := loss + shaper.loss()).backward()
            return loss

        optimizer.step(closure)
    theirs, plain = (
        trained(LineSearch(), *callbacks, batch_size=5, max_epochs=1)
        for callbacks in ([make_callback(**options)], [])
    )
    assert_same_weights(model, theirs, unlike=plain)


def test_no_graph_outlives_its_step():
    shaper, seen = fk.Shaper(model := Net(), effective_rank=4), []

    def mark(module, inputs, output):
        seen.append(weakref.ref(output.grad_fn.metadata.setdefault("mark", torch.empty(0))))

    model.body.register_forward_hook(mark)
    shaped(model, shaper)
    gc.collect()
    assert [reference() for reference in seen] == [None] * 6


def test_a_resumed_run_ends_as_an_unbroken_one():
    def run(model, shaper):
        return shaped(model, shaper, epochs=3)

    run(unbroken := Net(), shaper := fk.Shaper(unbroken, effective_rank=4.5))
    torch.save(shaper.state_dict(), file := io.BytesIO())
    resumed, afresh = copy.deepcopy(unbroken), copy.deepcopy(unbroken)
    again = fk.Shaper(resumed, effective_rank=4.5)
    again.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    run(afresh, fk.Shaper(afresh, effective_rank=4.5))
    assert_same_weights(run(resumed, again), run(unbroken, shaper), unlike=afresh, tolerance=0)


def test_the_stored_state_of_format_1_opens_whole():
    stored = torch.load(ROOT / "tests/formats/shaper-1.pt", weights_only=True)
    shaper = fk.Shaper(Net(), effective_rank=4.5)
    shaper.load_state_dict(stored)
    torch.testing.assert_close(shaper.state_dict(), migrated(stored), rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"format version 3.*Upgrade"):
        shaper.load_state_dict(stored | {"version": 3})


def test_the_writer_gets_each_step():
    with SummaryWriter("run") as writer:
        shaped(model := Net(), fk.Shaper(model, "trace", 1, warmup=4, writer=writer))
    curve = read_events("run")["scalars"]["fk_shaping/trace/weight"]
    assert [(event.step, event.value) for event in curve] == [(i, min(i / 4, 1)) for i in range(6)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs a penalty"),
        ({"penalty": "trace", "effective_rank": 3}, "`penalty` came with a setpoint"),
        ({"max_op_norm": 1, "warmup": 3}, "`warmup` came with a setpoint"),
        ({"penalty": "capacity"}, "`max_steps=`"),
        ({"penalty": "rkhs_norm", "layers": "body"}, "uses the head's weights"),
        ({"penalty": "trace", "writer": "runs"}, "must be a SummaryWriter"),
    ],
)
def test_bad_arguments(arguments, message):
    model = Net()
    with pytest.raises((TypeError, ValueError), match=message):
        fk.Shaper(model, **arguments)
    assert count_hooks(model) == 0


def test_misuse_is_explained():
    shaper = fk.Shaper(model := Net(), "trace")
    with pytest.raises(RuntimeError, match="no batch to give a loss for"):
        shaper.loss()
    with shaper.watch():
        model(X)
        with pytest.raises(RuntimeError, match="inside a `watch` block"), shaper.watch():
            pass
    shaper.loss()
    with pytest.raises(RuntimeError, match="call `loss` once"):
        shaper.loss()
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(shaper)
    with pytest.warns(UserWarning, match="never reached backward"):
        shaper.close()
    with pytest.raises(RuntimeError, match="after `close`"), shaper.watch():
        pass


def test_a_term_that_is_never_added_is_warned_of():
    shaper = fk.Shaper(model := Net(), "trace")

    def forgetful(model, batch):
        with shaper.watch():
            return task_loss(model, batch)

    with pytest.warns(UserWarning, match="never reached backward"):
        shaped(model, loss_of=forgetful, epochs=8)


def test_a_model_that_runs_outside_the_block():
    shaper = fk.Shaper(model := Net(), "trace")
    with shaper.watch():
        pass
    with pytest.warns(UserWarning, match=r"not seen a head run.*inside `with shaper.watch"):
        (task_loss(model, BATCH) + shaper.loss()).backward()


def test_a_frozen_backbone_is_warned_of():
    (model := Net()).body.requires_grad_(False)
    with pytest.warns(UserWarning, match="is waiting"):
        shaped(model, fk.Shaper(model, "trace"))


def test_activation_checkpointing():
    def run(use_reentrant):
        def loss_of(model, batch):
            inputs = batch[0].clone().requires_grad_()
            return cross_entropy(checkpoint(model, inputs, use_reentrant=use_reentrant), batch[1])

        return shaped(model := Net(), fk.Shaper(model, "trace", 2), loss_of=loss_of)

    theirs = shaped(Net(), loss_of=with_penalty("trace", 2))
    assert_same_weights(run(False), theirs, unlike=shaped(Net()))
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        run(True)
    shaper = fk.Shaper(model := Net(), "trace")
    with shaper.watch():
        loss = (
            checkpoint(model, X.clone().requires_grad_(), use_reentrant=True).sum() + shaper.loss()
        )
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        loss.backward()
