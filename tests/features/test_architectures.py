"""Heads and layers of the kinds that real models have, against features taken by hand."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, linear, normalize
from torch.nn.utils import parametrizations, prune

import lightning_fk as fk
from tests.support import reference
from tests.support.handwritten import Edited, adding, assert_same_weights, penalty
from tests.support.models import (
    TRAIN,
    VAL,
    Net,
    expected,
    first,
    fit,
    loader,
    make_trainer,
    trained,
)
from tests.support.reference import assert_matches

X = VAL.tensors[0]


def validated(model, batches=None, **options):
    trainer = make_trainer(fk.FeatureKernelMonitor(**options))
    return trainer.validate(model, loader(VAL) if batches is None else batches, verbose=False)[0]


class Segmenter(Edited):
    def __init__(self, extra=None, dimensions=2):
        super().__init__(extra)
        convolution = {1: nn.Conv1d, 2: nn.Conv2d}[dimensions]
        image = nn.Unflatten(1, {1: (1, 4), 2: (1, 2, 2)}[dimensions])
        self.body = nn.Sequential(image, convolution(1, 5, 3, padding=1), nn.Tanh()).double()
        self.head = convolution(5, 3, 1).double()

    def training_step(self, batch, batch_idx):
        maps = self.body(batch[0])
        loss = cross_entropy(self.head(maps).flatten(2).mean(dim=2), batch[1])
        return self.plus_extra(loss, maps.flatten(2).mT)


@pytest.mark.parametrize("dimensions", [1, 2])
def test_a_convolutional_head_has_a_row_for_each_position(dimensions):
    model = Segmenter(dimensions=dimensions).requires_grad_(False)
    maps = model.body(X[:3]).flatten(2)
    rows = maps.mT.reshape(-1, 5)
    norms = reference.norms(rows, model.head.weight.view(3, 5), model.head.bias)
    logged = validated(model, loader(first(VAL, 3)), layers="body.1")
    assert_matches(logged, reference.spectrum(rows) | norms, "fk_val/")
    assert_matches(
        logged, reference.spectrum(model.body[:2](X[:3]).flatten(2).mean(2)), "fk_val/body.1/"
    )


def test_a_convolutional_head_can_be_regularised():
    ours = trained(Segmenter(), fk.SpectralRegularizer("capacity", 0.3, warmup=0))
    by_hand = trained(Segmenter(adding("capacity", 0.3)))
    assert_same_weights(ours, by_hand, unlike=trained(Segmenter()))


@pytest.mark.parametrize(
    "options", [{"kernel_size": 2}, {"stride": 2}, {"padding": 1}, {"groups": 5}]
)
def test_any_other_convolution_is_a_head_without_norms(options, information):
    model = Segmenter()
    model.head = nn.Conv2d(5, 5, **{"kernel_size": 1} | options).double()
    logged = validated(model, loader(first(VAL, 3)))
    rows = model.body(X[:3]).detach().movedim(1, -1).reshape(-1, 5)
    assert_matches(logged, reference.spectrum(rows), "fk_val/")
    assert "fk_val/rkhs_norm" not in logged
    assert sum("but not its norms" in line for line in information) == 1


class LayerNorm2d(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class ChannelNorm(LayerNorm2d):
    pass


@pytest.mark.parametrize(
    ("norm", "shape", "to_rows"),
    [
        (LayerNorm2d(2), (2, 1, 2), lambda maps: maps.mean(dim=(2, 3))),
        (ChannelNorm(4), (4, 1, 1), lambda maps: maps.flatten(1)),
        (nn.LayerNorm([1, 2]), (2, 1, 2), lambda maps: maps.mean(dim=(2, 3))),
        (nn.RMSNorm(4), (1, 1, 4), lambda tokens: tokens.flatten(1)),
    ],
)
def test_the_feature_axis_of_a_normalisation(norm, shape, to_rows):
    model = Net().requires_grad_(False)
    model.body = nn.Sequential(nn.Unflatten(1, shape), norm.double(), nn.Flatten(), *model.body)
    rows = to_rows(model.body[:2](X)).detach()
    kernel = fk.FeatureKernelMonitor(layers="body.1")
    make_trainer(kernel).validate(model, loader(VAL), verbose=False)
    found = kernel.latest["val/body.1"]
    assert (found.num_samples, found.num_features) == rows.shape
    assert found.summary()["trace"] == pytest.approx(rows.square().sum(dim=1).mean().item())


class Recurrent(Edited):
    """Its layers return a tuple, and a dict with a loss in front."""

    class Block(nn.Module):
        def forward(self, x):
            return {"loss": x.sum(), "ids": x.long(), "hidden": x.tanh(), "other": x}

    def __init__(self, extra=None):
        super().__init__(extra)
        self.rnn, self.block = nn.LSTM(2, 5, batch_first=True).double(), self.Block()

    def states(self, x):
        return self.rnn(x.view(-1, 2, 2))[0]

    def forward(self, x):
        self.seen = self.states(x)
        return self.head(self.block(self.seen)["hidden"][:, -1])

    def training_step(self, batch, batch_idx):
        return self.plus_extra(cross_entropy(self(batch[0]), batch[1]), vars(self).pop("seen"))


def test_tuples_and_dicts_give_their_first_real_tensor():
    model = Recurrent().requires_grad_(False)
    logged, states = validated(model, layers=["rnn", "block"]), model.states(X).flatten(end_dim=1)
    assert_matches(logged, reference.spectrum(states), "fk_val/rnn/")
    assert_matches(logged, reference.spectrum(states.tanh()), "fk_val/block/")


def test_tuples_and_dicts_can_be_regularised():
    by_hand = Recurrent(lambda _, f: 3 * (penalty("trace", f) + penalty("trace", f.tanh())))
    ours = trained(Recurrent(), fk.SpectralRegularizer("trace", 3, layers=["rnn", "block"]))
    assert_same_weights(ours, trained(by_hand), unlike=trained(Recurrent()))


def test_a_transform_takes_anything_else():
    model = Recurrent().requires_grad_(False)
    states = model.states(X)
    logged = validated(model, layers=["rnn", "block"], transform={"r*": lambda out: out[1][0][0]})
    assert_matches(logged, reference.spectrum(states[:, -1]), "fk_val/rnn/")
    assert_matches(logged, reference.spectrum(states.tanh().flatten(end_dim=1)), "fk_val/block/")
    logged = validated(model, layers="block", transform=lambda out: out["other"][:, 0])
    assert_matches(logged, reference.spectrum(states[:, 0]), "fk_val/block/")
    assert_matches(logged, reference.spectrum(states[:, -1].tanh()), "fk_val/")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transform": torch.relu}, "Pass `layers=`"),
        ({"layers": "rnn", "transform": {"rnn": 3}}, "dict from layer names to functions"),
        ({"layers": "rnn", "transform": {"block": torch.relu}}, "none of the layers"),
        ({"layers": "rnn", "transform": lambda out: out[1]}, "returned tuple from `transform`"),
        ({"layers": "rnn.*"}, r"no module 'rnn\.\*'"),
    ],
)
def test_a_bad_transform_or_pattern(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        validated(Recurrent(), **options)


@pytest.mark.parametrize(
    ("pattern", "names"),
    [("body.*", ["body.0", "body.1"]), ("**.0", ["body.0", "body.0.0"]), ("b*", ["body"])],
)
def test_wildcards(pattern, names):
    model = Net().requires_grad_(False)
    model.body = nn.Sequential(nn.Sequential(*model.body[:3]), model.body[3])
    logged = validated(model, head=False, layers=pattern)
    assert {key.split("/")[1] for key in logged} == set(names)
    outputs = {"body.0": model.body[0](X), "body.0.0": model.body[0][0](X)}
    for name in names:
        assert_matches(
            logged, reference.spectrum(outputs.get(name, model.body(X))), f"fk_val/{name}/"
        )


def test_wildcards_in_a_regularizer():
    ours = trained(Net(), fk.SpectralRegularizer("trace", 1, layers=["body.*", "body.0"]))
    listed = trained(
        Net(), fk.SpectralRegularizer("trace", 1, layers=[f"body.{i}" for i in range(4)])
    )
    assert_same_weights(ours, listed, unlike=trained(Net()), tolerance=0)


def test_a_head_that_is_called_twice():
    class Twice(Net):
        def validation_step(self, batch, batch_idx):
            self(batch[0])
            self(-batch[0])

    both = torch.utils.data.TensorDataset(torch.cat([X, -X]))
    assert_matches(validated(Twice()), expected(Net(), both), "fk_val/")


class Lazy(Net):
    def __init__(self):
        super().__init__()
        self.head = nn.LazyLinear(3, dtype=torch.float64)


class Late(Net):
    def __init__(self):
        super().__init__()
        del self.body, self.head

    def configure_model(self):
        self.body, self.head = Net().body, Net().head


@pytest.mark.parametrize("kind", [Lazy, Late])
def test_a_model_that_is_not_there_yet(kind):
    regularizer = fk.SpectralRegularizer("capacity", warmup=0)
    trainer = fit(model := kind(), fk.FeatureKernelMonitor(), regularizer)
    assert_matches(trainer.callback_metrics, expected(model, VAL), "fk_val/")
    assert trainer.callback_metrics["fk_shaping/capacity/grad_ratio"] > 0


@pytest.mark.parametrize(
    "wrap",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        lambda head: prune.l1_unstructured(head, "weight", 0.5),
    ],
)
@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
def test_a_reparametrised_head_is_measured_by_the_weight_that_it_applies_now(wrap):
    model, monitor = Net(), fk.FeatureKernelMonitor()
    wrap(model.head)
    features = model.body(TRAIN.tensors[0]).detach()
    trained(model, monitor, batch_size=19, max_epochs=1)
    with torch.no_grad():
        bias = model.head.eval()(torch.zeros(5).double())
        weight = (model.head(torch.eye(5).double()) - bias).T
    assert_matches(monitor.latest["train"].summary(), reference.norms(features, weight, bias))


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.lora_A, self.lora_B = nn.Linear(5, 2).double(), nn.Linear(2, 3).double()

    def forward(self, x):
        return self.base(x) + self.lora_B(self.lora_A(x))


class Cosine(nn.Linear):
    def __init__(self, base):
        super().__init__(5, 3, bias=False, dtype=torch.float64)

    def forward(self, x):
        return linear(normalize(x), normalize(self.weight))


def test_a_head_with_an_adapter_has_the_norms_of_the_merged_weight():
    model = Net()
    head = model.head = LoRA(model.head)
    weight = head.base.weight + head.lora_B.weight @ head.lora_A.weight
    bias = head.base.bias + head.lora_B(head.lora_A.bias)
    truth = reference.norms(model.body(X).detach(), weight.detach(), bias.detach())
    assert_matches(validated(model), truth, "fk_val/")


def test_a_head_that_does_more_than_its_weight_gets_no_norms():
    model, cause = Net(), "not affine"
    model.head = Cosine(model.head)
    with pytest.warns(UserWarning, match=f"'head'.*{cause}.*not its norms"):
        logged = validated(model)
    assert_matches(logged, reference.spectrum(model.body(X).detach()), "fk_val/")
    assert "fk_val/rkhs_norm" not in logged
    with pytest.raises(ValueError, match=cause):
        trained(model, fk.SpectralRegularizer("capacity"))


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x: x, lambda batch: batch),
        (lambda x: (x, 0), lambda batch: batch[0]),
        (lambda x: [x, 0], lambda batch: batch[0]),
        (lambda x: {"name": "a", "x": x}, lambda batch: batch["x"]),
    ],
    ids=["tensor", "tuple", "list", "dict"],
)
def test_kinds_of_batch_and_a_last_one_of_one_row(pack, unpack):
    class Squeezing(Net):
        def forward(self, x):
            return super().forward(x.squeeze())

        def validation_step(self, batch, batch_idx):
            self(unpack(batch))

    batches = loader([pack(x) for x in X.split(4)], None, collate_fn=lambda batch: batch)
    with pytest.warns(UserWarning, match="The probe holds 13"):
        logged = validated(Squeezing(), batches, layers="body", probe=batches)
    assert_matches(logged, expected(Net(), VAL), "fk_val/")
    assert_matches(logged, expected(Net(), VAL), "fk_probe/")
    assert_matches(logged, reference.spectrum(Net().body(X).detach()), "fk_val/body/")
