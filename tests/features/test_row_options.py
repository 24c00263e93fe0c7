"""Each option for choosing rows does the same, and fails alike, in every use of the reader."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torchmetrics import MeanMetric

import lightning_fk as fk
from tests.support.handwritten import Controller, Edited, assert_same_weights, penalty
from tests.support.loops import shaped
from tests.support.models import TRAIN, Net, count_hooks, loader, make_trainer, trained
from tests.support.reference import close
from tests.support.shaping import by_hand, ratio

X, Y = BATCH = TRAIN.tensors


def one_step(callback, model):
    trainer = make_trainer(callback, max_epochs=1, limit_val_batches=0)
    trainer.fit(model, loader([BATCH], None))
    return trainer.callback_metrics


def monitor(model, **options):
    logged = one_step(fk.FeatureKernelMonitor(False, **options), model)
    return logged["fk_train/body.0/op_norm"].item()


def regularizer(model, **options):
    return one_step(fk.SpectralRegularizer("op_norm", **options), model)[
        "fk_shaping/op_norm/value"
    ].item()


def controller(model, **options):
    logged = one_step(fk.SpectrumController(max_op_norm=1, **options), model)
    return logged["fk_shaping/max_op_norm/value"].item()


def tracker(model, **options):
    with (tracking := fk.Tracker(model, False, **options)).watch("train", BATCH):
        model(X)
    return tracking.report("train")["fk_train/body.0/op_norm"]


def shaper(model, **options):
    with (shaping := fk.Shaper(model, "op_norm", 1, **options)).watch(BATCH):
        model(X)
    return shaping.loss().item()


def kernel(model, layers, **options):
    found = fk.feature_kernel(model, [BATCH], layer=layers, progress=False, **options)
    return found.eigenvalues[0].item()


def features(model, layers, **options):
    known = fk.FeatureKernel.from_features(torch.eye(2 if "transform" in options else 6))
    rows = fk.analysis.features_of(known, model, [BATCH], layer=layers, progress=False, **options)
    return penalty("op_norm", rows).item()


USES = [monitor, regularizer, controller, tracker, shaper, kernel, features]


@pytest.mark.parametrize("use", USES)
def test_a_pattern_a_mask_and_a_transform(use):
    truth = penalty("op_norm", Net().body[0](X[Y > 0])[:, :2].sin()).item()
    options = {"mask": lambda batch: batch[1] > 0, "transform": lambda out: out[:, :2].sin()}
    assert use(Net(), layers="*.0", **options) == close(truth)


def test_the_cap_draws_the_same_rows():
    first, *others = (use(Net(), layers="body.0", max_rows=5) for use in USES)
    assert others == close([first] * len(others))
    assert first != pytest.approx(kernel(Net(), "body.0"), rel=0.01)


@pytest.mark.parametrize(
    "options",
    [
        {"mask": Y > 0},
        {"mask": lambda batch: [True]},
        {"transform": "mean"},
        {"transform": {"body.2": torch.sin}},
        {"transform": lambda out: out.sum()},
        {"max_rows": 0},
        {"layers": "bodi.*"},
    ],
)
def test_the_same_error(options):
    messages = set()
    for use in USES:
        with pytest.raises((TypeError, ValueError)) as caught:
            use(Net(), **{"layers": "body.0"} | options)
        messages.add(str(caught.value))
    assert len(messages) == 1
    assert any(f"`{name}" in messages.copy().pop() for name in (*options, "layers"))


def test_a_kernel_is_of_one_module():
    with pytest.raises(ValueError, match=r"fits \['body.0', 'body.1'.*fk.Tracker"):
        kernel(model := Net(), "body.*")
    assert count_hooks(model) == 0


def test_the_analysis_tools_leave_a_metric_in_forward_alone():
    class Counting(Net):
        def forward(self, x):
            self.mean.update(x)
            return super().forward(x)

    (model := Counting()).mean = MeanMetric()
    model.mean.update(7.0)
    found = fk.feature_kernel(model, [BATCH], progress=False)
    fk.analysis.features_of(found, model, [BATCH], progress=False)
    fk.analysis.MercerFeatures(found, model)(X)
    assert model.mean.compute() == 7


class Keyed(nn.Module):
    """Gives a dict, whose first entry is not the features."""

    def __init__(self, body):
        super().__init__()
        self.inner = body

    def forward(self, x):
        return {"inputs": x, "features": self.inner(x), "count": len(x)}


class WithKeys(Edited):
    def __init__(self, extra=None, **options):
        super().__init__(extra, **options)
        self.body = Keyed(self.body)

    def forward(self, x):
        return self.head(self.body(x)["features"])

    def training_step(self, batch, batch_idx):
        features = self.body(batch[0])["features"]
        return self.plus_extra(cross_entropy(self.head(features), batch[1]), features)


def part(output):
    return 3 * output["features"][:, 1:]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_shaping_through_a_transform_gives_the_weights_by_hand(is_compiled):
    def extra(model, features):
        return 0.5 * penalty("isotropy", part({"features": features}))

    torch.compiler.reset()
    model = WithKeys()
    if is_compiled:
        model.body = nn.Sequential(model.body)
        model.body.compile(backend="aot_eager", fullgraph=True)
    layer = "body.0" if is_compiled else "body"
    ours = trained(model, fk.SpectralRegularizer("isotropy", 0.5, layers=layer, transform=part))
    assert_same_weights(ours, trained(WithKeys(extra)), unlike=trained(WithKeys()))


def test_with_a_transform_both_gradients_are_taken_at_the_layers_output():
    model = WithKeys(lr=0)
    output = model.body(X)
    task = cross_entropy(model.head(output["features"]), Y)
    truth = ratio(2 * penalty("trace", part(output)), task, output["features"])
    logged = one_step(fk.SpectralRegularizer("trace", 2, layers="body", transform=part), model)
    assert logged["fk_shaping/trace/grad_ratio"].item() == close(truth)


def test_calls_that_share_only_a_part_of_their_output_both_count():
    class Forked(nn.Module):
        def forward(self, features, scale):
            return {"shared": features, "features": scale * features}

    model = nn.ModuleDict({"body": Net().body, "fork": Forked()})
    shaper = fk.Shaper(model, "trace", 1, layers="fork", transform=part)
    with shaper.watch():
        hidden = model.body(X)
        outputs = [model.fork(hidden, scale) for scale in (1, 2)]
    assert shaper.loss().item() == close(penalty("trace", torch.cat([*map(part, outputs)])).item())


def test_a_setpoint_pushes_as_hard_whatever_the_scale_of_the_transform():
    by_feedback = Controller(centered=False, effective_rank=4.5)
    theirs = shaped(Net(), loss_of=by_hand(lambda _, f, task: by_feedback(f, task)), epochs=5)
    model = Net()
    scaled = fk.Shaper(model, effective_rank=4.5, layers="body", transform=lambda out: 100 * out)
    assert_same_weights(shaped(model, scaled, epochs=5), theirs, unlike=shaped(Net(), epochs=5))
