"""With `grad_ratio=`, training gives the weights of the adaptive weight worked by hand."""

import io
import pickle
from statistics import median

import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn
from torch.nn.functional import cross_entropy

import lightning_fk as fk
from tests.support.handwritten import (
    NAMES,
    AtRatio,
    Edited,
    WithTerm,
    adding,
    assert_same_weights,
    weights,
)
from tests.support.loops import shaped
from tests.support.models import TRAIN, Net, fp16, loader, make_trainer, trained
from tests.support.processes import ROOT
from tests.support.shaping import LineSearch, by_hand

EPOCHS = {"max_epochs": 5}  # 15 batches, so that the window of nine moves


class Ratios(Callback):
    def __init__(self, label):
        self.name, self.found = f"fk_shaping/{label}/grad_ratio", []

    def on_train_batch_end(self, trainer, *_):
        self.found.append(trainer.callback_metrics[self.name].item())


@pytest.mark.parametrize("name", [name for name in NAMES if name != "rkhs_norm"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_every_penalty(name, accumulate):
    settings = EPOCHS | {"accumulate_grad_batches": accumulate}
    regularizer = fk.SpectralRegularizer(name, grad_ratio=0.3, centered=True, warmup=0)
    assert_same_weights(
        trained(Net(), regularizer, **settings),
        trained(WithTerm(AtRatio(name, 0.3, centered=True)), **settings),
        unlike=trained(Net(), **settings),
    )


@pytest.mark.parametrize("name", [name for name in NAMES if name != "rkhs_norm"])
def test_the_default_is_three_hundredths_of_the_tasks_gradient(name):
    settings = {"max_epochs": 10}
    assert_same_weights(
        trained(Net(), fk.SpectralRegularizer(name, warmup=0), **settings),
        trained(WithTerm(AtRatio(name, 0.03)), **settings),
        unlike=trained(Net(), **settings),
    )


@pytest.mark.parametrize("outputs", [1, 10, 200])
@pytest.mark.parametrize("scale", [0.01, 1, 100])
def test_the_ratio_of_rkhs_norm_is_that_at_the_heads_weights(outputs, scale):
    """The targets are noise, so the task's gradient has no preferred direction."""
    torch.manual_seed(0)
    head = nn.Linear(32, outputs, bias=False).double()
    shaper, ratios = fk.Shaper(model := nn.Sequential(nn.Identity(), head), "rkhs_norm"), []
    for _ in range(30):
        features = (scale * torch.randn(128, 32, dtype=torch.float64)).requires_grad_()
        by_outputs, head.weight.grad = torch.randn(128, outputs, dtype=torch.float64), None
        with shaper.watch():
            task = (model(features) * by_outputs).sum()
        (task + shaper.loss()).backward()
        of_task = by_outputs.T @ features.detach()
        ratios.append(((head.weight.grad - of_task).norm() / of_task.norm()).item())
    assert median(ratios[10:]) == pytest.approx(0.03, rel=0.15)
    assert shaper.latest["fk_shaping/rkhs_norm/grad_ratio"] == pytest.approx(0.03, rel=0.25)


def test_a_plain_loop():
    term, shaper = AtRatio("isotropy", 0.3), fk.Shaper(ours := Net(), "isotropy", grad_ratio=0.3)
    loss_of = by_hand(lambda _, features, task: term(features, task))
    assert_same_weights(
        shaped(ours, shaper, epochs=5),
        shaped(Net(), loss_of=loss_of, epochs=5),
        unlike=shaped(Net(), epochs=5),
    )


def test_layers_share_the_ratio_and_each_has_a_weight_of_its_own():
    class Both(Net):
        terms = AtRatio("trace", 0.15), AtRatio("trace", 0.15)

        def training_step(self, batch, batch_idx):
            inner = self.body[0](batch[0])
            outer = self.body[2:](inner.relu())
            loss = cross_entropy(self.head(outer), batch[1])
            loss = loss + self.terms[1](outer, loss)  # For the inner layer, this is of the task.
            return loss + self.terms[0](inner, loss)

    regularizer = fk.SpectralRegularizer("trace", grad_ratio=0.3, layers=["body.0", "body"])
    ours = trained(Net(), regularizer, **EPOCHS)
    assert_same_weights(ours, trained(Both(), **EPOCHS), unlike=trained(Net(), **EPOCHS))


def test_the_warmup_and_the_floor_apply_to_that_weight():
    at_ratio, values = AtRatio("trace", 0.5), []

    def term(features, loss, head):
        values.append(features.square().mean().item())
        full = at_ratio(features, loss)
        return min(1, (len(values) - 1) / 6) * full * (values[-1] > 0.08)

    regularizer = fk.SpectralRegularizer("trace", grad_ratio=0.5, warmup=6, floor=0.08)
    ours = trained(Net(), regularizer, **EPOCHS)
    assert_same_weights(ours, trained(WithTerm(term), **EPOCHS), unlike=trained(Net(), **EPOCHS))
    assert min(values[2:]) < 0.08 < max(values[2:])


@pytest.mark.parametrize(
    "where",
    [{}, {"layers": "body", "transform": lambda x: 50 * x[:, :3]}],
    ids=["head", "transform"],
)
def test_the_logged_ratio_is_the_one_asked_for_on_a_batch_that_repeats(where):
    regularizer = fk.SpectralRegularizer(lambda c: c.square().sum(), grad_ratio=0.03, **where)
    trained(Net(lr=0), regularizer, ratios := Ratios("custom"), batch_size=19, max_epochs=4)
    assert ratios.found == pytest.approx([0, 0, 0.03, 0.03], rel=1e-9)


class Scaled(Net):
    def __init__(self, scale_of, lr=0.1):
        super().__init__(lr)
        self.scale_of = scale_of

    def training_step(self, batch, batch_idx):
        return self.scale_of(self.global_step) * super().training_step(batch, batch_idx)


def test_the_scale_of_the_loss_does_not_matter():
    def run(scale, *callbacks):
        return trained(Scaled(lambda _: scale, lr=0.1 / scale), *callbacks, **EPOCHS)

    small, large = (run(s, fk.SpectralRegularizer("isotropy", grad_ratio=0.3)) for s in (1e-6, 1e4))
    assert_same_weights(small, large, unlike=run(1))


def test_a_scaler_does_not_matter():
    def run(*callbacks, scale=64.0):
        return trained(Edited().float(), *callbacks, plugins=[fp16(scale)], **EPOCHS)

    low, high = (run(fk.SpectralRegularizer(grad_ratio=0.3), scale=s) for s in (1024.0, 8192.0))
    assert_same_weights(low, high, unlike=run(), tolerance=2**-11)  # fp16 has 11 bits


PUSHERS = {
    "isotropy": lambda: fk.SpectralRegularizer("isotropy", grad_ratio=0.04),
    "power_law": lambda: fk.SpectralRegularizer("power_law", grad_ratio=0.04, centered=True),
    "effective_rank": lambda: fk.SpectrumController(effective_rank=5),
    "max_op_norm": lambda: fk.SpectrumController(max_op_norm=1e-3),
}


@pytest.mark.parametrize("label", PUSHERS)
@pytest.mark.parametrize("odd_step", [0, 4])
@pytest.mark.parametrize("oddity", ["near-duplicates", "a huge loss"])
def test_one_odd_batch_takes_no_later_push_past_its_limit(label, odd_step, oddity):
    """The other batches are all the same, and the controller's limit grows by 1% in each."""
    x, y = TRAIN.tensors
    batches = [(x, y)] * 8
    if oddity == "near-duplicates":
        batches[odd_step] = x[0] + 1e-6 * x, y
    model = Scaled(lambda step: 1e6 if (step, oddity) == (odd_step, "a huge loss") else 1, lr=0)
    trainer = make_trainer(PUSHERS[label](), ratios := Ratios(label), max_epochs=1)
    trainer.fit(model, loader(batches, None))
    later = ratios.found[odd_step + 1 :]
    assert max(later) <= 0.04 * 1.01**8
    assert later[-1] >= 0.04 * (1 - 1e-9)


def test_a_line_search_sees_one_weight():
    class ByHand(LineSearch):
        term, weight = AtRatio("trace", 0.3), None

        def on_train_batch_start(self, *_):
            self.weight = None

        def plus_extra(self, loss, features):
            if self.weight is None:
                self.weight = (self.term(features, loss) / features.square().mean()).item()
            return loss + self.weight * features.square().mean()

    ours = trained(LineSearch(), fk.SpectralRegularizer("trace", grad_ratio=0.3))
    assert_same_weights(ours, trained(ByHand()), unlike=trained(LineSearch()))


def two():
    return [
        fk.SpectralRegularizer("isotropy", grad_ratio=0.3),
        fk.SpectralRegularizer("trace", grad_ratio=0.1, layers=["body.0", "body"]),
    ]


def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path):
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    unbroken = trained(Net(), *two(), saver, enable_checkpointing=True, **EPOCHS)
    trainer = make_trainer(*two(), limit_val_batches=0, enable_checkpointing=True, **EPOCHS)
    trainer.fit(resumed := Net(), loader(TRAIN, 8), ckpt_path=tmp_path / "epoch=1.ckpt")
    assert_same_weights(resumed, unbroken, unlike=trained(Net(), **EPOCHS), tolerance=0)


def test_a_shaper_resumes():
    shaper = fk.Shaper(model := Net(), "trace", grad_ratio=0.3)
    torch.save((shaped(model, shaper).state_dict(), shaper.state_dict()), file := io.BytesIO())
    again = fk.Shaper(resumed := Net(), "trace", grad_ratio=0.3)
    states = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for owner, state in zip((resumed, again), states, strict=True):
        owner.load_state_dict(state)
    assert torch.equal(weights(shaped(resumed, again)), weights(shaped(model, shaper)))


def test_a_pickle_keeps_the_state_and_a_new_trainer_starts_afresh():
    first = trained(Net(), regularizer := two()[1])
    assert pickle.loads(pickle.dumps(regularizer)).state_dict() == regularizer.state_dict()
    assert len(regularizer.state_dict()["modules"]["body"]["task_gradients"]) == 7
    assert torch.equal(weights(trained(Net(), regularizer)), weights(first))


def test_the_stored_state_of_format_2_opens_whole():
    stored = torch.load(ROOT / "tests/formats/shaping-2.pt", weights_only=True)
    owners = {c.state_key: c for c in (*two(), fk.SpectrumController(effective_rank=4.5))}
    owners["Shaper"] = fk.Shaper(Net(), effective_rank=4.5)
    for key, owner in owners.items():
        owner.load_state_dict(stored[key])
        with pytest.raises(ValueError, match=r"format version 4.*Upgrade"):
            owner.load_state_dict(stored[key] | {"version": 4})
    found = {key: owner.state_dict() for key, owner in owners.items()}
    for regularizer in two():
        state = stored[regularizer.state_key]
        state |= {"version": 3, "first_step": 0, "began_trained": False}
        for module in state["modules"].values():
            module["first_values"] = []
    torch.testing.assert_close(found, stored, rtol=0, atol=0)


def test_the_stored_state_of_format_3_and_its_pickle_open_whole():
    with torch.serialization.safe_globals([fk.SpectralRegularizer]):
        state, unpickled = torch.load(ROOT / "tests/formats/shaping-3.pt", weights_only=True)
    made = fk.SpectralRegularizer("isotropy", layers="auto", warmup=2)
    made.load_state_dict(state)
    assert (state["first_step"], state["began_trained"]) == (6, True)
    assert len(state["modules"]["body.0"]["first_values"]) == 6
    assert made.state_dict() == unpickled.state_dict() == state
    assert torch.equal(weights(trained(Net(), made)), weights(trained(Net(), unpickled)))


def test_fixed_weights_store_nothing_and_may_be_twins():
    trainer = make_trainer(*(fk.SpectralRegularizer("trace", 0.1) for _ in range(2)), max_epochs=1)
    trainer.fit(Net(), loader(TRAIN))
    trainer.save_checkpoint("last.ckpt")
    assert torch.load("last.ckpt", weights_only=True)["callbacks"] == {}


@pytest.mark.filterwarnings("error:Be aware that when using `ckpt_path`")
def test_a_checkpoint_is_plain_data_that_new_callbacks_claim():
    def trainer(epochs):
        callbacks = *two(), *(fk.SpectralRegularizer("trace", 0.1) for _ in range(2))
        return make_trainer(*callbacks, max_epochs=epochs, limit_val_batches=0)

    (first := trainer(1)).fit(Net(), loader(TRAIN))
    first.save_checkpoint("last.ckpt")
    states = torch.load("last.ckpt", weights_only=True)["callbacks"]
    assert list(states) == [callback.state_key for callback in two()]
    (second := trainer(2)).fit(Net(), loader(TRAIN), ckpt_path="last.ckpt")
    assert second.global_step == 10


def test_a_subclass_with_state_keeps_the_key_that_checkpoints_have():
    class Counting(fk.SpectralRegularizer):
        def state_dict(self):
            return {"batches": 2}

    assert Counting(weight=1).state_key == Counting.__qualname__
    assert fk.SpectralRegularizer(weight=1).state_key == "SpectralRegularizer"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight": 0.1, "grad_ratio": 0.1}, "Leave one out"),
        *(({"grad_ratio": x}, "`grad_ratio` must be") for x in (-1, torch.inf, "0.1", True)),
        ({"floor": "first"}, "`floor` must be"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        fk.SpectralRegularizer(**arguments)


def test_features_that_the_loss_does_not_use_are_warned_of():
    with pytest.warns(UserWarning, match="cannot act"):
        trained(Scaled(lambda _: 0), fk.SpectralRegularizer(grad_ratio=0.1), max_epochs=7)


def test_a_transform_may_use_a_scalar_of_the_output():
    class WithTemperature(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs), self.bias.sum().exp()

    class Tempered(Edited):
        def __init__(self, extra=None):
            super().__init__(extra)
            self.body = WithTemperature(4, self.head.in_features).double()

        def training_step(self, batch, batch_idx):
            features = torch.mul(*self.body(batch[0]))
            return self.plus_extra(cross_entropy(self.head(features), batch[1]), features)

    where = {"layers": "body", "transform": lambda output: output[0] * output[1]}
    ours = trained(Tempered(), fk.SpectralRegularizer("trace", 0.3, **where))
    assert_same_weights(ours, trained(Tempered(adding("trace", 0.3))), unlike=trained(Tempered()))
