"""The tools on a FeatureKernel, against the thesis's n×n formulas and scikit-learn."""

import pytest
import torch
from sklearn.linear_model import RidgeClassifier
from torch import nn
from torch.testing import assert_close

import lightning_fk as fk
from lightning_fk import analysis
from tests.support import reference
from tests.support.models import TRAIN, VAL, Net, count_hooks, data, loader, make_trainer
from tests.support.special_models import Counting

X, NEW = TRAIN.tensors[0], VAL.tensors[0]


def kernel_of(model, inputs=X, **options):
    return fk.feature_kernel(model, [inputs], progress=False, **options)


@pytest.mark.parametrize(
    "options", [{}, {"centered": True}, {"normalize": True}, {"layer": "body.0"}]
)
def test_mercer_features_are_orthonormal_and_differentiable(options):
    model = Net(noisy=True)
    kernel = kernel_of(model, **options)
    mercer = analysis.MercerFeatures(kernel, model)
    u = mercer(X)
    assert_close(u.T @ u / len(X), torch.eye(kernel.rank).double(), rtol=0, atol=1e-9)
    assert torch.autograd.gradcheck(mercer, NEW[:2].clone().requires_grad_())
    assert model.training
    assert count_hooks(model) == 0


def test_mercer_features_are_those_of_eq_4_16_and_can_be_cut():
    model = Net().requires_grad_(False)
    kernel, features, new = kernel_of(model), model.body(X), model.body(NEW)
    n = len(X)
    values, vectors = (
        part.flip(-1)[..., :5] for part in torch.linalg.eigh(features @ features.T / n)
    )
    truth = new @ features.T @ (vectors * n**0.5) / (n * values)
    u = analysis.MercerFeatures(kernel, model)(NEW)
    assert_close(u * (u * truth).sum(dim=0).sign(), truth, rtol=1e-9, atol=1e-12)
    assert_close(analysis.MercerFeatures(kernel, model, first=2)(NEW), u[:, :2])
    assert_close(analysis.MercerFeatures(kernel, last=2)(new), u[:, [4, 3]])


def test_the_tools_take_the_monitors_latest_result_or_a_bare_backbone():
    model, monitor = Net(), fk.FeatureKernelMonitor(layers="body.0")
    make_trainer(monitor).validate(model, loader(VAL), verbose=False)
    features = model.body(NEW).detach()
    bare = fk.FeatureKernel.from_features(features)
    assert_close(analysis.features_of(monitor.latest["val"], model, loader(VAL)), features)
    assert_close(analysis.features_of(bare, model.body, loader(VAL)), features)
    u = analysis.MercerFeatures(monitor.latest["val"], model)(NEW)
    assert_close(u, analysis.MercerFeatures(bare, model.body)(NEW))
    for key in ("val", "val/body.0"):
        mercer = analysis.MercerFeatures(monitor.latest[key], model)
        assert (mercer(analysis.excite(mercer, 0, NEW, (-4, 4), steps=3)) > mercer(NEW))[:, 0].all()


def test_extreme_samples():
    features = torch.tensor([[1.0, 0.1], [-5, 0.1], [3, -0.1], [torch.nan, 0], [0, 0.3]])
    kernel = fk.FeatureKernel.from_features(torch.tensor([[2.0, 0.0], [0.0, 1.0]]))
    found = analysis.extreme_samples(kernel, features, 0, count=2)
    assert (found.most.tolist(), found.least.tolist()) == ([2, 0], [1, 4])
    assert analysis.extreme_samples(kernel, features, 1, count=1).most.tolist() == [4]


@pytest.mark.parametrize("minimize", [False, True])
def test_ascent_on_a_linear_feature_ends_in_the_right_corner(minimize):
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2)).double()
    mercer = analysis.MercerFeatures(kernel_of(model), model)
    slope = (mercer(torch.eye(4).double()) - mercer(torch.zeros(1, 4).double()))[:, 1]
    low, high = -torch.arange(1.0, 5).double(), torch.tensor(2.0).double()
    with torch.no_grad():
        found = analysis.excite(mercer, 1, 9 * NEW[:3], (low, high), minimize=minimize)
    assert_close(found, torch.where((slope > 0) != minimize, high, low).expand(3, 4))
    assert all(parameter.grad is None for parameter in model.parameters())


def test_ascent_in_half_precision_and_inference_mode():
    model = Net().half()
    with torch.inference_mode():
        mercer = analysis.MercerFeatures(kernel_of(model, X.half()), model)
        found = analysis.excite(mercer, 1, NEW.half(), (-4 * torch.ones(4), 4), steps=30)
    assert (mercer(found) > mercer(NEW.half()))[:, 1].all()


def test_mercer_features_keep_their_state_and_leave_the_models_alone():
    model = Net()
    model.body.append(Counting())
    mercer, other = (analysis.MercerFeatures(kernel_of(model, x), model) for x in (X, NEW))
    other.load_state_dict(mercer.state_dict())
    assert torch.equal(other(NEW), mercer(NEW))
    assert not any(buffer.any() for buffer in model.buffers())


def test_influence_from_other_rows_than_the_samples_is_warned_of():
    features = Net().body(NEW).detach()
    with pytest.warns(UserWarning, match="13 rows, but the kernel's sample had 19"):
        analysis.influential_samples(kernel_of(Net()), features, features[0])


def test_ascent_finds_a_peak_inside_the_bounds():
    class Bump(nn.Module):
        def forward(self, x):
            return (-(x - 0.3).square().sum(dim=1, keepdim=True)).exp()

    mercer = analysis.MercerFeatures(fk.FeatureKernel.from_features(Bump()(X)), Bump())
    assert_close(
        analysis.excite(mercer, 0, NEW, (-1, 1)), torch.full_like(NEW, 0.3), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("fitted_on_the_sample", [False, True])
def test_importance_is_that_of_scikit_learns_ridge_classifier(centered, fitted_on_the_sample):
    model = Net().requires_grad_(False)
    inputs = [data(300, seed).tensors[0] for seed in range(2)]
    train, test = ((model.body(x), x[:, :3].argmax(dim=1)) for x in inputs)
    kernel = kernel_of(model, inputs[0] if fitted_on_the_sample else X, centered=centered)
    found = analysis.importance(kernel, train, test)
    for k in range(1, 6):
        for side in ("first", "last"):
            cut = analysis.MercerFeatures(kernel, **{side: k})
            classifier = RidgeClassifier(alpha=300e-6).fit(cut(train[0]), train[1])
            assert getattr(found, side)[k - 1] == pytest.approx(
                classifier.score(cut(test[0]), test[1])
            )
        predictions = analysis.truncated_head(kernel, k)(test[0]).argmax(dim=1)
        assert found.head[k - 1] == (predictions == test[1]).double().mean()
    assert found.first[-1] > 0.7


@pytest.mark.parametrize("centered", [False, True])
def test_the_truncated_head_sees_the_best_approximation_of_that_rank(centered):
    model = Net().requires_grad_(False)
    kernel, features = kernel_of(model, centered=centered), model.body(X)
    mean = features.mean(dim=0) * centered
    u, s, vh = torch.linalg.svd(features - mean, full_matrices=False)
    state = torch.get_rng_state()
    for k in (2, 5):
        approximation = mean + u[:, :k] * s[:k] @ vh[:k]
        assert_close(analysis.truncated_head(kernel, k)(features), model.head(approximation))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_head_with_one_logit_and_one_for_other_classes():
    features, w = torch.randn(50, 3).double(), torch.randn(3).double()
    kernel, split = fk.FeatureKernel.from_features(features, weight=w), (features, features @ w > 0)
    assert analysis.importance(kernel, split, split).head[-1] == 1
    three = features, torch.arange(50) % 3
    assert analysis.importance(kernel, three, three).head is None


@pytest.mark.parametrize("rows", [3, 19])
@pytest.mark.parametrize("has_bias", [False, True])
def test_the_representer_form_is_that_of_eq_4_4(rows, has_bias):
    model = Net().requires_grad_(False)
    features, query = model.body(X[:rows]), model.body(NEW[0])
    weight, bias = model.head.weight, model.head.bias if has_bias else None
    kernel = fk.FeatureKernel.from_features(features, weight=weight, bias=bias, ridge=0.01)
    f, z = (nn.functional.pad(part, (0, int(has_bias)), value=1.0) for part in (features, query))
    w = torch.cat([weight, bias[:, None]], dim=1) if has_bias else weight
    b = torch.linalg.solve(f @ f.T + 0.01 * torch.eye(rows).double(), f @ w.T)
    assert_close(analysis.representer_coefficients(kernel, features[1:]), b[1:], rtol=1e-9, atol=0)

    found = analysis.influential_samples(kernel, features, query, count=2)
    assert found.output == (w @ z).argmax()
    contributions = b[:, found.output] * (f @ z)
    assert found.indices.tolist() == contributions.abs().topk(2).indices.tolist()
    assert_close(found.contributions, contributions[found.indices], rtol=1e-9, atol=0)
    whole = analysis.influential_samples(kernel, features, query, output=1, count=rows)
    assert_close(whole.contributions.sum(), z @ f.T @ b[:, 1])

    ridges = [1e-6, 0.01, 30]
    truth = [reference.norms(features, weight, bias, ridge=ridge)["rkhs_norm"] for ridge in ridges]
    assert analysis.norm_path(kernel, ridges).tolist() == reference.close(truth)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda kernel, f: analysis.MercerFeatures(kernel, first=6), "from 1 to 5"),
        (lambda kernel, f: analysis.MercerFeatures(kernel, first=1, last=1), "not both"),
        (lambda kernel, f: analysis.MercerFeatures(kernel, Net().body), "no module 'head'"),
        (lambda kernel, f: analysis.MercerFeatures(kernel)(X), "width"),
        (lambda kernel, f: analysis.extreme_samples(kernel, f, 0, -1), "at least 1"),
        (lambda kernel, f: analysis.extreme_samples(kernel, f, 5), "from 0 to 4"),
        (
            lambda kernel, f: analysis.excite(analysis.MercerFeatures(kernel), 0, f, (1, 0)),
            "low < high",
        ),
        (lambda kernel, f: analysis.importance(kernel, (f, f[:, 0]), (f, f[:, 0])), "class index"),
        (lambda kernel, f: analysis.influential_samples(kernel, f, f), "one input"),
        (lambda kernel, f: analysis.influential_samples(kernel, f, f[0], output=3), "from 0 to 2"),
        (lambda kernel, f: analysis.norm_path(kernel, [1, 0]), "must be a positive"),
        (lambda kernel, f: analysis.norm_path(kernel_of(Net(), layer="body"), [1]), "has no head"),
        (
            lambda kernel, f: analysis.truncated_head(kernel_of(Net(), normalize=True), 1),
            "normalize",
        ),
    ],
)
def test_bad_input(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(kernel_of(Net()), Net().body(X).detach())


def test_a_recurrent_model_is_differentiated_without_cudnn():
    def as_cudnn(rnn, args, output):
        if torch.backends.cudnn.enabled and not rnn.training and output[0].requires_grad:
            output[0].register_hook(lambda _: pytest.fail("cuDNN has no backward in eval mode"))

    model = nn.Sequential(nn.GRU(4, 3)).double()
    mercer = analysis.MercerFeatures(kernel_of(model, layer="0"), model)
    model[0].register_forward_hook(as_cudnn)
    assert (
        mercer(analysis.excite(mercer, 0, X, (-3, 3), steps=2))[:, 0].sum() > mercer(X)[:, 0].sum()
    )
    assert torch.backends.cudnn.enabled
