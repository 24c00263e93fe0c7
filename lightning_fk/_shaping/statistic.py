"""What the controller measures of a second moment, and the direction in which it pushes."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fk._stats import blas
from lightning_fk._stats.leading import top_eigenvector
from lightning_fk._stats.spectrum import effective_rank, zero_noise

_BLOCK = 128


class Statistic(NamedTuple):
    """What the controller finds of the second moment C."""

    value: Tensor  # s, which it holds
    height: Tensor  # h, on which it pushes, and which moves about as log s does
    slope: Tensor  # the batch's rows (n, d) × ∂h/∂C


def top_eigenvalue(moment: Tensor, rows: Tensor) -> Statistic:
    """s = λ₁ of `moment` (d, d), and h = log s."""
    vector = top_eigenvector(moment)
    value = vector @ moment @ vector
    return Statistic(value, _log(value), torch.outer(rows @ vector, vector * _inverse(value)))


def calibration_of(moment: Tensor, rank: float) -> Tensor:
    """The two numbers that `estimated_rank` takes from the eigenvalues of `moment` (d, d).

    c is the effective rank over the participation ratio, and κ = Σpᵢ/(1 + r·pᵢ) with p = λ/Σλ.
    """
    spectrum = zero_noise(blas.eigvalsh(moment).flip(0))
    shares = spectrum * _inverse(spectrum.sum())
    factor = torch.where(spectrum[0] > 0, effective_rank(spectrum) * shares.square().sum(), 1.0)
    return torch.stack([factor, (shares / (1 + rank * shares)).sum()])


def estimated_rank(
    moment: Tensor, rows: Tensor, rank: float, calibration: Tensor, first_trace: Tensor
) -> Statistic:
    """s = c·(tr C)²/‖C‖²_F and h = 4·(log det(I + r·C/t)/r − κ·log tr C), with no eigenvalues.

    r is the `rank` to hold, and t is tr C in the batch's first pass. κ keeps h free of the scale.
    The gradient of log s itself would bear almost wholly on the top directions, and cost accuracy.
    It overwrites C, the `moment`.
    """
    (factor, centre), trace, scale = calibration, moment.trace(), _inverse(first_trace)
    scaled = moment.mul_(rank * scale)
    value = factor * scaled.trace().square() * _inverse(scaled.flatten() @ scaled.flatten())
    scaled.diagonal().add_(1)
    root = _cholesky_in_place(scaled)
    half = torch.linalg.solve_triangular(root.T, rows, upper=True, left=False)
    solved = torch.linalg.solve_triangular(root, half, upper=False, left=False)
    height = 4 * (2 * root.diagonal().log().sum() / rank - centre * _log(trace))
    slope = 4 * (scale * solved - centre * _inverse(trace) * rows)
    return Statistic(value, height, slope)


def _cholesky_in_place(matrix: Tensor) -> Tensor:
    """With the factor in its lower triangle. On a CPU, torch's copies cost as much as its sums."""
    size = _BLOCK if matrix.is_cpu else len(matrix)
    for start in range(0, len(matrix), size):
        done, strip = matrix[start:, :start], matrix[start:, start : start + size]
        strip.addmm_(done, done[:size].T, alpha=-1)
        strip[:size] = root = torch.linalg.cholesky_ex(strip[:size]).L
        strip[size:] = torch.linalg.solve_triangular(root.T, strip[size:], upper=True, left=False)
    return matrix


def _inverse(value: Tensor) -> Tensor:
    """1/value, or 0 for 0."""
    return torch.where(value > 0, 1 / value, 0.0)


def _log(value: Tensor) -> Tensor:
    """log(value), or 0 for 0."""
    return torch.where(value > 0, value.log(), 0.0)
