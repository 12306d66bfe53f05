"""What every kind of source is read into: raw items with class names, before any split or preprocessing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from imm.data.names import natural_order
from imm.data.preprocessing import Preprocessing
from imm.data.stores import InputPool


class Items(Protocol):
    """Raw images, table rows or items of a Dataset."""

    def fit(self, rows: Tensor) -> Preprocessing:
        """The preprocessing that suits these rows."""

    def row_bytes(self, preprocessing: Preprocessing) -> int:
        """The memory that streaming would save for each row."""

    def store(self, rows: Tensor, preprocessing: Preprocessing, stream: bool) -> InputPool: ...


@dataclass(frozen=True)
class Labelled:
    """Items, and the rows of each class in the classes' natural order."""

    items: Items
    rows: dict[str, Tensor]


@dataclass(frozen=True)
class Source:
    """A data set, with the validation and test parts that it brings."""

    name: str
    train: Labelled
    validation: Labelled | None = None
    test: Labelled | None = None

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.train.rows)


def group_by_class(items: Items, names: Sequence[str], order: Sequence[str] | None = None) -> Labelled:
    """Group items by their class names, in the given order of classes or the natural one."""
    rows: dict[str, list[int]] = {}
    for row, name in enumerate(names):
        rows.setdefault(name, []).append(row)
    return Labelled(items, {name: torch.tensor(rows[name]) for name in order or natural_order(rows) if name in rows})
