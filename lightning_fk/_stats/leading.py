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
# A GPU takes all the steps, since to ask whether it may stop would make its host wait.
_LARGEST_DECOMPOSED_ON_A_GPU = 1024
_MOST_STEPS = 128
_STEPS_PER_CHECK = 16
# Of λ₁. Rounding leaves about 1e-15.
_RESIDUAL = 1e-13
# The least gap to λ₂, also of λ₁. The angle to the true vector is under _RESIDUAL/_GAP = 1e-8.
_GAP = 1e-5
# Enough to take (1 − _GAP) under _RESIDUAL.
_SQUARINGS = 24


def top_eigenvector(matrix: Tensor) -> Tensor:
    """A unit eigenvector (d,) of λ₁ of a finite, positive semidefinite `matrix`. No gradient."""
    matrix = matrix.detach()
    if len(matrix) > (_LARGEST_DECOMPOSED if matrix.is_cpu else _LARGEST_DECOMPOSED_ON_A_GPU):
        trace = matrix.trace()
        matrix = matrix / trace.where(trace > 0, 1.0)
        for vector in _guesses(matrix):
            image = matrix @ vector
            value = vector @ image
            has_converged = (image - value * vector).norm() < _RESIDUAL * value
            if matrix.is_cpu and not has_converged:
                continue
            if has_converged & _stands_clear(matrix, vector, value):
                return vector
            break
    return _by_decomposition(matrix)


def _by_decomposition(matrix: Tensor) -> Tensor:
    try:
        vectors: Tensor = torch.linalg.eigh(matrix).eigenvectors
    except LinAlgError:
        _, vectors = blas.eigh_by_numpy(matrix)
    return vectors[:, -1]


def _by_squaring(matrix: Tensor) -> Tensor:
    """Along the top eigenvector of a small `matrix`, if that stands clear. It never waits."""
    for _ in range(_SQUARINGS):
        matrix = matrix @ matrix
        matrix = matrix / matrix.trace()
    return matrix.index_select(0, matrix.diagonal().argmax()[None])[0]


def _guesses(matrix: Tensor) -> Iterator[Tensor]:
    """The best unit vector in a growing Krylov space, by Lanczos. The trace must be 1."""
    basis, images = matrix.new_empty(2, _MOST_STEPS, len(matrix))
    direction = matrix.diagonal()
    every, solve = (
        (_STEPS_PER_CHECK, _by_decomposition) if matrix.is_cpu else (_MOST_STEPS, _by_squaring)
    )
    for size in range(1, _MOST_STEPS + 1):
        earlier = basis[: size - 1]
        for _ in range(2):  # Once leaves too much rounding.
            direction = direction.addmv(earlier.T, earlier @ direction, alpha=-1)
        basis[size - 1] = normalize(direction, dim=0, eps=1e-20)
        images[size - 1] = direction = matrix @ basis[size - 1]
        if size % every == 0:
            within = solve(basis[:size] @ images[:size].T)
            yield normalize(within @ basis[:size], dim=0)


def _stands_clear(matrix: Tensor, vector: Tensor, value: Tensor) -> Tensor:
    """Whether λ₂ < (1 − _GAP)·`value`. A small residual alone would fit any eigenvector.

    By interlacing, λ₂ is at most the top eigenvalue of A − θvvᵀ. That is under the bound if its
    Frobenius norm is, or else just if bound·I − (A − θvvᵀ) has a Cholesky factor.
    """
    bound = (1 - _GAP) * value
    negated_rest = matrix.addr(value * vector, vector, beta=-1)
    is_clear: Tensor = negated_rest.norm() < bound
    if matrix.is_cpu and is_clear:
        return is_clear
    negated_rest.diagonal().add_(bound)
    failure: Tensor = torch.linalg.cholesky_ex(negated_rest).info
    return is_clear | (failure == 0)
