"""A symmetric d×d matrix in about half the memory, built with about half the arithmetic.

A triangle is a flat tensor of bands. A band is up to 512 rows of the matrix, from the first column
to the end of their square on the diagonal.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_fk._stats import blas

_BAND = 512


def zeros(width: int, device: torch.device | None = None) -> Tensor:
    size = sum((stop - start) * stop for start, stop in _limits(width))
    return torch.zeros(size, dtype=torch.float64, device=device)


def pack(matrix: Tensor) -> Tensor:
    triangle = zeros(len(matrix), matrix.device)
    for start, stop, band in _bands(triangle, len(matrix)):
        band.copy_(matrix[start:stop, :stop])
    return triangle


def unpack(triangle: Tensor, width: int, size: int) -> Tensor:
    """The whole matrix, filled up with zeros to (size, size)."""
    matrix = triangle.new_empty(size, size)
    matrix[width:], matrix[:, width:] = 0, 0
    for start, stop, band in _bands(triangle, width):
        matrix[start:stop, :stop] = band
        matrix[:start, start:stop] = band[:, :start].T
    return matrix


def diagonal(triangle: Tensor, width: int) -> Tensor:
    return torch.cat([band.diagonal(start) for start, _, band in _bands(triangle, width)])


def squared_norm(triangle: Tensor, width: int) -> Tensor:
    """The sum of the squares of all d² entries."""
    outside = sum(band[:, :start].square().sum() for start, _, band in _bands(triangle, width))
    return triangle.dot(triangle) + outside


def plus_products(triangle: Tensor, rows: Tensor) -> Tensor:
    """A new triangle, with Σ rᵢrᵢᵀ over float64 `rows` (n, d) added."""
    total, width = torch.empty_like(triangle), rows.shape[1]
    bands = zip(_bands(triangle, width), _bands(total, width), strict=True)
    for (start, stop, old), (_, _, new) in bands:
        own = rows[:, start:stop]
        if start:
            blas.addmm(old[:, :start], own.T, rows[:, :start], out=new[:, :start])
        torch.add(old[:, start:], blas.symmetric_product(own), out=new[:, start:])
    return total


def _limits(width: int) -> list[tuple[int, int]]:
    return [(start, min(start + _BAND, width)) for start in range(0, width, _BAND)]


def _bands(triangle: Tensor, width: int) -> Iterator[tuple[int, int, Tensor]]:
    offset = 0
    for start, stop in _limits(width):
        size = (stop - start) * stop
        yield start, stop, triangle[offset : offset + size].view(stop - start, stop)
        offset += size
