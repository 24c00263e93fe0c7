"""The spectral penalties as plain differentiable functions, for a loss that you write yourself.

Each takes `features` (..., d), one row φᵢ for each leading index. C = Σφᵢφᵢᵀ/n is their second
moment, or their covariance (also over n) if `centered`, and λ₁ ≥ … ≥ λ_d are its eigenvalues.
The work is done in float64. A penalty is a scalar in the features' dtype, but float32 at least.
It is 0 for no rows. If a row holds NaN or inf, the penalty and its gradient are NaN. A width
over `max_width` is refused.

Once torch.distributed is initialised, C is that of the rows of all ranks in `process_group` (by
default, the world), which must all make the call. Each rank's gradient is scaled so that DDP's
average is the gradient of the joined batch. `process_group=False` uses this rank's rows alone.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from lightning_fk._ranks import ProcessGroup, Ranks
from lightning_fk._shaping import formulas as _formulas
from lightning_fk._shaping.batch import Batch
from lightning_fk._stats.head import Head
from lightning_fk._stats.rows import DEFAULT_MAX_WIDTH, flat_rows

__all__ = [
    "capacity",
    "isotropy",
    "op_norm",
    "power_law",
    "rademacher",
    "rkhs_norm",
    "second_moment",
    "trace",
]


def second_moment(
    features: Tensor,
    *,
    centered: bool = False,
    process_group: ProcessGroup = None,
    max_width: int | None = DEFAULT_MAX_WIDTH,
) -> Tensor:
    """The second moment C = Σφᵢφᵢᵀ/n of the n rows φᵢ, for a penalty of your own.

    Args:
        features: (..., d), with one row for each leading index.
        centered: Whether C is the covariance, for which the rows' mean is first taken off.
        process_group: The ranks to pool over. None takes all, and False this process alone.
        max_width: Wider features are refused. None lifts the limit.

    Returns:
        C, a differentiable (d, d) matrix in float64.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> features = torch.tensor([[2.0, 0.0], [0.0, 1.0]])
        >>> fk.penalties.second_moment(features).tolist()
        [[2.0, 0.0], [0.0, 0.5]]
    """
    batch = _batch_of(features, centered, process_group, max_width)
    moment = batch.second_moment()
    return moment * torch.nan if batch.has_overflowed else moment


def op_norm(
    features: Tensor,
    *,
    centered: bool = False,
    process_group: ProcessGroup = None,
    max_width: int | None = DEFAULT_MAX_WIDTH,
) -> Tensor:
    """λ₁, the largest eigenvalue of the features' second moment C.

    Its arguments are those of `second_moment`.

    Returns:
        The penalty, a differentiable scalar.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> features = torch.tensor([[2.0, 0.0], [0.0, 1.0]])
        >>> fk.penalties.op_norm(features).item()
        2.0
    """
    return _evaluate(_formulas.op_norm, features, centered, process_group, max_width)


def trace(
    features: Tensor,
    *,
    centered: bool = False,
    process_group: ProcessGroup = None,
    max_width: int | None = DEFAULT_MAX_WIDTH,
) -> Tensor:
    """tr C / d for the second moment C, which is the mean square of a feature.

    The monitor's `trace` is not divided by d.

    Its arguments are those of `second_moment`.

    Returns:
        The penalty, a differentiable scalar.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> features = torch.tensor([[2.0, 0.0], [0.0, 1.0]])
        >>> fk.penalties.trace(features).item()
        1.25
    """
    return _evaluate(_formulas.trace, features, centered, process_group, max_width)


def rkhs_norm(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    centered: bool = False,
    process_group: ProcessGroup = None,
    max_width: int | None = DEFAULT_MAX_WIDTH,
) -> Tensor:
    """‖f̂‖² = ‖W·C(C + ρI)⁻¹‖²_F, the **square** of the monitor's `rkhs_norm`.

    C is the features' second moment, and the ridge ρ is 10⁻⁶ × its mean eigenvalue (Marshall 2023,
    eq. 2.11 and 4.4).

    The other arguments are those of `second_moment`.

    Args:
        weight: The head's weight W, (k, d).
        bias: The head's bias, (k,). It is the weight of one more feature, constant 1, which
            centring removes.

    Returns:
        The penalty, a differentiable scalar.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> features = torch.tensor([[1.0, 0.0]])
        >>> round(fk.penalties.rkhs_norm(features, torch.tensor([[3.0, 4.0]])).item(), 3)
        9.0
    """
    return _evaluate(
        _formulas.rkhs_norm, features, centered, process_group, max_width, (weight, bias)
    )


def rademacher(
    features: Tensor,
    weight: Tensor,
    *,
    centered: bool = False,
    process_group: ProcessGroup = None,
    max_width: int | None = DEFAULT_MAX_WIDTH,
) -> Tensor:
    """‖W‖_F·√(tr C), for the features' second moment C.

    That is √n times the bound of Theorem 2.5.1 in Marshall (2023).

    The other arguments are those of `second_moment`.

    Args:
        weight: The head's weight W, (k, d).

    Returns:
        The penalty, a differentiable scalar.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> features = torch.tensor([[2.0, 0.0], [0.0, 2.0]])
        >>> fk.penalties.rademacher(features, torch.tensor([[3.0, 4.0]])).item()
        10.0
    """
    return _evaluate(
        _formulas.rademacher, features, centered, process_group, max_width, (weight, None)
    )


def capacity(
    features: Tensor,
    weight: Tensor,
    *,
    centered: bool = False,
    process_group: ProcessGroup = None,
    max_width: int | None = DEFAULT_MAX_WIDTH,
) -> Tensor:
    """‖W‖_F·√λ₁, where λ₁ is the largest eigenvalue of the features' second moment C.

    Trading scale between the head and the features leaves it alone.

    The other arguments are those of `second_moment`.

    Args:
        weight: The head's weight W, (k, d).

    Returns:
        The penalty, a differentiable scalar.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> features = torch.tensor([[2.0, 0.0], [2.0, 0.0]])
        >>> fk.penalties.capacity(features, torch.tensor([[3.0, 4.0]])).item()
        10.0
    """
    return _evaluate(
        _formulas.capacity, features, centered, process_group, max_width, (weight, None)
    )


def isotropy(
    features: Tensor,
    *,
    centered: bool = False,
    process_group: ProcessGroup = None,
    max_width: int | None = DEFAULT_MAX_WIDTH,
) -> Tensor:
    """(tr C − log det(C + 0.01·I)) / d, for the features' second moment C.

    It is least, 0.99, when every eigenvalue is 0.99. Where a feature is so large that float64
    cannot hold 0.01 beside its square, the size of that rounding takes the place of 0.01.

    Its arguments are those of `second_moment`.

    Returns:
        The penalty, a differentiable scalar.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> features = torch.eye(2) * 1.98**0.5
        >>> round(fk.penalties.isotropy(features).item(), 6)
        0.99
    """
    return _evaluate(_formulas.isotropy, features, centered, process_group, max_width)


def power_law(
    features: Tensor,
    alpha: float = 1.0,
    *,
    centered: bool = False,
    process_group: ProcessGroup = None,
    max_width: int | None = DEFAULT_MAX_WIDTH,
) -> Tensor:
    """The mean squared distance of log λᵢ from the nearest line of slope −alpha against log i.

    λᵢ are the eigenvalues of the second moment C. The penalty is the variance of
    log(λᵢ/tr C + 10⁻⁹) + alpha·log i, with weights 1/i, over the i that n rows can fill: up to n,
    or n − 1 if centred. It does not depend on the features' scale.

    The other arguments are those of `second_moment`.

    Args:
        alpha: The exponent in λᵢ ∝ i^(−alpha), at least 0.

    Returns:
        The penalty, a differentiable scalar.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> features = torch.diag(torch.tensor([1, 1 / 2, 1 / 3]))
        >>> round(fk.penalties.power_law(features, alpha=2).item(), 6)
        0.0
    """
    _formulas.check_exponent(alpha)
    formula = functools.partial(_formulas.power_law, alpha=alpha)
    return _evaluate(formula, features, centered, process_group, max_width)


def _evaluate(
    formula: Callable[[Batch], Tensor],
    features: Tensor,
    centered: bool,
    process_group: ProcessGroup,
    max_width: int | None,
    head: tuple[Tensor, Tensor | None] | None = None,
) -> Tensor:
    batch = _batch_of(features, centered, process_group, max_width)
    if head is not None:
        batch = batch.with_head(Head.attached(*head, batch.width))
    if batch.has_overflowed:
        value = batch.not_a_number()
    elif batch.size:
        value = formula(batch)
    else:
        value = batch.rows.sum()  # 0, but in the graph
    return _formulas.as_loss(value, features)


def _batch_of(
    features: Tensor, centered: bool, group: ProcessGroup, max_width: int | None
) -> Batch:
    rows = flat_rows(features, max_width)
    return Batch.of(rows, centered, Ranks.of(group, rows.device))
