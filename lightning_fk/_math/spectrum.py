"""Eigendecomposition with the one cutoff for zero, and summaries of a spectrum."""

from collections.abc import Callable

import torch
from torch import Tensor


def eigenvalues(matrix: Tensor) -> Tensor:
    """The (d,) eigenvalues of a positive semidefinite matrix, descending; NaN if not finite."""
    if not matrix.isfinite().all():
        return matrix.new_full(matrix.shape[:1], torch.nan)
    return zero_noise(torch.linalg.eigvalsh(matrix).flip(0))


def eigenpairs(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The `eigenvalues`, and their eigenvectors as the columns of a (d, d) matrix."""
    if not matrix.isfinite().all():
        return eigenvalues(matrix), torch.full_like(matrix, torch.nan)
    values, vectors = torch.linalg.eigh(matrix)
    return zero_noise(values.flip(0)), vectors.flip(1)


def signed(vectors: Tensor) -> Tensor:
    """The columns of `vectors`, each with its largest entry positive, so that results repeat."""
    return vectors * vectors.gather(0, vectors.abs().argmax(dim=0, keepdim=True)).sign()


def zero_noise(descending: Tensor) -> Tensor:
    """Eigenvalues at or under d·ε₆₄·λ₁ cannot be told from rounding, and count as zero."""
    cutoff = len(descending) * torch.finfo(torch.float64).eps * descending[:1]
    return torch.where(descending <= cutoff, 0.0, descending)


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


SUMMARIES: dict[str, Callable[[Tensor], Tensor]] = {
    "op_norm": torch.max,
    "trace": torch.sum,
    "effective_rank": effective_rank,
    "rankme": rankme,
}
