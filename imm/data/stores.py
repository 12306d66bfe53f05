"""Where inputs wait until a batch needs them: on the device, or on disk behind worker processes."""

import hashlib
import json
import math
import multiprocessing
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from imm.data.kind import Preprocessing
from imm.errors import ImmError

type Inputs = Tensor | Mapping[str, Tensor]

# A worker that is not forked imports torch and makes the user's Dataset again, in every pass over the data.
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"


def map_inputs(function: Callable[[Any], Any], inputs: Any) -> Any:
    """Apply a function to a tensor, or to each tensor of a dict."""
    if isinstance(inputs, Mapping):
        return {key: function(value) for key, value in inputs.items()}
    return function(inputs)


def join_inputs(join: Callable[[list[Any]], Tensor], pieces: list[Any]) -> Inputs:
    """Stack or concatenate tensors, or dicts of them key by key."""
    if isinstance(pieces[0], Mapping):
        return {key: join([piece[key] for piece in pieces]) for key in pieces[0]}
    return join(pieces)


def sha256(*parts: str | Tensor | Mapping[str, str | Tensor]) -> str:
    """A digest of texts and tensors, their types and shapes included."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            digest.update(f"{part.dtype}{list(part.shape)}".encode())
            if part.numel():
                digest.update(part.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        elif isinstance(part, Mapping):
            digest.update("".join(sha256(key, part[key]) for key in sorted(part)).encode())
        else:
            digest.update(f"{len(part)}:{part}".encode())
    return digest.hexdigest()


def worker_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, 8)


class InputReader(Protocol):
    """Decodes inputs by row, to the compact form that their preprocessing finishes."""

    @property
    def shape(self) -> tuple[int, ...] | None:
        """One input's shape; None for a dict."""

    def __len__(self) -> int: ...
    def read(self, rows: Tensor) -> Inputs: ...
    def content_digest(self) -> str: ...


class TensorReader:
    """Inputs that need no decoding."""

    def __init__(self, inputs: Inputs, content: Inputs | None = None) -> None:
        """`content` is what the inputs were made from, if the digest is to cover that instead."""
        self.inputs, self.content = inputs, inputs if content is None else content
        self.shape = None if isinstance(inputs, Mapping) else tuple(inputs.shape[1:])

    def __len__(self) -> int:
        return len(next(iter(self.inputs.values())) if isinstance(self.inputs, Mapping) else self.inputs)

    def read(self, rows: Tensor) -> Any:
        if torch.equal(rows, torch.arange(len(self))):
            return self.inputs
        return map_inputs(lambda tensor: tensor[rows], self.inputs)

    def content_digest(self) -> str:
        return sha256(self.content)


class InputPool(ABC):
    """Model-ready inputs by row. It is read a chunk of whole batches at a time, to spread the overhead."""

    shape: tuple[int, ...] | None
    streams: bool
    holds_images: bool
    lengths: Tensor | None = None
    """Each row's length, where rows are padded to the longest of their batch."""

    @cached_property
    def digest(self) -> str:
        return self._digest()

    @abstractmethod
    def _digest(self) -> str: ...

    @abstractmethod
    def read(self, chunks: Sequence[Tensor], device: torch.device, workers: int) -> Iterator[Inputs]:
        """The inputs of each chunk of rows, on the device."""

    def check(self, rows: Tensor) -> None:
        """Decode the rows, raising for the first bad one. One row is enough to fill a store in memory."""
        chunks = (rows if self.streams else rows[:1]).split(64) if len(rows) else ()
        for _ in self.read(chunks, torch.device("cpu"), worker_count()):
            pass

    def batches_per_chunk(self, batch_size: int, device: torch.device) -> int:
        if self.streams or self.shape is None:
            return 1
        values = 2**18 if device.type == "cpu" else 2**24  # a CPU's chunk should stay in its cache
        return max(1, values // (batch_size * math.prod(self.shape)))


class Decoded(InputPool):
    """A reader's inputs: decoded at first use and kept on the device, or streamed batch by batch."""

    def __init__(self, reader: InputReader, preprocessing: Preprocessing, *, stream: bool = False) -> None:
        self.reader, self.preprocessing = reader, preprocessing
        self.shape, self.streams = preprocessing.shape or reader.shape, stream
        self.lengths = preprocessing.lengths(reader.inputs) if isinstance(reader, TensorReader) else None
        self.holds_images = self.shape is not None and len(self.shape) == 3
        self._kept: dict[torch.device, Inputs] = {}

    def _digest(self) -> str:
        return sha256(self.reader.content_digest(), json.dumps(self.preprocessing.to_json(), sort_keys=True))

    def read(self, chunks: Sequence[Tensor], device: torch.device, workers: int) -> Iterator[Inputs]:
        for inputs in self._stream(chunks, device, workers) if self.streams else self._gather(chunks, device):
            yield self.preprocessing.finish(inputs)

    def _gather(self, chunks: Sequence[Tensor], device: torch.device) -> Iterator[Any]:
        # Each exchange with the device waits for its queued work, so rows move once and lengths stay on the host.
        moved = torch.cat(list(chunks)).to(device).split([len(rows) for rows in chunks]) if chunks else ()
        for rows, on_device in zip(chunks, moved, strict=True):
            if device not in self._kept:
                # Tensors made in inference mode could not be trained on later.
                with torch.inference_mode(False):
                    kept = list(self._kept.values())
                    decoded = kept[0] if kept else self.reader.read(torch.arange(len(self.reader)))
                    self._kept[device] = map_inputs(lambda tensor: tensor.to(device), decoded)
            taken = take(self._kept[device], on_device)
            yield taken if self.lengths is None else taken | {"lengths": self.lengths[rows]}

    def _stream(self, chunks: Sequence[Tensor], device: torch.device, workers: int) -> Iterator[Any]:
        if len(chunks) < 2 or multiprocessing.current_process().daemon:  # a daemon may have no children
            workers = 0
        loader = DataLoader(
            _Chunks(self.reader, chunks),
            batch_size=None,
            num_workers=min(workers, len(chunks)),
            multiprocessing_context=_START_METHOD if workers else None,
            collate_fn=_unchanged,
            generator=torch.Generator(),  # or the loader would draw from the global one
        )
        for arrays in loader:
            if isinstance(arrays, ImmError):
                raise arrays
            yield map_inputs(lambda array: torch.from_numpy(array).to(device), arrays)


class Permuted(InputPool):
    """Another store's inputs with their pixels or features in another order."""

    def __init__(self, store: InputPool, seed: int) -> None:
        if not store.shape:
            raise ImmError("Only images and feature vectors can be permuted.")
        self.store, self.shape, self.streams, self.holds_images = store, store.shape, store.streams, False
        self.places = math.prod(store.shape[1:] if store.holds_images else store.shape)
        self.permutation = torch.randperm(self.places, generator=torch.Generator().manual_seed(seed))

    def _digest(self) -> str:
        return sha256(self.store.digest, self.permutation)

    def read(self, chunks: Sequence[Tensor], device: torch.device, workers: int) -> Iterator[Inputs]:
        permutation = self.permutation.to(device)
        for inputs in self.store.read(chunks, device, workers):
            assert isinstance(inputs, Tensor)
            yield inputs.reshape(-1, self.places).index_select(1, permutation).view(inputs.shape)


class Joined(InputPool):
    """Several stores as one, whose row i is row `rows[i]` of store `owners[i]`."""

    def __init__(self, stores: Sequence[InputPool], rows: Sequence[Tensor]) -> None:
        if len({store.shape for store in stores}) != 1:
            raise ImmError(f"Inputs of shapes {[store.shape for store in stores]} cannot be joined.")
        self.stores, self.rows, self.shape = stores, torch.cat(list(rows)), stores[0].shape
        self.owners = torch.repeat_interleave(torch.tensor([len(part) for part in rows]))
        self.streams = any(store.streams for store in stores)
        self.holds_images = all(store.holds_images for store in stores)
        lengths = [store.lengths[part] for store, part in zip(stores, rows, strict=True) if store.lengths is not None]
        self.lengths = torch.cat(lengths) if len(lengths) == len(stores) else None

    def _digest(self) -> str:
        return sha256(*(store.digest for store in self.stores), self.rows, self.owners)

    def read(self, chunks: Sequence[Tensor], device: torch.device, workers: int) -> Iterator[Inputs]:
        orders, shares = [], []
        for chunk in chunks:
            owners, order = self.owners[chunk].sort(stable=True)
            orders.append(order.argsort())
            shares.append(self.rows[chunk[order]].split(owners.bincount(minlength=len(self.stores)).tolist()))
        workers = max(1, workers // len(self.stores))
        readers = [
            store.read([share[index] for share in shares if len(share[index])], device, workers)
            for index, store in enumerate(self.stores)
        ]
        for order, share in zip(orders, shares, strict=True):
            pieces = [next(reader) for reader, rows in zip(readers, share, strict=True) if len(rows)]
            yield take(join_inputs(torch.cat if self.lengths is None else _padded, pieces), order.to(device))


def _padded(pieces: list[Tensor]) -> Tensor:
    longest = max(piece.shape[1] for piece in pieces)
    return torch.cat([torch.nn.functional.pad(piece, (0, longest - piece.shape[1])) for piece in pieces])


def take(inputs: Inputs, rows: Tensor) -> Any:
    return map_inputs(lambda tensor: tensor.index_select(0, rows), inputs)


class _Chunks(Dataset[Any]):
    """Workers send back arrays, since tensors need shared memory, of which containers have little."""

    def __init__(self, reader: InputReader, chunks: Sequence[Tensor]) -> None:
        self.reader, self.chunks = reader, [chunk.numpy() for chunk in chunks]

    def __len__(self) -> int:
        return len(self.chunks)

    def __getitem__(self, index: int) -> Any:
        try:
            return map_inputs(Tensor.numpy, self.reader.read(torch.from_numpy(self.chunks[index])))
        except ImmError as error:
            return error  # raised, it would come back with the worker's traceback in its message


def _unchanged(value: Any) -> Any:
    return value
