"""A table's encoding as tensor operations, and a text's tokens beside it."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from imm.data.stores import Inputs
from imm.data.tables.columns import Column
from imm.data.tables.encoding import TableEncoding
from imm.data.tables.numbers import CLIP
from imm.data.tables.values import categories_of
from imm.data.text.tokens import TextPreprocessing
from imm.exporting.intake import WHERE, Intake

_PARTS = ("", "weekday", "hour", "month")
_WORDS = ["my", "card", "is", "late", "please", "help", "where", "the", "money", "went"]


class EncodedRows(Intake):
    """`numbers` has a value for each number or date, and `categories` a code for each category."""

    source: Tensor
    centre: Tensor
    scale: Tensor
    starts: Tensor
    widths: Tensor
    heights: Tensor
    flags: Tensor
    slots: Tensor
    first_slots: Tensor

    def __init__(self, encoding: TableEncoding) -> None:
        super().__init__()
        self.encoding, used = encoding, [column for column in encoding.columns if column.has_slots]
        self.numeric = [column for column in used if column.kind != "category"]
        self.categorical = [column for column in used if column.kind == "category"]
        tensors = (self._of_numbers() if self.numeric else {}) | (self._of_categories() if self.categorical else {})
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def forward(self, numbers: Tensor | None = None, categories: Tensor | None = None) -> Tensor:
        encoded = [] if numbers is None else self._encoded(numbers)
        if categories is not None:
            encoded.append(self.slots[categories + self.first_slots].flatten(1))
        return self.encoding.finish(torch.cat([part.float() for part in encoded], 1))

    def read(self, frame: pd.DataFrame) -> dict[str, Tensor]:
        found, mark = self.encoding.cells(frame, WHERE)
        parts = {
            "numbers": [column.values(found[column.name], mark, WHERE) for column in self.numeric],
            "categories": [_codes(column, found[column.name]) for column in self.categorical],
        }
        return {name: torch.from_numpy(np.stack(columns, 1)) for name, columns in parts.items() if columns}

    def made_up(self, count: int, random: np.random.Generator) -> pd.DataFrame:
        cells: dict[str, Any] = {}
        for column in self.numeric:
            values = random.normal(column.codes[0].centre, column.codes[0].scale, count)
            cells[column.name] = pd.to_datetime(values * 86400 // 1, unit="s") if column.kind == "date" else values
        for column in self.categorical:
            cells[column.name] = random.choice([*column.categories, "unlisted", "another"], count)
        return pd.DataFrame(cells).mask(random.random((count, len(cells))) < 0.1)

    def describe(self) -> dict[str, Any]:
        parts = {
            "numbers": [{"name": one.name, "type": one.kind} for one in self.numeric],
            "categories": [
                {"name": one.name, "values": list(one.categories), "buckets": len(one.buckets)}
                for one in self.categorical
            ],
        }
        return {name: columns for name, columns in parts.items() if columns}

    def _encoded(self, numbers: Tensor) -> list[Tensor]:
        """As `Column.encode`: a score and a position for each code, and then the slots that mark blanks."""
        has_dates = any(column.kind == "date" for column in self.numeric)
        values = (torch.cat([numbers, *_date_parts(numbers)], 1) if has_dates else numbers).index_select(1, self.source)
        values = torch.where(values.isnan(), self.centre, values)
        scores = CLIP * ((values - self.centre) / self.scale / CLIP).tanh()
        positions = ((values[..., None] - self.starts) / self.widths).clamp(0, 1).mul(self.heights).sum(2)
        blanks = torch.where(numbers.isnan(), self.flags, self.encoding.width)
        return [torch.stack([scores, positions], 2).flatten(1), blanks]

    def _of_numbers(self) -> dict[str, Tensor]:
        places, codes = zip(
            *((place, code) for place, one in enumerate(self.numeric) for code in one.codes), strict=True
        )
        edges = [torch.tensor(code.edges or [0], dtype=torch.float64) for code in codes]
        # Each code gets one more bin, of no height, so that even one without bins has some.
        starts = pad_sequence(edges, batch_first=True)
        widths = pad_sequence([one.diff(append=one[-1:]) for one in edges], batch_first=True)
        parts = torch.tensor([_PARTS.index(code.part) for code in codes])
        return {
            "source": parts * len(self.numeric) + torch.tensor(places),
            "centre": torch.tensor([code.centre for code in codes], dtype=torch.float64),
            "scale": torch.tensor([code.scale for code in codes], dtype=torch.float64),
            "starts": starts,
            "widths": widths.where(widths > 0, 1),
            "heights": (widths > 0).double(),
            "flags": torch.tensor([self.encoding.width if one.flag is None else one.flag for one in self.numeric]),
        }

    def _of_categories(self) -> dict[str, Tensor]:
        """The two slots of each code of each column, from -1 upwards."""
        tables = []
        for column in self.categorical:
            own, shared = column.slots_of(list(column.categories))
            listed = list(zip(own, shared, strict=True))
            tables.append(torch.tensor([listed[-1], *listed[:-1], *((-1, slot) for slot in column.buckets)]))
        sizes, slots = torch.tensor([len(table) for table in tables]), torch.cat(tables)
        return {"slots": slots.where(slots >= 0, self.encoding.width), "first_slots": sizes.cumsum(0) - sizes + 1}


class Tokens(Intake):
    def __init__(self, preprocessing: TextPreprocessing) -> None:
        super().__init__()
        self.preprocessing = preprocessing
        self.rows = EncodedRows(preprocessing.table) if preprocessing.table.width else None

    def forward(self, input_ids: Tensor, attention_mask: Tensor, **cells: Tensor) -> Inputs:
        columns = {"columns": self.rows(**cells)} if self.rows else {}
        return {"input_ids": input_ids, "attention_mask": attention_mask, **columns}

    def read(self, frame: pd.DataFrame) -> dict[str, Tensor]:
        tokens = self.preprocessing.masked(self.preprocessing.tokens(frame, WHERE))
        return tokens | (self.rows.read(frame) if self.rows else {})

    def made_up(self, count: int, random: np.random.Generator) -> pd.DataFrame:
        frame = self.rows.made_up(count, random) if self.rows else pd.DataFrame(index=range(count))
        for name in self.preprocessing.texts:
            frame[name] = [" ".join(random.choice(_WORDS, random.integers(3, 12))) for _ in range(count)]
        return frame

    def describe(self) -> dict[str, Any]:
        return {"texts": self.preprocessing.texts, **(self.rows.describe() if self.rows else {})}


def _codes(column: Column, cells: pd.Series) -> np.ndarray:
    places, names = categories_of(cells)
    listed = {name: code for code, name in enumerate(column.categories)}
    codes = [listed.get(name, len(listed) + column.bucket_of(name)) for name in names]
    return np.array([*codes, -1], np.int64)[places]


def _date_parts(days: Tensor) -> list[Tensor]:
    """The weekday, hour and month of days since 1970, by arithmetic on a calendar whose years start in March."""

    def whole(count: Tensor, size: int) -> Tensor:
        return ((count + 0.5) / size).floor()  # the half keeps rounding away from whole numbers

    def rest(count: Tensor, size: int) -> Tensor:
        return count - size * whole(count, size)

    day = days.floor()
    of_era = rest(day + 719468, 146097)  # the calendar repeats every 400 years
    year = whole(of_era - whole(of_era, 1460) + whole(of_era, 36524) - whole(of_era, 146096), 365)
    of_year = of_era - (365 * year + whole(year, 4) - whole(year, 100))
    return [rest(day + 3, 7), (days - day) * 24, rest(whole(5 * of_year + 2, 153) + 2, 12)]
