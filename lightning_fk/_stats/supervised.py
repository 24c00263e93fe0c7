"""How well features serve their targets: from the joint moments of the two, or by neighbours."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fk._stats.moments import PIECE_SIZE, Moments
from lightning_fk._stats.rows import unit_length
from lightning_fk._stats.spectrum import eigenpairs, ratio, zero_noise

# Against the mean eigenvalue of the scatter, so that the features' scale does not matter.
_RELATIVE_RIDGE = 1e-3
# Of a Gram matrix, whose least eigenvalue then has a relative error of about 10⁻¹⁰.
_MOST_CONDITION = 1e6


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
    squares, axes = _principal_axes(offsets - offsets.mean(dim=0))
    # Class means that differ by rounding alone do not differ.
    noise = 1e-26 * (paired.mean.square().sum() + scatter.trace() / n)
    between = zero_noise(squares) / len(counts)
    is_real = (between > 0) & (between[0] > noise) & (scatter.trace() > 0)
    axes, between = axes[is_real], between[is_real]
    within = (axes @ scatter * axes).sum(dim=1) - counts @ (offsets @ axes.T).square()
    value = (within.clamp(min=0) / n / between).sum() / len(counts)
    return torch.where(is_real.any(), value, torch.nan)


def _principal_axes(points: Tensor) -> tuple[Tensor, Tensor]:
    """The squared singular values of centred `points` (c, d), descending, and their axes as rows.

    The smaller Gram matrix is far quicker than an SVD, but loses the digits of small values.
    """
    is_wide = len(points) <= points.shape[1]
    rank = len(points) - 1 if is_wide else points.shape[1]
    squares, vectors = eigenpairs(points @ points.T if is_wide else points.T @ points)
    if not (rank and squares[0] < _MOST_CONDITION * squares[rank - 1]):
        _, singular, axes = torch.linalg.svd(points, full_matrices=False)
        return singular.square(), axes
    squares, axes = squares[:rank], vectors[:, :rank].T
    return squares, axes @ points / squares[:, None].sqrt() if is_wide else axes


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

    def to(self, device: torch.device) -> LinearProbe:
        classes = None if self.classes is None else self.classes.to(device)
        return LinearProbe(self.weight.to(device), self.bias.to(device), classes)

    def correlation(self, paired: Paired) -> Tensor:
        """Σ⟨pᵢ, yᵢ⟩/√(Σ‖pᵢ‖²·Σ‖yᵢ‖²) for the centred predictions p and targets y of `paired`."""
        weight, cross = self.weight.to(paired.cross), paired.cross
        if self.classes is not None and paired.classes is not None:
            own = self.classes.to(paired.classes)
            weight, cross = (
                weight[torch.isin(own, paired.classes)],
                cross[torch.isin(paired.classes, own)],
            )
        spread = (weight @ paired.scatter * weight).sum() * paired.target_trace
        return ratio((weight * cross).sum(), spread.sqrt())

    def left_out(self, paired: Paired, rows: Tensor, targets: Tensor) -> Tensor:
        """For some `rows` (m, d) of those that it was fitted on, what a fit without each predicts.

        That is (ŷᵢ − hᵢyᵢ)/(1 − hᵢ), under the same ρ, where S is the scatter and the leverage is
        hᵢ = 1/n + (φᵢ − μ)ᵀ(S + ρI)⁻¹(φᵢ − μ). The result is (m,) labels or (m, k), like `targets`.
        """
        offsets = rows - paired.mean
        whitened = torch.linalg.solve_triangular(_ridged_root(paired), offsets.T, upper=False)
        leverages = (1 / paired.num_samples.double() + whitened.square().sum(dim=0))[:, None]

        def predicted(offsets: Tensor, leverages: Tensor, targets: Tensor) -> Tensor:
            fitted = torch.addmm(paired.target_mean, offsets, self.weight.T)
            if self.classes is None:
                return torch.div(fitted - leverages * targets, 1 - leverages)
            scores = fitted - leverages * (targets[:, None] == self.classes)
            return self.classes[scores.argmax(dim=1)]

        return torch.cat(list(map(predicted, *map(self._pieces, (offsets, leverages, targets)))))

    def classify(self, rows: Tensor) -> Tensor:
        """The (n,) labels of float64 `rows` (n, d)."""
        assert self.classes is not None
        scores = (torch.addmm(self.bias, piece, self.weight.T) for piece in self._pieces(rows))
        return self.classes[torch.cat([piece.argmax(dim=1) for piece in scores])]

    def r_squared(self, paired: Paired) -> Tensor:
        """1 − Σ‖yᵢ − Wφᵢ − b‖²/Σ‖yᵢ − ȳ‖² on other rows; NaN if their targets do not vary."""
        total = paired.target_trace
        offset = paired.target_mean - self.weight @ paired.mean - self.bias
        explained = (self.weight * (2 * paired.cross - self.weight @ paired.scatter)).sum()
        explained = explained - paired.num_samples * offset.square().sum()
        return torch.where(total == 0, torch.nan, explained / total)

    def _pieces(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Few enough at a time that their scores for all classes fit in memory."""
        return torch.split(rows, max(1, PIECE_SIZE // len(self.weight)))


_VOTERS = 20
_ROWS_AT_ONCE = 1024


class Neighbours(NamedTuple):
    """A plain vote of the 20 nearest rows by cosine. A tie goes to the lower class."""

    directions: Tensor  # (m, d) of unit length, in float64
    places: Tensor  # (m,) of each one's label in `classes`
    classes: Tensor  # ascending

    @classmethod
    def of(cls, rows: Tensor, labels: Tensor) -> Neighbours:
        classes, places = labels.unique(return_inverse=True)
        return cls(unit_length(rows), places, classes)

    def classify(self, rows: Tensor) -> Tensor:
        """The (n,) labels of float64 `rows` (n, d)."""
        parts = rows.split(_ROWS_AT_ONCE)
        return torch.cat([self._vote(part @ self.directions.T, spared=0) for part in parts])

    def left_out(self) -> Tensor:
        """The (m,) labels of its own rows, each by the vote of the others."""
        found = []
        for index, part in enumerate(self.directions.split(_ROWS_AT_ONCE)):
            cosines = part @ self.directions.T
            cosines.diagonal(index * _ROWS_AT_ONCE).fill_(-torch.inf)
            found.append(self._vote(cosines, spared=1))
        return torch.cat(found)

    def _vote(self, nearness: Tensor, spared: int) -> Tensor:
        voters = self.places[nearness.topk(min(_VOTERS, len(self.places) - spared)).indices]
        votes = voters.new_zeros(len(voters), len(self.classes))
        return self.classes[votes.scatter_add_(1, voters, torch.ones_like(voters)).argmax(dim=1)]
