"""How alike two kernels are on the same points: linear CKA (Kornblith et al. 2019).

It is HSIC(K, L)/√(HSIC(K, K)·HSIC(L, L)) for their Gram matrices, with the unbiased HSIC of Song et
al. (2012). The plain estimate is far above 0 for independent features, unless the points are many.
"""

import torch
from torch import Tensor

from lightning_fk._stats.moments import refined_mean
from lightning_fk._stats.rows import as_rows
from lightning_fk._stats.spectrum import ratio

LEAST_POINTS = 4


def linear_cka(one: Tensor, other: Tensor) -> Tensor:
    """The CKA of two sets of features of n points. It is 0 if either does not vary.

    Points whose features are not finite in both are left out, and it is NaN if too few remain.
    """
    x, y = as_rows(one), as_rows(other)
    finite = x.isfinite().all(dim=1) & y.isfinite().all(dim=1)
    x, y = centred(x[finite]), centred(y[finite])
    if len(x) < max(x.shape[1], y.shape[1]):
        grams = torch.stack([(x @ x.T).flatten(), (y @ y.T).flatten()])
        products = grams @ grams.T
    else:
        pairs = (x, x), (x, y), (y, y)
        xx, xy, yy = ((a.T @ b).square().sum() for a, b in pairs)
        products = torch.stack([xx, xy, xy, yy]).view(2, 2)
    diagonals = torch.stack([x.square().sum(dim=1), y.square().sum(dim=1)])
    return cka_matrix(products - diagonals @ diagonals.T, diagonals)[0, 1]


def cka_matrix(products: Tensor, diagonals: Tensor) -> Tensor:
    """The (m, m) CKAs of m Gram matrices of centred features, with these `diagonals` (m, n).

    `products` has Σ KᵢⱼLᵢⱼ over i ≠ j for each pair of them. With a and b their diagonals, HSIC is
    proportional to that sum − 2Σaᵢbᵢ/(n − 2) + Σaᵢ·Σbᵢ/((n − 1)(n − 2)).
    """
    n, traces = diagonals.shape[1], diagonals.sum(dim=1)
    if n < LEAST_POINTS:
        return torch.full_like(products, torch.nan)
    hsic = products + (traces.outer(traces) / (n - 1) - 2 * diagonals @ diagonals.T) / (n - 2)
    norms = hsic.diagonal().clamp(min=0).sqrt()
    return ratio(hsic, norms.outer(norms)).clamp(-1, 1)


def centred(rows: Tensor) -> Tensor:
    """Float64 `rows` less their mean, scaled to at most 1 so that fourth powers stay in range."""
    count = torch.tensor(len(rows), device=rows.device)
    rows = rows - refined_mean(lambda centre: (rows - centre).sum(dim=0), count, rows)
    return ratio(rows, rows.abs().max()) if len(rows) else rows
