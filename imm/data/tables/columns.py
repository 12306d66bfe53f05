"""One column's slots in a table's encoding: how they are taken, and how cells fill them."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from imm.data.kind import with_tuples
from imm.data.tables.numbers import MIN_ROWS, NumberCode, varies
from imm.data.tables.values import Values, categories_of, checked, day_comes_first, parse_dates, parse_numbers

USED = ("number", "date", "category")
MAX_CATEGORIES = 256
_FEW_BUCKETS, _MANY_BUCKETS = 8, 32
_DATE_PARTS = {"weekday": range(7), "month": range(12), "hour": range(0, 25, 3)}


class Slots:
    """Hands out a vector's slots from left to right."""

    def __init__(self, used: int, width: int) -> None:
        self.used, self.width = used, width

    @property
    def left(self) -> int:
        return self.width - self.used

    def take(self, count: int) -> int:
        self.used += count
        return self.used - count


@dataclass(frozen=True)
class Column:
    name: str
    kind: str
    """One of `USED`, or why it is left out: id, text or undecided."""
    required: bool = True
    """Whether every batch so far has had it."""
    flag: int | None = None
    """The slot that marks a blank. A column that came later has none, since all earlier rows lack it."""
    codes: tuple[NumberCode, ...] = ()
    day_first: bool | None = None
    categories: dict[str, int] = field(default_factory=dict)
    """The slot of each category that enough rows had."""
    buckets: tuple[int, ...] = ()
    """Slots that all other categories share by a hash. One that gets its own slot later keeps its bucket too."""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Column":
        codes = [NumberCode(**with_tuples(code)) for code in fields["codes"]]
        return cls(**with_tuples(fields | {"codes": codes}))

    @property
    def has_slots(self) -> bool:
        return bool(self.codes or self.buckets)

    def grown(self, cells: pd.Series, slots: Slots, room: int, mark: str, where: object) -> "Column":
        """Take slots for what is new in these cells: up to `room` for a number. No slot changes its meaning."""
        if self.kind == "category":
            return self._with_categories(cells, slots)
        column = self
        if self.kind == "date" and (shown := day_comes_first(cells)) is not None:
            column = replace(self, day_first=shown)
        values, codes = column.values(cells, mark, where), list(self.codes)
        if slots.left and self._needs_code(values):
            codes.append(NumberCode.fit(values, slots.used, min(room, slots.left)))
            slots.take(codes[-1].width)
        for part, edges in _DATE_PARTS.items() if self.kind == "date" and not self.codes else ():
            if len(edges) <= slots.left:
                codes.append(NumberCode(slots.take(len(edges)), edges[-1] / 2, edges[-1] / 4, tuple(edges), part=part))
        return replace(column, codes=tuple(codes))

    def roles(self) -> Iterator[tuple[int, str]]:
        if self.flag is not None:
            yield self.flag, "flag"
        for code in self.codes:
            yield from ((code.start + place, "bin" if place else "number") for place in range(code.width))
        yield from ((slot, "category") for slot in (*self.categories.values(), *self.buckets))

    def encode(self, cells: pd.Series, mark: str, where: object) -> tuple[list[Values], list[np.ndarray]]:
        """Two values for each code, and the slots that each cell sets to one, with -1 for none."""
        if self.kind == "category":
            places, names = categories_of(cells)
            own, shared = self.slots_of(names)
            return [], [own[places], shared[places]]
        values = self.values(cells, mark, where)
        coded = [part for code in self.codes for part in code.encode(_part_of(values, code.part))]
        return coded, [np.where(np.isnan(values), -1 if self.flag is None else self.flag, -1)]

    def slots_of(self, names: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Each category's own slot and its shared one, or -1, and last those of a blank."""
        own = np.array([self.categories.get(name, -1) for name in names] + [-1])
        shared = np.array([self.buckets[self.bucket_of(name)] for name in names] + [-1])
        shared[(own >= 0) & (own < self.buckets[0])] = -1
        shared[-1] = -1 if self.flag is None else self.flag
        return own, shared

    def bucket_of(self, name: str) -> int:
        return zlib.crc32(name.encode()) % len(self.buckets)

    def values(self, cells: pd.Series, mark: str, where: object) -> Values:
        parsed = parse_dates(cells, self.day_first, where) if self.kind == "date" else parse_numbers(cells, mark)
        return checked(parsed, cells, self.kind, where)

    def _needs_code(self, values: Values) -> bool:
        codes = [code for code in self.codes if not code.part]
        if not codes or codes[-1].is_outgrown_by(values):
            return True
        # Only numbers get a new encoding when they leave their range. Dates always do, and would use up the spare
        # inputs.
        beyond = ~np.any([code.reaches(values) for code in codes], axis=0) & np.isfinite(values)
        return self.kind == "number" and float(beyond.mean()) > 0.25 and varies(values[beyond])

    def _with_categories(self, cells: pd.Series, slots: Slots) -> "Column":
        places, names = categories_of(cells)
        counts = np.bincount(places[places >= 0], minlength=len(names))
        common = sorted((-counts[place], names[place]) for place in np.flatnonzero(counts >= MIN_ROWS))
        buckets = 0 if self.buckets else _MANY_BUCKETS if len(names) - len(common) > 50 else _FEW_BUCKETS
        buckets = min(buckets, slots.left)
        room = min(MAX_CATEGORIES - len(self.categories), slots.left - buckets)
        new = [name for _, name in common if name not in self.categories][:room]
        categories = self.categories | {name: slots.take(1) for name in new}
        return replace(
            self, categories=categories, buckets=self.buckets or tuple(slots.take(1) for _ in range(buckets))
        )


def _part_of(days: Values, part: str) -> Values:
    if part == "weekday":
        return np.asarray((np.floor(days) + 3) % 7)  # 1970 began on a Thursday
    if part == "hour":
        return days % 1 * 24
    if part == "month":
        months = np.floor(np.nan_to_num(days)).astype("datetime64[D]").astype("datetime64[M]").astype(int) % 12
        return np.asarray(np.where(np.isnan(days), np.nan, months))
    return days
