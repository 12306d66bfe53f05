"""Dropout masks cut from a table of random bits, since on a CPU drawing them costs as much as a small layer."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache

import torch
from torch import Tensor, nn

from imm.models.forwards import replaced_forward

# A mask is a window of at most this many entries, at one of this many places in the table.
_WINDOW = 2**20


def dropout_mask(like: Tensor, shape: Sequence[int], rate: float) -> Tensor:
    """Return 0 with probability `rate`, else 1 / (1 − rate). Follows torch's global seed. Never write to it."""
    if not like.is_cpu:
        return nn.functional.dropout(like.new_ones(tuple(shape)), rate)
    size, table = math.prod(shape), _table(rate, like.dtype)
    starts = torch.randint(_WINDOW, (size // _WINDOW + 1,)).tolist()
    windows = [table[start : start + min(_WINDOW, size - number * _WINDOW)] for number, start in enumerate(starts)]
    return (windows[0] if len(windows) == 1 else torch.cat(windows)).view(tuple(shape))


@lru_cache(maxsize=16)
def _table(rate: float, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        kept = torch.rand(2 * _WINDOW, generator=torch.Generator().manual_seed(0), dtype=torch.float32) >= rate
        return (kept / (1 - rate)).to(dtype)


def _dropout(layer: nn.Dropout, inputs: Tensor) -> Tensor:
    if not layer.training or not layer.p:
        return inputs
    return inputs * dropout_mask(inputs, inputs.shape, layer.p)


@contextmanager
def fast_dropout(model: nn.Module) -> Iterator[None]:
    on_cpu = all(parameter.device.type == "cpu" for parameter in model.parameters())
    layers = [layer for layer in model.modules() if on_cpu and type(layer) is nn.Dropout and layer.p < 1]
    with replaced_forward(layers, _dropout):
        yield
