"""Give a known gradient to a value that was found outside autograd, or on several ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def with_slope(value: Tensor, source: Tensor, slope: Tensor) -> Tensor:
    """The scalar `value`, with the gradient `slope` in `source`. Those two have one shape."""
    return _Attach.apply(value, source, slope, torch.mul)  # type: ignore[no-any-return, no-untyped-call]


def with_pull_back(
    value: Tensor, source: Tensor, pull_back: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """`value`, whose gradient g gives `source` the gradient `pull_back(g, source)`."""
    return _Attach.apply(value, source, source, pull_back)  # type: ignore[no-any-return, no-untyped-call]


def as_product(value: Tensor, factor: Tensor) -> Tensor:
    """`value` (d, d), with the gradient of FᵀF in `factor` F (n, d). Backward takes one product."""
    return with_pull_back(value, factor, _through_product)


def scale_gradient(tensor: Tensor, scale: float) -> Tensor:
    """`tensor`, whose gradient is multiplied by `scale` and cannot be differentiated again."""
    return _ScaleGradient.apply(tensor, scale)  # type: ignore[no-any-return, no-untyped-call]


def _through_product(by_product: Tensor, factor: Tensor) -> Tensor:
    return factor @ (by_product + by_product.T)


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        value: Tensor,
        source: Tensor,
        known: Tensor,
        pull_back: Callable[[Tensor, Tensor], Tensor],
    ) -> Tensor:
        ctx.save_for_backward(known)
        ctx.pull_back = pull_back
        return value.detach()

    @staticmethod
    def backward(ctx: Any, by_value: Tensor) -> tuple[None, Tensor, None, None]:
        return None, ctx.pull_back(by_value, *ctx.saved_tensors), None, None


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        return tensor.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient if ctx.scale == 1 else ctx.scale * gradient, None
