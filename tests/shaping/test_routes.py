"""Each cheap route gives the value and gradient of the d×d formula, on both sides of n = d."""

import math
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import lightning_fk as fk
from lightning_fk._stats import blas
from tests.support import handwritten
from tests.support.handwritten import NAMES, assert_same_weights
from tests.support.models import Net, data, loader, make_trainer, trained
from tests.support.penalties import call, centred_or_not, every_penalty, normal, with_spectrum


def assert_agree(ours, theirs, inputs, tolerance):
    """In value, and in each gradient as a whole."""
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-9)
    gradients = (torch.autograd.grad(v, inputs, materialize_grads=True) for v in (ours, theirs))
    for found, expected in zip(*gradients, strict=True):
        assert (found - expected).norm() <= tolerance * expected.norm()


def compare(name, features, centered, tolerance):
    head = nn.Linear(features.shape[1], 3).double()
    ours = call(name, features.requires_grad_(), head.weight, head.bias, centered=centered)
    theirs = handwritten.dense_penalty(name, features, head, centered)
    assert_agree(ours, theirs, [features, *head.parameters()], tolerance)


BATCHES = {
    "full rank": lambda n: normal(n, 12) + 0.5,
    "rank 3": lambda n: normal(n, 3) @ normal(3, 12),
    "dead units": lambda n: (normal(n, 12) + 0.5) * (torch.arange(12) < 4),
    "repeated rows": lambda n: normal(4, 12)[torch.arange(n) % 4],
}


@every_penalty
@centred_or_not
@pytest.mark.parametrize("rows", [5, 11, 12, 13, 30])
@pytest.mark.parametrize("batch", BATCHES)
def test_few_and_many_rows(name, centered, rows, batch):
    compare(name, BATCHES[batch](rows), centered, tolerance=1e-6)


@every_penalty
@pytest.mark.parametrize("rows", [5, 30])
def test_centring_removes_a_mean_of_a_million_times_the_spread(name, rows):
    compare(name, normal(rows, 12) + 1e6, centered=True, tolerance=1e-6)


@pytest.mark.parametrize("name", ["op_norm", "trace", "rkhs_norm", "rademacher", "capacity"])
@pytest.mark.parametrize("rows", [1, 5, 30])
def test_centred_constant_features_give_exactly_nothing(name, rows):
    features = torch.full((rows, 12), 0.1, dtype=torch.float64, requires_grad=True)
    value = call(name, features, normal(3, 12), normal(3), centered=True)
    assert value == 0
    assert not torch.autograd.grad(value, features)[0].any()


@pytest.mark.parametrize("name", NAMES)
def test_few_rows_need_no_square_of_the_width(name):
    """At this width one would take 8 TB."""
    features = normal(2, 10**6).requires_grad_()
    call(name, features, normal(1, 10**6), max_width=None).backward()
    assert features.grad.isfinite().all()


@every_penalty
@pytest.mark.parametrize("rows", [3, 9])
def test_a_second_derivative_is_refused(name, rows):
    features = normal(rows, 4).requires_grad_()
    (slope,) = torch.autograd.grad(call(name, features, normal(2, 4)), features, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        slope.square().sum().backward()


def test_isotropy_keeps_its_floor_for_small_features_beside_a_huge_one():
    """Each column's gradient on its own, since the huge one would hide the others."""
    features = (normal(40, 6) * torch.tensor([1e9, 1, 0.1, 0.01, 0, 1])).requires_grad_()
    values = fk.penalties.isotropy(features), handwritten.penalty("isotropy", features)
    found, expected = (torch.autograd.grad(value, features)[0] for value in values)
    assert ((found - expected).norm(dim=0) <= 1e-6 * expected.norm(dim=0)).all()


@pytest.mark.parametrize("scale", [1e5, 1e7, 1e12, 1e30])
@pytest.mark.parametrize(("rows", "width", "rank"), [(9, 2, 1), (30, 90, 3), (2000, 300, 1)])
def test_isotropy_where_rounding_swamps_its_floor(scale, rows, width, rank):
    """Against the closed form for a known spectrum, which a dense log det could not give."""
    spectrum = scale**2 / INDEX[:rank]
    features = with_spectrum(spectrum, rows, width).requires_grad_()
    log_det = (spectrum + 0.01).log().sum().item() + (width - rank) * math.log(0.01)
    (value := fk.penalties.isotropy(features)).backward()
    assert value.item() == pytest.approx((spectrum.sum().item() - log_det) / width, rel=1e-9)
    slope = 2 * features.detach() / (rows * width)  # That of the log det is under 1e-9 of this.
    assert (features.grad - slope).norm() <= 1e-6 * slope.norm()


@centred_or_not
def test_the_trace_of_more_rows_than_one_piece_holds(centered):
    features = (torch.randn(3, 12_000, 64) + 3).requires_grad_()
    ours = fk.penalties.trace(features, centered=centered)
    theirs = handwritten.penalty("trace", features, centered=centered).float()
    found, expected = (torch.autograd.grad(value, features)[0] for value in (ours, theirs))
    torch.testing.assert_close((ours, found), (theirs, expected), rtol=2e-7, atol=1e-18)


def test_the_second_moment_may_be_changed_in_place():
    features = normal(5, 3).requires_grad_()
    ours, theirs = fk.penalties.second_moment(features), handwritten.second_moment(features)
    assert_agree(*(c.fill_diagonal_(0).square().sum() for c in (ours, theirs)), [features], 1e-12)


INDEX = torch.arange(1, 201, dtype=torch.float64)


def near_tie(gap):
    return torch.cat([torch.tensor([1, 1 - gap], dtype=torch.float64), 1 / INDEX[2:]])


@pytest.mark.parametrize("shape", [(200, 230), (230, 200)])
@pytest.mark.parametrize(
    ("spectrum", "is_decomposed"),
    [
        pytest.param(INDEX**-2, False, id="steep"),
        pytest.param(INDEX**-0.1, False, id="flat"),
        pytest.param(1.0 * (INDEX == 1), False, id="rank 1"),
        pytest.param((INDEX <= 3) / INDEX, False, id="rank 3"),
        pytest.param(1e-200 / INDEX, False, id="tiny"),
        pytest.param(near_tie(1e-4), False, id="gap of 1e-4"),
        pytest.param(near_tie(1e-6), True, id="gap of 1e-6"),
        pytest.param(near_tie(1e-8), True, id="gap of 1e-8"),
        pytest.param(1 - (INDEX / 200) ** 2, True, id="crowded at the top"),
    ],
)
def test_the_top_eigenvalue_alone_unless_its_gradient_is_in_doubt(shape, spectrum, is_decomposed):
    features = with_spectrum(spectrum, *shape).requires_grad_()
    with mock.patch.object(blas, "eigh", wraps=blas.eigh) as eigh:
        ours = fk.penalties.op_norm(features)
    assert (len(eigh.call_args.args[0]) == 200) == is_decomposed
    theirs = handwritten.dense_penalty("op_norm", features)
    assert_agree(ours / spectrum[0], theirs / spectrum[0], [features], tolerance=1e-6)


def test_a_top_eigenvector_that_the_iteration_cannot_see():
    """It starts from the diagonal, to which the vector (1, −1, 0, …) is orthogonal."""
    features = torch.diag(1 / INDEX)
    features[:2, :2] = torch.tensor([[1.0, -1.0], [0.0, 0.0]])
    compare("op_norm", features, centered=False, tolerance=1e-6)


def test_an_exact_tie_gives_the_gradient_of_one_top_eigenvector():
    features = with_spectrum(near_tie(0), 230, 200).requires_grad_()
    value = fk.penalties.op_norm(features)
    singular_values = torch.linalg.svdvals(torch.autograd.grad(value, features)[0])
    assert value.item() == pytest.approx(1, rel=1e-12)
    assert singular_values[:2].tolist() == pytest.approx([2 / 230**0.5, 0], abs=1e-12)


class Wide(Net):
    def __init__(self, width, controller=None):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, width), nn.ReLU()).double()
        self.head = nn.Linear(width, 3).double()
        self.controller = controller

    def training_step(self, batch, batch_idx):
        features = self.body(batch[0])
        loss = cross_entropy(self.head(features), batch[1])
        return loss if self.controller is None else loss + self.controller(features, loss)


@centred_or_not
@pytest.mark.parametrize("target", [{"effective_rank": 2.2}, {"max_op_norm": 0.05}], ids=str)
@pytest.mark.parametrize("width", [6, 200])
def test_the_controller_trains_as_autograd_through_the_weighted_rows(centered, target, width):
    def run(*callbacks, controller=None):
        model = Wide(width, controller)
        make_trainer(*callbacks, limit_val_batches=0, max_epochs=5).fit(model, loader(data(40), 10))
        return model

    ours = run(fk.SpectrumController(**target, centered=centered))
    by_hand = run(controller=handwritten.Controller(centered, **target))
    assert_same_weights(ours, by_hand, unlike=run())


@pytest.mark.parametrize("target", [{"effective_rank": 3}, {"max_op_norm": 1}], ids=str)
def test_the_controller_leaves_wide_features_of_zero_alone(target):
    def run(*callbacks):
        model = Wide(200)
        nn.init.constant_(model.body[0].bias, -100)
        return handwritten.weights(trained(model, *callbacks))

    assert torch.equal(run(fk.SpectrumController(**target)), run())
