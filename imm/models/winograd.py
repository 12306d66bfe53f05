"""3 × 3 convolutions by Winograd's minimal filtering (Lavin and Gray 2016), which multiplies up to four times less.

A filter and a patch of the image are both evaluated at a few points, multiplied there, and interpolated to a tile of
the output. Each of those steps is a matrix product. In float32 the result is within about 2e-6 of a plain sum's.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# For each side of a tile. Infinity is one more point. These round less than 0, ±1 and ±2 do.
_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 0.5, -2)}
# Transforming a patch and its tile takes about as long as this many channels of the product between them.
PATCH_COST = 200
# Transforming the filters takes about as long as multiplying them by this many patches.
FILTER_COST = 25
# A plain convolution's gradient for its weights is slow, so it costs this much more in training.
TRAINING_COST = 1.4

Filters = Callable[[int], Tensor]
"""A layer's `transformed` weights for a tile of that side."""


class _Transforms(NamedTuple):
    patch: Tensor
    filter: Tensor
    product: Tensor


def pays(input: Tensor, weight: Tensor, has_filters: bool) -> bool:
    # With AVX-512, plain convolutions are twice as fast and win. Other processors have not been measured.
    if torch.backends.cpu.get_cpu_capability() != "AVX2":
        return False
    (images, _, height, width), tile = input.shape, _tile_for(input)
    patches = images * -(-height // tile) * -(-width // tile)
    cost = patches * (1 + PATCH_COST / min(weight.shape[:2])) + (0 if has_filters else FILTER_COST)
    trains = weight.requires_grad and torch.is_grad_enabled()
    return bool((tile + 2) ** 2 * cost < 9 * images * height * width * (TRAINING_COST if trains else 1))


def transformed(weight: Tensor, tile: int) -> Tensor:
    """As [points, inputs, outputs]."""
    cells = weight.flatten(2).mT.contiguous()
    return _times_each(_transforms(tile, weight.dtype).filter, cells).permute(1, 2, 0)


def convolve(input: Tensor, filters: Filters, bias: Tensor | None) -> Tensor:
    """With a stride and a padding of 1. The result is channels last."""
    (images, channels, height, width), tile = input.shape, _tile_for(input)
    transforms, weight = _transforms(tile, input.dtype), filters(tile)
    pixels = nn.functional.pad(input.flatten(2).mT, (0, 0, 1, 0)).flatten(0, 1)
    patches = pixels.index_select(0, _sources(images, height, width, tile)).view(-1, len(weight), channels)
    products = _Products.apply(_times_each(transforms.patch, patches).transpose(0, 1), weight)
    tiles = _times_each(transforms.product, products.transpose(0, 1))
    rows = tiles.view(images, -(-height // tile), -1, tile, tile, weight.shape[2]).transpose(2, 3)
    output = rows.flatten(3, 4).flatten(1, 2)[:, :height, :width].contiguous()
    return (output if bias is None else output + bias).permute(0, 3, 1, 2)


class _Products(torch.autograd.Function):
    """`torch.bmm`, whose own gradient for the filters would have to be copied into their layout."""

    @staticmethod
    def forward(ctx: Any, patches: Tensor, filters: Tensor) -> Tensor:
        ctx.save_for_backward(patches, filters)
        return torch.bmm(patches, filters)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (gradient,), (patches, filters), wanted = gradients, ctx.saved_tensors, ctx.needs_input_grad
        return gradient @ filters.mT if wanted[0] else None, (gradient.mT @ patches).mT if wanted[1] else None


def _tile_for(input: Tensor) -> int:
    return 4 if min(input.shape[2:]) > 2 else 2


def _times_each(matrix: Tensor, stack: Tensor) -> Tensor:
    """Unlike `@`, this never copies the stack."""
    return torch.bmm(matrix.expand(len(stack), -1, -1), stack)


@cache
def _transforms(tile: int, dtype: torch.dtype) -> _Transforms:
    def evaluation(terms: int) -> Tensor:
        rows = [[point**power for power in range(terms)] for point in _POINTS[tile]]
        return torch.tensor([*rows, [0] * (terms - 1) + [1]], dtype=torch.float64)

    with torch.inference_mode(False):
        along_a_side = (evaluation(tile + 2).inverse().T, evaluation(3), evaluation(tile).T)
        return _Transforms(*(torch.kron(one.contiguous(), one.contiguous()).to(dtype) for one in along_a_side))


@lru_cache(maxsize=64)
def _sources(images: int, height: int, width: int, tile: int) -> Tensor:
    """The pixels of each patch in turn. An image's pixels count from 1, and its 0 is padding."""
    with torch.inference_mode(False):
        pixels = torch.arange(1, 1 + height * width, dtype=torch.float64).view(1, height, width)
        padded = nn.functional.pad(pixels, (1, 1 + -width % tile, 1, 1 + -height % tile))
        own = nn.functional.unfold(padded, tile + 2, stride=tile).T.long().flatten()
        return (own + (1 + height * width) * torch.arange(images)[:, None]).flatten()
