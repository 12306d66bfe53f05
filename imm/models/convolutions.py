"""Wide convolutions as matrix products, where a CPU runs those faster."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn
from torch.autograd import forward_ad

from imm.models import winograd
from imm.models.forwards import replaced_forward

LEAST_CHANNEL_PAIRS = 2**12
# Beyond these sizes, copying the image patches into a matrix costs more time than the matrix product saves.
MOST_POSITIONS = 16
LEAST_PAIRS_TO_COPY = 2**15

# ONNX Runtime's own convolutions are better, except on maps as small as this.
MOST_TRACED_POSITIONS = 4

Sides = tuple[int, ...]


class _Plan(NamedTuple):
    sides: Sides
    """The output's."""
    cells: list[int]
    """The kernel's cells that see more than padding."""
    pixels: list[int]
    """What each of those sees at each position. Pixels count from 1, and 0 is padding."""


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: str | int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    filters: winograd.Filters | None = None,
) -> Tensor:
    """torch's `conv2d`, by whichever way is fastest."""
    if _is_wide(weight) and groups == 1 and not isinstance(padding, str) and _suits_products(input, weight):
        kernel, dilation, padding, stride = map(_both_sides, (weight.shape[2:], dilation, padding, stride))
        is_usual = kernel == (3, 3) and dilation == padding == stride == (1, 1)
        if is_usual and _keeps_digits(input, weight) and winograd.pays(input, weight, filters is not None):
            return winograd.convolve(input, filters or partial(winograd.transformed, weight), bias)
        is_very_wide = weight.shape[:2].numel() >= LEAST_PAIRS_TO_COPY
        if is_very_wide and (plan := _plan(tuple(input.shape[2:]), kernel, dilation, padding, stride)):
            return _product(input, weight, bias, plan)
    return nn.functional.conv2d(input, weight, bias, stride, padding, dilation, groups)


@contextmanager
def fast_convolutions(model: nn.Module, *, fixed: bool = False) -> Iterator[None]:
    """With `fixed`, the weights neither change nor need gradients in the block, so each is transformed only once."""
    remembered = cache(winograd.transformed)

    def forward(layer: nn.Conv2d, input: Tensor) -> Tensor:
        # Weights that are no parameter were computed, and may be other ones next time.
        filters = partial(remembered, layer.weight) if fixed and isinstance(layer.weight, nn.Parameter) else None
        geometry = (layer.stride, layer.padding, layer.dilation, layer.groups)
        return conv2d(input, layer.weight, layer.bias, *geometry, filters)

    with replaced_forward((layer for layer in _plain_layers(model) if _is_wide(layer.weight)), forward):
        yield


@contextmanager
def traced_as_products(model: nn.Module) -> Iterator[None]:
    """For tracing a graph that ONNX Runtime will run on a few images at a time."""

    def forward(layer: Any, input: Tensor) -> Tensor:
        plan = _plan(tuple(map(int, input.shape[-2:])), layer.kernel_size, layer.dilation, layer.padding, layer.stride)
        if plan and math.prod(plan.sides) <= MOST_TRACED_POSITIONS and input.ndim == 4:
            return _product(input, layer.weight, layer.bias, plan).contiguous()
        return nn.Conv2d.forward(layer, input)

    def suits(layer: nn.Conv2d) -> bool:
        is_large = layer.weight.shape[:2].numel() >= LEAST_PAIRS_TO_COPY and layer.kernel_size != (1, 1)
        return is_large and layer.groups == 1 and not isinstance(layer.padding, str)

    with replaced_forward((layer for layer in _plain_layers(model) if suits(layer)), forward):
        yield


def _plain_layers(model: nn.Module) -> Iterator[nn.Conv2d]:
    return (layer for layer in model.modules() if type(layer) is nn.Conv2d and layer.padding_mode == "zeros")


def _is_wide(weight: Tensor) -> bool:
    return weight.is_cpu and weight.shape[:2].numel() >= LEAST_CHANNEL_PAIRS


def _suits_products(input: Tensor, weight: Tensor) -> bool:
    """A compiler, `torch.func` and forward-mode gradients are left with torch's own convolution, which they know."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    # The products' result is channels last, as torch's own would be only for such an input.
    is_channels_last = input.ndim == 4 and input.is_contiguous(memory_format=torch.channels_last)
    return is_channels_last and input.shape[1] == weight.shape[1]


def _both_sides(given: int | Sequence[int]) -> Sides:
    return (given, given) if isinstance(given, int) else (given[0], given[-1])


def _keeps_digits(input: Tensor, weight: Tensor) -> bool:
    """Winograd's transforms magnify rounding, which bfloat16 cannot spare."""
    return input.dtype == weight.dtype and weight.itemsize >= 4 and not torch.is_autocast_enabled("cpu")


def _product(input: Tensor, weight: Tensor, bias: Tensor | None, plan: _Plan) -> Tensor:
    pixels = nn.functional.pad(input.flatten(2).mT, (0, 0, 1, 0))
    cells = weight.flatten(2).mT
    if len(plan.cells) < cells.shape[1]:
        cells = cells.index_select(1, torch.tensor(plan.cells))
    matrix = cells.flatten(1)
    patches = pixels.index_select(1, torch.tensor(plan.pixels)).view(-1, matrix.shape[1])
    return nn.functional.linear(patches, matrix, bias).view(-1, *plan.sides, len(matrix)).permute(0, 3, 1, 2)


@lru_cache(maxsize=256)
def _plan(sides: Sides, kernel: Sides, dilation: Sides, padding: Sides, stride: Sides) -> _Plan | None:
    """None unless the output is small. It holds no tensors, since those that are made while tracing have no values."""
    height, width = ((sides[i] + 2 * padding[i] - dilation[i] * (kernel[i] - 1) - 1) // stride[i] + 1 for i in (0, 1))
    if min(height, width) < 1 or height * width > MOST_POSITIONS:
        return None
    pixels = np.pad(np.arange(1, 1 + sides[0] * sides[1]).reshape(sides), [(one, one) for one in padding])
    spans = [apart * (cells - 1) + 1 for apart, cells in zip(dilation, kernel, strict=True)]
    windows = sliding_window_view(pixels, spans)[:: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
    seen = windows.reshape(height * width, -1)
    used = seen.any(0)
    return _Plan((height, width), used.nonzero()[0].tolist(), seen[:, used].flatten().tolist())
