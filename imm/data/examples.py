"""Labelled examples, served in batches wherever they are kept."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter

import torch
from torch import Tensor

from imm.data.images.augmentation import mirrored, shifted
from imm.data.kind import Preprocessing
from imm.data.stores import Decoded, InputPool, Joined, Permuted, TensorReader, map_inputs, sha256, worker_count
from imm.data.stores import Inputs as Inputs
from imm.errors import ImmError

BATCHES_IN_WINDOW = 32
"""Texts are sorted by length within runs of this many batches."""


@dataclass(frozen=True, eq=False)
class Examples:
    """Rows of a store, with an int64 label each. Derived sets share the store, so they copy no inputs."""

    store: InputPool
    rows: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def digest(self) -> str:
        """SHA-256 of the content, labels and preprocessing. Names and paths play no part."""
        return sha256(self.store.digest, self.rows.int(), self.labels.int())

    def select(self, indices: Tensor) -> "Examples":
        return Examples(self.store, self.rows[indices], self.labels[indices])

    def relabel(self, mapping: Tensor) -> "Examples":
        """The same inputs with the labels `mapping[labels]`."""
        return replace(self, labels=mapping.to("cpu", torch.int64)[self.labels])

    def permute(self, seed: int) -> "Examples":
        """The same examples with the pixels or features of each in one random order."""
        return replace(self, store=Permuted(self.store, seed))

    def batches(
        self,
        batch_size: int,
        *,
        device: str | torch.device = "cpu",
        seed: int | None = None,
        augment: bool = False,
        mirror: bool = False,
    ) -> Iterator[tuple[Inputs, Tensor]]:
        """One epoch of (inputs, labels) on the device: in order, or shuffled by `seed` alone.

        `augment` shifts images at random, and `mirror` flips half of them from left to right.
        """
        if batch_size < 1:
            raise ImmError(f"The batch size must be at least 1, not {batch_size}.")
        if (augment or mirror) and not self.store.holds_images:
            raise ImmError("Augmentation shifts and flips images; turn it off for tables and permuted tasks.")
        return self._batches(batch_size, torch.device(device), seed, augment, mirror) if len(self) else iter(())

    def _batches(
        self, batch_size: int, device: torch.device, seed: int | None, augment: bool, mirror: bool
    ) -> Iterator[tuple[Inputs, Tensor]]:
        generator = torch.Generator().manual_seed(seed or 0)
        order = torch.arange(len(self)) if seed is None else torch.randperm(len(self), generator=generator)
        if seed is not None and self.store.lengths is not None:
            order = _similar_lengths(order, self.store.lengths[self.rows], batch_size, generator)
        size = batch_size * self.store.batches_per_chunk(batch_size, device)
        labels = self.labels[order].to(device).split(size)
        draws = torch.rand(len(self), 3, generator=generator).to(device).split(size) if augment or mirror else ()
        for index, inputs in enumerate(self.store.read(self.rows[order].split(size), device, worker_count())):
            if draws:
                assert isinstance(inputs, Tensor)
                inputs = shifted(inputs, draws[index]) if augment else inputs
                inputs = mirrored(inputs, draws[index]) if mirror else inputs
            for start in range(0, len(labels[index]), batch_size):
                batch = itemgetter(slice(start, start + batch_size))
                yield map_inputs(batch, inputs), batch(labels[index])


def _similar_lengths(order: Tensor, lengths: Tensor, batch_size: int, generator: torch.Generator) -> Tensor:
    """Regroup a shuffled order into batches that need little padding, and shuffle those."""
    whole = len(order) - len(order) % batch_size
    windows = order[:whole].split(batch_size * BATCHES_IN_WINDOW)
    batches = torch.cat([window[lengths[window].argsort(stable=True)] for window in windows]).view(-1, batch_size)
    return torch.cat([batches[torch.randperm(len(batches), generator=generator)].flatten(), order[whole:]])


def from_store(store: InputPool, labels: Tensor) -> Examples:
    """Every row of a store."""
    return Examples(store, torch.arange(len(labels)), labels.to("cpu", torch.int64))


def from_tensors(inputs: Inputs, labels: Tensor) -> Examples:
    """Examples from model-ready inputs: a tensor, or a dict of tensors, with a row for each label."""
    lengths = {len(tensor) for tensor in (inputs.values() if isinstance(inputs, Mapping) else [inputs])}
    if labels.is_floating_point() or labels.ndim != 1 or lengths != {len(labels)}:
        raise ImmError(f"Expected an integer label for each input, not {labels.dtype} {list(labels.shape)}.")
    return from_store(Decoded(TensorReader(inputs), Preprocessing()), labels)


def from_encoded(encoded: Inputs, preprocessing: Preprocessing) -> Examples:
    """Examples, all labelled 0, from what `preprocessing.encode` returned."""
    reader = TensorReader(encoded)
    return from_store(Decoded(reader, preprocessing), torch.zeros(len(reader)))


def concatenate(parts: Sequence[Examples]) -> Examples:
    """The parts end to end, with their labels as they are. Shuffling mixes them."""
    if len(parts) == 1:
        return parts[0]
    joined = Joined([part.store for part in parts], [part.rows for part in parts])
    return from_store(joined, torch.cat([part.labels for part in parts]))
