"""The tools give for NumPy arrays and lists what they give for tensors."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lightning_fk as fk
from lightning_fk import analysis, kernels
from tests.support.labelled import classes

X, Y = classes(30, 1)
W = X[:8]
KERNEL, GAUSSIAN = fk.FeatureKernel.from_features(X, weight=W), kernels.Gaussian()
CALLS = {
    "from_features": lambda to: fk.FeatureKernel.from_features(
        to(X[:20]), weight=to(W), bias=to(W[:, 0]), holdout=to(X[20:])
    ).summary(),
    "eigenfunctions": lambda to: KERNEL.eigenfunctions(to(X)),
    "importance": lambda to: analysis.importance(KERNEL, (to(X), to(Y)), (to(X), to(Y))),
    "extreme_samples": lambda to: analysis.extreme_samples(KERNEL, to(X), 0),
    "influential_samples": lambda to: analysis.influential_samples(KERNEL, to(X), to(X[0])),
    "representer_coefficients": lambda to: analysis.representer_coefficients(KERNEL, to(X)),
    "norm_path": lambda to: analysis.norm_path(KERNEL, to(X[0].abs())),
    "MercerFeatures": lambda to: analysis.MercerFeatures(KERNEL)(to(X)),
    "excite": lambda to: analysis.excite(
        analysis.MercerFeatures(KERNEL), 0, to(X[:2]), (to(X[0] - 5), 9), steps=2
    ),
    "margin_bound": lambda to: fk.guarantees.margin_bound(
        to(X), to(Y > 0), to(W[:1]), to(W[0, :1]), margin=1, max_norm=9
    ),
    "a kernel": lambda to: GAUSSIAN(to(X), to(W)),
    "mercer": lambda to: fk.mercer(GAUSSIAN, to(X)).eigenfunctions(to(W)),
    "ridge_regression": lambda to: kernels.ridge_regression(GAUSSIAN, to(X), to(Y), 0.1)(to(W)),
}
FORMS = {
    "NumPy": lambda tensor: tensor.numpy(),
    "NumPy with negative strides": lambda tensor: np.flip(tensor.flip(0).numpy(), 0),
    "lists": lambda tensor: tensor.tolist(),
    "a list of tensors": list,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", CALLS)
def test_the_result_is_that_for_tensors(name, form):
    assert_close(CALLS[name](FORMS[form]), CALLS[name](lambda tensor: tensor))


def test_a_float32_model_takes_float64_arrays():
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2))
    kernel = fk.feature_kernel(model, [X.numpy()], progress=False)
    assert_close(kernel.summary(), fk.feature_kernel(model, [X.float()], progress=False).summary())
    mercer = analysis.MercerFeatures(kernel, model)
    assert_close(mercer(X.numpy()), mercer(X.float()))
    assert analysis.excite(mercer, 0, X.tolist(), (-9, 9), steps=1).dtype == torch.float32


@pytest.mark.parametrize("values", [[[1.0], [1.0, 2.0]], [["a"]], None])
def test_what_is_no_array_gets_a_remedy(values):
    with pytest.raises(TypeError, match="no array of numbers"):
        fk.FeatureKernel.from_features(values)


def test_a_users_kernel_gets_float64_unless_it_takes_indices():
    def gaussian(a, b):
        return (-((a[:, None] - b) ** 2).sum(dim=2) / 1e5).exp()

    pixels = torch.randint(256, (20, 9), dtype=torch.uint8)
    expected = torch.linalg.eigvalsh(gaussian(pixels.double(), pixels.double())).flip(0) / 20
    assert_close(fk.mercer(gaussian, pixels).eigenvalues, expected)
    by_index = fk.mercer(lambda a, b: X[a[:, 0]] @ X[b[:, 0]].T, torch.arange(30)[:, None])
    assert_close(by_index.eigenvalues[:4], KERNEL.eigenvalues)
