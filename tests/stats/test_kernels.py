"""Any kernel: the shipped ones, Mercer's decomposition and ridge regression."""

import math
import pickle

import pytest
import torch
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import pairwise
from torch.testing import assert_close

import lightning_fk as fk
from lightning_fk import kernels

A, B = torch.randn(2, 6, 12, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) / 2
B = B[:4]


def by_patches(shape, size, stride):
    a, b = A.view(-1, *shape), B.view(-1, *shape)
    places = torch.cartesian_prod(*(torch.arange(0, n - size + 1, stride) for n in shape[1:]))
    windows = [(..., *(slice(i, i + size) for i in place.view(-1))) for place in places]
    return sum(pairwise.rbf_kernel(a[w].flatten(1), b[w].flatten(1), gamma=1) for w in windows)


KERNELS = [
    (kernels.Linear(), pairwise.linear_kernel(A, B)),
    (kernels.Polynomial(3), pairwise.polynomial_kernel(A, B, degree=3, gamma=1)),
    (kernels.Polynomial(2, 0), pairwise.linear_kernel(A, B) ** 2),
    (kernels.Exponential(0.5), (A @ B.T / 2).exp().numpy()),
    (kernels.Gaussian(0.3), pairwise.rbf_kernel(A, B, gamma=0.3)),
    (
        kernels.Linear() * kernels.Gaussian() + kernels.Linear(),
        pairwise.linear_kernel(A, B) * (pairwise.rbf_kernel(A, B, gamma=1) + 1),
    ),
    (kernels.PatchSum(kernels.Gaussian(), (2, 2, 3), 2), by_patches((2, 2, 3), 2, 1)),
    (kernels.PatchSum(kernels.Gaussian(), (2, 6), 3, stride=2), by_patches((2, 6), 3, 2)),
]


@pytest.mark.parametrize(("kernel", "truth"), KERNELS, ids=lambda x: type(x).__name__)
def test_values_survive_pickling(kernel, truth):
    assert_close(pickle.loads(pickle.dumps(kernel))(A, B), torch.tensor(truth), rtol=1e-12, atol=0)


@pytest.mark.parametrize(
    "kernel", [*(kernel for kernel, _ in KERNELS), kernels.ArcCosine()], ids=repr
)
def test_gradients_hold_on_the_diagonal_too(kernel):
    assert torch.autograd.gradcheck(lambda a: kernel(a, A[:2]), A[:3].clone().requires_grad_())


def test_the_gaussian_kernel_far_from_the_origin():
    assert_close(kernels.Gaussian()(A + 1e6, B + 1e6), kernels.Gaussian()(A, B), rtol=1e-8, atol=0)


def test_arc_cosine_is_twice_the_expected_product_of_relus():
    w = torch.randn(12, 200_000, dtype=torch.float64)
    products = 2 * (A @ w).relu()[:, None] * (B @ w).relu()
    errors = (kernels.ArcCosine()(A, B) - products.mean(dim=2)).abs()
    assert (errors < 5 * products.std(dim=2) / math.sqrt(w.shape[1])).all()
    assert kernels.ArcCosine()(0 * A, B).eq(0).all()


def test_the_closed_form_spectrum_of_example_4_1():
    n = 500  # The midpoint rule is off by about 1/n².
    found = fk.mercer(kernels.Polynomial(2), (torch.arange(n).double()[:, None] + 0.5) * 2 / n - 1)
    assert found.eigenvalues[:3].tolist() == pytest.approx(
        [1.12068331, 2 / 3, 0.07931669], abs=1e-5
    )
    assert found.eigenvalues[3:].eq(0).all()
    x = torch.tensor([[-2.0], [0.3]], dtype=torch.float64)
    assert_close(found.eigenfunctions(x)[:, 1].abs(), 3**0.5 * x[:, 0].abs(), rtol=1e-5, atol=0)


def test_the_closed_form_spectrum_of_arc_cosine():
    angles = torch.arange(400).double() * 2 * math.pi / 400
    found = fk.mercer(kernels.ArcCosine(), torch.stack([angles.cos(), angles.sin()], dim=1))
    tail = [4 / (math.pi * (k * k - 1)) ** 2 for k in (2, 2, 4, 4, 6, 6)]
    assert found.eigenvalues[:9].tolist() == pytest.approx(
        [4 / math.pi**2, 0.25, 0.25, *tail], rel=1e-6
    )


def test_eigenfunctions_are_orthonormal_and_rebuild_the_kernel():
    kernel = kernels.Gaussian(0.2)
    found = fk.mercer(kernel, A)
    u = found.eigenfunctions(A)
    assert_close(u.T @ u / len(A), torch.eye(6).double(), rtol=0, atol=1e-12)
    assert_close(
        found.eigenfunctions(B) * found.eigenvalues @ u.T, kernel(B, A), rtol=1e-12, atol=0
    )
    assert_close(fk.mercer(kernel, A.flip(0)).eigenfunctions(A), u)


@pytest.mark.parametrize("rows", [3, 20])
def test_the_gram_route_and_the_streaming_route_agree(rows):
    features, new = torch.randn(rows, 5).double(), torch.randn(4, 5).double()
    gram, streamed = fk.mercer(kernels.Linear(), features), fk.FeatureKernel.from_features(features)
    rank = min(rows, 5)
    assert_close(gram.eigenvalues[:rank], streamed.eigenvalues[:rank], rtol=1e-9, atol=0)
    ours, theirs = gram.eigenfunctions(new), streamed.eigenfunctions(new)
    assert_close(ours * (ours * theirs).sum(dim=0).sign(), theirs, rtol=1e-9, atol=0)


def test_the_rounding_of_a_float32_kernel_gives_no_eigenfunctions():
    points = torch.randn(200, 3)
    assert fk.mercer(lambda a, b: a @ torch.eye(3) @ b.T, points).eigenfunctions(points).shape == (
        200,
        3,
    )


def test_a_users_kernel_is_evaluated_in_float64_if_it_can_be():
    points = torch.randn(200, 2) * torch.tensor([1000, 0.2])
    with torch.autocast("cpu", torch.bfloat16):
        found = fk.mercer(lambda a, b: a @ b.T, points)
    truth = fk.FeatureKernel.from_features(points).eigenvalues
    assert_close(found.eigenvalues[:2], truth, rtol=1e-7, atol=0)  # λ₂ is 4e-8 of λ₁.
    with pytest.raises(ValueError, match="lost in the rounding"):
        kernels.ridge_regression(lambda a, b: a.float() @ b.float().T, points, points[:, 1], 1)


@pytest.mark.parametrize("shape", [(6,), (6, 2)])
@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        (kernels.Gaussian(0.3), {"kernel": "rbf", "gamma": 0.3}),
        (kernels.Polynomial(2), {"kernel": "poly", "degree": 2, "gamma": 1}),
    ],
)
def test_ridge_regression_is_scikit_learns(kernel, options, shape):
    targets = torch.randn(shape).double()
    ours = kernels.ridge_regression(kernel, A, targets, ridge=0.1)
    theirs = KernelRidge(alpha=0.1, **options).fit(A.numpy(), targets.numpy())
    alpha = torch.tensor(theirs.dual_coef_)
    assert_close(ours.coefficients, alpha, rtol=1e-9, atol=0)
    assert_close(ours(B), torch.tensor(theirs.predict(B.numpy())), rtol=1e-9, atol=0)
    assert ours.rkhs_norm == pytest.approx((alpha * (kernel(A, A) @ alpha)).sum().sqrt().item())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: fk.mercer(lambda a, b: (a @ b.T).bfloat16(), A), "float32 or float64"),
        (lambda: fk.mercer(lambda a, b: (1 - 1e-4 * a @ b.T).float(), A), "not positive semi"),
        (lambda: fk.mercer(torch.cdist, A), "not positive semidefinite"),
        (lambda: fk.mercer(lambda a, b: a @ b.exp().T, A), "not symmetric"),
        (lambda: fk.mercer(lambda a, b: (a * b).sum(dim=1), A), r"must return a tensor \(6, 6\)"),
        (lambda: fk.mercer(kernels.Exponential(), 100 * A), "NaN or inf"),
        (lambda: fk.mercer(kernels.Linear(), A[0]), r"points\[:, None\]"),
        (lambda: fk.mercer(kernels.Linear(), torch.ones(100_000, 1)), "limit of 10,000.*74.5 GiB"),
        (lambda: fk.mercer(kernels.Linear(), A, max_points=5), "limit of 5"),
        (lambda: kernels.ridge_regression(torch.cdist, A, A[:, 0], 1), "not positive semidefinite"),
        (lambda: kernels.ridge_regression(kernels.Linear(), A, B, 1), "one for each point"),
        (lambda: kernels.ridge_regression(kernels.Linear(), A, A, 0), "must be a positive"),
        (lambda: kernels.Polynomial(2, -1), "not positive semidefinite"),
        (lambda: kernels.Polynomial(0.5), "whole degree"),
        (lambda: kernels.Gaussian(-1), "positive, finite `gamma`"),
        (lambda: kernels.Linear()(A, B[:, :3]), "takes points"),
        (lambda: kernels.PatchSum(kernels.Linear(), (2, 6), 7), "do not fit"),
        (lambda: kernels.PatchSum(kernels.Linear(), (2, 5), 2)(A, B), "12 entries"),
    ],
)
def test_bad_input(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
