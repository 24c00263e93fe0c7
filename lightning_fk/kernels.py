"""Classical kernels, as reference spectra beside a learned one, and kernel ridge regression.

Each is a picklable callable from points (m, p) and (n, p) to the (m, n) matrix of K(x, z), in
float64 and differentiable. `+` and `*` give the sum and product of two kernels.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Integral

import torch
from torch import Tensor

from lightning_fk._stats.gram import KernelFunction, ridge_regression
from lightning_fk._stats.rows import Array, as_rows, as_tensor

__all__ = [
    "ArcCosine",
    "Exponential",
    "Gaussian",
    "Linear",
    "PatchSum",
    "Polynomial",
    "Product",
    "Sum",
    "ridge_regression",
]


class _Kernel(ABC):
    def __call__(self, a: Array, b: Array) -> Tensor:
        a, b = as_tensor(a), as_tensor(b)
        if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[1]:
            raise ValueError(
                f"A kernel takes points (m, p) and (n, p), but got {tuple(a.shape)} and "
                f"{tuple(b.shape)}. Use `flatten(1)` for images, and `[:, None]` for numbers."
            )
        return self._gram(as_rows(a), as_rows(b))

    @abstractmethod
    def _gram(self, a: Tensor, b: Tensor) -> Tensor: ...

    def __add__(self, other: KernelFunction) -> Sum:
        return Sum(self, other) if callable(other) else NotImplemented

    def __mul__(self, other: KernelFunction) -> Product:
        return Product(self, other) if callable(other) else NotImplemented


@dataclass(frozen=True)
class Linear(_Kernel):
    """The kernel xᵀz.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> a, b = torch.tensor([[1.0]]), torch.tensor([[2.0], [-1.0]])
        >>> fk.kernels.Linear()(a, b).tolist()
        [[2.0, -1.0]]
    """

    def _gram(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b.T


@dataclass(frozen=True)
class Polynomial(_Kernel):
    """The kernel (offset + xᵀz)^degree.

    Args:
        degree: A whole number, at least 0.
        offset: At least 0, which gives the homogeneous kernel.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> a, b = torch.tensor([[1.0]]), torch.tensor([[2.0], [-1.0]])
        >>> fk.kernels.Polynomial(2)(a, b).tolist()
        [[9.0, 0.0]]
    """

    degree: int
    offset: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.degree, Integral) or self.degree < 0 or not self.offset >= 0:
            raise ValueError(
                f"{self} is not positive semidefinite. Use a whole degree and an offset, "
                "both at least 0."
            )

    def _gram(self, a: Tensor, b: Tensor) -> Tensor:
        return (self.offset + a @ b.T) ** self.degree


@dataclass(frozen=True)
class _Scaled(_Kernel):
    gamma: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.gamma < math.inf:
            raise ValueError(f"{self} is no kernel. Use a positive, finite `gamma`.")


class Exponential(_Scaled):
    """The kernel exp(gamma·xᵀz).

    Args:
        gamma: The scale, which must be positive.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> a, b = torch.tensor([[1.0]]), torch.tensor([[2.0], [-1.0]])
        >>> fk.kernels.Exponential(gamma=0.5)(a, b).round(decimals=3).tolist()
        [[2.718, 0.607]]
    """

    def _gram(self, a: Tensor, b: Tensor) -> Tensor:
        return (self.gamma * a @ b.T).exp()


class Gaussian(_Scaled):
    """The kernel exp(−gamma·‖x − z‖²).

    Args:
        gamma: The scale, which must be positive. A larger one makes the kernel narrower.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> a, b = torch.tensor([[1.0]]), torch.tensor([[2.0], [-1.0]])
        >>> fk.kernels.Gaussian(gamma=0.25)(a, b).round(decimals=3).tolist()
        [[0.779, 0.368]]
    """

    def _gram(self, a: Tensor, b: Tensor) -> Tensor:
        # Far from the origin, the expanded square would cancel badly.
        centre = b.detach().mean(dim=0)
        a, b = a - centre, b - centre
        squares = a.square().sum(dim=1)[:, None] + b.square().sum(dim=1) - 2 * a @ b.T
        return (-self.gamma * squares.clamp(min=0)).exp()


@dataclass(frozen=True)
class ArcCosine(_Kernel):
    """The kernel ‖x‖‖z‖·((π − θ)cos θ + sin θ)/π, with θ the angle between x and z.

    This is 2·E[relu(wᵀx)·relu(wᵀz)] for w ~ N(0, I): the kernel of an infinitely wide ReLU layer.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> a, b = torch.tensor([[1.0]]), torch.tensor([[2.0], [-1.0]])
        >>> fk.kernels.ArcCosine()(a, b).round(decimals=3).tolist()
        [[2.0, 0.0]]
    """

    def _gram(self, a: Tensor, b: Tensor) -> Tensor:
        products, lengths = a @ b.T, a.norm(dim=1)[:, None] * b.norm(dim=1)
        # The value is stationary in θ, so θ needs no gradient, which is infinite at x = z.
        angle = (products / lengths).detach().nan_to_num().clamp(-1, 1).arccos()
        return torch.addcmul((math.pi - angle) * products, lengths, angle.sin()) / math.pi


@dataclass(frozen=True)
class Sum(_Kernel):
    """The kernel K₁(x, z) + K₂(x, z), which `first + second` also gives.

    Args:
        first: The kernel K₁.
        second: The kernel K₂.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> a, b = torch.tensor([[1.0]]), torch.tensor([[2.0], [-1.0]])
        >>> (fk.kernels.Linear() + fk.kernels.Polynomial(2))(a, b).tolist()
        [[11.0, -1.0]]
    """

    first: KernelFunction
    second: KernelFunction

    def _gram(self, a: Tensor, b: Tensor) -> Tensor:
        return self.first(a, b) + self.second(a, b)


@dataclass(frozen=True)
class Product(_Kernel):
    """The kernel K₁(x, z)·K₂(x, z), which `first * second` also gives.

    Args:
        first: The kernel K₁.
        second: The kernel K₂.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> a, b = torch.tensor([[1.0]]), torch.tensor([[2.0], [-1.0]])
        >>> (fk.kernels.Linear() * fk.kernels.Linear())(a, b).tolist()
        [[4.0, 1.0]]
    """

    first: KernelFunction
    second: KernelFunction

    def _gram(self, a: Tensor, b: Tensor) -> Tensor:
        return self.first(a, b) * self.second(a, b)


@dataclass(frozen=True)
class PatchSum(_Kernel):
    """The kernel Σₚ K(xₚ, zₚ), summed over the patches at the same place in x and z.

    Args:
        kernel: The kernel K of two patches.
        shape: What each point was flattened from: (channels, length) or (channels, height, width).
        size: The positions of a patch along each axis. A patch has all channels.
        stride: How far one patch is from the next.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> a, b = torch.tensor([[1.0, 2.0, 3.0]]), torch.ones(1, 3)
        >>> fk.kernels.PatchSum(fk.kernels.Linear(), shape=(1, 3), size=2)(a, b).tolist()
        [[8.0]]
    """

    kernel: KernelFunction
    shape: tuple[int, ...]
    size: int
    stride: int = 1

    def __post_init__(self) -> None:
        if not 1 <= self.size <= min(self.shape[1:], default=0) or self.stride < 1:
            raise ValueError(
                f"Patches of size {self.size} and stride {self.stride} do not fit the shape "
                f"{self.shape}. Give (channels, length) or (channels, height, width)."
            )

    def _gram(self, a: Tensor, b: Tensor) -> Tensor:
        pairs = zip(self._patches(a), self._patches(b), strict=True)
        return sum((self.kernel(*pair) for pair in pairs), torch.zeros(()).to(a))

    def _patches(self, points: Tensor) -> Tensor:
        """(places, points, channels × positions in a patch)."""
        if points.shape[1] != math.prod(self.shape):
            raise ValueError(
                f"The points have {points.shape[1]} entries, which is not an array of shape "
                f"{self.shape}. Give PatchSum the shape that they were flattened from."
            )
        axes = len(self.shape) - 1
        patches = points.reshape(len(points), *self.shape)
        for axis in range(2, 2 + axes):
            patches = patches.unfold(axis, self.size, self.stride)
        return patches.flatten(2, 1 + axes).movedim(2, 0).flatten(start_dim=2)
