"""Eigendecomposition with the one cutoff for zero, and summaries of a spectrum."""

import torch
from torch import Tensor

from lightning_fk._stats import blas


def eigenvalues(matrix: Tensor) -> Tensor:
    """The (d,) eigenvalues of a positive semidefinite matrix, descending; NaN if not finite."""
    if not _is_finite(matrix):
        return matrix.new_full(matrix.shape[:1], torch.nan)
    return zero_noise(blas.eigvalsh(matrix).flip(0))


def eigenpairs(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The `eigenvalues`, and their eigenvectors as the columns of a (d, d) matrix."""
    if not _is_finite(matrix):
        return eigenvalues(matrix), torch.full_like(matrix, torch.nan)
    values, vectors = blas.eigh(matrix, spare_memory=True)
    return zero_noise(values.flip(0)), vectors.flip(1)


def signed(vectors: Tensor) -> Tensor:
    """The columns of `vectors`, each with its largest entry positive, so that results repeat."""
    return vectors * vectors.gather(0, vectors.abs().argmax(dim=0, keepdim=True)).sign()


def zero_noise(descending: Tensor) -> Tensor:
    """Eigenvalues at or under d·ε₆₄·λ₁ cannot be told from rounding, and count as zero."""
    cutoff = relative_cutoff(len(descending)) * descending[:1]
    return torch.where(descending <= cutoff, 0.0, descending)


def relative_cutoff(width: int) -> float:
    """The share of λ₁ at which `zero_noise` cuts."""
    return width * torch.finfo(torch.float64).eps


def effective_rank(spectrum: Tensor) -> Tensor:
    """exp(−Σ pᵢ log pᵢ) with p = λ/Σλ; 0 if all λ are 0."""
    total = spectrum.sum()
    shares = spectrum / torch.where(total == 0, 1.0, total)
    # Unlike xlogy, this has a finite gradient at 0.
    entropy = -(shares * torch.where(shares == 0, 1.0, shares).log()).sum()
    return torch.where(total == 0, 0.0, entropy.exp())


def rankme(spectrum: Tensor) -> Tensor:
    """The effective rank of the singular values √λ (Garrido et al. 2023, with no added ε)."""
    return effective_rank(spectrum.sqrt())


def stable_rank(spectrum: Tensor) -> Tensor:
    """Σλ/λ₁."""
    return ratio(spectrum.sum(), spectrum[0])


def participation_ratio(spectrum: Tensor) -> Tensor:
    """(Σλ)²/Σλ²."""
    shares = ratio(spectrum, spectrum[0])
    return ratio(shares.sum().square(), shares.square().sum())


def srank(spectrum: Tensor) -> Tensor:
    """How many singular values √λ hold 99% of their sum."""
    return _count_holding_most(spectrum.sqrt())


def saturation(centred_spectrum: Tensor) -> Tensor:
    """The share of the d directions that holds 99% of the variance."""
    return _count_holding_most(centred_spectrum) / len(centred_spectrum)


def dead_units(variances: Tensor) -> Tensor:
    """The share of the features that do not vary, by the cutoff for zero on their variances."""
    is_dead = zero_noise(variances.sort(descending=True).values) == 0
    return torch.where(variances.isfinite().all(), is_dead.double().mean(), torch.nan)


def power_law_fit(spectrum: Tensor) -> tuple[Tensor, Tensor]:
    """α and R² of the line log λᵢ = c − α·log i through the λᵢ > 0; NaN for fewer than two.

    It is fitted by least squares with weights 1/i, so that each decade counts alike.
    """
    heights = spectrum[spectrum > 0].log()
    if len(heights) < 2:
        return spectrum.new_full((), torch.nan), spectrum.new_full((), torch.nan)
    index = torch.arange(1, len(heights) + 1).to(heights)
    weights = index.reciprocal() / index.reciprocal().sum()
    x, y = (values - weights @ values for values in (index.log(), heights))
    xx, xy, yy = weights @ (x * x), weights @ (x * y), weights @ (y * y)
    # A flat spectrum is a perfect line, whatever its rounding.
    return -xy / xx, torch.where(yy < 1e-24, 1.0, xy.square() / (xx * yy))


def ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    """0 where the denominator is."""
    return torch.where(denominator == 0, 0.0, numerator / denominator)


def _is_finite(matrix: Tensor) -> bool:
    # With no d×d mask. Unlike a sum, the extremes cannot overflow.
    return all(extreme.isfinite() for extreme in matrix.aminmax())


def _count_holding_most(descending: Tensor) -> Tensor:
    sums = descending.cpu().cumsum(dim=0)  # Before torch 2.6, CUDA has none that is deterministic.
    # Rounding must not decide where a flat spectrum meets 99% exactly.
    count = (sums < (0.99 - 1e-12) * sums[-1]).sum() + 1
    return torch.where(sums[-1] > 0, count.double(), sums[-1]).to(descending.device)
