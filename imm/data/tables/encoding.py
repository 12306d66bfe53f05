"""A table's rows as bounded vectors whose width never changes, though categories and columns may come later."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from imm.data.kind import Preprocessing, ServedColumn
from imm.data.names import column_places, folded
from imm.data.tables.columns import USED, Column, Slots
from imm.data.tables.kinds import kinds_of
from imm.data.tables.numbers import CLIP, FULL_WIDTH
from imm.data.tables.values import decimal_mark, needs_mark
from imm.errors import ImmError

MIN_SPARE = 128
_NUMBER_SLOTS = 4096  # a table with many numbers gets fewer bins for each, down to none
_LEFT_OUT = {
    "id": "left out, as an id or row number",
    "text": "left out, as this model reads no text",
    "undecided": "left out for now, as it is blank or may be an id",
}


@dataclass(frozen=True)
class TableEncoding(Preprocessing):
    """Each column fills some slots of the vector. Spare slots stay zero until something new takes them."""

    kind: ClassVar[str] = "encoded table"
    takes: ClassVar[str] = "table rows"
    columns: tuple[Column, ...]
    width: int
    decimal: str = ""
    """The decimal mark that was last seen, for rows that do not show theirs."""

    @classmethod
    def fit(cls, batch: pd.DataFrame, where: object = "The batch", kinds: Mapping[str, str] | None = None) -> Self:
        """Fit on the first batch's features. `kinds` says what each column holds, if that is known."""
        kinds = kinds or kinds_of(batch)
        if not {*USED, "text"} & set(kinds.values()):
            raise ImmError(
                f"{where} has only ids and blanks. Say under `columns` what its columns hold, if that is wrong."
            )
        flagged = [name for name in map(str, batch.columns) if kinds[name] in USED]
        flags = {name: slot for slot, name in enumerate(flagged)}
        columns = tuple(Column(name, kinds[name], flag=flags.get(name)) for name in map(str, batch.columns))
        fitted = cls(columns, 2**62).extended(batch, where, kinds)
        # A column whose values this batch hardly showed may need a better encoding later, so room is kept for it.
        unsettled = sum(
            one.kind == "undecided" or not all(code.is_settled for code in one.codes) for one in fitted.columns
        )
        used = fitted._used
        return replace(fitted, width=used + max(MIN_SPARE, used // 8) + unsettled * fitted._room)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return super().from_json(fields | {"columns": [Column.from_json(one) for one in fields["columns"]]})

    def extended(
        self,
        batch: pd.DataFrame,
        where: object = "The batch",
        kinds: Mapping[str, str] | None = None,
        asked: Collection[str] = (),
    ) -> Self:
        """Give spare slots to what is new. A slot that was in use goes on holding what it held, for any row.

        `asked` has the folded names of the columns whose kind the user gave, which overrules one taken for an id.
        """
        self.refuse_another_table(batch, where)
        batch = batch.rename(columns=str)
        given = {folded(name): name for name in batch.columns}
        known = {folded(one.name) for one in self.columns}
        new = [Column(name, "undecided", required=False) for key, name in given.items() if key not in known]
        slots, mark, columns = Slots(self._used, self.width), decimal_mark(batch) or self.decimal, []
        for column in (*self.columns, *new):
            if (name := given.get(folded(column.name))) is None:
                columns.append(replace(column, required=False))
                continue
            if column.kind == "undecided" or (column.kind == "id" and folded(name) in asked):
                kinds = kinds or kinds_of(batch)
                column = replace(column, kind=kinds[name], required=False)
            columns.append(column.grown(batch[name], slots, self._room, mark, where) if column.kind in USED else column)
        return replace(self, columns=tuple(columns), decimal=mark)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.width,)

    @cached_property
    def roles(self) -> tuple[str, ...]:
        """What each slot holds: a "number" in [-3, 3], a "bin" in [-1, 1], a "category", a "flag", or "spare"."""
        roles = dict(role for column in self.columns for role in column.roles())
        return tuple(roles.get(slot, "spare") for slot in range(self.width))

    @property
    def signature(self) -> tuple[ServedColumn, ...]:
        return tuple(ServedColumn(one.name, cast(Any, one.kind), one.required) for one in self._encoded)

    def describe(self) -> dict[str, str]:
        no_room = "left out, as no spare slots are left"
        return {one.name: one.kind if one.has_slots else _LEFT_OUT.get(one.kind, no_room) for one in self.columns}

    def notes(self, batch: pd.DataFrame, before: Preprocessing | None) -> list[str]:
        notes = column_notes(self, batch, before)
        if self._used == self.width:
            notes.append("No spare slots are left: new categories share slots, and new columns are left out.")
        return notes

    def encode(self, frame: pd.DataFrame, where: object) -> Tensor:
        """For each row, two values for each number code and then the slots that hold a one."""
        found, mark = self.cells(frame, where)
        values, ones = [], []
        for column in self._encoded:
            coded, slots = column.encode(found[column.name], mark, where)
            values += [part.astype(np.float32) for part in coded]
            ones += [np.where(part < 0, self.width, part).astype(np.float32) for part in slots]
        return torch.from_numpy(np.stack(values + ones, axis=1))

    def cells(self, frame: pd.DataFrame, where: object) -> tuple[dict[str, pd.Series], str]:
        """The columns that are used, and their decimal mark, which is slow to find and seldom needed."""
        self.refuse_another_table(frame, where)
        found = served_columns(frame, self.signature, where)
        is_needed = any(needs_mark(found[one.name]) for one in self._encoded if one.kind == "number")
        return found, (is_needed and decimal_mark(frame)) or self.decimal

    def finish(self, encoded: Tensor) -> Tensor:
        source, ramps, count = self._ramps
        source, (start, low, high, rest) = (one.to(encoded.device, non_blocking=True) for one in (source, ramps))
        vectors = encoded.index_select(1, source).sub_(start).clamp_(low, high).sub_(rest)
        return vectors.scatter_(1, encoded[:, count:].long(), 1.0)[:, :-1].contiguous()

    def refuse_another_table(self, frame: pd.DataFrame, where: object) -> None:
        inputs = [one.name for one in self.columns if one.kind in (*USED, "text")]
        if not set(map(folded, inputs)) & set(map(folded, frame.columns.tolist())):
            raise ImmError(f"{where} has none of the model's columns: {_listed(inputs)}.")

    @cached_property
    def _ramps(self) -> tuple[Tensor, Tensor, int]:
        """Each slot is `clamp(value - start, low, high) - rest` of one encoded value. An extra slot takes "none"."""
        source, ramps = np.zeros(self.width + 1, np.int64), np.zeros((4, self.width + 1), np.float32)
        codes = [code for column in self._encoded for code in column.codes]
        for index, code in enumerate(codes):
            bins, starts = slice(code.start + 1, code.start + code.width), np.arange(code.width - 1, dtype=np.float32)
            source[code.start], source[bins] = 2 * index, 2 * index + 1
            ramps[1:3, code.start] = -CLIP, CLIP
            ramps[0, bins], ramps[2, bins] = starts, 1
            ramps[3, bins] = (code.position(code.centre).astype(np.float32) - starts).clip(0, 1)
        return torch.from_numpy(source), torch.from_numpy(ramps), 2 * len(codes)

    @property
    def _encoded(self) -> list[Column]:
        return [column for column in self.columns if column.has_slots]

    @property
    def _used(self) -> int:
        return sum(1 for column in self.columns for _ in column.roles())

    @property
    def _room(self) -> int:
        numbers = sum(column.kind in ("number", "date") for column in self.columns)
        return max(1, min(FULL_WIDTH, _NUMBER_SLOTS // max(1, numbers)))


def served_columns(frame: pd.DataFrame, signature: tuple[ServedColumn, ...], where: object) -> dict[str, pd.Series]:
    """The signature's columns, in any letter case. One that is not required is blank where it is absent."""
    labels = frame.columns.tolist()
    given = set(map(folded, labels))
    names = [one.name for one in signature if one.required or folded(one.name) in given]
    places = dict(zip(names, column_places(labels, names, where), strict=True))
    blank = {one.name: pd.Series(None, frame.index, dtype="string") for one in signature if one.name not in places}
    return blank | {name: frame[labels[place]] for name, place in places.items()}


def column_notes(preprocessing: Preprocessing, batch: pd.DataFrame, before: Preprocessing | None) -> list[str]:
    """Say what each column that is new was taken for, and name those that the batch lacks."""
    known, groups = before.describe() if before else {}, dict[str, list[str]]()
    for name, role in preprocessing.describe().items():
        if known.get(name) != role:
            groups.setdefault(role, []).append(name)
    given = set(map(folded, batch.columns))
    if missing := [one.name for one in preprocessing.signature if folded(one.name) not in given]:
        groups["missing from this batch, and taken as blank"] = missing
    return [
        f"{'Columns read as ' + role if role in (*USED, 'text') else 'Columns ' + role}: {_listed(names)}."
        for role, names in groups.items()
    ]


def _listed(names: list[str]) -> str:
    return ", ".join(names[:50]) + (f" and {len(names) - 50} more" if len(names) > 50 else "")
