"""How far a sample's spectrum and error can be from the population's (Marshall 2023).

Each statement holds with probability at least 1 − `delta` over a sample of n independent points.
**The features must not have been fitted to that sample**, so use held-out data, and rows of one
sequence are not independent. The kernel is the uncentred one.

`kappa` is sup K(x, x) = sup ‖φ(x)‖² over all inputs. It is 1 under `normalize=True`. Otherwise the
largest ‖φ‖² that you have seen is only an estimate from below, and the result is no guarantee.
"""

import math

import torch
from torch import Tensor

from lightning_fk._stats.head import Head
from lightning_fk._stats.rows import as_rows

__all__ = ["eigenspace_error", "eigenspace_sample_size", "eigenvalue_radius", "margin_bound"]


def eigenvalue_radius(num_samples: int, *, kappa: float, delta: float = 0.05) -> float:
    """√(8κ²·ln(2/δ)/n) (Theorem 4.2.3). All eigenvalues of K/n are this near the true ones.

    It holds if the features were not fitted to the sample, and `kappa` bounds K(x, x) everywhere.

    >>> round(eigenvalue_radius(10_000, kappa=1), 4)
    0.0543
    """
    _check_positive(num_samples=num_samples, kappa=kappa)
    return kappa * math.sqrt(8 * _log_term(delta) / num_samples)


def eigenspace_sample_size(gap: float, *, kappa: float, delta: float = 0.05) -> int:
    """The least n > 128κ²·ln(2/δ)/gap², from which `eigenspace_error` applies (Theorem 4.2.4).

    `gap` is λₘ − λₘ₊₁ of the **true** spectrum; a sample's gap less twice the `eigenvalue_radius`
    is a safe value. The features must not have been fitted to the sample.

    >>> eigenspace_sample_size(0.5, kappa=1)
    1889
    """
    _check_positive(gap=gap, kappa=kappa)
    return math.floor(128 * _log_term(delta) * (kappa / gap) ** 2) + 1


def eigenspace_error(num_samples: int, gap: float, *, kappa: float, delta: float = 0.05) -> float:
    """32κ²·ln(2/δ)/(gap²·n) (eq. 4.14), a bound on the error of the first m eigenfunctions' span.

    The error is ‖P̂ − P‖²_F, where P̂ and P project on the sample's and the true first m
    eigenvectors in feature space. It holds under the conditions of `eigenspace_sample_size`.

    >>> round(eigenspace_error(10_000, 0.5, kappa=1), 4)
    0.0472
    """
    least = eigenspace_sample_size(gap, kappa=kappa, delta=delta)
    if num_samples < least:
        raise ValueError(
            f"Theorem 4.2.4 needs {least:,} samples at this gap and κ, but has {num_samples:,}. "
            "Take more, or cut the spectrum at a wider gap."
        )
    return 32 * _log_term(delta) * (kappa / gap) ** 2 / num_samples


def margin_bound(
    features: Tensor,
    labels: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    margin: float,
    max_norm: float,
    delta: float = 0.05,
) -> float:
    """A bound on the error rate of the binary head f = wᵀφ + b on new data. Over 1, it is empty.

        mean(clip(1 − yᵢf(xᵢ)/margin, 0, 1)) + 2·max_norm·√(tr K)/(margin·n) + 3·√(ln(2/δ)/2n)

    This is the margin theorem of Mohri et al., with Theorem 2.5.1 for the Rademacher complexity.
    The head may have been fitted to this sample, but **the features must not**, and `margin` and
    `max_norm`, the cap on ‖(w, b)‖, must have been **fixed before** the sample was seen.

    `features` is (n, d), and `labels` (n,) is 0 or 1, or −1 or 1. `weight` is (d,) or (1, d), or
    (2, d) for two logits, whose difference is f. A bias is one more feature, constant 1.
    """
    _check_positive(margin=margin, max_norm=max_norm, num_samples=len(features))
    rows = as_rows(features).detach()
    head = Head.of(weight, bias, rows.shape[1])
    classes = set(labels.unique().tolist())
    is_binary = classes <= {0, 1} or classes <= {-1, 1}
    if len(head.weight) > 2 or not is_binary or labels.shape != (len(rows),):
        raise ValueError(
            f"The bound is for a binary head, but got {len(head.weight)} outputs, and labels of "
            f"shape {tuple(labels.shape)} with {len(classes)} values. Pass one or two outputs, and "
            "a label of 0 or 1, or of −1 or 1, for each row."
        )
    if not rows.isfinite().all():
        raise ValueError("The features hold NaN or inf, so the head has no margin there. Fix them.")
    (outputs,) = head.blocks(rows.device)
    w = outputs[0] if len(outputs) == 1 else outputs[1] - outputs[0]
    if bias is not None:
        rows = torch.nn.functional.pad(rows, (0, 1), value=1.0)
    # A head that was scaled to the cap in float32 lands on either side of it.
    if w.norm() > max_norm * (1 + 1e-6):
        raise ValueError(
            f"The head's norm is {w.norm():.4g}, over `max_norm={max_norm}`. Scale the head down; "
            "a cap that is raised after seeing it voids the bound."
        )
    signs, n = torch.where(labels.to(rows.device) > 0, 1, -1), len(rows)
    loss = (1 - signs * (rows @ w) / margin).clamp(0, 1).mean()
    complexity = 2 * max(max_norm, float(w.norm())) * rows.norm() / (margin * n)
    return float(loss + complexity) + 3 * math.sqrt(_log_term(delta) / (2 * n))


def _log_term(delta: float) -> float:
    if not 0 < delta < 1:
        raise ValueError(f"`delta` is a probability of failure, between 0 and 1, but got {delta}.")
    return math.log(2 / delta)


def _check_positive(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < math.inf:
            raise ValueError(f"`{name}` must be positive and finite, but got {value!r}.")
