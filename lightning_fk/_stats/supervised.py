"""How well features serve their targets, from the joint moments of the two."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fk._stats.moments import Moments
from lightning_fk._stats.spectrum import ratio, zero_noise

# Against the mean eigenvalue of the scatter, so that the features' scale does not matter.
_RELATIVE_RIDGE = 1e-3


class Paired(NamedTuple):
    """The moments of rows φᵢ with targets yᵢ (k,). A class is a one-hot target."""

    num_samples: Tensor  # n
    mean: Tensor  # μ, (d,)
    scatter: Tensor  # (d, d), Σ(φᵢ − μ)(φᵢ − μ)ᵀ
    target_mean: Tensor  # (k,)
    target_trace: Tensor  # of the targets' scatter, which is not kept since k can be a vocabulary
    target_norm: Tensor  # its Frobenius norm
    cross: Tensor  # (k, d), Σ(yᵢ − ȳ)(φᵢ − μ)ᵀ
    classes: Tensor | None  # (k,) the labels that occur, or None for regression

    @classmethod
    def of_classes(cls, features: Moments, counts: Tensor, sums: Tensor) -> Paired:
        """From the `counts` (c,) and `sums` (c, d) of each label's rows, from any origin."""
        classes = counts.nonzero()[:, 0]
        counts = counts[classes].double()
        shares = counts / counts.sum()
        cross = sums[classes].addr(shares, sums.sum(dim=0), alpha=-1)
        # The scatter is n·(diag(p) − ppᵀ).
        diagonal, squares = shares * (1 - shares), shares.square()
        norm = (diagonal @ diagonal + squares @ (squares.sum() - squares)).sqrt()
        n = counts.sum()
        own = features.num_samples, features.mean, features.scatter()
        return cls(*own, shares, n * diagonal.sum(), n * norm, cross, classes)

    @classmethod
    def of_joint(cls, joint: Moments, width: int) -> Paired:
        """From the moments of the rows (φᵢ, yᵢ), where φ has `width` entries."""
        mean, scatter = joint.mean, joint.scatter()
        own = joint.num_samples, mean[:width], scatter[:width, :width]
        targets, cross = scatter[width:, width:], scatter[width:, :width]
        return cls(*own, mean[width:], targets.trace(), _norm(targets), cross, None)


def alignment(paired: Paired) -> Tensor:
    """⟨K, L⟩/(‖K‖·‖L‖) for the centred Gram matrices of features and targets; 0 if either is 0."""
    norms = _norm(paired.scatter).sqrt() * paired.target_norm.sqrt()
    return ratio(paired.cross, norms).square().sum()


def chance_alignment(paired: Paired) -> Tensor:
    """The mean `alignment` over all orders of the targets, tr K·tr L/((n − 1)·‖K‖·‖L‖)."""
    n, scatter = paired.num_samples, paired.scatter
    of_targets = ratio(paired.target_trace, (n - 1) * paired.target_norm)
    return ratio(scatter.trace(), _norm(scatter)) * of_targets


def _norm(scatter: Tensor) -> Tensor:
    """The Frobenius norm, even if the squares of the entries would overflow or vanish."""
    trace = scatter.trace()
    norm: Tensor = trace * ratio(scatter, trace).norm()
    return norm


def nc1(paired: Paired) -> Tensor:
    """tr(Σ_W Σ_B⁺)/C over the C classes that occur; NaN if their means are all the same.

    Σ_W is the mean over rows of (φᵢ − μ_c)(φᵢ − μ_c)ᵀ, and Σ_B the covariance of the class means,
    each class counting once.
    """
    n, scatter = paired.num_samples, paired.scatter
    counts = n * paired.target_mean
    offsets = paired.cross / counts[:, None]
    _, singular, axes = torch.linalg.svd(offsets - offsets.mean(dim=0), full_matrices=False)
    # Class means that differ by rounding alone do not differ.
    noise = 1e-26 * (paired.mean.square().sum() + scatter.trace() / n)
    between = zero_noise(singular.square()) / len(counts)
    is_real = (between > 0) & (between[0] > noise) & (scatter.trace() > 0)
    axes, between = axes[is_real], between[is_real]
    within = (axes @ scatter * axes).sum(dim=1) - counts @ (offsets @ axes.T).square()
    value = (within.clamp(min=0) / n / between).sum() / len(counts)
    return torch.where(is_real.any(), value, torch.nan)


def _ridged_root(paired: Paired) -> Tensor:
    """The Cholesky factor of S + ρI. If the features do not vary, any ρ gives the same fit."""
    matrix = paired.scatter.clone()
    ridge = _RELATIVE_RIDGE * matrix.diagonal().mean()
    matrix.diagonal().add_(torch.where(ridge == 0, 1.0, ridge))
    root: Tensor = torch.linalg.cholesky(matrix)
    return root


class LinearProbe(NamedTuple):
    """The minimiser of Σ‖yᵢ − Wφᵢ − b‖² + ρ‖W‖², with ρ = 10⁻³ × Σ‖φᵢ − μ‖²/d."""

    weight: Tensor  # (k, d)
    bias: Tensor  # (k,)
    classes: Tensor | None

    @property
    def width(self) -> int:
        return self.weight.shape[1]

    @classmethod
    def fit(cls, paired: Paired) -> LinearProbe:
        weight = torch.cholesky_solve(paired.cross.T, _ridged_root(paired)).T
        return cls(weight, paired.target_mean - weight @ paired.mean, paired.classes)

    def left_out(self, paired: Paired, rows: Tensor, targets: Tensor) -> Tensor:
        """For some `rows` (m, d) of those that it was fitted on, what a fit without each predicts.

        That is (ŷᵢ − hᵢyᵢ)/(1 − hᵢ), under the same ρ, where S is the scatter and the leverage is
        hᵢ = 1/n + (φᵢ − μ)ᵀ(S + ρI)⁻¹(φᵢ − μ). The result is (m,) labels or (m, k), like `targets`.
        """
        offsets = rows - paired.mean
        whitened = torch.linalg.solve_triangular(_ridged_root(paired), offsets.T, upper=False)
        leverages = (1 / paired.num_samples.double() + whitened.square().sum(dim=0))[:, None]
        fitted = torch.addmm(paired.target_mean, offsets, self.weight.T)
        if self.classes is None:
            return torch.div(fitted - leverages * targets, 1 - leverages)
        return self.classes[(fitted - leverages * (targets[:, None] == self.classes)).argmax(dim=1)]

    def classify(self, rows: Tensor) -> Tensor:
        """The (n,) labels of float64 `rows` (n, d)."""
        assert self.classes is not None
        return self.classes[torch.addmm(self.bias, rows, self.weight.T).argmax(dim=1)]

    def r_squared(self, paired: Paired) -> Tensor:
        """1 − Σ‖yᵢ − Wφᵢ − b‖²/Σ‖yᵢ − ȳ‖² on other rows; NaN if their targets do not vary."""
        total = paired.target_trace
        offset = paired.target_mean - self.weight @ paired.mean - self.bias
        explained = (self.weight * (2 * paired.cross - self.weight @ paired.scatter)).sum()
        explained = explained - paired.num_samples * offset.square().sum()
        return torch.where(total == 0, torch.nan, explained / total)
