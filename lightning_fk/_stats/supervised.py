"""How well features serve their targets: from the joint moments of the two, or by neighbours."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_fk._stats import blas
from lightning_fk._stats.fallback import or_on_cpu
from lightning_fk._stats.moments import PIECE_SIZE, Moments
from lightning_fk._stats.rows import as_rows, unit_length
from lightning_fk._stats.spectrum import eigenpairs, ratio, zero_noise

# Ridges are set against the mean eigenvalue of the scatter, so that the scale does not matter.
_RIDGES = [10 ** (quarter / 4) for quarter in range(-20, 7)]
# With more rows for each feature than this, the ridge matters too little to pay for eigenvectors.
_PLENTY_OF_ROWS, _RIDGE_FOR_PLENTY = 16, 1e-3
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
    is_multilabel: bool = False  # whether the targets are floats that are all 0 or 1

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
    def of_joint(cls, joint: Moments, width: int, is_multilabel: bool = False) -> Paired:
        """From the moments of the rows (φᵢ, yᵢ), where φ has `width` entries."""
        mean, scatter = joint.mean, joint.scatter()
        own = joint.num_samples, mean[:width], scatter[:width, :width]
        targets, cross = scatter[width:, width:], scatter[width:, :width]
        return cls(*own, mean[width:], targets.trace(), _norm(targets), cross, None, is_multilabel)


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
        _, singular, axes = or_on_cpu(torch.linalg.svd, points, full_matrices=False)
        return singular.square(), axes
    squares, axes = squares[:rank], vectors[:, :rank].T
    return squares, axes @ points / squares[:, None].sqrt() if is_wide else axes


def _chosen_ridge(paired: Paired) -> Tensor:
    """The ridge ρ with the least generalised cross-validation error (Golub et al. 1979).

    That error is RSS/(1 − df/n)². With (λⱼ, vⱼ) the eigenpairs of the scatter and bⱼ = YᵀΦvⱼ for
    the centred rows, RSS = ‖Y‖² − Σ‖bⱼ‖²(λⱼ + 2ρ)/(λⱼ + ρ)² and df = 1 + Σλⱼ/(λⱼ + ρ).
    """
    n, unit = paired.num_samples, paired.scatter.diagonal().mean()
    if unit == 0:  # If the features do not vary, any ridge gives the same fit.
        return unit + 1
    if n > _PLENTY_OF_ROWS * len(paired.mean):
        return _RIDGE_FOR_PLENTY * unit
    values, vectors = eigenpairs(paired.scatter / unit)
    energies = (paired.cross / unit.sqrt() @ vectors).square().sum(dim=0)
    ridges = values.new_tensor(_RIDGES)[:, None]
    residuals = paired.target_trace - (values + 2 * ridges) / (values + ridges).square() @ energies
    freedom = 1 + (values / (values + ridges)).sum(dim=1)
    return ridges[(residuals / (n - freedom).square()).argmin(), 0] * unit


def _ridged_root(paired: Paired) -> Tensor:
    """The Cholesky factor of S + ρI, where S is the scatter and ρ the `_chosen_ridge`."""
    ridge, matrix = _chosen_ridge(paired), paired.scatter.clone()
    matrix.diagonal().add_(ridge)
    return or_on_cpu(blas.cholesky, matrix)


class LinearProbe(NamedTuple):
    """The minimiser of Σ‖yᵢ − Wφᵢ − b‖² + ρ‖W‖², with a ridge ρ that suits the rows."""

    weight: Tensor  # (k, d)
    bias: Tensor  # (k,)
    classes: Tensor | None
    # For multi-label targets, (2, k): each score's mean and standard deviation on the fitted rows.
    score_scale: Tensor | None

    @property
    def width(self) -> int:
        return self.weight.shape[1]

    @classmethod
    def fit(cls, paired: Paired, root: Tensor | None = None) -> LinearProbe:
        """A caller that already has the `_ridged_root` passes it as `root`."""
        root = _ridged_root(paired) if root is None else root
        weight, scale = or_on_cpu(torch.cholesky_solve, paired.cross.T, root).T, None
        if paired.is_multilabel:
            variances = (weight @ paired.scatter * weight).sum(dim=1) / paired.num_samples
            scale = torch.stack([paired.target_mean, variances.clamp(min=0).sqrt()])
        return cls(weight, paired.target_mean - weight @ paired.mean, paired.classes, scale)

    def to(self, device: torch.device) -> LinearProbe:
        parts: Any = (None if part is None else part.to(device) for part in self)
        return LinearProbe(*parts)

    def scores(self, rows: Tensor) -> Tensor:
        """Wφ + b, (n, k), for float64 `rows` (n, d)."""
        return torch.addmm(self.bias, rows, self.weight.T)

    def correlation(self, paired: Paired) -> Tensor:
        """Σ⟨pᵢ, yᵢ⟩/√(Σ‖pᵢ‖²·Σ‖yᵢ‖²) for the centred predictions p and targets y of `paired`."""
        weight, cross = self.weight.to(paired.cross), paired.cross
        if self.classes is not None and paired.classes is not None:
            own = self.classes.to(paired.classes)
            weight = weight[torch.isin(own, paired.classes)]
            cross = cross[torch.isin(paired.classes, own)]
        spread = (weight @ paired.scatter * weight).sum() * paired.target_trace
        return ratio((weight * cross).sum(), spread.sqrt())

    def classify(self, rows: Tensor) -> Tensor:
        """The (n,) labels of float64 `rows` (n, d)."""
        assert self.classes is not None
        return self.classes[torch.cat([self.scores(x).argmax(dim=1) for x in self.pieces(rows)])]

    def r_squared(self, paired: Paired) -> Tensor:
        """1 − Σ‖yᵢ − Wφᵢ − b‖²/Σ‖yᵢ − ȳ‖² on other rows; NaN if their targets do not vary."""
        total = paired.target_trace
        offset = paired.target_mean - self.weight @ paired.mean - self.bias
        explained = (self.weight * (2 * paired.cross - self.weight @ paired.scatter)).sum()
        explained = explained - paired.num_samples * offset.square().sum()
        return torch.where(total == 0, torch.nan, explained / total)

    def pieces(self, rows: Tensor) -> tuple[Tensor, ...]:
        """`rows`, few enough at a time that their features and their scores fit in memory."""
        return torch.split(rows, max(1, PIECE_SIZE // max(self.weight.shape)))


class LeaveOneOut:
    """What the linear probe on `paired` would predict for each of its rows, had it not seen it.

    That is (ŷᵢ − hᵢyᵢ)/(1 − hᵢ) under the same ridge ρ, where S is the scatter and the leverage is
    hᵢ = 1/n + (φᵢ − μ)ᵀ(S + ρI)⁻¹(φᵢ − μ). If `normalize`, `paired` is of the rows φ/‖φ‖.
    """

    def __init__(self, paired: Paired, *, normalize: bool = False) -> None:
        self._root, self._paired, self._normalize = _ridged_root(paired), paired, normalize
        self.fit = LinearProbe.fit(paired, self._root)

    def __call__(self, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """For `rows` (m, d), predictions that are shaped like their `targets`, and (m,) doubts.

        A doubt is the length of the residual. For classes, it is taken after the scores have been
        cut off at 0 and scaled to a sum of 1, so it runs from 0 to √2.
        """
        found = map(self._of_piece, self.fit.pieces(rows), self.fit.pieces(targets))
        predictions, doubts = map(torch.cat, zip(*found, strict=True))
        return predictions, doubts

    def _of_piece(self, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        paired, classes = self._paired, self.fit.classes
        rows = (unit_length if self._normalize else as_rows)(rows).to(paired.mean.device)
        targets = targets.to(rows.device)
        whitened = torch.linalg.solve_triangular(self._root, (rows - paired.mean).T, upper=False)
        leverages = (1 / paired.num_samples.double() + whitened.square().sum(dim=0))[:, None]
        given = targets if classes is None else targets[:, None] == classes
        scores = (self.fit.scores(rows) - leverages * given) / (1 - leverages)
        if classes is None:
            return scores, (scores - targets).norm(dim=1)
        shares = torch.nn.functional.normalize(scores.clamp(min=0), p=1, dim=1)
        return classes[scores.argmax(dim=1)], (shares - given.double()).norm(dim=1)


_SCORE_BINS, _WIDEST_SCORE = 2048, 6


def score_counts(scores: Tensor, targets: Tensor, scale: Tensor | None = None) -> Tensor:
    """Histograms (k, 2, bins) of the `scores` (n, k) of the `targets` that are 0, and that are 1.

    With no `scale`, each score has a bin of its own. With one, histograms add up over batches and
    ranks: the bins are even in the asinh of the standardised score, and 0.006 wide at the mean.
    """
    if scale is None:
        size, columns = len(scores), scores.T.contiguous()
        bins = torch.searchsorted(columns.sort().values, columns)
    else:
        shares = ratio(scores - scale[0], scale[1]).asinh() / (2 * _WIDEST_SCORE) + 0.5
        size, bins = _SCORE_BINS, (shares.T * _SCORE_BINS).clamp(0, _SCORE_BINS - 1).long()
    counts = bins.new_zeros(len(bins), 2 * size)
    counts.scatter_add_(1, bins + size * (targets.T == 1), torch.ones_like(bins))
    return counts.view(len(bins), 2, size)


def mean_average_precision(counts: Tensor) -> Tensor:
    """From `score_counts`, the mean over labels of the precision at each of their positive rows.

    A label that no row has is left out.
    """
    negatives, positives = counts.cpu().flip(2).double().unbind(dim=1)
    precisions = ratio(positives.cumsum(dim=1), (positives + negatives).cumsum(dim=1))
    return ((precisions * positives).sum(dim=1) / positives.sum(dim=1)).nanmean()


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
