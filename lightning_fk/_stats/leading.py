"""The top eigenvector alone: by Lanczos where its error can be proved small, else by `eigh`."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lightning_fk._stats import blas
from lightning_fk._stats.fallback import or_on_cpu

# Up to these sizes, a full decomposition costs no more than the iteration and its proof.
_LARGEST_DECOMPOSED, _LARGEST_DECOMPOSED_ON_A_GPU = 192, 1024
_MOST_STEPS, _STEPS_PER_CHECK = 128, 16  # on the CPU
_BLOCK, _BLOCK_STEPS, _DEGREE = 32, 5, 9  # on a GPU
# Of λ₁. Rounding leaves about 1e-15.
_RESIDUAL = 1e-13
# The least gap to λ₂, also of λ₁. The angle to the true vector is under _RESIDUAL/_GAP = 1e-8.
_GAP = 1e-5


def top_eigenvector(matrix: Tensor) -> Tensor:
    """A unit eigenvector (d,) of λ₁ of a finite, positive semidefinite `matrix`. No gradient."""
    vector = or_on_cpu(_proved_guess, matrix := matrix.detach())
    return blas.eigh(matrix)[1][:, -1] if vector is None else vector


def top_eigenvalue(matrix: Tensor) -> Tensor:
    """λ₁ of a finite, positive semidefinite `matrix`."""
    vector = or_on_cpu(_proved_guess, matrix)
    return blas.eigvalsh(matrix)[-1] if vector is None else vector @ matrix @ vector


def _proved_guess(matrix: Tensor) -> Tensor | None:
    if len(matrix) > (_LARGEST_DECOMPOSED if matrix.is_cpu else _LARGEST_DECOMPOSED_ON_A_GPU):
        trace = matrix.trace()
        if not (matrix.is_cpu and 0.5 < trace < 2):  # A copy costs as much as the iteration.
            matrix = matrix / trace.where(trace > 0, 1.0)
        for vector in _by_lanczos(matrix) if matrix.is_cpu else [_by_block_lanczos(matrix)]:
            image = matrix @ vector
            value = vector @ image
            has_converged = (image - value * vector).norm() < _RESIDUAL * value
            if not matrix.is_cpu or has_converged:
                return vector if has_converged & _stands_clear(matrix, vector, value) else None
    return None


def _by_lanczos(matrix: Tensor) -> Iterator[Tensor]:
    """The best unit vector in a growing Krylov space. The trace of `matrix` must be about 1."""
    basis, images = matrix.new_empty(2, _MOST_STEPS, len(matrix))
    direction = matrix.diagonal()
    for size in range(1, _MOST_STEPS + 1):
        earlier = basis[: size - 1]
        for _ in range(2):  # Once leaves too much rounding.
            direction = direction.addmv(earlier.T, earlier @ direction, alpha=-1)
        basis[size - 1] = normalize(direction, dim=0, eps=1e-20)
        images[size - 1] = direction = matrix @ basis[size - 1]
        if size % _STEPS_PER_CHECK == 0:
            _, within = blas.eigh(basis[:size] @ images[:size].T)
            yield _unit(within[:, -1] @ basis[:size])


def _by_block_lanczos(matrix: Tensor) -> Tensor:
    """The best unit vector in a block Krylov space of T(`matrix`), whose trace must be 1.

    On a GPU each operation costs a launch, and to ask whether to stop would make the host wait. So
    this takes a fixed number of long steps. T is the Chebyshev polynomial that is small from 0 to
    the first block's least Rayleigh quotient, and each of its degrees costs one product.
    """
    # These sines are as good as random, and draw on no generator.
    places = torch.arange(len(matrix) * _BLOCK, dtype=matrix.dtype, device=matrix.device)
    block = torch.linalg.qr(matrix @ (matrix @ places.square().sin().view(-1, _BLOCK))).Q
    least, most = (block * (matrix @ block)).sum(dim=0).aminmax()
    # The floor keeps T from overflowing where the rank is under the block's size.
    shifted = matrix / least.maximum(most / 16)
    shifted.diagonal().sub_(0.5)
    basis = block.clone()
    for step in range(_BLOCK_STEPS):
        previous, block = block, block.addmm(shifted, block, beta=0, alpha=2)
        for _ in range(_DEGREE - 1):
            previous, block = block, previous.addmm_(shifted, block, beta=-1, alpha=4)
        if step < _BLOCK_STEPS - 1:
            block = torch.linalg.qr(block.addmm_(basis, basis.T @ block, alpha=-1)).Q
        basis = torch.cat([basis, block], dim=1)
    basis = torch.linalg.qr(basis).Q  # The last block is not yet orthogonal, and the others nearly.
    return _unit(basis @ _by_squaring(basis.T @ (matrix @ basis)))


def _by_squaring(matrix: Tensor) -> Tensor:
    """Along the top eigenvector of a small `matrix`, if that stands clear. It never waits."""
    for exponent in (128, 128, 256):  # Together, enough to take (1 − _GAP) under _RESIDUAL.
        matrix = torch.linalg.matrix_power(_unit(matrix), exponent)
    return matrix.index_select(0, matrix.diagonal().argmax()[None])[0]


def _unit(tensor: Tensor) -> Tensor:
    length: Tensor = tensor.norm()
    return tensor / length


def _stands_clear(matrix: Tensor, vector: Tensor, value: Tensor) -> Tensor:
    """Whether λ₂ < (1 − _GAP)·`value`. A small residual alone would fit any eigenvector.

    By interlacing, λ₂ is at most the top eigenvalue of A − θvvᵀ. That is under the bound if its
    Frobenius norm √(‖A‖² − θ²) is, or else just if bound·I − (A − θvvᵀ) has a Cholesky factor.
    """
    bound = (1 - _GAP) * value
    is_clear: Tensor = matrix.norm() < bound.hypot(value)
    if matrix.is_cpu and is_clear:
        return is_clear
    negated_rest = matrix.addr(value * vector, vector, beta=-1)
    negated_rest.diagonal().add_(bound)
    failure: Tensor = torch.linalg.cholesky_ex(negated_rest).info
    return is_clear | (failure == 0)
