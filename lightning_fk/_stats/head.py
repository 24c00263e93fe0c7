"""The linear head f(x) = Wφ(x) + b, and the ridge that it is projected with."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import reduce
from numbers import Real

import torch
from torch import Tensor

from lightning_fk._ranks import Ranks
from lightning_fk._stats import spectrum, triangle

DEFAULT_RELATIVE_RIDGE = 1e-6
_OUTPUTS_PER_BLOCK = 1024
_OUTPUTS_PER_FEATURE_TO_CONDENSE = 8
# Of the largest eigenvalue of WᵀW. Its rounding costs any above this a relative 10⁻¹⁰ at most.
_WEAK = 1e-6


@dataclass(frozen=True, eq=False)
class Head:
    weight: Tensor  # (k, d)
    bias: Tensor | None  # (k,)
    _condensed: list[Head] = field(default_factory=list, init=False, repr=False)

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None, width: int) -> Head:
        """As `attached`, but without gradients."""
        head = cls.attached(weight, bias, width)
        return cls(head.weight.detach(), None if head.bias is None else head.bias.detach())

    @classmethod
    def attached(cls, weight: Tensor, bias: Tensor | None, width: int) -> Head:
        """Check `weight` (k, d) or (d,) and `bias` against features of `width`. Copies nothing."""
        if not isinstance(weight, Tensor) or not isinstance(bias, Tensor | None):
            raise TypeError(
                "The head's weight and bias must be tensors, such as `linear.weight` and "
                f"`linear.bias`, but got {type(weight).__name__} and {type(bias).__name__}."
            )
        if weight.ndim not in (1, 2) or weight.shape[-1] != width or not weight.numel():
            raise ValueError(
                f"The head's weight has shape {tuple(weight.shape)}, but the features have width "
                f"{width}. Pass the head's input as features, and a weight (outputs, {width})."
            )
        weight = torch.atleast_2d(weight)
        if bias is not None and bias.numel() != len(weight):
            raise ValueError(
                f"The head has {len(weight)} outputs, but its bias has shape {tuple(bias.shape)}. "
                "Pass one bias for each output, or None."
            )
        return cls(weight, None if bias is None else bias.flatten())

    def snapshot(self, *, copy: bool = True) -> Head:
        """A `copy` that training does not move, on the CPU to spare the accelerator's memory."""
        bias = None if self.bias is None else self.bias.to("cpu", copy=copy)
        return Head(self.weight.to("cpu", copy=copy), bias)

    def as_data(self) -> dict[str, Tensor | None]:
        return {"weight": self.weight, "bias": self.bias}

    def equals(self, other: Head) -> bool:
        pairs = (self.weight, other.weight), (self.bias, other.bias)
        return all(a is b if a is None or b is None else torch.equal(a, b) for a, b in pairs)

    def blocks(self, device: torch.device) -> Iterator[Tensor]:
        """The rows of [W b] in float64, a block at a time, since k can be a whole vocabulary."""
        parts = [self.weight] if self.bias is None else [self.weight, self.bias[:, None]]
        for block in zip(*(part.split(_OUTPUTS_PER_BLOCK) for part in parts), strict=True):
            columns = [part.to(device).double() for part in block]
            yield columns[0] if self.bias is None else torch.cat(columns, dim=1)

    def condensed(self, device: torch.device) -> Head:
        """A head with the same [W b]ᵀ[W b], and so the same sums of squares over its outputs.

        For a vocabulary it has far fewer outputs. It is worked out on `device`, and only once.
        """
        width = self.weight.shape[1]
        if len(self.weight) < _OUTPUTS_PER_FEATURE_TO_CONDENSE * width:
            return self
        if not self._condensed:
            factor = _gram_factor(lambda: self.blocks(device), width + (self.bias is not None))
            factor = factor.cpu()
            bias = None if self.bias is None else factor[:, width]
            self._condensed.append(Head(factor[:, :width], bias))
        return self._condensed[0]


def _gram_factor(blocks: Callable[[], Iterator[Tensor]], width: int) -> Tensor:
    """A square F with FᵀF = WᵀW, for the tall W whose rows `blocks()` gives.

    WᵀW loses the directions that W hardly uses, which can decide the bound. A second pass takes
    those from W itself.
    """
    zeros = triangle.zeros(width, next(blocks()).device)
    gram = triangle.unpack(reduce(triangle.plus_products, blocks(), zeros), width, width)
    values, axes = spectrum.eigenpairs(gram)
    strong = width - int((values < _WEAK * values[0]).sum())
    if strong == width:
        return values.sqrt()[:, None] * axes.T
    weak_axes = axes[:, strong:]
    pulled_back, among_weak = torch.zeros_like(weak_axes), gram.new_zeros(2 * [width - strong])
    for block in blocks():
        images = block @ weak_axes
        pulled_back.addmm_(block.T, images)
        among_weak.addmm_(images.T, images)
    # One step of a block Cholesky factorisation, in the basis of `axes`.
    roots = values[:strong, None].sqrt()
    coupling = axes[:, :strong].T @ pulled_back / roots
    rest, turn = spectrum.eigenpairs(among_weak - coupling.T @ coupling)
    first = roots * axes[:, :strong].T + coupling @ weak_axes.T
    return torch.cat([first, rest.sqrt()[:, None] * (weak_axes @ turn).T])


def share_head(own: Head | None, ranks: Ranks) -> Head | None:
    """`own`, or on a rank that has no head, that of the first rank that has one. All must call."""
    shape = (0, 0, 0) if own is None else (*own.weight.shape, int(own.bias is not None))
    shapes = ranks.gather_objects(shape)
    owners = [rank for rank, (outputs, _, _) in enumerate(shapes) if outputs]
    if len(owners) in (0, len(shapes)):
        return own

    outputs, width, has_bias = shapes[owners[0]]
    matrix = torch.zeros(outputs, width + has_bias, dtype=torch.float64, device=ranks.device)
    if own is not None and ranks.rank == owners[0]:
        torch.cat(list(own.blocks(ranks.device)), out=matrix)
    matrix = ranks.sum(matrix)
    return own or Head(matrix[:, :width], matrix[:, width] if has_bias else None)


@dataclass(frozen=True)
class Ridge:
    """The λ of eq. 4.4: `absolute` if given, else `relative` × the mean eigenvalue of Σφᵢφᵢᵀ."""

    absolute: float | None = None
    relative: float = DEFAULT_RELATIVE_RIDGE

    def __post_init__(self) -> None:
        if self.absolute is not None:
            _check_positive("ridge", self.absolute)
        _check_positive("relative_ridge", self.relative)

    def given(self, mean_eigenvalue: Tensor) -> Tensor | float:
        return self.relative * mean_eigenvalue if self.absolute is None else self.absolute


def _check_positive(name: str, value: object) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(
            f"`{name}` must be a positive, finite float, but got {value!r}. "
            "Leave it out for a small ridge that scales with the features."
        )
