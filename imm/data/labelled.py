"""What every kind of source is read into: raw items with class names, before any split or preprocessing."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from imm.data.kind import Preprocessing
from imm.data.names import natural_order
from imm.data.options import Options
from imm.data.stores import InputPool


class Items(ABC):
    """Raw images, table rows or items of a Dataset."""

    @abstractmethod
    def fit(self, rows: Tensor, options: Options) -> Preprocessing:
        """The preprocessing that suits these rows."""

    @abstractmethod
    def store(self, rows: Tensor, preprocessing: Preprocessing, stream: bool) -> InputPool: ...

    @abstractmethod
    def hashes(self) -> NDArray[np.uint64]:
        """A hash of each item's raw content."""

    def row_bytes(self, preprocessing: Preprocessing) -> int:
        """The memory that streaming would save for each row."""
        return 0

    def extend(self, rows: Tensor, preprocessing: Preprocessing) -> Preprocessing:
        """The preprocessing, grown by what is new in these rows."""
        return preprocessing

    def notes(self, rows: Tensor, preprocessing: Preprocessing, before: Preprocessing | None) -> list[str]:
        return []


def first_words(digests: Tensor) -> NDArray[np.uint64]:
    """The first eight bytes of each row of uint8 [N, 32], as one number."""
    return digests[:, :8].contiguous().numpy().view("<u8")[:, 0]


@dataclass(frozen=True)
class Labelled:
    """Items, and the rows of each class in the classes' natural order."""

    items: Items
    rows: dict[str, Tensor]


@dataclass(frozen=True)
class Files:
    """What became of each file of a source."""

    read: tuple[str, ...] = ()
    passed_over: tuple[str, ...] = ()
    """Notes and lock files, which hold no examples."""
    unread: tuple[str, ...] = ()
    """Files that could hold examples, and were not read."""


@dataclass(frozen=True)
class Source:
    """A data set, with the validation and test parts that it brings."""

    name: str
    train: Labelled
    validation: Labelled | None = None
    test: Labelled | None = None
    files: Files = Files()

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.train.rows)


def group_by_class(items: Items, names: Sequence[str], order: Sequence[str] | None = None) -> Labelled:
    """Group items by their class names, in the given order of classes or the natural one."""
    rows: dict[str, list[int]] = {}
    for row, name in enumerate(names):
        rows.setdefault(name, []).append(row)
    return Labelled(
        items, {name: torch.from_numpy(np.array(rows[name])) for name in order or natural_order(rows) if name in rows}
    )
