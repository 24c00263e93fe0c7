"""The top eigenvector alone: by Lanczos where its error can be proved small, else by `eigh`."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.linalg import LinAlgError  # type: ignore[attr-defined]
from torch.nn.functional import normalize

from lightning_fk._stats import blas

# Up to this size, a full decomposition costs no more than the iteration and its proof.
_LARGEST_DECOMPOSED = 192
_MOST_STEPS = 128
_STEPS_PER_CHECK = 16
# Of λ₁. Rounding leaves about 1e-15.
_RESIDUAL = 1e-13
# The least gap to λ₂, also of λ₁. The angle to the true vector is under _RESIDUAL/_GAP = 1e-8.
_GAP = 1e-5


def top_eigenvector(matrix: Tensor) -> Tensor:
    """A unit eigenvector (d,) of λ₁ of a finite, positive semidefinite `matrix`. No gradient."""
    vector = _proved_by_lanczos(matrix := matrix.detach())
    return _by_decomposition(matrix) if vector is None else vector


def top_eigenvalue(matrix: Tensor) -> Tensor:
    """λ₁ of a finite, positive semidefinite `matrix`."""
    vector = _proved_by_lanczos(matrix)
    return blas.eigvalsh(matrix)[-1] if vector is None else vector @ matrix @ vector


def _proved_by_lanczos(matrix: Tensor) -> Tensor | None:
    if len(matrix) > _LARGEST_DECOMPOSED and (trace := matrix.trace()) > 0:
        matrix = matrix / trace
        for vector in _lanczos(matrix):
            image = matrix @ vector
            value = vector @ image
            if (image - value * vector).norm() < _RESIDUAL * value:
                return vector if _stands_clear(matrix, vector, value) else None
    return None


def _by_decomposition(matrix: Tensor) -> Tensor:
    try:
        vectors: Tensor = torch.linalg.eigh(matrix).eigenvectors
    except LinAlgError:
        _, vectors = blas.eigh_by_numpy(matrix)
    return vectors[:, -1]


def _lanczos(matrix: Tensor) -> Iterator[Tensor]:
    """Ever better guesses: the best unit vector in a growing Krylov space. The trace must be 1."""
    basis, images = matrix.new_empty(2, _MOST_STEPS, len(matrix))
    direction = matrix.diagonal()
    for size in range(1, _MOST_STEPS + 1):
        earlier = basis[: size - 1]
        for _ in range(2):  # Once leaves too much rounding.
            direction = direction.addmv(earlier.T, earlier @ direction, alpha=-1)
        basis[size - 1] = normalize(direction, dim=0, eps=1e-20)
        images[size - 1] = direction = matrix @ basis[size - 1]
        if size % _STEPS_PER_CHECK == 0:
            within = _by_decomposition(basis[:size] @ images[:size].T)
            yield normalize(within @ basis[:size], dim=0)


def _stands_clear(matrix: Tensor, vector: Tensor, value: Tensor) -> bool:
    """Whether λ₂ < (1 − _GAP)·`value`. A small residual alone would fit any eigenvector.

    By interlacing, λ₂ is at most the top eigenvalue of A − θvvᵀ. That is under the bound if its
    Frobenius norm is, or else just if bound·I − (A − θvvᵀ) has a Cholesky factor.
    """
    bound = (1 - _GAP) * value
    negated_rest = matrix.addr(value * vector, vector, beta=-1)
    if negated_rest.norm() < bound:
        return True
    negated_rest.diagonal().add_(bound)
    return not torch.linalg.cholesky_ex(negated_rest).info
