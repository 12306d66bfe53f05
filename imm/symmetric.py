"""Symmetric matrices kept as their upper half: a large one in bands of rows, and a stack of them as triangles."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

BAND = 64
# oneDNN keeps a kernel for each shape of a product, which would come to a gigabyte over many tasks.
ROWS_ROUNDED_TO = 64
# Wider products run faster, and waste more of their work below the diagonal.
PRODUCT_BAND = 8 * BAND


def pack(matrix: Tensor) -> Tensor:
    """The bands of a matrix whose first row starts on the diagonal."""
    return torch.cat([matrix[start : start + BAND, start:].flatten() for start in range(0, len(matrix), BAND)])


def unpack(packed: Tensor, width: int) -> Tensor:
    matrix = upper_half(packed, width)
    for start, band in _bands(packed, width):
        matrix[start + BAND :, start : start + BAND] = band[:, BAND:].T
    return matrix


def upper_half(packed: Tensor, width: int) -> Tensor:
    """A factorisation reads only one half, so the values below the diagonal are left unset."""
    matrix = packed.new_empty(width, width)
    for start, band in _bands(packed, width):
        matrix[start : start + BAND, start:] = band
    return matrix


def add_to_diagonal(packed: Tensor, values: Tensor) -> None:
    for start, band in _bands(packed, len(values)):
        band.diagonal().add_(values[start : start + BAND])


def trace(packed: Tensor, width: int) -> Tensor:
    return torch.cat([band.diagonal() for _, band in _bands(packed, width)]).sum()


def quadratic_form(packed: Tensor, rows: Tensor) -> Tensor:
    """`rows @ matrix @ rows.T`. Mirroring the matrix would take longer than multiplying by it."""
    upper = packed.new_zeros(rows.shape[1], rows.shape[1])
    for start, band in _bands(packed, len(upper)):
        upper[start : start + BAND, start:] = band
        upper[start : start + BAND, start : start + BAND] /= 2  # the transpose adds this block again
    half = rows @ (upper @ rows.T)
    return half + half.T


def packed_gram(rows: Tensor, others: Tensor | None = None) -> Tensor:
    """`pack(rows.T @ rows)`, or `pack(rows.T @ others)` if that is symmetric, for little more than half of the work."""
    left = torch.nn.functional.pad(rows, padding := (0, 0, 0, -len(rows) % ROWS_ROUNDED_TO)).T.contiguous()
    right = left.T if others is None else torch.nn.functional.pad(others, padding)
    starts = range(0, len(left), PRODUCT_BAND)
    return torch.cat([pack(left[start : start + PRODUCT_BAND] @ right[:, start:]) for start in starts])


def triangles(stack: Tensor) -> Tensor:
    """Each matrix's upper triangle, row by row."""
    rows, columns = torch.triu_indices(*stack.shape[-2:])
    return stack[..., rows, columns].contiguous()


def from_triangles(halves: Tensor) -> Tensor:
    side = side_of_triangle(halves.shape[-1])
    stack, (rows, columns) = halves.new_empty(*halves.shape[:-1], side, side), torch.triu_indices(side, side)
    stack[..., rows, columns] = stack[..., columns, rows] = halves
    return stack


def side_of_triangle(numbers: int) -> int:
    return math.isqrt(2 * numbers)


def _bands(packed: Tensor, width: int) -> Iterator[tuple[int, Tensor]]:
    taken = 0
    for start in range(0, width, BAND):
        rows, columns = min(BAND, width - start), width - start
        yield start, packed[taken : taken + rows * columns].view(rows, columns)
        taken += rows * columns
