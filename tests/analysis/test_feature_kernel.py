"""From a model to a FeatureKernel, normalised or not, and to a file and back."""

import copy

import pytest
import torch
from torch.nn.functional import normalize
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler
from torchmetrics import MetricCollection

import lightning_fk as fk
from tests.support import reference
from tests.support.models import PROBE, TRAIN, VAL, Net, count_hooks, expected, fit, loader
from tests.support.processes import ROOT
from tests.support.reference import assert_matches
from tests.support.tokens import MASK, REAL, TOKENS

X = TRAIN.tensors[0]


def test_one_call_leaves_the_model_as_it_was(capsys):
    model = Net(noisy=True)
    model.body[2].eval()
    before, state = copy.deepcopy(model), torch.get_rng_state()
    kernel = fk.feature_kernel(model, loader(TRAIN, shuffle=True), ridge=0.1, centered=True)
    assert "Features" in capsys.readouterr().err
    assert torch.equal(torch.get_rng_state(), state)
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert count_hooks(model) == 0
    assert_matches(kernel.summary(), expected(model, TRAIN, ridge=0.1, centered=True))


def test_a_layer_a_forward_function_and_a_mask():
    model, batches = Net(), [{"tokens": TOKENS, "attention_mask": MASK}]
    options = {"forward": lambda model, batch: model(batch["tokens"]), "progress": False}
    kernel = fk.feature_kernel(model, batches, layer="body.0", **options)
    truth = model.body[0](REAL).detach()
    assert_matches(kernel.summary(), reference.spectrum(truth))
    torch.testing.assert_close(fk.analysis.features_of(kernel, model, batches, **options), truth)


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([], {}, "the loader is empty"),
        (X, {}, r"pass `\[inputs\]`"),
        ([X], {"head": "head", "layer": "body"}, "not both"),
        ([X], {"layer": "bodi"}, "Did you mean 'body'"),
        ([{"tokens": X}], {}, "starting from `forward=lambda module, batch: module"),
        ([X], {"max_width": 4}, "over the limit of 4"),
    ],
)
def test_bad_input_leaves_nothing_behind(batches, options, message):
    model = Net()
    with pytest.raises((TypeError, ValueError), match=message):
        fk.feature_kernel(model, batches, progress=False, **options)
    assert count_hooks(model) == 0
    assert model.training
    assert torch.is_grad_enabled()


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True, "generator": torch.Generator()},
        {"sampler": DistributedSampler(TRAIN, 2, 0)},
        {"batch_size": None, "sampler": BatchSampler(RandomSampler(TRAIN), 4, False)},
    ],
)
def test_a_shuffled_loader_is_read_whole_and_untouched_but_gives_no_ordered_features(options):
    generator = options.get("generator", torch.default_generator)
    model = Net()
    state = generator.get_state()
    kernel = fk.feature_kernel(model, loader(TRAIN, **options), progress=False)
    assert kernel.num_samples == len(TRAIN)
    assert torch.equal(generator.get_state(), state)
    with pytest.raises(ValueError, match="shuffle=False"):
        fk.analysis.features_of(kernel, model, loader(TRAIN, **options))


def test_the_repr():
    kernel = fk.FeatureKernel.from_features(torch.eye(3)[:2] * 2, weight=torch.tensor([3.0, 4, 9]))
    assert repr(kernel) == (
        "FeatureKernel(num_samples=2, num_features=3, rank=2, effective_rank=2, op_norm=2, "
        "rkhs_norm=5)"
    )
    kernel = fk.feature_kernel(Net(), [X], centered=True, progress=False)
    assert repr(kernel).endswith("centered=True, head='head')")


def normalised_truth(model, dataset, holdout=None):
    unit = normalize(model.body(dataset.tensors[0]).detach())
    return expected(model, dataset, holdout) | reference.spectrum(unit)


def test_normalising_changes_the_spectrum_only():
    monitor = fk.FeatureKernelMonitor(layers="body", probe=loader(PROBE), normalize=True)
    logged = fit(model := Net(), monitor).callback_metrics
    truth = normalised_truth(model, VAL)
    assert truth["trace"] == pytest.approx(1)
    assert_matches(logged, truth, "fk_val/")
    assert_matches(logged, normalised_truth(model, PROBE, VAL), "fk_probe/")
    assert logged["fk_val/body/effective_rank"].item() == reference.close(truth["effective_rank"])

    features = model.body(VAL.tensors[0]).detach()
    head = {"weight": model.head.weight, "bias": model.head.bias}
    for kernel in (
        fk.feature_kernel(model, loader(VAL), normalize=True, progress=False),
        fk.FeatureKernel.from_features(features, normalize=True, **head),
    ):
        assert_matches(kernel.summary(), truth)
    for kernel in (monitor.latest["val"], monitor.latest["val/body"]):
        u = kernel.eigenfunctions(7 * features)
        torch.testing.assert_close(u.T @ u / len(u), torch.eye(5).double())


def test_a_normalised_metric_keeps_zero_rows_and_its_own_state_in_a_collection():
    metrics = MetricCollection(
        {"raw": fk.FeatureKernelSpectrum(), "unit": fk.FeatureKernelSpectrum(normalize=True)}
    )
    metrics.update(torch.eye(2))
    metrics.update(torch.tensor([[4.0, 0.0], [0.0, 0.0]]))
    found = metrics.compute()
    assert found["raw"].tolist() == pytest.approx([17 / 4, 1 / 4])
    assert found["unit"].tolist() == pytest.approx([2 / 4, 1 / 4])


def full_kernel():
    """What tests/formats/kernel-1.pt holds."""
    monitor = fk.FeatureKernelMonitor(probe=loader(PROBE), ridge=0.1, centered=True, normalize=True)
    fit(Net(lr=0), monitor, max_epochs=1)
    return monitor.latest["probe"]


def test_the_stored_kernel_of_format_1_opens_whole():
    kernel, model = fk.FeatureKernel.load(ROOT / "tests/formats/kernel-1.pt"), Net()
    unit = normalize(model.body(PROBE.tensors[0]).detach())
    truth = expected(model, PROBE, VAL, ridge=0.1) | reference.spectrum(unit, centered=True)
    assert_matches(kernel.summary(), truth | {"holdout_samples": 13})
    assert repr(kernel).endswith("centered=True, normalized=True, head='head')")


@pytest.mark.parametrize("make", [full_kernel, lambda: fk.FeatureKernel.from_features(X)])
def test_saving_and_loading_changes_nothing(make, tmp_path):
    kernel = make()
    kernel.save("kernel.pt")
    assert [path.name for path in tmp_path.iterdir()] == ["kernel.pt"]
    assert torch.load("kernel.pt", weights_only=True)["version"] == 1
    loaded = fk.FeatureKernel.load("kernel.pt")
    assert (loaded.summary(), repr(loaded)) == (kernel.summary(), repr(kernel))


def rewrite(path, **changes):
    torch.save(torch.load(path, weights_only=True) | changes, path)


def flip_a_bit_of_the_scatter(path):
    content = bytearray(path.read_bytes())
    scatter = torch.load(path, weights_only=True)["sample"]["scatter"]
    content[content.index(scatter.numpy().tobytes()) + 3] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "is damaged"),
        (lambda path: path.write_bytes(b""), "is damaged"),
        (flip_a_bit_of_the_scatter, "is damaged"),
        (lambda path: rewrite(path, width=9), "is damaged"),
        (lambda path: rewrite(path, sample=None), "is damaged"),
        (lambda path: rewrite(path, version=2), "format version 2.*Upgrade"),
        (lambda path: torch.save(X, path), "holds no FeatureKernel"),
    ],
)
def test_a_damaged_or_newer_file(spoil, message, tmp_path):
    fk.FeatureKernel.from_features(X).save(path := tmp_path / "kernel.pt")
    spoil(path)
    with pytest.raises(ValueError, match=message):
        fk.FeatureKernel.load(path)
