"""How alike two kernels are on the same points."""

import torch
from torch import Tensor

from lightning_fk._stats.moments import refined_mean
from lightning_fk._stats.rows import as_rows
from lightning_fk._stats.spectrum import ratio


def linear_cka(one: Tensor, other: Tensor) -> Tensor:
    """⟨K, L⟩/(‖K‖·‖L‖) for the centred Gram matrices of two sets of features of n points.

    It is 0 if either does not vary. Points whose features are not finite in both are left out,
    and it is NaN if none remains.
    """
    x, y = as_rows(one), as_rows(other)
    finite = x.isfinite().all(dim=1) & y.isfinite().all(dim=1)
    x, y = _centred(x[finite]), _centred(y[finite])
    if len(x) < max(x.shape[1], y.shape[1]):
        x, y = x @ x.T, y @ y.T
        product, norms = (x * y).sum(), x.norm() * y.norm()
    else:
        product, norms = (x.T @ y).square().sum(), (x.T @ x).norm() * (y.T @ y).norm()
    return torch.where((norms == 0) & finite.any(), 0.0, product / norms)


def _centred(rows: Tensor) -> Tensor:
    """And scaled to at most 1, so that their fourth powers neither overflow nor vanish."""
    count = torch.tensor(len(rows))
    rows = rows - refined_mean(lambda centre: (rows - centre).sum(dim=0), count, rows)
    return ratio(rows, rows.abs().max()) if len(rows) else rows
