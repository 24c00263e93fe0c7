"""Each penalty as a function of a batch's moments. `lightning_fk.penalties` has the formulas."""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fk._math.head import DEFAULT_RELATIVE_RIDGE, Head
from lightning_fk._math.moments import Moments
from lightning_fk._math.spectrum import eigenvalues

_ISOTROPY_FLOOR = 0.01
_POWER_LAW_FLOOR = 1e-9


class Batch(NamedTuple):
    """What a penalty is a function of. It has at least one row, and all are finite."""

    moments: Moments
    centered: bool
    head: Head | None = None

    def second_moment(self) -> Tensor:
        return self.moments.second_moment(centered=self.centered)


def op_norm(batch: Batch) -> Tensor:
    return eigenvalues(batch.second_moment())[0]


def trace(batch: Batch) -> Tensor:
    return batch.second_moment().trace() / batch.moments.width


def rkhs_norm(batch: Batch) -> Tensor:
    assert batch.head is not None
    moments = batch.moments if batch.head.bias is None else batch.moments.with_constant_feature()
    moment = moments.second_moment(centered=batch.centered)
    ridge = DEFAULT_RELATIVE_RIDGE * _or_one(moment.diagonal().mean())
    projection = torch.cholesky_solve(moment, torch.linalg.cholesky(_shifted(moment, ridge)))
    # Applied from this side, the solver's error is orthogonal to ŵ and barely moves its norm.
    blocks = batch.head.blocks(moment.device)
    return torch.stack([(projection @ block.T).square().sum() for block in blocks]).sum()


def rademacher(batch: Batch) -> Tensor:
    return _head_norm(batch) * _root(batch.second_moment().trace())


def capacity(batch: Batch) -> Tensor:
    return _head_norm(batch) * _root(op_norm(batch))


def isotropy(batch: Batch) -> Tensor:
    moment = batch.second_moment()
    factor, failed = torch.linalg.cholesky_ex(_shifted(moment, _ISOTROPY_FLOOR))
    if failed:  # The features are so large that rounding swamps the floor.
        log_det = (eigenvalues(moment) + _ISOTROPY_FLOOR).log().sum()
    else:
        log_det = 2 * factor.diagonal().log().sum()
    return (moment.trace() - log_det) / len(moment)


def power_law(batch: Batch, alpha: float = 1.0) -> Tensor:
    spectrum = eigenvalues(batch.second_moment())
    spectrum = spectrum[: max(int(batch.moments.num_samples) - batch.centered, 1)]
    index = torch.arange(1, len(spectrum) + 1).to(spectrum)
    height = (spectrum / _or_one(spectrum.sum()) + _POWER_LAW_FLOOR).log() + alpha * index.log()
    # Each decade counts alike. Otherwise the tail, which a batch estimates worst, would decide.
    weights = index.reciprocal() / index.reciprocal().sum()
    return weights @ (height - weights @ height).square()


class Penalty(NamedTuple):
    formula: Callable[[Batch], Tensor]
    default_weight: float
    default_warmup: float = 0
    uses_head: bool = False


PENALTIES = {
    "op_norm": Penalty(op_norm, 0.03),
    "trace": Penalty(trace, 0.03),
    "rkhs_norm": Penalty(rkhs_norm, 0.001, uses_head=True),
    "rademacher": Penalty(rademacher, 0.02, uses_head=True),
    "capacity": Penalty(capacity, 0.25, default_warmup=0.25, uses_head=True),
    "isotropy": Penalty(isotropy, 0.3),
    "power_law": Penalty(power_law, 0.1),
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


def _head_norm(batch: Batch) -> Tensor:
    assert batch.head is not None
    weight = batch.head.weight.to(batch.moments.mean.device)
    norm: Tensor = torch.linalg.vector_norm(weight, dtype=torch.float64)
    return norm


def _shifted(matrix: Tensor, shift: Tensor | float) -> Tensor:
    return matrix.diagonal_scatter(matrix.diagonal() + shift)


def _or_one(value: Tensor) -> Tensor:
    return torch.where(value > 0, value, 1.0)


def _root(value: Tensor) -> Tensor:
    """√value, with a gradient of 0 at 0."""
    return torch.where(value > 0, _or_one(value).sqrt(), 0.0)
