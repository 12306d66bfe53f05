"""A table of numbers with one input for each column, for a model that relies on that width."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from imm.data.kind import Preprocessing, ServedColumn
from imm.data.names import column_places
from imm.data.tables.encoding import column_notes
from imm.data.tables.numbers import MIN_ROWS, NumberCode
from imm.data.tables.values import Values, checked, decimal_mark, parse_numbers
from imm.errors import ImmError

MAX_DEVIATIONS = 1e9
_ORDINARY_DEVIATIONS = 6


@dataclass(frozen=True)
class TablePreprocessing(Preprocessing):
    """Pick the named columns and standardise each."""

    kind: ClassVar[str] = "table"
    takes: ClassVar[str] = "table rows"
    columns: tuple[str, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def fit(cls, columns: tuple[str, ...], values: Values) -> "TablePreprocessing":
        # Rounding gives a constant column a tiny deviation, so its range decides whether it is scaled.
        mean, std = values.mean(axis=0), np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), 1.0)
        for place, column in enumerate(values.T):
            # A stored mean would reveal the user's values if it were of only a few rows, or dominated by one extreme
            # cell.
            code = NumberCode.fit(column, 0, 1)
            if len(values) < MIN_ROWS or (code.rows and std[place] > 100 * code.scale):
                mean[place], std[place] = code.centre, code.scale
        return cls(columns, tuple(mean.tolist()), tuple(std.tolist()))

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.columns),)

    @property
    def roles(self) -> tuple[str, ...]:
        return ("number",) * len(self.columns)

    @property
    def signature(self) -> tuple[ServedColumn, ...]:
        return tuple(ServedColumn(name, "number") for name in self.columns)

    def notes(self, batch: pd.DataFrame, before: Preprocessing | None) -> list[str]:
        return column_notes(self, batch, before)

    def encode(self, frame: pd.DataFrame, where: object) -> Tensor:
        frame = frame.iloc[:, column_places(frame.columns, self.columns, where)]
        scaled = (numbers(frame, where) - self.mean) / self.std
        # Squares of a fill value such as 1e36 would overflow every statistic that it entered.
        _refuse(np.abs(scaled) > MAX_DEVIATIONS, frame, where, f"is over {MAX_DEVIATIONS:g} deviations from the mean")
        return torch.from_numpy(scaled).float().contiguous()


def numbers(frame: pd.DataFrame, where: object) -> Values:
    """The cells as finite numbers, or an error that names the first cell that is none."""
    mark = decimal_mark(frame)
    table = np.stack([checked(parse_numbers(cells, mark), cells, "number", where) for _, cells in frame.items()], 1)
    _refuse(np.isnan(table), frame, where, "is missing, and this model takes no blanks")
    _refuse(np.abs(table) > np.finfo(np.float32).max, frame, where, "is too large for a model to take")
    return table


def without_wild_values(scaled: Tensor) -> Tensor:
    """Draw in the few values that lie far outside all the others, so that no single cell can spoil a class."""
    cut = min(2 + len(scaled) // 1000, (len(scaled) + 1) // 2 - 1)
    low, high = (scaled.kthvalue(rank, dim=0).values for rank in (cut + 1, len(scaled) - cut))
    reach = (high - low) / 2
    return scaled.clamp((low - reach).clamp(max=-_ORDINARY_DEVIATIONS), (high + reach).clamp(min=_ORDINARY_DEVIATIONS))


def _refuse(bad: np.ndarray, frame: pd.DataFrame, where: object, fault: str) -> None:
    if bad.any():
        row, place = np.argwhere(bad)[0].tolist()
        raise ImmError(
            f"{where}, row {frame.index[row]}, column {frame.columns[place]!r}: the value {fault}. "
            "Correct it, or remove the row."
        )
