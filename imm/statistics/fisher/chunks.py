"""Regrouping the caller's batches into chunks of the size that suits the computation."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from itertools import groupby

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from imm.errors import ImmError
from imm.models.outputs import Inputs

Minibatch = tuple[Inputs, Tensor]


def example_shape(inputs: Inputs) -> Hashable:
    if isinstance(inputs, Mapping):
        return tuple((name, example_shape(value)) for name, value in inputs.items())
    return inputs.shape[1:], inputs.dtype


def rechunk(batches: Iterable[Minibatch], size_for: Callable[[Inputs], int]) -> Iterator[Minibatch]:
    """The same examples in the same order. `size_for` is given one example of each run of equal shapes."""
    checked = (batch for batch in map(_checked, batches) if len(batch[1]))
    for _, run in groupby(checked, key=lambda batch: example_shape(batch[0])):
        pieces: list[Minibatch] = []
        size = held = 0
        for batch in run:
            size = size or size_for(_copy(batch, 0, 1)[0])
            start = 0
            while start < len(batch[1]):
                pieces.append(_copy(batch, start, start + size - held))
                start += len(pieces[-1][1])
                held += len(pieces[-1][1])
                if held == size:
                    yield _join(pieces)
                    pieces, held = [], 0
        if pieces:
            yield _join(pieces)


def _checked(batch: Minibatch) -> Minibatch:
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise ImmError("Each batch must be a pair (inputs, labels).")
    inputs, labels = batch[0], torch.as_tensor(batch[1])
    for tensor in inputs.values() if isinstance(inputs, Mapping) else [inputs]:
        if not isinstance(tensor, Tensor):
            raise ImmError(f"Inputs must be a tensor or a mapping of tensors, not {type(tensor).__name__}.")
        if labels.ndim == 0 or tensor.shape[:1] != labels.shape[:1]:
            raise ImmError(
                f"Inputs of shape {list(tensor.shape)} and labels of shape {list(labels.shape)} "
                "must both have the examples as their first dimension."
            )
    return inputs, labels


def _copy(batch: Minibatch, start: int, stop: int) -> Minibatch:
    """A copy, since a loader may reuse its buffer and a model may write to its input."""
    inputs, labels = batch[0], batch[1][start:stop].clone()
    if isinstance(inputs, Mapping):
        return {name: value[start:stop].detach().clone() for name, value in inputs.items()}, labels
    return inputs[start:stop].detach().clone(), labels


def _join(pieces: list[Minibatch]) -> Minibatch:
    joined: Minibatch = tree_map(lambda *tensors: torch.cat(tensors), *pieces)
    return joined
