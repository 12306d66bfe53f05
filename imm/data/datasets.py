"""The user's own `torch.utils.data.Dataset`, made by a factory function."""

import math
import random
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image
from torch import Tensor
from torch.utils.data import Subset

from imm.data.images.files import fit_images, fit_size, for_images, spread
from imm.data.images.pixels import ImagePreprocessing
from imm.data.kind import Preprocessing
from imm.data.labelled import Items, Labelled, Source, first_words, group_by_class
from imm.data.names import class_name
from imm.data.options import Options
from imm.data.stores import Decoded, InputPool, Inputs, join_inputs, map_inputs, sha256
from imm.errors import ImmError
from imm.factories import load_factory

_TUPLES = {1: ("train",), 2: ("train", "test"), 3: ("train", "validation", "test")}


def read_dataset(reference: str) -> Source:
    """Call a factory that returns a Dataset, (train, test), (train, validation, test) or a dict of those."""
    made = _make(reference)
    classes = _class_names(made["train"])
    labelled: dict[str, Any] = {
        part: _scan(_Made(reference, part, dataset), f"{reference} ({part})", _class_names(dataset) or classes)
        for part, dataset in made.items()
    }
    return Source(reference, **labelled)


class _Made:
    """A factory's Dataset. It may hold a lambda, which cannot be pickled, so a spawned worker makes it again."""

    def __init__(self, reference: str, part: str, dataset: Any = None) -> None:
        self.reference, self.part = reference, part
        self.dataset = _make(reference)[part] if dataset is None else dataset

    def __reduce__(self) -> tuple[Any, ...]:
        return _Made, (self.reference, self.part)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, row: int) -> Any:
        return self.dataset[row]


def _make(reference: str) -> Mapping[str, Any]:
    factory = load_factory(reference)
    with _seeded(0), _blamed(reference):
        made = factory()
    if not isinstance(made, Mapping):
        parts = made if isinstance(made, tuple) else (made,)
        made = dict(zip(_TUPLES.get(len(parts), ()), parts, strict=False))
    if (
        "train" not in made
        or not set(made) <= set(_TUPLES[3])
        or not all(hasattr(part, "__len__") and hasattr(part, "__getitem__") for part in made.values())
    ):
        raise ImmError(
            f"{reference} must return a Dataset with a length, (train, test), (train, validation, test), "
            "or a dict with those keys."
        )
    return dict(made)


@dataclass(frozen=True)
class _DatasetItems(Items):
    dataset: Any
    name: str
    digests: Tensor
    first: Inputs | Image.Image
    is_random: bool

    def hashes(self) -> NDArray[np.uint64]:
        return first_words(self.digests)

    def fit(self, rows: Tensor, options: Options) -> Preprocessing:
        if not isinstance(self.first, Image.Image):
            if options.mean or options.std:
                raise ImmError("`mean` and `std` scale images and tables, not a Dataset's tensors.")
            options.refuse_image_size()
            return Preprocessing()
        with _seeded(0):
            sizes = [_item(self.dataset, self.name, row)[0].size for row in spread(rows)]
        return fit_images(fit_size(sizes), options)

    def row_bytes(self, preprocessing: Preprocessing) -> int:
        if isinstance(self.first, Image.Image):
            return math.prod(for_images(preprocessing).shape)
        return sum(t.nbytes for t in (self.first.values() if isinstance(self.first, Mapping) else [self.first]))

    def store(self, rows: Tensor, preprocessing: Preprocessing, stream: bool) -> InputPool:
        images = for_images(preprocessing) if isinstance(self.first, Image.Image) else None
        if images is None and preprocessing != Preprocessing():
            raise ImmError(f"{self.name} gives tensors, but the other data needs {preprocessing.kind} preprocessing.")
        # Decoding a Dataset once would freeze its own random augmentation.
        return Decoded(_DatasetReader(self, rows, images), preprocessing, stream=stream or self.is_random)


@dataclass(frozen=True)
class _DatasetReader:
    items: _DatasetItems
    rows: Tensor
    images: ImagePreprocessing | None

    @property
    def shape(self) -> tuple[int, ...] | None:
        if self.images:
            return self.images.shape
        return tuple(self.items.first.shape) if isinstance(self.items.first, Tensor) else None

    def __len__(self) -> int:
        return len(self.rows)

    def content_digest(self) -> str:
        return sha256(self.items.digests[self.rows])

    def read(self, rows: Tensor) -> Inputs:
        # The batch's row numbers seed the Dataset's own random augmentation. They differ between epochs, and do not
        # depend on which worker reads them.
        with _seeded(zlib.crc32(rows.numpy().tobytes())):
            inputs = (self._input(row, checked=not place) for place, row in enumerate(self.rows[rows].tolist()))
            return join_inputs(torch.stack, list(map(self.images.pixels, inputs) if self.images else inputs))

    def _input(self, row: int, checked: bool) -> Any:
        """A spawned worker calls the factory again, which may have been edited or may draw other data."""
        items = self.items
        inputs = _item(items.dataset, items.name, row)[0]
        if checked and not items.is_random and _digest(inputs) != items.digests[row].numpy().tobytes():
            raise ImmError(f"{items.name}, item {row} has changed since this run first read it.")
        return inputs


def _scan(dataset: Any, name: str, classes: list[str] | None) -> Labelled:
    """Read every item for its label and digest. `.targets` can disagree with the items, so it is not used."""
    if not len(dataset):
        raise ImmError(f"{name} is empty.")
    names, digests = [], bytearray()
    with _seeded(0):
        first = _item(dataset, name, 0)[0]
        for row in range(len(dataset)):
            inputs, label = _item(dataset, name, row)
            if _layout(inputs) != _layout(first):
                raise ImmError(f"{name}, item {row}: {_layout(inputs)} differs from item 0's {_layout(first)}.")
            if classes and not isinstance(label, str):
                if not 0 <= label < len(classes):
                    raise ImmError(f"{name}, item {row}: label {label} is not one of {len(classes)} `.classes`.")
                label = classes[label]
            names.append(class_name(label))
            digests += _digest(inputs)
    with _seeded(1):
        rows = spread(torch.arange(len(dataset)))
        is_random = any(_digest(_item(dataset, name, r)[0]) != digests[32 * r : 32 * r + 32] for r in rows)
    table = torch.frombuffer(digests, dtype=torch.uint8).view(-1, 32)
    order = classes if classes and set(names) <= set(classes) else None
    return group_by_class(_DatasetItems(dataset, name, table, first, is_random), names, order)


def _item(dataset: Any, name: str, row: int) -> tuple[Any, int | str]:
    """An item's input, as a PIL image, a tensor or a dict of tensors, and its label."""
    with _blamed(f"{name}, item {row}"):
        item = dataset[row]
        if isinstance(item, Mapping) and (key := "labels" if "labels" in item else "label") in item:
            item = {field: value for field, value in item.items() if field != key}, item[key]
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise ImmError("expected (input, label), or a dict with a `label`")
        inputs, label = item
        if not isinstance(label, str):
            if not float(label).is_integer():
                raise ImmError(f"the label {label} is neither a whole number nor a name")
            label = int(label)
        if isinstance(inputs, Image.Image):
            inputs.load()
            return inputs, label
        return map_inputs(_tensor, dict(inputs) if isinstance(inputs, Mapping) else inputs), label


def _tensor(value: Any) -> Tensor:
    tensor = torch.as_tensor(value).detach().cpu()
    if tensor.dtype == torch.uint8 and tensor.ndim >= 2:
        return tensor / 255
    if not tensor.is_floating_point():
        return tensor if tensor.dtype == torch.bool else tensor.long()
    if not np.isfinite((tensor := tensor.float()).numpy()).all():
        raise ImmError("the input holds NaN or infinity")
    return tensor


def _layout(inputs: Any) -> Any:
    if isinstance(inputs, Image.Image):
        return "image"
    return map_inputs(lambda tensor: (tensor.dtype, list(tensor.shape)), inputs)


def _digest(inputs: Any) -> bytes:
    if isinstance(inputs, Image.Image):
        details = f"{inputs.mode} {inputs.getpalette()} {inputs.getexif().get(ExifTags.Base.Orientation)}"
        return bytes.fromhex(sha256(details, torch.from_numpy(np.array(inputs))))
    return bytes.fromhex(sha256(inputs))


def _class_names(dataset: Any) -> list[str] | None:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    classes = getattr(dataset, "classes", None)
    return None if classes is None else [class_name(name) for name in classes]


@contextmanager
def _blamed(where: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the user's code can raise anything
        kind = "" if isinstance(error, ImmError) else f"{type(error).__name__}: "
        raise ImmError(f"{where}: {kind}{error}") from error


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the global generators, which the user's code may draw from, and put them back afterwards."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
