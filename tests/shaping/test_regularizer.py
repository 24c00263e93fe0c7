"""The regularizer trains to the same weights as a penalty written into `training_step`."""

import copy
import io

import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import StochasticWeightAveraging
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import lightning_fk as fk
from tests.support.handwritten import NAMES, Edited, adding, assert_same_weights, penalty, weights
from tests.support.models import TRAIN, Net, count_hooks, fp16, loader, make_trainer, trained
from tests.support.shaping import Block, LineSearch, compare


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("centered", [False, True])
def test_every_penalty(name, centered):
    regularizer = fk.SpectralRegularizer(name, 0.2, centered=centered, warmup=0)
    compare(Edited, adding(name, 0.2, centered), regularizer)


class ReturnsDict(Edited):
    def training_step(self, batch, batch_idx):
        return {"loss": super().training_step(batch, batch_idx), "index": batch_idx}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        assert outputs["index"] == batch_idx


class SkipsABatch(Edited):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return None if batch_idx == 1 else loss


class TwoViews(Edited):
    def training_step(self, batch, batch_idx):
        views = [self.body(batch[0]), self.body(batch[0].flip(1))]
        with torch.no_grad():
            self(2 * batch[0])  # A teacher's pass, which has no gradient and does not count.
        loss = sum(cross_entropy(self.head(input=view), batch[1]) for view in views)
        return self.plus_extra(loss, torch.cat(views))


class Checkpointed(Edited):
    def training_step(self, batch, batch_idx):
        def both(x):
            features = self.body(x)
            return features, self.head(features)

        features, logits = checkpoint(both, batch[0], use_reentrant=False)
        return self.plus_extra(cross_entropy(logits, batch[1]), features)


class Adversarial(Edited):
    """Its first pass is used up in making the inputs of the second."""

    def training_step(self, batch, batch_idx):
        x = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(cross_entropy(self(x), batch[1]), x)
        return super().training_step((batch[0] + 0.1 * slope.sign(), batch[1]), batch_idx)


class CheckpointedHead(Edited):
    def training_step(self, batch, batch_idx):
        features = self.body(batch[0])
        logits = checkpoint(self.head, features, use_reentrant=False)
        return self.plus_extra(cross_entropy(logits, batch[1]), features)


class AdversarialAndCheckpointed(Adversarial):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class UsesTheGradientAtTheFeatures(Edited):
    def training_step(self, batch, batch_idx):
        features = self.body(batch[0])
        (slope,) = torch.autograd.grad(cross_entropy(self.head(features), batch[1]), features)
        loss = cross_entropy(self.head(features), batch[1]) + (slope * features).sum()
        return self.plus_extra(loss, features)


class MarginHead(Edited):
    class Head(nn.Linear):
        def forward(self, features, labels=None):
            return super().forward(features) - (0 if labels is None else torch.eye(3)[labels])

    def __init__(self, extra):
        super().__init__(extra)
        self.head = self.Head(5, 3).double()

    def training_step(self, batch, batch_idx):
        features = self.body(batch[0])
        logits = self.head(features, batch[1]) + self.head(features=features, labels=batch[1])
        return self.plus_extra(cross_entropy(logits, batch[1]), features)


class GradientPenalty(Edited):
    def training_step(self, batch, batch_idx):
        x = batch[0].clone().requires_grad_()
        features = self.body(x)
        loss = cross_entropy(self.head(features), batch[1])
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return self.plus_extra(loss + slope.square().sum(), features)


class Jacobian(Edited):
    def training_step(self, batch, batch_idx):
        jacobian = torch.func.vmap(torch.func.jacrev(self.forward))(batch[0])
        return super().training_step(batch, batch_idx) + jacobian.square().mean()


@pytest.mark.parametrize(
    "kind",
    [
        ReturnsDict,
        SkipsABatch,
        LineSearch,
        TwoViews,
        Checkpointed,
        CheckpointedHead,
        Adversarial,
        AdversarialAndCheckpointed,
        UsesTheGradientAtTheFeatures,
        MarginHead,
        GradientPenalty,
        Jacobian,
    ],
)
@pytest.mark.parametrize("where", [{}, {"layers": ["body"]}], ids=["head", "layer"])
@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_kinds_of_step(kind, where):
    compare(kind, adding("op_norm", 0.3), fk.SpectralRegularizer("op_norm", 0.3, **where))


@pytest.mark.parametrize("settings", [{"accumulate_grad_batches": 2}, {"gradient_clip_val": 0.2}])
def test_trainer_settings(settings):
    regularizer = fk.SpectralRegularizer("capacity", 0.3, warmup=0)
    compare(Edited, adding("capacity", 0.3), regularizer, settings=lambda: settings)


@pytest.mark.parametrize(
    "settings",
    [
        lambda: {"plugins": [fp16()]},
        lambda: {"plugins": [fp16(2.0**20)], "max_epochs": 4, "accumulate_grad_batches": 2},
        lambda: {"precision": "bf16-mixed"},
        lambda: {"precision": "bf16-true"},
    ],
    ids=["fp16", "fp16 that overflows at first", "bf16-mixed", "bf16-true"],
)
def test_half_precision_gives_the_same_bits(settings):
    def single(extra):
        return Edited(extra).float()

    regularizer = fk.SpectralRegularizer("isotropy", 0.5)
    compare(single, adding("isotropy", 0.5), regularizer, settings=settings, tolerance=0)


def test_weight_averaging():
    def run(model, *callbacks):
        swa = StochasticWeightAveraging(0.05, swa_epoch_start=2, device="cpu")
        return trained(model, swa, *callbacks, max_epochs=4)

    ours = run(Edited(), fk.SpectralRegularizer("trace", 2.0))
    assert_same_weights(ours, run(Edited(adding("trace", 2.0))), unlike=run(Edited()))


@pytest.mark.parametrize("where", [{}, {"layers": ["body"]}], ids=["head", "layer"])
def test_a_compiled_model_keeps_one_graph_and_logs_the_same(where):
    def run(model):
        regularizer = fk.SpectralRegularizer("op_norm", 0.3, **where)
        trainer = make_trainer(regularizer, limit_val_batches=0, max_epochs=5)
        trainer.fit(model, loader(TRAIN, 6, drop_last=True))
        return dict(trainer.callback_metrics)

    torch.compiler.reset()
    compiled = torch.compile(Net(), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(run(compiled), run(Net()), rtol=1e-9, atol=0)
    by_hand, plain = Edited(adding("op_norm", 0.3)), Edited()
    for model in (by_hand, plain):
        make_trainer(limit_val_batches=0, max_epochs=5).fit(model, loader(TRAIN, 6, drop_last=True))
    assert_same_weights(compiled, by_hand, unlike=plain)


@pytest.mark.parametrize("kind", [Edited, Adversarial])
def test_one_of_several_compiled_twins(kind):
    def run(compiled, weight=0.5):
        model = kind()
        model.body = nn.Sequential(Block(), Block(), Block(), *model.body)
        for block in model.body[:3] if compiled else ():
            block.compile(backend="aot_eager", fullgraph=True)
        regularizer = fk.SpectralRegularizer("trace", weight, layers="body.1.linear")
        return trained(model, regularizer, batch_size=19, max_epochs=4)

    torch.compiler.reset()
    assert_same_weights(run(True), run(False), unlike=run(False, 0))
    assert torch._dynamo.config.skip_nnmodule_hook_guards


def test_layers_are_summed_and_read_before_an_in_place_activation():
    class Inner(Edited):
        def training_step(self, batch, batch_idx):
            self.inputs = batch[0]
            return super().training_step(batch, batch_idx)

    def both(model, features):
        return 0.4 * sum(penalty("isotropy", f) for f in (model.body[0](model.inputs), features))

    compare(Inner, both, fk.SpectralRegularizer("isotropy", 0.4, layers=["body.0", "body.3"]))


def test_regularizers_stack_with_each_other_and_a_monitor():
    def three(model, features):
        c = features.T @ features / len(features)
        return 0.3 * penalty("trace", features) + 0.1 * c.square().sum() + c[0, 1]

    compare(
        Edited,
        three,
        fk.SpectralRegularizer("trace", 0.3),
        fk.FeatureKernelMonitor(layers=["body"]),
        fk.SpectralRegularizer(lambda c: c.square().sum(), 0.1, layers=["body"]),
        fk.SpectralRegularizer(lambda c: c[0, 1], 1),
    )


@pytest.mark.parametrize(
    ("options", "steps"), [({}, 3), ({"warmup": 0.5}, 6), ({"warmup": 1}, 1), ({"warmup": 1.0}, 12)]
)
def test_warmup(options, steps):
    def ramped(model, features):
        return min(1, model.global_step / steps) * adding("capacity", 0.25)(model, features)

    regularizer = fk.SpectralRegularizer("capacity", 0.25, **options)
    settings = {"max_epochs": 6, "accumulate_grad_batches": 2}  # 12 steps
    compare(Edited, ramped, regularizer, settings=lambda: settings)


def test_a_floor_leaves_only_the_excess():
    values = []

    def excess(model, features):
        values.append(penalty("capacity", features, model.head).item())
        return 0.5 * (penalty("capacity", features, model.head) - 0.4).clamp(min=0)

    compare(Edited, excess, fk.SpectralRegularizer("capacity", 0.5, warmup=0, floor=0.4))
    assert min(values) < 0.4 < max(values)


def test_alpha_reaches_the_penalty():
    regularizer = fk.SpectralRegularizer("power_law", 0.1, alpha=3)
    compare(Edited, lambda _, features: 0.1 * fk.penalties.power_law(features, 3), regularizer)


def test_manual_optimization_with_the_plain_function():
    class Manual(Edited):
        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()

    manual = Manual(lambda model, features: 0.3 * fk.penalties.op_norm(features))
    manual.automatic_optimization = False
    automatic = trained(Net(), fk.SpectralRegularizer("op_norm", 0.3))
    assert_same_weights(trained(manual), automatic, unlike=trained(Net()))


def test_a_weight_of_zero_changes_no_bit():
    def run(*callbacks):
        model = Net(noisy=True)
        nn.utils.parametrizations.spectral_norm(model.head)
        return weights(trained(model, *callbacks))

    regularizers = (
        fk.SpectralRegularizer("capacity", 0),
        fk.SpectralRegularizer("trace", 0, layers="body.0"),
    )
    assert torch.equal(run(*regularizers), run())


@pytest.mark.parametrize(
    "make",
    [lambda: fk.SpectralRegularizer("capacity"), lambda: fk.SpectrumController(effective_rank=2)],
)
def test_copies_are_inert_and_nothing_is_left_behind(make):
    class Copier(Callback):
        def on_before_backward(self, trainer, model, loss):
            torch.save([model, trainer.callbacks[0]], io.BytesIO())
            copy.deepcopy(model)(TRAIN.tensors[0]).sum().backward()

    model, trainer = Net(), make_trainer(make(), Copier(), limit_val_batches=0)
    trainer.fit(model, loader(TRAIN, 8))
    assert_same_weights(model, trained(Net(), make()), unlike=trained(Net()), tolerance=0)
    assert count_hooks(model) == 0
    assert "training_step" not in vars(trainer.strategy)


def test_the_lightning_namespace():
    import lightning.pytorch as other

    class Twin(other.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(Net().body, Net().head)

        def training_step(self, batch):
            return cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)

    ours = trained(Twin(), fk.SpectralRegularizer("trace", 2.0), trainer_class=other.Trainer)
    assert_same_weights(ours, trained(Edited(adding("trace", 2.0))), unlike=trained(Net()))
