"""Dropout masks cut from bulk random bits, since torch's CPU generator costs as much as a small layer."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

_LEVELS = 2**16


def dropout_mask(like: Tensor, shape: Sequence[int], rate: float) -> Tensor:
    """Return 0 with probability `rate`, else 1 / (1 − rate). Follows torch's global seed."""
    if like.device.type != "cpu":
        return nn.functional.dropout(like.new_ones(tuple(shape)), rate)
    size, threshold = math.prod(shape), min(round(rate * _LEVELS), _LEVELS - 1)
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(size // 4 + 1)
    mask = (bits.view(np.uint16)[:size] >= threshold).astype(np.float32)
    mask *= _LEVELS / (_LEVELS - threshold)
    return torch.from_numpy(mask).view(tuple(shape)).to(like.dtype)


def _dropout(layer: nn.Dropout, inputs: Tensor) -> Tensor:
    if not layer.training or not layer.p:
        return inputs
    return inputs * dropout_mask(inputs, inputs.shape, layer.p)


@contextmanager
def replaced_forward(layers: Iterable[nn.Module], forward: Callable[..., Tensor]) -> Iterator[None]:
    """Run `forward(layer, inputs)` for these layers inside the block, except those replaced already."""
    free = {layer for layer in layers if "forward" not in vars(layer)}
    for layer in free:
        vars(layer)["forward"] = partial(forward, layer)
    try:
        yield
    finally:
        for layer in free:
            del vars(layer)["forward"]


@contextmanager
def fast_dropout(model: nn.Module) -> Iterator[None]:
    on_cpu = all(parameter.device.type == "cpu" for parameter in model.parameters())
    layers = [layer for layer in model.modules() if on_cpu and type(layer) is nn.Dropout and layer.p < 1]
    with replaced_forward(layers, _dropout):
        yield
