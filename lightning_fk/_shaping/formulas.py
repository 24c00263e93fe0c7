"""Each penalty as a function of a batch that has not overflowed, and whose `size` is not 0.

`lightning_fk.penalties` has the formulas. They avoid `cholesky`, `cholesky_inverse` and the
gradient of `Tensor.trace`, each of which makes a GPU's host wait.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_fk._shaping.batch import Batch, with_slope
from lightning_fk._stats import blas
from lightning_fk._stats.fallback import or_on_cpu
from lightning_fk._stats.head import DEFAULT_RELATIVE_RIDGE
from lightning_fk._stats.leading import top_eigenvector
from lightning_fk._stats.spectrum import zero_noise

_ISOTROPY_FLOOR = 0.01
# For each row of a matrix, a bound on what rounding takes off it, relative to its diagonal.
_ROUNDING = 8 * torch.finfo(torch.float64).eps
_POWER_LAW_FLOOR = 1e-9


def op_norm(batch: Batch) -> Tensor:
    moment = batch.smaller_moment()
    vector = top_eigenvector(moment)
    # The quotient is stationary in the vector, which therefore needs no gradient.
    return vector @ moment @ vector


def trace(batch: Batch) -> Tensor:
    return batch.trace() / batch.width


def rkhs_norm(batch: Batch) -> Tensor:
    assert batch.head is not None
    blocks = batch.head.blocks(batch.mean.device)
    batch = batch if batch.head.bias is None else batch.with_constant_feature()
    moment = batch.smaller_moment()
    ridge = DEFAULT_RELATIVE_RIDGE * _or_one(moment.diagonal().sum() / batch.width)
    root, _ = or_on_cpu(torch.linalg.cholesky_ex, _shifted(moment, ridge))
    if batch.is_wide:
        # The dual form: bᵀKb/n with b = (K + ρI)⁻¹Fw, where K = FFᵀ/n.
        duals = (or_on_cpu(torch.cholesky_solve, batch.factor @ block.T, root) for block in blocks)
        return torch.stack([(b * (moment @ b)).sum() for b in duals]).sum() / batch.divisor
    projection = or_on_cpu(torch.cholesky_solve, moment, root)
    # Applied from this side, the solver's error is orthogonal to ŵ and barely moves its norm.
    return torch.stack([(projection @ block.T).square().sum() for block in blocks]).sum()


def rademacher(batch: Batch) -> Tensor:
    return batch.head_norm * _root(batch.trace())


def capacity(batch: Batch) -> Tensor:
    return batch.head_norm * _root(op_norm(batch))


def isotropy(batch: Batch) -> Tensor:
    moment = batch.smaller_moment()
    # Where a feature is so large that rounding swamps the floor, its own floor is that rounding.
    floor = (_ROUNDING * len(moment) * moment.detach().diagonal()).clamp(min=_ISOTROPY_FLOOR)
    root, failure = or_on_cpu(torch.linalg.cholesky_ex, _shifted(moment.detach(), floor))
    inverse = or_on_cpu(torch.cholesky_solve, torch.ones_like(floor).diag(), root)
    inverse = inverse.where(failure == 0, 0.0)
    log_det = 2 * root.diagonal().log().sum().where(failure == 0, torch.nan)
    log_det = log_det + (batch.width - len(moment)) * math.log(_ISOTROPY_FLOOR)
    return (moment.diagonal().sum() - with_slope(log_det, moment, inverse)) / batch.width


def enough_isotropy(batch: Batch) -> Tensor:
    """4.6 − 1.3·min(n/d, 1), a value of `isotropy` at which a layer can still learn.

    Features of 0 give 4.6, and n isotropic rows take 3.6·min(n/d, 1) off that. A push for the rest
    of the way cost deep networks accuracy, and an earlier stop let a transformer's units die.
    """
    return 4.6 - 1.3 * (batch.count / batch.width).clamp(max=1)


def power_law(batch: Batch, alpha: float = 1.0) -> Tensor:
    spectrum = _spectrum(batch.smaller_moment(), batch.width)
    spectrum = spectrum[: max(int(batch.count) - batch.centered, 1)]
    index = torch.arange(1, len(spectrum) + 1, dtype=spectrum.dtype, device=spectrum.device)
    height = (spectrum / _or_one(spectrum.sum()) + _POWER_LAW_FLOOR).log() + alpha * index.log()
    # Each decade counts alike. Otherwise the tail, which a batch estimates worst, would decide.
    weights = index.reciprocal() / index.reciprocal().sum()
    return weights @ (height - weights @ height).square()


def rkhs_norm_at_head(batch: Batch, value: Tensor) -> Tensor:
    """The norm of the gradient of `rkhs_norm` at the head, in the units of one at the features.

    The gradient at W (k, d) is 2·W·P² for a P that is nearly a projection, so its norm is 2·√value.
    A gradient at the outputs with no preferred direction is √(k·tr C)/‖W‖_F times as long at W as
    at the features. To measure the task's own gradient at W would take a k×d all-reduce.
    """
    assert batch.head is not None
    weight, bias = batch.head.weight, batch.head.bias
    trains = weight.requires_grad or (bias is not None and bias.requires_grad)
    stretch = len(weight) * (batch.mean_square + (bias is not None))
    return (2 * trains * batch.head_norm * (value / _or_one(stretch)).sqrt()).detach()


class Penalty(NamedTuple):
    formula: Callable[[Batch], Tensor]
    default_warmup: float = 0
    uses_head: bool = False
    least_rows: int = 1  # that give it a gradient; centring takes one more


# By the name that users give. One added here also needs its plain function in `penalties.py`.
PENALTIES = {
    "op_norm": Penalty(op_norm),
    "trace": Penalty(trace),
    "rkhs_norm": Penalty(rkhs_norm, uses_head=True),
    "rademacher": Penalty(rademacher, uses_head=True),
    "capacity": Penalty(capacity, default_warmup=0.25, uses_head=True),
    "isotropy": Penalty(isotropy),
    "power_law": Penalty(power_law, least_rows=2),
}


def check_exponent(alpha: object) -> None:
    if not isinstance(alpha, Real) or not 0 <= float(alpha) < math.inf:
        raise ValueError(
            f"`alpha` must be a finite number of at least 0, but got {alpha!r}. "
            "The spectrum asked for falls as i^(−alpha), so leave the minus sign out."
        )


def as_loss(value: Tensor, like: Tensor) -> Tensor:
    """`value` on the device of `like` and in its dtype, but in float32 at least."""
    return value.to(torch.promote_types(like.dtype, torch.float32)).to(like.device)


def _spectrum(moment: Tensor, width: int) -> Tensor:
    """The `width` eigenvalues of C, descending, given its `smaller_moment`."""
    _, vectors = blas.eigh(moment.detach())
    # Each quotient is stationary in its vector, which therefore needs no gradient.
    values = (moment @ vectors * vectors).sum(dim=0)
    return zero_noise(pad(values.flip(0), (0, width - len(moment))))


def _shifted(matrix: Tensor, shift: Tensor | float) -> Tensor:
    return matrix.diagonal_scatter(matrix.diagonal() + shift)


def _or_one(value: Tensor) -> Tensor:
    return torch.where(value > 0, value, 1.0)


def _root(value: Tensor) -> Tensor:
    """√value, with a gradient of 0 at 0."""
    return torch.where(value > 0, _or_one(value).sqrt(), 0.0)
