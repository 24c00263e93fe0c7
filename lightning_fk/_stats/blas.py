"""The costly float64 operations, each by NumPy or by torch, whichever is quicker. No gradients."""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

# Up to this size a plain call of torch is quick enough.
_SMALL = 64
_STRIP = 128
NO_CHOLESKY_FACTOR = np.linalg.LinAlgError, torch.linalg.LinAlgError  # type: ignore[attr-defined]


def symmetric_product(rows: Tensor) -> Tensor:
    """Σ rᵢrᵢᵀ (d, d) over `rows` (n, d)."""
    if not rows.is_cpu or min(rows.shape) <= _SMALL:
        return rows.T @ rows
    if not _suits_numpy(rows):
        return _product_by_strips(rows)
    # NumPy calls BLAS's syrk, which torch lacks, and then mirrors the result. With a stride that is
    # a power of two, that step would thrash the cache.
    array, width = rows.numpy(), rows.shape[1]
    product = rows.new_empty(width, width + 8)[:, :width]
    with np.errstate(all="ignore"):
        np.matmul(array.T, array, out=product.numpy())
    return product


def addmm(addend: Tensor, left: Tensor, right: Tensor, out: Tensor) -> None:
    """Write `addend` + `left`·`right` into `out`."""
    if _suits_numpy(left):
        with np.errstate(all="ignore"):
            np.matmul(left.numpy(), right.numpy(), out=out.numpy())
        out += addend
    else:
        torch.addmm(addend, left, right, out=out)


def cholesky(matrix: Tensor) -> Tensor:
    """The lower L with LLᵀ = `matrix`, which is symmetric. It may raise `NO_CHOLESKY_FACTOR`."""
    # The transpose is the same matrix, in the layout that LAPACK works on.
    if _suits_numpy(matrix):
        return torch.from_numpy(np.linalg.cholesky(matrix.numpy().T))
    root: Tensor = torch.linalg.cholesky(matrix.T)
    return root


def eigvalsh(matrix: Tensor) -> Tensor:
    """The (d,) eigenvalues of a finite, symmetric `matrix`, ascending."""
    if not _suits_numpy(matrix):
        with suppress(RuntimeError):  # cuSOLVER's faults and a lack of memory are that too.
            # This is the lower triangle, in the layout that LAPACK is a tenth faster on.
            values: Tensor = torch.linalg.eigvalsh(matrix.T, UPLO="U")
            return values
    return torch.from_numpy(np.linalg.eigvalsh(matrix.cpu().numpy())).to(matrix.device)


def eigh(matrix: Tensor, *, spare_memory: bool = False) -> tuple[Tensor, Tensor]:
    """The eigenvalues (d,) of a finite, symmetric `matrix`, ascending, and eigenvectors as columns.

    If torch fails, NumPy tries again. On the CPU `spare_memory` keeps to torch, since NumPy holds
    one more d×d matrix.
    """
    if spare_memory or not _suits_numpy(matrix):
        try:
            values, vectors = torch.linalg.eigh(matrix.T, UPLO="U")
            return values, vectors
        except RuntimeError:
            if spare_memory and matrix.is_cpu:
                raise
    values, vectors = map(torch.from_numpy, np.linalg.eigh(matrix.cpu().numpy()))
    return values.to(matrix.device), vectors.to(matrix.device)


def _product_by_strips(rows: Tensor) -> Tensor:
    """Each strip up to the diagonal, and its mirror image."""
    width = rows.shape[1]
    product = rows.new_empty(width, width)
    for start in range(0, width, _STRIP):
        stop = start + _STRIP
        torch.mm(rows[:, start:stop].T, rows[:, :stop], out=product[start:stop, :stop])
        product[:start, start:stop] = product[start:stop, :start].T
    return product


def _suits_numpy(matrix: Tensor) -> bool:
    # NumPy's threads go on spinning after a call, and would take the cores from torch's.
    return matrix.is_cpu and min(matrix.shape) > _SMALL and torch.get_num_threads() == 1
