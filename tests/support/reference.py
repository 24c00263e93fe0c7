"""The formulas of Marshall (2023) as printed there, on n×n Gram matrices, in 50 digits.

Nothing here is shared with the package, which works on d×d sums in float64.
"""

import mpmath as mp
import numpy as np
import pytest
import torch

mp.mp.dps = 50
ZERO = mp.mpf(10) ** -35


def _array(values):
    return np.array([[mp.mpf(x) for x in row] for row in values.double().tolist()], dtype=object)


def _eigh(matrix):
    values, vectors = mp.eigsy(mp.matrix(matrix.tolist()))
    values = np.array([value if value > ZERO else mp.mpf(0) for value in values], dtype=object)
    return values, np.array(vectors.tolist(), dtype=object)


def _norm(array):
    return mp.sqrt((array * array).sum())


def _exp_entropy(values):
    total = sum(values)
    return mp.exp(-sum(v / total * mp.log(v / total) for v in values if v)) if total else 0


def spectrum(features, centered=False):
    """The summaries of K/n, and its eigenvalues cut or padded to d."""
    rows = _array(features)
    n, d = rows.shape
    if centered:
        rows = rows - rows.sum(axis=0) / n
    values = sorted(_eigh(rows @ rows.T / n)[0], reverse=True)
    return {
        "eigenvalues": [float(value) for value in (values + [0] * d)[:d]],
        "op_norm": float(values[0]),
        "trace": float(sum(values)),
        "effective_rank": float(_exp_entropy(values)),
        "rankme": float(_exp_entropy([mp.sqrt(value) for value in values])),
        "num_samples": n,
    }


def norms(features, weight, bias=None, holdout=None, ridge=None):
    """Eq. 4.4 and 4.5, and Proposition 4.1.1 with α the representation nearest to β."""
    n = len(features)
    points = features if holdout is None else torch.cat([features, holdout])
    if bias is not None:
        points = torch.cat([points, torch.ones_like(points[:, :1])], dim=1)
        weight = torch.cat([weight, bias[:, None]], dim=1)
    points, w = _array(points), _array(weight).T
    sample = points[:n]
    k, g = sample @ sample.T, points @ points.T
    rho = mp.mpf(1e-6) * k.trace() / points.shape[1] if ridge is None else mp.mpf(ridge)

    inverse = np.array(mp.inverse(mp.matrix(k.tolist()) + rho * mp.eye(n)).tolist(), dtype=object)
    b = inverse @ sample @ w
    per_output = [mp.sqrt(value) for value in (b.T @ k @ b).diagonal()]
    fitted_norm = _norm(np.array(per_output))

    values, vectors = _eigh(g)
    pseudoinverse = (vectors * [1 / value if value else 0 for value in values]) @ vectors.T
    beta = np.concatenate([b, np.zeros((len(points) - n, b.shape[1]), dtype=object)])
    alpha = beta + pseudoinverse @ (points @ w - g @ beta)
    result = {
        "rkhs_norm": fitted_norm,
        "rademacher": fitted_norm * mp.sqrt(k.trace()) / n,
        "norm_gap": abs(mp.sqrt((alpha.T @ g @ alpha).trace()) - fitted_norm),
        "norm_residual": mp.sqrt(((alpha - beta).T @ g @ (alpha - beta)).trace()),
        "norm_bound": _norm(alpha - beta) * mp.sqrt(max(values)),
        "gram_op_norm": max(values),
        "head_outside_span": _norm(w - points.T @ alpha) / _norm(w),
    }
    scalars = {name: float(value) for name, value in result.items()}
    return scalars | {"output_norms": [float(value) for value in per_output]}


def steady_chain(features, weight, bias, holdout):
    """Proposition 4.1.1 between the ridge fits of the head on the sample and on all points."""
    n, points = len(features), torch.cat([features, holdout])
    if bias is not None:
        points = torch.cat([points, torch.ones_like(points[:, :1])], dim=1)
        weight = torch.cat([weight, bias[:, None]], dim=1)
    points, w = _array(points), _array(weight).T
    g = points @ points.T
    ridge_for_each_row = g[:n, :n].trace() / points.shape[1] / 10 / n

    def coefficients(m):
        ridged = mp.matrix(g[:m, :m].tolist()) + m * ridge_for_each_row * mp.eye(m)
        fit = np.array(mp.inverse(ridged).tolist(), dtype=object) @ points[:m] @ w
        return np.concatenate([fit, np.zeros((len(g) - m, fit.shape[1]), dtype=object)])

    beta, alpha = coefficients(n), coefficients(len(g))
    values, vectors = _eigh(g)
    # Of all coefficients that give the same function, those nearest to β.
    nearest = (vectors * [bool(value) for value in values]) @ vectors.T @ (alpha - beta)
    of_all, of_sample, residual = (mp.sqrt((c.T @ g @ c).trace()) for c in (alpha, beta, nearest))
    return {
        "steady_gap": float(abs(of_all - of_sample)),
        "steady_residual": float(residual),
        "steady_bound": float(_norm(nearest) * mp.sqrt(max(values))),
    }


def close(expected, name=""):
    """`expected` to a relative 1e-9, or 1e-7 for the bound. A true zero allows for rounding."""
    is_zero = not isinstance(expected, list) and abs(expected) < 1e-30
    return pytest.approx(
        expected, rel=1e-7 if name.endswith("norm_bound") else 1e-9, abs=1e-14 if is_zero else 0
    )


def assert_matches(found, expected, prefix=""):
    """Check `found[prefix + name]` for every scalar in `expected`."""
    for name, value in expected.items():
        if not isinstance(value, list):
            assert float(found[prefix + name]) == close(value, name), prefix + name
