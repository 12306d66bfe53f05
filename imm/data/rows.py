"""A table's rows as items, which choose between the plain scaling, the full encoding and text."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from imm.data.kind import Preprocessing
from imm.data.labelled import Items
from imm.data.names import column_places, folded
from imm.data.options import Options, ReadOptions
from imm.data.stores import Decoded, InputPool, Inputs, TensorReader, take
from imm.data.tables.columns import USED
from imm.data.tables.encoding import TableEncoding
from imm.data.tables.kinds import is_index, is_row_number, kinds_of
from imm.data.tables.plain import TablePreprocessing, numbers, without_wild_values
from imm.data.tables.values import decimal_mark, parse_numbers, text_of
from imm.data.text.tokens import TextPreprocessing
from imm.errors import ImmError


class TableRows(Items):
    def __init__(self, frame: pd.DataFrame, reading: ReadOptions, where: object) -> None:
        """`frame` has every column but the label, and its index numbers the rows."""
        self.whole, self.where = frame, where
        self.asked: dict[str, str] = {folded(name): kind for name, kind in reading.columns.items()}
        self.asked |= dict.fromkeys(map(folded, reading.ignore), "ignore")
        self.frame = frame.loc[:, [self.asked.get(folded(name)) != "ignore" for name in frame.columns]]
        self._encoded: tuple[Preprocessing, Inputs] | None = None
        if self.frame.columns.empty:
            raise ImmError(f"{where} has no feature columns.")
        column_places(self.frame.columns, self.frame.columns, where)
        for name, cells in self.frame.items():
            numbers_rows = name == self.frame.columns[0] and cells.notna().all()
            if is_index(str(name)) and not numbers_rows and folded(name) not in self.asked:
                raise ImmError(
                    f"{where}, row {cells.notna().idxmax()}: a value has no column name above it. "
                    f"Correct the row, name the column, or list {name!r} under `ignore`."
                )

    @cached_property
    def kinds(self) -> dict[str, str]:
        """Judged on all the rows, since ids and row numbers show best there."""
        return {name: self.asked.get(folded(name), kind) for name, kind in kinds_of(self.frame).items()}

    def fit(self, rows: Tensor, options: Options) -> Preprocessing:
        options.refuse_image_size()
        given = set(map(folded, self.whole.columns))
        if absent := [name for name, kind in self.asked.items() if kind != "ignore" and name not in given]:
            raise ImmError(f"`columns` names {absent[0]!r}, but {self.where} has no such feature.")
        batch = self.frame.iloc[rows.numpy()]
        if options.mean or options.std or (options.plain_tables and self._is_all_numbers()):
            kept = [name for name in batch.columns if not is_index(name)]
            plain = TablePreprocessing.fit(tuple(kept), numbers(self.frame[kept], self.where)[rows.numpy()])
            scaling: dict[str, Any] = options.scaling(len(kept))
            return replace(plain, **scaling)
        if options.encoder and "text" in self.kinds.values():
            return TextPreprocessing.fit(batch, options.encoder, self.where, self.kinds)
        if "text" in self.kinds.values() and not set(USED) & set(self.kinds.values()):
            raise ImmError(
                f"{self.where} has only text, so the model must be a text encoder. Leave `model` out for one."
            )
        return TableEncoding.fit(batch, self.where, self.kinds)

    def extend(self, rows: Tensor, preprocessing: Preprocessing) -> Preprocessing:
        if not isinstance(preprocessing, TableEncoding | TextPreprocessing):
            return preprocessing
        return preprocessing.extended(self.frame.iloc[rows.numpy()], self.where, self.kinds, self.asked)

    def notes(self, rows: Tensor, preprocessing: Preprocessing, before: Preprocessing | None) -> list[str]:
        notes = preprocessing.notes(self.frame.iloc[rows.numpy()], before)
        for name, role in preprocessing.describe().items():
            if self.asked.get(folded(name), role) not in (role, "ignore"):
                notes.append(f"Column {name} stays as the model first took it ({role}), whatever `columns` says.")
        return notes

    def store(self, rows: Tensor, preprocessing: Preprocessing, stream: bool) -> InputPool:
        if not isinstance(preprocessing, TablePreprocessing | TableEncoding | TextPreprocessing):
            raise ImmError(f"{self.where} is a table, but the model takes {preprocessing.takes}.")
        if self._encoded is None or self._encoded[0] != preprocessing:
            self._encoded = preprocessing, preprocessing.encode(self.frame, self.where)
        encoded = self._encoded[1]
        if not isinstance(preprocessing, TablePreprocessing):
            return Decoded(TensorReader(take(encoded, rows)), preprocessing)
        known = set(map(folded, preprocessing.columns))
        if extra := [name for name in self.frame.columns if folded(name) not in known and not is_row_number(name)]:
            raise ImmError(f"{self.where} has a column {extra[0]!r} that the model lacks; list it under `ignore`.")
        assert isinstance(encoded, Tensor)
        return Decoded(TensorReader(without_wild_values(encoded)[rows], encoded[rows]), preprocessing)

    def hashes(self) -> NDArray[np.uint64]:
        """Blind to the columns' order, to how a number is written, and to row numbers, which sorting changes."""
        total, mark = np.zeros(len(self.whole), np.uint64), decimal_mark(self.whole)
        for name, cells in self.whole.items():
            if is_row_number(str(name)) and self.kinds.get(str(name)) not in USED:
                continue
            places, distinct = pd.factorize(cells if pd.api.types.is_numeric_dtype(cells) else text_of(cells))
            values, is_text = parse_numbers(pd.Series(distinct), mark)
            # Readers differ in a fraction's last digit. Whole numbers may be long ids, and stay exact.
            fraction, exponent = np.frexp(values + 0.0)
            hashes = pd.util.hash_array(
                np.where(values == values.round(), values + 0.0, np.ldexp(fraction.round(10), exponent))
            )
            hashes[is_text] = pd.util.hash_array(np.asarray(distinct, object)[is_text], categorize=False)
            salt = pd.util.hash_array(np.array([folded(name)], object))
            total += np.append(pd.util.hash_array(hashes ^ salt), np.uint64(0))[places]
        return total

    def _is_all_numbers(self) -> bool:
        if any(kind not in ("number", "ignore") for kind in self.asked.values()):
            return False
        mark = decimal_mark(self.frame)
        return not any(np.isnan(parse_numbers(cells, mark).values).any() for _, cells in self.frame.items())
