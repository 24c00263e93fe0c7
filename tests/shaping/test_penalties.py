"""The plain functions: values, gradients, and batches on which naive formulas fail."""

import numpy as np
import pytest
import torch
from torch import nn

import lightning_fk as fk
from tests.support import handwritten
from tests.support.handwritten import NAMES
from tests.support.penalties import call, centred_or_not, every_penalty


@every_penalty
@centred_or_not
@pytest.mark.parametrize("shape", [(12, 5), (3, 5), (2, 4, 5), (6, 1)])
@pytest.mark.parametrize("bias", [False, True])
def test_value_and_gradient_are_the_formulas(name, centered, shape, bias):
    features = (torch.randn(shape, dtype=torch.float64) + 1).requires_grad_()
    head = nn.Linear(shape[-1], 3, bias=bias).double()
    ours = call(name, features, head.weight, head.bias, centered=centered)
    theirs = handwritten.penalty(name, features, head, centered)
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-8, abs=1e-20)
    inputs = [features, *head.parameters()]
    gradients = [torch.autograd.grad(v, inputs, materialize_grads=True) for v in (ours, theirs)]
    torch.testing.assert_close(*gradients, rtol=1e-7, atol=1e-8)


@every_penalty
@centred_or_not
@pytest.mark.parametrize("rows", [9, 3])
def test_gradcheck(name, centered, rows):
    inputs = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in [(rows, 4), (2, 4), (2,)]
    ]
    assert torch.autograd.gradcheck(lambda *x: call(name, *x, centered=centered), inputs)


@centred_or_not
def test_the_second_moment(centered):
    features = torch.randn(7, 3, dtype=torch.float64, requires_grad=True)
    ours = fk.penalties.second_moment(features, centered=centered)
    torch.testing.assert_close(ours, handwritten.second_moment(features, centered))
    assert torch.autograd.gradcheck(
        lambda x: fk.penalties.second_moment(x, centered=centered), features
    )


def test_rkhs_norm_is_the_square_of_the_metric():
    features, head = torch.randn(4, 6, dtype=torch.float64), nn.Linear(6, 3).double()
    metric = fk.RKHSNorm()(features, head.weight, head.bias)
    value = fk.penalties.rkhs_norm(features, head.weight, head.bias)
    assert value.item() == pytest.approx(metric.item() ** 2, rel=1e-9)


HARD_BATCHES = {
    "zeros": lambda: torch.zeros(8, 6),
    "repeated eigenvalues": lambda: torch.cat([torch.eye(6), -torch.eye(6)]),
    "constant": lambda: torch.full((8, 6), 0.1),
    "dead units": lambda: torch.randn(8, 6) * torch.tensor([1, 1, 0, 0, 0, 0]),
    "fewer rows than dimensions": lambda: torch.randn(2, 6),
    "one row": lambda: torch.randn(1, 6),
    "no rows": lambda: torch.randn(0, 6),
}


@every_penalty
@centred_or_not
@pytest.mark.parametrize("batch", HARD_BATCHES)
def test_stays_finite(name, centered, batch):
    for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
        for weight in (torch.randn(3, 6), torch.zeros(3, 6)):
            inputs = [x.to(dtype).requires_grad_() for x in (HARD_BATCHES[batch](), weight)]
            value = call(name, *inputs, centered=centered)
            gradients = torch.autograd.grad(value, inputs, materialize_grads=True)
            assert value.dtype == torch.promote_types(dtype, torch.float32)
            assert all(part.isfinite().all() for part in (value, *gradients))


@every_penalty
@pytest.mark.parametrize("scale", [1e-15, 1e12])
def test_stays_finite_at_extreme_scales(name, scale):
    features = (scale * torch.randn(3, 6)).requires_grad_()
    value = call(name, features, torch.randn(2, 6))
    assert value.isfinite()
    assert torch.autograd.grad(value, features)[0].isfinite().all()


@every_penalty
def test_autocast_changes_nothing(name):
    features, weight = torch.randn(20, 6), torch.randn(3, 6)
    with torch.autocast("cpu", torch.bfloat16):
        inside = call(name, features, weight)
    assert inside == call(name, features, weight)


@pytest.mark.parametrize("name", [*NAMES, "second_moment"])
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_one_bad_row_makes_every_gradient_nan(name, bad):
    features = torch.randn(5, 3)
    features[2, 1] = bad
    value = call(name, features.requires_grad_(), torch.randn(2, 3)).sum()
    assert value.isnan()
    assert torch.autograd.grad(value, features)[0].isnan().all()


@pytest.mark.parametrize("alpha", [0.5, 1.0, 2.5])
def test_power_law_moves_the_exponent_to_the_one_asked_for(alpha):
    def exponent():
        spectrum = torch.linalg.svdvals(layer(torch.randn(20_000, 16))).square().detach()
        return -np.polyfit(np.log(np.arange(1, 13)), spectrum.log().numpy(), 1)[0]

    layer = nn.Linear(16, 12, bias=False)
    with torch.no_grad():
        layer.weight.copy_(torch.eye(12, 16) * torch.arange(1, 13)[:, None] ** -0.85)
    assert abs(exponent() - alpha) > 0.5
    optimizer = torch.optim.Adam(layer.parameters(), 3e-3)
    for _ in range(300):
        optimizer.zero_grad()
        fk.penalties.power_law(layer(torch.randn(512, 16)), alpha).backward()
        optimizer.step()
    assert exponent() == pytest.approx(alpha, abs=0.1)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: fk.penalties.trace(torch.ones(3)), r"shape \(rows, d\)"),
        (lambda: fk.penalties.capacity(torch.ones(3, 4), torch.ones(4, 2)), "have width 4"),
        (lambda: fk.penalties.power_law(torch.ones(3, 4), -1), "leave the minus sign out"),
    ],
)
def test_bad_input(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
