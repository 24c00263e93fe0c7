"""The span of some rows, in which systems with S = Σφᵢφᵢᵀ are solved.

Cholesky factors do that for a small part of the cost of eigenvectors, which are needed only where
the features depend on each other. So there are two kinds of `Span`, with the same methods. Each has
an orthonormal basis of m vectors, in whose coordinates S has an inverse. Vectors are the rows of a
(k, ·) tensor throughout.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor
from torch.linalg import solve_triangular
from torch.nn.functional import pad

from lightning_fk._stats import blas, spectrum
from lightning_fk._stats.leading import top_eigenvalue
from lightning_fk._stats.moments import Moments

Split = Callable[[Tensor], tuple[Tensor, Tensor]]

_TEST_VECTORS = 16
# The chance that a χ² with 16 degrees of freedom falls below this is under 10⁻¹³.
_LEAST_CHI_SQUARED = 0.16


def span_of(moments: Moments, *, with_constant: bool) -> Span:
    """That of the rows φᵢ, or (φᵢ, 1). Eigenvalues under the cutoff for zero add no direction."""
    span = _FactoredSpan(moments, with_constant)
    if span.try_to_factor():
        return span
    del span  # Its two matrices would add to the peak of memory.
    return _DecomposedSpan(*eigenpairs_of_sum(moments, with_constant=with_constant))


def eigenpairs_of_sum(moments: Moments, *, with_constant: bool) -> tuple[Tensor, Tensor]:
    """The eigenvalues of S, descending, and its eigenvectors as columns."""
    values, vectors = spectrum.eigenpairs(moments.second_moment(with_constant=with_constant))
    return values * moments.num_samples, vectors


class _DecomposedSpan:
    """The basis is the eigenvectors whose eigenvalue is not 0. `largest` is λ₁(S)."""

    def __init__(self, values: Tensor, vectors: Tensor) -> None:
        rank = int(values.count_nonzero())
        self.largest, self._values = values[0], values[:rank]
        self._basis, self._others = vectors[:, :rank], vectors[:, rank:]

    def has_basis_of(self, other: Span) -> bool:
        """Whether it is known to, given that the rows of `other` are among its own."""
        return other is self

    def coordinates(self, vectors: Tensor) -> Tensor:
        """(k, m) for the part of `vectors` (k, d) that is in the span."""
        return vectors @ self._basis

    def vectors(self, coordinates: Tensor) -> Tensor:
        """The inverse of `coordinates`."""
        return coordinates @ self._basis.T

    def outside(self, vectors: Tensor) -> Tensor:
        """(k, d), the part of `vectors` that is orthogonal to the span."""
        return vectors @ self._others @ self._others.T

    def whitened(self, coordinates: Tensor) -> Tensor:
        """For each c, a vector whose squared length is cᵀS⁻¹c·λ₁(S)."""
        return coordinates * (self.largest / self._values).sqrt()

    def split_by(self, ridge: Tensor | float) -> Split:
        """The function from coordinates c to S(S + ρI)⁻¹c and ρ(S + ρI)⁻¹c, which add up to c."""
        kept, lost = self._values / (self._values + ridge), ridge / (self._values + ridge)
        return lambda coordinates: (coordinates * kept, coordinates * lost)


class _FactoredSpan:
    """The basis is the units that vary, and one direction for all that are constant.

    So dead units do not make S singular. It is held with a trace of 1, so that nothing overflows.
    """

    def __init__(self, moments: Moments, with_constant: bool) -> None:
        mean, varies = moments.mean, moments.variances() != 0
        if with_constant:
            mean, varies = pad(mean, (0, 1), value=1.0), pad(varies, (0, 1))
        self._varying, self._constant = varies.nonzero()[:, 0], (~varies).nonzero()[:, 0]
        constants = mean[self._constant, None]
        length = constants.norm(dim=0)
        self._direction = (constants / length)[:, length != 0]  # with one column, or none
        mean = torch.cat([mean[self._varying], length[length != 0]])

        matrix = moments.scatter(self._varying, size=len(mean))
        count = moments.num_samples
        self._trace = matrix.trace() + count * (mean @ mean)
        self._matrix = matrix.div_(self._trace).addr_(mean * (count / self._trace), mean)
        self._width, self._rows = len(varies), int(count)

    def try_to_factor(self) -> bool:
        """Factor S, and return whether all its eigenvalues are clear of the cutoff c for zero.

        For Gaussian vectors Z, ‖S⁻²Z‖² is at least χ²/λ⁴ for the least eigenvalue λ. So a small
        norm shows that λ > c. It is small enough once λ is some tens of times c.
        """
        size = len(self._matrix)
        if not 0 < size <= self._rows or not self._trace.isfinite():
            return False
        try:
            self._root = blas.cholesky(self._matrix)
        except blas.NO_CHOLESKY_FACTOR:
            return False
        cutoff = spectrum.relative_cutoff(self._width) * self._matrix.norm()
        generator = torch.Generator().manual_seed(0)
        tests = torch.randn(_TEST_VECTORS, size, generator=generator, device="cpu").to(self._root)
        for _ in range(2):
            tests = cutoff * _solved(self._root, tests)
        return bool(tests.square().sum() < _LEAST_CHI_SQUARED)

    def has_basis_of(self, other: Span) -> bool:
        return isinstance(other, _FactoredSpan) and len(other._varying) == len(self._varying)

    @property
    def largest(self) -> Tensor:
        return self._largest_share * self._trace

    def coordinates(self, vectors: Tensor) -> Tensor:
        constant = vectors.index_select(1, self._constant) @ self._direction
        return torch.cat([vectors.index_select(1, self._varying), constant], dim=1)

    def vectors(self, coordinates: Tensor) -> Tensor:
        varying, constant = coordinates.tensor_split([len(self._varying)], dim=1)
        return self._placed(constant @ self._direction.T).index_copy_(1, self._varying, varying)

    def outside(self, vectors: Tensor) -> Tensor:
        constant = vectors.index_select(1, self._constant)
        return self._placed(constant - constant @ self._direction @ self._direction.T)

    def whitened(self, coordinates: Tensor) -> Tensor:
        solved: Tensor = solve_triangular(self._root, coordinates.T, upper=False).T
        return solved.mul_(self._largest_share.sqrt())

    def split_by(self, ridge: Tensor | float) -> Split:
        shift, diagonal = ridge / self._trace, self._matrix.diagonal().clone()
        self._matrix.diagonal().add_(shift)
        root = blas.cholesky(self._matrix)
        self._matrix.diagonal().copy_(diagonal)

        def split(coordinates: Tensor) -> tuple[Tensor, Tensor]:
            lost = _solved(root, coordinates).mul_(shift)
            if shift < 1:
                return coordinates - lost, lost
            return _solved(root, coordinates @ self._matrix), lost  # The difference would cancel.

        return split

    @cached_property
    def _largest_share(self) -> Tensor:
        return top_eigenvalue(self._matrix)

    def _placed(self, constant: Tensor) -> Tensor:
        """Vectors that have these entries for the constant units, and 0 for the others."""
        zeros = constant.new_zeros(len(constant), self._width)
        return zeros.index_copy_(1, self._constant, constant)


Span = _DecomposedSpan | _FactoredSpan


def _solved(root: Tensor, rows: Tensor) -> Tensor:
    """`rows` times (LLᵀ)⁻¹. Unlike `cholesky_solve`, this does not copy the factor L."""
    half = solve_triangular(root, rows.T, upper=False)
    solved: Tensor = solve_triangular(root.T, half, upper=True, out=half)
    return solved.T
