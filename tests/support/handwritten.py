"""The penalties as a user would write them into `training_step`. No code of the package's."""

import math

import torch
from torch import nn

from tests.support.models import Net


def second_moment(features, centered=False):
    rows = features.flatten(end_dim=-2).double()
    rows = rows - rows.mean(dim=0) if centered else rows
    return rows.T @ rows / len(rows)


def rkhs_norm(features, head, centered):
    """By the n×n route of eq. 4.4 and 4.5: b* = (K + ρI)⁻¹Fᵀw, and ‖f̂‖² = b*ᵀKb*."""
    rows, weight = features.flatten(end_dim=-2).double(), head.weight.double()
    if head.bias is not None:
        rows = nn.functional.pad(rows, (0, 1), value=1.0)
        weight = torch.cat([weight, head.bias.double()[:, None]], dim=1)
    rows = rows - rows.mean(dim=0) if centered else rows
    gram = rows @ rows.T
    ridge = 1e-6 * gram.trace() / rows.shape[1]
    b = torch.linalg.solve(gram + ridge * torch.eye(len(gram)), rows @ weight.T)
    return (rows.T @ b).square().sum()


def power_law(features, centered):
    """On the singular values."""
    rows = features.flatten(end_dim=-2).double()
    rows = rows - rows.mean(dim=0) if centered else rows
    return misfit(torch.linalg.svdvals(rows).square()[: len(rows) - centered])


def misfit(spectrum, alpha=1.0):
    """To a power law, by weighted least squares for the intercept."""
    i = torch.arange(1, len(spectrum) + 1, dtype=torch.float64)
    logs = (spectrum / spectrum.sum() + 1e-9).log()
    intercept = ((logs + alpha * i.log()) / i).sum() / (1 / i).sum()
    return ((logs - (intercept - alpha * i.log())).square() / i).sum() / (1 / i).sum()


def penalty(name, features, head=None, centered=False):
    c = second_moment(features, centered)
    d = len(c)
    return {
        "op_norm": lambda: torch.linalg.matrix_norm(c, ord=2),
        "trace": lambda: c.trace() / d,
        "rkhs_norm": lambda: rkhs_norm(features, head, centered),
        "rademacher": lambda: head.weight.double().norm() * c.trace().sqrt(),
        "capacity": lambda: head.weight.double().norm() * torch.linalg.matrix_norm(c, 2).sqrt(),
        "isotropy": lambda: (c.trace() - torch.logdet(c + 0.01 * torch.eye(d).double())) / d,
        "power_law": lambda: power_law(features, centered),
    }[name]()


def dense_penalty(name, features, head=None, centered=False):
    """As `penalty`, but always from the d×d matrix."""
    if name == "rkhs_norm":
        c = second_moment(nn.functional.pad(features, (0, 1), value=1.0), centered)
        weight = torch.cat([head.weight, head.bias[:, None]], dim=1)
        ridged = c + 1e-6 * c.diagonal().mean() * torch.eye(len(c), dtype=c.dtype)
        return (c @ torch.linalg.solve(ridged, weight.T)).square().sum()
    if name == "power_law":
        spectrum = torch.linalg.eigvalsh(second_moment(features, centered)).flip(0)
        return misfit(spectrum.where(spectrum > 1e-14 * spectrum[0], 0)[: len(features) - centered])
    return penalty(name, features, head, centered)


class UsualGradient:
    """The lower median of the task's gradient norms in the last nine batches, after a first 0."""

    def __init__(self):
        self.norms = [0.0]

    def over_that_of(self, value, loss, features):
        task, own = (
            torch.autograd.grad(part, features, retain_graph=True)[0].norm().item()
            for part in (loss, value)
        )
        recent = sorted(self.norms[-9:])
        self.norms.append(task)
        return recent[(len(recent) - 1) // 2] / own


class AtRatio:
    """A penalty with `grad_ratio=`, as the docstring of `SpectralRegularizer` describes it."""

    def __init__(self, name, ratio, centered=False):
        self.name, self.ratio, self.centered, self.usual = name, ratio, centered, UsualGradient()

    def __call__(self, features, loss, head=None):
        value = penalty(self.name, features, head, self.centered)
        return self.ratio * self.usual.over_that_of(value, loss, features) * value


class Controller:
    """The controller as _shaping/setpoint.py describes it, but keeping every row as it fades."""

    def __init__(self, centered, effective_rank=None, max_op_norm=None):
        self.centered, self.rank, self.cap = centered, effective_rank, max_op_norm
        self.past, self.weights = [], torch.zeros(0, dtype=torch.float64)
        self.usual, self.limit = UsualGradient(), 0.04

    def __call__(self, features, loss, head=None):
        faded = self.weights * math.exp(-len(features) / 300)
        self.weights = nn.functional.pad(faded, (0, len(features)), value=1.0)
        rows, shares = torch.cat([*self.past, features]), self.weights / self.weights.sum()
        rows = rows - shares @ rows if self.centered else rows
        moment = rows.T * shares @ rows
        spectrum, r = torch.linalg.eigvalsh(moment), self.rank
        p = (spectrum[spectrum > 1e-13 * spectrum[-1]] / spectrum.sum()).detach()
        if r and len(self.past) % 16 == 0:
            self.factor, self.kappa = (p**-p).prod() * p.square().sum(), (p / (1 + r * p)).sum()
        self.past.append(features.detach())
        if self.cap:
            height = spectrum[-1].log()
            push = 3 * max(math.log(spectrum[-1].item() / self.cap), 0)
        else:
            log_det = (1 + r * spectrum / spectrum.sum().detach()).log().sum()
            height = log_det / r - self.kappa * spectrum.sum().log()
            push = 3 * math.log(self.factor / p.square().sum() / r)

        share = min(max(push, -self.limit), self.limit)
        self.limit = max(0.04, self.limit * 1.01 if abs(push) > self.limit else self.limit / 1.01)
        return share * self.usual.over_that_of(height, loss, features) * height


WITH_HEAD = ["rkhs_norm", "rademacher", "capacity"]
NAMES = ["op_norm", "trace", *WITH_HEAD, "isotropy", "power_law"]


class Edited(Net):
    """Adds `extra(self, features)`, if given, to its loss."""

    def __init__(self, extra=None, **kwargs):
        super().__init__(**kwargs)
        self.extra = extra

    def training_step(self, batch, batch_idx):
        features = self.body(batch[0].to(self.dtype))
        return self.plus_extra(nn.functional.cross_entropy(self.head(features), batch[1]), features)

    def plus_extra(self, loss, features):
        return loss if self.extra is None else loss + self.extra(self, features).to(loss.dtype)


class WithTerm(Edited):
    """Its `extra` is a function of the features, the task's loss and the head."""

    def plus_extra(self, loss, features):
        return loss + self.extra(features, loss, self.head)


class Overflowing(Net):
    """In one batch on one rank `pre` outputs inf. Tanh keeps the task's gradient finite."""

    def __init__(self, batch_idx, rank=0):
        super().__init__()
        self.pre, self.place = nn.Identity(), (batch_idx, rank)
        self.float()

    def training_step(self, batch, batch_idx):
        offset = torch.inf if (batch_idx, self.global_rank) == self.place else 0.0
        features = self.pre(self.body[:3](batch[0].float()) + offset).tanh()
        return nn.functional.cross_entropy(self.head(features), batch[1])


def adding(name, weight, centered=False):
    return lambda model, features: weight * penalty(name, features, model.head, centered)


def migrated(state):
    """A state of format 1 in format 2. It held the sum of the norms, each fading by 0.9 a batch."""
    modules = {
        name: {key: old[key] for key in ("rows", "mean", "scatter", "limit")}
        | {"task_gradients": [old["task_gradient"] / 10], "calibration": [1.0, 0.0], "batches": 0}
        for name, old in state["modules"].items()
    }
    return state | {"version": 2, "modules": modules}


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def assert_same_weights(ours, theirs, *, unlike, tolerance=1e-9):
    """Also that the weights are far from `unlike`, so that doing nothing would not pass."""
    assert (weights(ours) - weights(theirs)).abs().max() <= tolerance
    assert (weights(ours) - weights(unlike)).abs().max() > 1e-3
