"""The head's norms come from Cholesky factors where they can, and no value shows which way."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import lightning_fk as fk
from tests.support import reference
from tests.support.reference import assert_matches, close


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


class Eigenvectors(TorchFunctionMode):
    """Notes the size of each matrix whose eigenvectors are asked for."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.linalg.eigh:
            self.sizes.append(len(args[0]))
        return function(*args, **kwargs or {})


def summary(features, **options):
    with Eigenvectors() as asked:
        return fk.FeatureKernel.from_features(features, **options).summary(), asked.sizes


def dead(points):
    points[:, [1, 4]] = 0


def constant(points):
    points[:, 0], points[:, 2], points[:, 5] = 0.3, -2, 0


def dead_in_the_sample(points):
    points[:12, 3] = 0


def constant_in_the_sample(points):
    points[:12, 3] = 0.7


def all_constant(points):
    points[:] = points[0].clone()


def repeated(points):
    points[:, 1] = points[:, 2]


def repeated_in_the_sample(points):
    points[:12, 1] = points[:12, 2]


@pytest.mark.parametrize("has_holdout", [False, True], ids=["alone", "holdout"])
@pytest.mark.parametrize("has_bias", [True, False], ids=["bias", "no bias"])
@pytest.mark.parametrize(
    "spoil",
    [
        *(dead, constant, dead_in_the_sample, constant_in_the_sample),
        *(all_constant, repeated, repeated_in_the_sample),
    ],
)
def test_only_units_that_depend_on_each_other_need_eigenvectors(spoil, has_bias, has_holdout):
    spoil(points := randn(16, 6) + 0.5)
    features, holdout = points[:12], points[12:] if has_holdout else None
    weight, bias = randn(3, 6), randn(3) if has_bias else None
    expected = reference.norms(features, weight, bias, holdout)
    if has_holdout:
        expected |= reference.steady_chain(features, weight, bias, holdout)
    found, decomposed = summary(features, weight=weight, bias=bias, holdout=holdout)
    assert_matches(found, expected)
    assert bool(decomposed) == (spoil in (repeated, repeated_in_the_sample))


@pytest.mark.parametrize("scale", [1e-60, 1, 1e60])
@pytest.mark.parametrize("ridge", [1e-12, 1.0, 1e14])
def test_any_ridge_at_any_scale(ridge, scale):
    features, weight = randn(9, 4), randn(2, 4)
    expected = reference.norms(features, weight, ridge=ridge)
    expected["rademacher"] *= scale
    expected["gram_op_norm"] *= scale**2
    found, _ = summary(scale * features, weight=weight, ridge=ridge * scale**2)
    assert_matches(found, expected)


@pytest.mark.parametrize("times_the_cutoff", [0.01, 0.5, 2, 30, 1e4])
def test_a_direction_is_outside_the_span_just_if_its_eigenvalue_counts_as_zero(times_the_cutoff):
    """A Cholesky factor exists on both sides of the cutoff."""
    left, right = torch.linalg.qr(randn(300, 200)).Q, torch.linalg.qr(randn(200, 200)).Q
    values = torch.ones(200, dtype=torch.float64)
    values[-1] = times_the_cutoff * 200 * torch.finfo(torch.float64).eps
    kernel = fk.FeatureKernel.from_features(left * values.sqrt() @ right.T, weight=right[:, -1])
    is_zero = int(times_the_cutoff < 1)
    assert kernel.rank == 200 - is_zero
    assert kernel.summary()["head_outside_span"] == pytest.approx(is_zero, abs=1e-12)


def by_svd(features, weight, bias):
    """With no holdout, for rows that span all directions."""
    rows = np.c_[features.numpy(), np.ones(len(features))]
    _, singular, axes = np.linalg.svd(rows, full_matrices=False)
    values, along = singular**2, np.c_[weight.numpy(), bias.numpy()] @ axes.T
    r = along * (rho := 1e-6 * values.mean()) / (values + rho)
    return {
        "rkhs_norm": np.linalg.norm(along - r),
        "norm_residual": np.linalg.norm(r),
        "norm_bound": np.linalg.norm(r / singular) * singular[0],
        "gram_op_norm": values[0],
    }


@pytest.mark.parametrize("mean", [0, 1], ids=["no gap below λ₁", "a wide gap"])
def test_a_wide_layer_needs_no_eigenvectors(mean):
    features, weight, bias = randn(900, 600) + mean, randn(1100, 600), randn(1100)
    found, decomposed = summary(features, weight=weight, bias=bias)
    assert_matches(found, by_svd(features, weight, bias))
    assert max(decomposed) <= 128  # Those of Lanczos's small matrices.


@pytest.mark.parametrize("strength", [1, 2e-3, 1e-5, 1e-7, 0])
@pytest.mark.parametrize("bias_scale", [1, 0])
def test_a_vocabulary_that_hardly_uses_the_weakest_direction(strength, bias_scale):
    """That direction decides the bound, and WᵀW can lose it."""
    axes, scales = torch.linalg.qr(randn(8, 8)).Q, torch.ones(8, dtype=torch.float64)
    scales[-1] = 1e-3
    features = torch.cat([half := randn(50, 8) * scales, -half]) @ axes.T
    scales[-2:] = torch.tensor([max(strength, 1e-4), strength])
    weight, bias = randn(3000, 8) * scales @ axes.T, bias_scale * randn(3000)
    kernel = fk.FeatureKernel.from_features(features, weight=weight, bias=bias)
    assert_matches(kernel.summary(), by_svd(features, weight, bias))
    assert kernel.output_norms.shape == (3000,)
    assert kernel.output_norms.norm().item() == close(kernel.summary()["rkhs_norm"])
