"""Passes over examples without gradients, which may batch them in whatever way is quickest."""

import math
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from imm.data.examples import BATCHES_IN_WINDOW, Examples
from imm.data.stores import Inputs

_VALUES_IN_BATCH = 2**20
_TOKENS_IN_BATCH = 2**12
# On a CPU, one more call of an encoder costs about as much as this many tokens.
_MOST_PADDING = 64


def batch_size_for(examples: Examples) -> int:
    """A batch size for passes without gradients that keeps activations small, whatever the input's size."""
    if examples.store.lengths is not None:
        return max(8, min(64, _TOKENS_IN_BATCH // int(examples.store.lengths[examples.rows].max())))
    inputs, _ = next(iter(examples.select(torch.arange(1)).batches(1)))
    return max(8, min(1024, _VALUES_IN_BATCH // inputs.numel())) if isinstance(inputs, Tensor) else 32


def in_order[T](
    function: Callable[[Inputs], T], examples: Examples, device: str | torch.device = "cpu", batch_size: int = 0
) -> Iterator[tuple[T, Tensor]]:
    """Yield `function(inputs)` and the labels for runs of examples, in order, with texts batched by length.

    The function returns a tensor, or a tuple, list or dict of them, with a row of fixed shape for each example.
    """
    if not len(examples):
        return
    batch_size, lengths = batch_size or batch_size_for(examples), examples.store.lengths
    if lengths is None:
        yield from ((function(inputs), labels) for inputs, labels in examples.batches(batch_size, device=device))
        return
    is_cpu = torch.device(device).type == "cpu"
    for window in torch.arange(len(examples)).split(batch_size * BATCHES_IN_WINDOW):
        ordered, order = lengths[examples.rows[window]].sort(stable=True)
        sizes = _batch_sizes(ordered.tolist(), batch_size, _MOST_PADDING if is_cpu else math.inf)
        batches = (next(examples.select(rows).batches(len(rows), device=device)) for rows in window[order].split(sizes))
        results = [function(inputs) for inputs, _ in batches]
        joined = tree_map(lambda *parts: torch.cat(parts), *results)
        yield tree_map(itemgetter(order.argsort()), joined), examples.labels[window].to(device)


def _batch_sizes(lengths: Sequence[int], most: int, most_padding: float) -> list[int]:
    """Cut texts of rising length into batches of at most so many texts and tokens of padding."""
    sizes, tokens = [0], 0
    for length in lengths:
        if sizes[-1] == most or sizes[-1] * length - tokens > most_padding:
            sizes, tokens = [*sizes, 0], 0
        sizes[-1] += 1
        tokens += length
    return sizes
