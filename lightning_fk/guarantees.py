"""How far a sample's spectrum and error can be from the population's (Marshall 2023).

Each statement holds with probability at least 1 − `delta` over a sample of n independent points.
**The features must not have been fitted to that sample**, so use held-out data, and rows of one
sequence are not independent. The kernel is the uncentred one.

`kappa` is sup K(x, x) = sup ‖φ(x)‖² over all inputs. It is 1 under `normalize=True`. Otherwise the
largest ‖φ‖² that you have seen is only an estimate from below, and the result is no guarantee.
"""

import math

import torch

from lightning_fk._stats.head import Head
from lightning_fk._stats.rows import Array, as_rows, as_tensor

__all__ = ["eigenspace_error", "eigenspace_sample_size", "eigenvalue_radius", "margin_bound"]


def eigenvalue_radius(num_samples: int, *, kappa: float, delta: float = 0.05) -> float:
    """Bound how far each eigenvalue of K/n is from the true one (Theorem 4.2.3).

    It holds if the features were not fitted to the sample.

    Args:
        num_samples: The number n of independent points.
        kappa: κ, a bound on ‖φ(x)‖² over all inputs.
        delta: δ, the probability with which the statement may fail.

    Returns:
        The radius √(8κ²·ln(2/δ)/n).

    Examples:
        >>> import lightning_fk as fk
        >>> round(fk.guarantees.eigenvalue_radius(10_000, kappa=1), 4)
        0.0543
    """
    _check_positive(num_samples=num_samples, kappa=kappa)
    return kappa * math.sqrt(8 * _log_term(delta) / num_samples)


def eigenspace_sample_size(gap: float, *, kappa: float, delta: float = 0.05) -> int:
    """Compute how many points `eigenspace_error` needs (Theorem 4.2.4).

    The features must not have been fitted to the sample.

    Args:
        gap: λₘ − λₘ₊₁ of the **true** spectrum. A sample's gap less twice the `eigenvalue_radius`
            is a safe value.
        kappa: κ, a bound on ‖φ(x)‖² over all inputs.
        delta: δ, the probability with which the statement may fail.

    Returns:
        The least n > 128κ²·ln(2/δ)/gap².

    Examples:
        >>> import lightning_fk as fk
        >>> fk.guarantees.eigenspace_sample_size(0.5, kappa=1)
        1889
    """
    _check_positive(gap=gap, kappa=kappa)
    return math.floor(128 * _log_term(delta) * (kappa / gap) ** 2) + 1


def eigenspace_error(num_samples: int, gap: float, *, kappa: float, delta: float = 0.05) -> float:
    """Bound the error of the span of the first m eigenfunctions (eq. 4.14).

    The error is ‖P̂ − P‖²_F, where P̂ and P project on the sample's and the true first m
    eigenvectors in feature space. The features must not have been fitted to the sample.

    The thesis writes eq. 4.14 in the L² norm, but its right side does not change when the kernel
    is scaled. So it is stated here in the RKHS norm, which for κ ≤ 1 is the stronger claim.

    Args:
        num_samples: The number n of independent points, at least `eigenspace_sample_size`.
        gap: λₘ − λₘ₊₁ of the **true** spectrum.
        kappa: κ, a bound on ‖φ(x)‖² over all inputs.
        delta: δ, the probability with which the statement may fail.

    Returns:
        The bound 32κ²·ln(2/δ)/(gap²·n).

    Examples:
        >>> import lightning_fk as fk
        >>> round(fk.guarantees.eigenspace_error(10_000, 0.5, kappa=1), 4)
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
    features: Array,
    labels: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    margin: float,
    max_norm: float,
    delta: float = 0.05,
) -> float:
    """Bound the error rate of a binary head f = wᵀφ + b on new data.

        mean(clip(1 − yᵢf(xᵢ)/margin, 0, 1)) + 2·max_norm·√(tr K)/(margin·n) + 3·√(ln(2/δ)/2n)

    This is the margin theorem of Mohri et al., with Theorem 2.5.1 for the Rademacher complexity.
    The thesis's own Theorem 1.1.6 covers only functions with the values ±1.
    The head may have been fitted to this sample, but **the features must not**, and `margin` and
    `max_norm` must have been **fixed before** the sample was seen.

    Args:
        features: The sample (n, d).
        labels: Its classes (n,), as 0 and 1 or as −1 and 1.
        weight: The head's weight, (d,) or (1, d), or (2, d) for two logits whose difference is f.
        bias: The head's bias. It counts as the weight of one more feature, which is always 1.
        margin: How far on the right side f must be for a point to cost nothing.
        max_norm: A cap on the norm of w and b together.
        delta: δ, the probability with which the bound may fail.

    Returns:
        The bound. Over 1 it says nothing.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> labels = torch.tensor([-1, 1] * 5000)
        >>> features, weight = labels[:, None].float(), torch.ones(1)
        >>> round(fk.guarantees.margin_bound(features, labels, weight, margin=1, max_norm=1), 3)
        0.061
    """
    _check_positive(margin=margin, max_norm=max_norm, num_samples=len(features))
    rows, labels = as_rows(as_tensor(features)).detach(), as_tensor(labels)
    head = Head.of(as_tensor(weight), None if bias is None else as_tensor(bias), rows.shape[1])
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
