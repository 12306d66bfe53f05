"""Giving layers another forward for a while."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor, nn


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
