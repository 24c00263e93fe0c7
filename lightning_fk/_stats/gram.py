"""Any kernel, through its n×n Gram matrix: Mercer's decomposition, and ridge regression."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_fk._stats.fallback import or_on_cpu
from lightning_fk._stats.head import Ridge
from lightning_fk._stats.rows import Array, as_tensor
from lightning_fk._stats.spectrum import signed, zero_noise
from lightning_fk._torch import float64_device

KernelFunction = Callable[[Tensor, Tensor], Tensor]
DEFAULT_MAX_POINTS = 10_000


@dataclass(frozen=True, eq=False)
class _Expansion:
    """z ↦ Σᵢ cᵢK(z, xᵢ)."""

    kernel_function: KernelFunction
    points: Tensor
    coefficients: Tensor  # (n,) or (n, k)

    def __call__(self, points: Array) -> Tensor:
        gram = _evaluate(self.kernel_function, as_tensor(points), self.points)
        return gram.to(self.coefficients.device).double() @ self.coefficients


@dataclass(frozen=True, eq=False)
class MercerDecomposition:
    """What `mercer` returns. `eigenvalues` are the (n,) of K/n, descending, in float64."""

    eigenvalues: Tensor
    _expansion: _Expansion = field(repr=False)

    def eigenfunctions(self, points: Array) -> Tensor:
        """uⱼ(z) = Σᵢ ûᵢⱼK(xᵢ, z)/(nλⱼ) (eq. 4.15) for each λⱼ > 0: (m, p) to (m, rank).

        They are orthonormal on the sample, and each one's largest value there is positive.
        """
        return self._expansion(points)


@dataclass(frozen=True, eq=False)
class RidgeFit:
    """f(z) = Σᵢ αᵢK(xᵢ, z). `rkhs_norm` is √(αᵀKα), with squares summed over outputs."""

    rkhs_norm: float
    _expansion: _Expansion = field(repr=False)

    @property
    def coefficients(self) -> Tensor:
        """α, shaped like the targets."""
        return self._expansion.coefficients

    def __call__(self, points: Array) -> Tensor:
        return self._expansion(points)


def mercer(
    kernel_function: KernelFunction, points: Array, *, max_points: int | None = DEFAULT_MAX_POINTS
) -> MercerDecomposition:
    """Estimate any kernel's eigenvalues and eigenfunctions from a sample (eq. 4.15).

    Args:
        kernel_function: A function from points (m, p) and (n, p) to the matrix (m, n) of their
            kernel. It must be symmetric and positive semidefinite.
        points: The sample (n, p).
        max_points: More points are refused, since the n×n matrix is built. None lifts the limit.

    Returns:
        An object whose `eigenvalues` are the (n,) of K/n, descending, in float64. Its
            `eigenfunctions(points)` maps (m, p) to (m, rank), and is orthonormal on the sample.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> points = torch.tensor([[2.0, 0.0], [0.0, 1.0]])
        >>> fk.mercer(lambda a, b: a @ b.T, points).eigenvalues.tolist()
        [2.0, 0.5]
    """
    points = as_tensor(points)
    values, vectors, noise = _decompose(kernel_function, points, max_points)
    values = zero_noise(torch.where(values <= noise, 0.0, values))
    n = len(points)
    coefficients = (signed(vectors) * n**0.5 / values)[:, values > 0]
    expansion = _Expansion(kernel_function, points.detach().clone(), coefficients)
    return MercerDecomposition(values / n, expansion)


def ridge_regression(
    kernel_function: KernelFunction,
    points: Array,
    targets: Array,
    ridge: float,
    *,
    max_points: int | None = DEFAULT_MAX_POINTS,
) -> RidgeFit:
    """Fit the function f that minimises Σᵢ(f(xᵢ) − yᵢ)² + ρ·‖f‖² in a kernel's RKHS.

    It is f(z) = Σᵢ αᵢK(xᵢ, z) with α = (K + ρI)⁻¹y, where K is not divided by n.

    The other arguments are those of `mercer`.

    Args:
        targets: The values y, (n,) or (n, k).
        ridge: The ridge ρ, which must be positive.

    Returns:
        The function f, to call on points (m, p). Its `coefficients` are α, and its `rkhs_norm` is
            √(αᵀKα), with squares summed over the outputs.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> points, targets = torch.eye(2), torch.tensor([6.0, 8.0])
        >>> fit = fk.kernels.ridge_regression(fk.kernels.Linear(), points, targets, ridge=1.0)
        >>> fit(points).tolist(), fit.rkhs_norm
        ([3.0, 4.0], 5.0)
    """
    Ridge(absolute=ridge)
    points, targets = as_tensor(points), as_tensor(targets)
    if targets.ndim not in (1, 2) or len(targets) != len(points) or not targets.isfinite().all():
        raise ValueError(
            f"The targets must be finite, with shape ({len(points)},) or ({len(points)}, outputs), "
            f"but have shape {tuple(targets.shape)}. Give one for each point."
        )
    values, vectors, noise = _decompose(kernel_function, points, max_points)
    if values[-1] + ridge <= noise:
        raise ValueError(
            f"`ridge={ridge}` is lost in the rounding of the Gram matrix, about {noise:.1g}. "
            "Use a larger ridge, or a kernel that computes in float64."
        )
    columns = targets.detach().to(vectors.device).double().reshape(len(points), -1)
    along = vectors.T @ columns / (values[:, None] + ridge)
    norm = (values[:, None] * along.square()).sum().sqrt().item()
    coefficients = (vectors @ along).reshape(targets.shape)
    return RidgeFit(norm, _Expansion(kernel_function, points.detach().clone(), coefficients))


def _decompose(
    kernel_function: KernelFunction, points: Tensor, max_points: int | None
) -> tuple[Tensor, Tensor, float]:
    """The eigenpairs of the unnormalised Gram matrix, descending, and their rounding error."""
    if points.ndim < 2 or not len(points):
        raise ValueError(
            f"The points must be a tensor (n, p) with n ≥ 1, but got shape {tuple(points.shape)}. "
            "For points on a line, pass `points[:, None]`."
        )
    n = len(points)
    if max_points is not None and n > max_points:
        raise ValueError(
            f"{n:,} points are over the limit of {max_points:,}: their Gram matrix would take "
            f"{8 * n**2 / 2**30:.3g} GiB, and time grows as n³. Take a random subset, use "
            "`FeatureKernel` if the kernel has features, or lift the limit with `max_points=None`."
        )
    with torch.no_grad():
        gram = _evaluate(kernel_function, points, points)
    if gram.dtype in (torch.float16, torch.bfloat16):
        raise ValueError(
            f"The kernel returned {gram.dtype}, whose rounding would drown most of the spectrum. "
            "Compute it in float32 or float64, outside autocast."
        )
    rounding = torch.finfo(gram.dtype if gram.is_floating_point() else torch.float64).eps
    gram = gram.to(float64_device(gram.device)).double()
    if not gram.isfinite().all():
        raise ValueError("The Gram matrix holds NaN or inf. Check the points, or scale them down.")
    if (gram - gram.T).abs().max() > rounding**0.5 * gram.abs().max():
        raise ValueError("The kernel is not symmetric. A kernel must give K(a, b) = K(b, a).")

    values, vectors = or_on_cpu(torch.linalg.eigh, (gram + gram.T) / 2)
    noise = rounding * values.abs().sum().item()
    if values[0] < -max(30 * noise, 1e-8 * values[-1].item()):
        raise ValueError(
            f"The kernel is not positive semidefinite: K/n has the eigenvalue {values[0] / n:.3g}, "
            f"beside a largest of {values[-1] / n:.3g}. Use one that is an inner product of "
            "features, such as a sum or product of those in `lightning_fk.kernels`."
        )
    return values.clamp(min=0).flip(0), vectors.flip(1), noise


def _evaluate(kernel_function: KernelFunction, a: Tensor, b: Tensor) -> Tensor:
    try:
        gram = kernel_function(*(x if x.is_complex() else x.double() for x in (a, b)))
    # It has float32 weights, or takes indices, or its device has no float64.
    except (IndexError, RuntimeError, TypeError):
        gram = kernel_function(a, b)
    if not isinstance(gram, Tensor) or gram.shape != (len(a), len(b)):
        found = f"shape {tuple(gram.shape)}" if isinstance(gram, Tensor) else type(gram).__name__
        raise ValueError(
            f"The kernel returned {found} for {len(a)} and {len(b)} points. It must return a "
            f"tensor ({len(a)}, {len(b)}), with a value for each pair."
        )
    return gram
