"""Tables of numeric features as a source."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from imm.data.cells import column_places, numbers, read_labelled
from imm.data.labelled import Source, group_by_class
from imm.data.preprocessing import Preprocessing, TablePreprocessing
from imm.data.stores import Decoded, InputPool, TensorReader
from imm.errors import ImmError


def read_table(path: Path, label: str = "label", ignore: Sequence[str] = ()) -> Source:
    features, names = read_labelled(path, label, ignore)
    rows = _Rows(path, tuple(features.columns), numbers(features, path))
    return Source(str(path), group_by_class(rows, names))


def for_tables(preprocessing: Preprocessing, where: object) -> TablePreprocessing:
    if not isinstance(preprocessing, TablePreprocessing):
        wanted = "images" if preprocessing.kind == "image" else "the tensors of its own Dataset"
        raise ImmError(f"{where} is a table, but the model takes {wanted}.")
    return preprocessing


@dataclass(frozen=True)
class _Rows:
    path: Path
    columns: tuple[str, ...]
    values: NDArray[np.float64]

    def fit(self, rows: Tensor) -> Preprocessing:
        return TablePreprocessing.fit(self.columns, self.values[rows.numpy()])

    def row_bytes(self, preprocessing: Preprocessing) -> int:
        return 0

    def store(self, rows: Tensor, preprocessing: Preprocessing, stream: bool) -> InputPool:
        table = for_tables(preprocessing, self.path)
        places = column_places(self.columns, table.columns, self.path)
        if extra := sorted(set(range(len(self.columns))) - set(places)):
            name = self.columns[extra[0]]
            raise ImmError(f"{self.path} has a column {name!r} that the first table lacks; list it under `ignore`.")
        return Decoded(TensorReader(table.scale(self.values[rows.numpy()[:, None], places])), table)
