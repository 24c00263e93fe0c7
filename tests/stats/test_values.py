"""The Metrics and FeatureKernel against the n×n formulas and closed forms."""

import json
import math
from pathlib import Path

import pytest
import torch

import lightning_fk as fk
from tests.support import reference
from tests.support.reference import assert_matches, close

CASES = json.loads(Path(__file__).with_name("reference-values.json").read_text())


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def check_everything(expected, features, weight, bias, holdout, ridge):
    spectrum, norm, bound = (
        fk.FeatureKernelSpectrum(),
        fk.RKHSNorm(ridge),
        fk.OperatorNormBound(ridge),
    )
    for batch in features.split(2):
        spectrum.update(batch)
        norm.update(batch, weight, bias)
        bound.update(batch, weight, bias)
    if holdout is not None:
        bound.update(holdout, weight, bias, holdout=True)
    assert spectrum.compute().tolist() == close(expected["eigenvalues"])
    assert norm.compute().item() == close(expected["rkhs_norm"])
    assert bound.compute().item() == close(expected["norm_bound"], "norm_bound")

    kernel = fk.FeatureKernel.from_features(
        features, weight=weight, bias=bias, holdout=holdout, ridge=ridge
    )
    assert_matches(kernel.summary(), expected)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_stored_reference_values(case):
    features, weight, bias, holdout = (
        torch.tensor(case[key]) if case[key] else None
        for key in ("features", "weight", "bias", "holdout")
    )
    check_everything(case["expected"], features, weight, bias, holdout, case["ridge"])
    # The stored values also vouch for the reference that the other tests rely on.
    ours = reference.spectrum(features) | reference.norms(
        features, weight, bias, holdout, case["ridge"]
    )
    assert_matches(ours, case["expected"])


@pytest.mark.parametrize("ridge", [None, 1e-3, 10.0])
@pytest.mark.parametrize("has_bias", [True, False], ids=["bias", "no bias"])
@pytest.mark.parametrize(
    ("n", "d", "outputs", "dead", "held_out"),
    [
        pytest.param(14, 5, 3, 0, 0, id="n > d"),
        pytest.param(4, 9, 2, 0, 0, id="n < d"),
        pytest.param(12, 7, 2, 3, 0, id="dead units"),
        pytest.param(6, 1, 1, 0, 0, id="d = 1"),
        pytest.param(1, 4, 2, 0, 0, id="n = 1"),
        pytest.param(10, 4, 1, 0, 5, id="holdout in the span"),
        pytest.param(3, 9, 4, 2, 3, id="holdout widens the span"),
    ],
)
def test_gram_matrix_formulas(n, d, outputs, dead, held_out, has_bias, ridge):
    points = randn(n + held_out, d) + 0.5
    points[:, :dead] = 0
    features, holdout = points[:n], points[n:] if held_out else None
    weight, bias = randn(outputs, d), randn(outputs) if has_bias else None
    expected = reference.spectrum(features) | reference.norms(
        features, weight, bias, holdout, ridge
    )
    check_everything(expected, features, weight, bias, holdout, ridge)

    per_output = fk.RKHSNorm(ridge, reduction="none")(features, weight, bias)
    assert per_output.tolist() == close(expected["output_norms"])


def test_a_head_with_more_outputs_than_one_block():
    features, weight, bias = randn(3, 4), randn(1100, 4), randn(1100)
    rows = torch.cat([features, torch.ones(3, 1)], dim=1)
    w = torch.cat([weight, bias[:, None]], dim=1).T
    fitted = rows.T @ torch.linalg.solve(rows @ rows.T + 0.5 * torch.eye(3), rows @ w)
    kernel = fk.FeatureKernel.from_features(features, weight=weight, bias=bias, ridge=0.5)
    assert kernel.output_norms.tolist() == close(fitted.norm(dim=0).tolist())
    residual = torch.linalg.pinv(rows) @ rows @ w - fitted
    assert kernel.summary()["norm_residual"] == close(residual.norm().item())


def test_centring_survives_a_mean_a_million_times_the_spread():
    features = randn(20, 4) + 1e6
    metric = fk.FeatureKernelSpectrum(centered=True)
    for batch in features.split(3):
        metric.update(batch)
    assert metric.compute().tolist() == close(reference.spectrum(features, True)["eigenvalues"])


def test_centring_leaves_the_norms_alone():
    features, weight = randn(8, 3) + 2, randn(2, 3)
    kernel = fk.FeatureKernel.from_features(features, weight=weight, centered=True)
    expected = reference.spectrum(features, centered=True) | reference.norms(features, weight)
    assert_matches(kernel.summary(), expected)


def test_constant_features_have_no_centred_spectrum():
    metric = fk.FeatureKernelSpectrum(centered=True)
    for size in (3, 7, 11):
        metric.update(torch.tensor([0.1, 1 / 3], dtype=torch.float64).expand(size, 2))
    assert metric.compute().tolist() == [0, 0]


def test_zero_features_give_zeros():
    summary = fk.FeatureKernel.from_features(torch.zeros(5, 3), weight=randn(2, 3)).summary()
    assert summary.pop("num_samples") == 5
    assert summary.pop("head_outside_span") == summary.pop("dead_units") == 1
    assert set(summary.values()) == {0}


def test_a_zero_head_gives_zeros():
    summary = fk.FeatureKernel.from_features(randn(5, 3), weight=torch.zeros(2, 3)).summary()
    for name in ("rkhs_norm", "norm_gap", "norm_residual", "norm_bound", "head_outside_span"):
        assert summary[name] == 0


def test_autocast_does_not_lower_the_precision():
    features = torch.randint(-9, 9, (300, 6)).float() @ torch.randint(-9, 9, (6, 128)).float()
    with torch.autocast("cpu", torch.bfloat16):
        eigenvalues = fk.FeatureKernelSpectrum()(features)
    exact = torch.linalg.svdvals(features.double())[:6].square() / 300
    assert eigenvalues.tolist() == close(exact.tolist() + [0] * 122)


def test_the_polynomial_kernel_of_example_4_1():
    x = (torch.arange(20_000, dtype=torch.float64) + 0.5) / 10_000 - 1
    features = torch.stack([x**0, math.sqrt(2) * x, x**2], dim=1)
    eigenvalues = fk.FeatureKernel.from_features(features).eigenvalues
    assert eigenvalues.tolist() == pytest.approx([1.12068331, 2 / 3, 0.07931669], abs=1e-8)


@pytest.mark.parametrize("centered", [False, True])
def test_eigenfunctions_follow_equation_4_16(centered):
    features, new = randn(4, 6), randn(3, 6)
    kernel = fk.FeatureKernel.from_features(features, centered=centered)
    shift = features.mean(dim=0) if centered else 0
    rank = 3 if centered else 4
    values, vectors = torch.linalg.eigh((features - shift) @ (features - shift).T / 4)
    values, vectors = values.flip(0)[:rank], 2 * vectors.flip(1)[:, :rank]
    expected = (new - shift) @ (features - shift).T @ vectors / (4 * values)

    found = kernel.eigenfunctions(new)
    torch.testing.assert_close(found * (found * expected)[0].sign(), expected)
    on_sample = kernel.eigenfunctions(features)
    torch.testing.assert_close(on_sample.T @ on_sample / 4, torch.eye(rank).double())


def test_a_kernel_is_frozen():
    features, weight = randn(6, 3), randn(2, 3)
    expected = reference.spectrum(features) | reference.norms(features, weight)
    kernel = fk.FeatureKernel.from_features(features, weight=weight)
    for tensor in (features, weight, kernel.eigenvalues, kernel.output_norms):
        tensor.zero_()
    assert_matches(kernel.summary(), expected)
    with pytest.raises(AttributeError):
        kernel.centered = True


def test_a_kernel_without_a_head_says_how_to_get_norms():
    with pytest.raises(ValueError, match="weight="):
        _ = fk.FeatureKernel.from_features(randn(3, 2)).output_norms
    with pytest.raises(ValueError, match="`weight` too"):
        fk.FeatureKernel.from_features(randn(3, 2), holdout=randn(3, 2))
