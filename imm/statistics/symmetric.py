"""Symmetric matrices kept as their upper half, in bands of rows."""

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
    matrix, taken = packed.new_empty(width, width), 0
    for start in range(0, width, BAND):
        upper = matrix[start : start + BAND, start:]
        band = packed[taken : taken + upper.numel()].view_as(upper)
        matrix[start:, start : start + BAND] = band.T
        upper.copy_(band)
        taken += upper.numel()
    return matrix


def packed_gram(rows: Tensor) -> Tensor:
    """`pack(rows.T @ rows)`, for little more than half of the work."""
    columns = torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % ROWS_ROUNDED_TO)).T.contiguous()
    starts = range(0, len(columns), PRODUCT_BAND)
    return torch.cat([pack(columns[start : start + PRODUCT_BAND] @ columns[start:].T) for start in starts])
