"""By simulation, each guarantee holds as often as it claims, and is not so wide as to be empty."""

import math

import pytest
import torch

import lightning_fk as fk
from lightning_fk import guarantees

DELTA, TRIALS = 0.2, 200
SPECTRUM = torch.tensor([0.7, 0.2, 0.1], dtype=torch.float64)


def corners(n):
    """Random signs on √λ: every row has length 1, and the true second moment is diag(λ)."""
    return (2 * torch.randint(2, (n, 3)) - 1) * SPECTRUM.sqrt()


def axes(n):
    """A random axis: the same second moment, with the noise in the eigenvalues instead."""
    return torch.eye(3).double()[SPECTRUM.multinomial(n, replacement=True)]


def assert_holds_and_is_not_empty(errors, bound, slack):
    errors = torch.tensor(errors)
    assert (errors > bound).double().mean() <= DELTA
    assert (errors > bound / slack).double().mean() > DELTA


@pytest.mark.parametrize("scale", [1, 3])
def test_the_eigenvalue_radius(scale):
    spectra = (fk.FeatureKernel.from_features(scale * axes(400)).eigenvalues for _ in range(TRIALS))
    errors = [(found - scale**2 * SPECTRUM).norm() for found in spectra]
    radius = guarantees.eigenvalue_radius(400, kappa=scale**2, delta=DELTA)
    assert radius == pytest.approx(scale**2 * math.sqrt(8 * math.log(10) / 400))
    assert_holds_and_is_not_empty(errors, radius, slack=10)


def test_the_eigenspace_error():
    n = guarantees.eigenspace_sample_size(0.5, kappa=1, delta=DELTA)
    assert n - 1 <= 128 * math.log(10) / 0.25 < n
    errors = []
    for _ in range(TRIALS):
        kernel = fk.FeatureKernel.from_features(corners(n))
        v = kernel.eigenfunctions(torch.eye(3))[:, 0] * kernel.eigenvalues[0].sqrt()
        errors.append((v.outer(v) - torch.diag(torch.tensor([1, 0, 0]))).square().sum())
    bound = guarantees.eigenspace_error(n, 0.5, kappa=1, delta=DELTA)
    assert bound == pytest.approx(32 * math.log(10) / (0.25 * n))
    assert_holds_and_is_not_empty(errors, bound, slack=500)
    with pytest.raises(ValueError, match=f"needs {n:,} samples"):
        guarantees.eigenspace_error(n - 1, 0.5, kappa=1, delta=DELTA)


def test_the_margin_bound_for_a_head_fitted_to_the_sample():
    """Classes N(±μ, σ²I), for which the true error of w is Φ(−wᵀμ/σ‖w‖)."""
    mean, sigma, n = torch.eye(5)[0].double(), 0.6, 2000
    bounds, errors = torch.zeros(2, TRIALS)
    for trial in range(TRIALS):
        signs = 2 * torch.randint(2, (n,)) - 1
        features = signs[:, None] * mean + sigma * torch.randn(n, 5)
        w = torch.nn.functional.normalize((signs[:, None] * features).mean(dim=0), dim=0)
        bounds[trial] = guarantees.margin_bound(
            features, signs, w, margin=0.5, max_norm=1, delta=DELTA
        )
        errors[trial] = torch.special.ndtr(-w @ mean / sigma)
    assert (errors > bounds).double().mean() <= DELTA
    assert bounds.max() < 0.5


def test_the_margin_bound_by_hand():
    features, labels = torch.tensor([[2.0], [0.5], [1.0], [-3.0]]), torch.tensor([1, 1, 0, 0])
    # f = φ − 0.25, so the margins are 1.75, 0.25, −0.75 and 3.25, and tr K = 14.25 + 4.
    truth = (0.75 + 1) / 4 + 2 * 2 * math.sqrt(18.25) / 4 + 3 * math.sqrt(math.log(40) / 8)
    heads = [([[1.0]], [-0.25]), ([[5.0], [6.0]], [0.25, 0.0])]
    for head in heads:
        found = guarantees.margin_bound(
            features, labels, *map(torch.tensor, head), margin=1, max_norm=2
        )
        assert found == pytest.approx(truth)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_norm": 1}, "voids the bound"),
        ({"weight": torch.ones(3, 2)}, "for a binary head"),
        ({"labels": torch.tensor([0, 2])}, "for a binary head"),
        ({"features": torch.eye(2) / 0}, "NaN or inf"),
        ({"margin": 0}, "`margin` must be positive"),
        ({"delta": 5}, "probability of failure"),
    ],
)
def test_bad_input(changes, message):
    arguments = {
        "labels": torch.tensor([0, 1]),
        "weight": torch.ones(2),
        "margin": 1,
        "max_norm": 2,
    }
    with pytest.raises(ValueError, match=message):
        guarantees.margin_bound(**{"features": torch.eye(2)} | arguments | changes)
