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

from lightning_fk._shaping import formulas as _formulas
from lightning_fk._shaping.batch import Batch
from lightning_fk._stats.head import Head
from lightning_fk._stats.ranks import ProcessGroup, Ranks
from lightning_fk._stats.rows import DEFAULT_MAX_WIDTH, affordable, flat_rows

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
    """C itself, (d, d) in float64, for a penalty of your own.

    >>> second_moment(torch.tensor([[2.0, 0.0], [0.0, 1.0]])).tolist()
    [[2.0, 0.0], [0.0, 0.5]]
    """
    batch = _of_all_ranks(affordable(features, max_width), centered, process_group)
    moment = batch.second_moment()
    return moment * torch.nan if batch.has_overflowed else moment


def op_norm(
    features: Tensor,
    *,
    centered: bool = False,
    process_group: ProcessGroup = None,
    max_width: int | None = DEFAULT_MAX_WIDTH,
) -> Tensor:
    """λ₁, the operator norm of C.

    >>> op_norm(torch.tensor([[2.0, 0.0], [0.0, 1.0]])).item()
    2.0
    """
    return _evaluate(_formulas.op_norm, affordable(features, max_width), centered, process_group)


def trace(
    features: Tensor,
    *,
    centered: bool = False,
    process_group: ProcessGroup = None,
    max_width: int | None = DEFAULT_MAX_WIDTH,
) -> Tensor:
    """tr C / d, the mean square of a feature. The monitor's `trace` is not divided by d.

    >>> trace(torch.tensor([[2.0, 0.0], [0.0, 1.0]])).item()
    1.25
    """
    return _evaluate(_formulas.trace, affordable(features, max_width), centered, process_group)


def rkhs_norm(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    centered: bool = False,
    process_group: ProcessGroup = None,
    max_width: int | None = DEFAULT_MAX_WIDTH,
) -> Tensor:
    """‖f̂‖² = ‖W·C(C + ρI)⁻¹‖²_F (eq. 2.11, 4.4), the **square** of the monitor's `rkhs_norm`.

    `weight` is W, (k, d), and ρ is 10⁻⁶ × the mean eigenvalue of C. `bias` (k,) is the weight of
    one more feature, constant 1, which centring removes.

    >>> round(rkhs_norm(torch.tensor([[1.0, 0.0]]), torch.tensor([[3.0, 4.0]])).item(), 3)
    9.0
    """
    return _evaluate(
        _formulas.rkhs_norm,
        affordable(features, max_width),
        centered,
        process_group,
        (weight, bias),
    )


def rademacher(
    features: Tensor,
    weight: Tensor,
    *,
    centered: bool = False,
    process_group: ProcessGroup = None,
    max_width: int | None = DEFAULT_MAX_WIDTH,
) -> Tensor:
    """‖W‖_F·√(tr C) for the head's `weight` (k, d): the bound of Theorem 2.5.1, times √n.

    >>> rademacher(torch.tensor([[2.0, 0.0], [0.0, 2.0]]), torch.tensor([[3.0, 4.0]])).item()
    10.0
    """
    return _evaluate(
        _formulas.rademacher,
        affordable(features, max_width),
        centered,
        process_group,
        (weight, None),
    )


def capacity(
    features: Tensor,
    weight: Tensor,
    *,
    centered: bool = False,
    process_group: ProcessGroup = None,
    max_width: int | None = DEFAULT_MAX_WIDTH,
) -> Tensor:
    """‖W‖_F·√λ₁ for the head's `weight` (k, d). Trading scale between the two leaves it alone.

    >>> capacity(torch.tensor([[2.0, 0.0], [2.0, 0.0]]), torch.tensor([[3.0, 4.0]])).item()
    10.0
    """
    return _evaluate(
        _formulas.capacity, affordable(features, max_width), centered, process_group, (weight, None)
    )


def isotropy(
    features: Tensor,
    *,
    centered: bool = False,
    process_group: ProcessGroup = None,
    max_width: int | None = DEFAULT_MAX_WIDTH,
) -> Tensor:
    """(tr C − log det(C + 0.01·I)) / d, which is least, 0.99, when every λ is 0.99.

    >>> round(isotropy(torch.eye(2) * 1.98**0.5).item(), 6)
    0.99
    """
    return _evaluate(_formulas.isotropy, affordable(features, max_width), centered, process_group)


def power_law(
    features: Tensor,
    alpha: float = 1.0,
    *,
    centered: bool = False,
    process_group: ProcessGroup = None,
    max_width: int | None = DEFAULT_MAX_WIDTH,
) -> Tensor:
    """The mean squared distance of log λᵢ from the nearest line of slope −alpha against log i.

    That is the variance of log(λᵢ/tr C + 10⁻⁹) + alpha·log i, with weights 1/i, over the i that n
    rows can fill: up to n, or n − 1 if centred. It does not depend on the features' scale.

    >>> round(power_law(torch.diag(torch.tensor([1, 1 / 2, 1 / 3])), alpha=2).item(), 6)
    0.0
    """
    _formulas.check_exponent(alpha)
    formula = functools.partial(_formulas.power_law, alpha=alpha)
    return _evaluate(formula, affordable(features, max_width), centered, process_group)


def _evaluate(
    formula: Callable[[Batch], Tensor],
    features: Tensor,
    centered: bool,
    process_group: ProcessGroup,
    weight_and_bias: tuple[Tensor, Tensor | None] | None = None,
) -> Tensor:
    batch = _of_all_ranks(features, centered, process_group)
    if weight_and_bias is not None:
        batch = batch.with_head(Head.attached(*weight_and_bias, batch.width))
    if batch.has_overflowed:
        value = batch.not_a_number()
    elif batch.size:
        value = formula(batch)
    else:
        value = batch.rows.sum()  # 0, but in the graph
    return _formulas.as_loss(value, features)


def _of_all_ranks(features: Tensor, centered: bool, process_group: ProcessGroup) -> Batch:
    rows = flat_rows(features)
    return Batch.of(rows, centered, Ranks.of(process_group, rows.device))
