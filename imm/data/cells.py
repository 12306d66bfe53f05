"""Reads CSV, TSV and Parquet files, and turns their cells into labels and numbers."""

import csv
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from imm.data.names import class_name, folded
from imm.errors import ImmError

PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *PARQUET_SUFFIXES)
_SEPARATORS = ",;\t|"
_MAX_TITLE_ROWS = 50
_DECIMAL_COMMA = r"[-+]?\d*,\d+(?:[eE][-+]?\d+)?"
_GROUPED_THOUSANDS = r"[-+]?[1-9]\d{0,2},\d{3}"


def read_labelled(path: Path, label: str, ignore: Sequence[str]) -> tuple[pd.DataFrame, list[str]]:
    """A table's features, which are all columns but the label and the ignored ones, and its class names."""
    frame = read_frame(path, [label])
    (labels,) = (frame.iloc[:, place] for place in column_places(frame.columns, [label], path))
    if (missing := labels.isna() | labels.astype(str).str.strip().eq("")).any():
        raise ImmError(f"{path}, row {missing.idxmax()}: the label is missing.")
    if (broken := labels.astype(str).str.strip().str.contains("\n")).any():
        raise ImmError(f"{path}, row {broken.idxmax()}: the label runs over several lines. Is a quote unclosed?")
    left_out = set(map(folded, [label, *ignore]))
    features = frame.loc[:, [folded(column) not in left_out for column in frame.columns]]
    if features.columns.empty:
        raise ImmError(f"{path} has no feature columns.")
    if unnamed := [name for name in features.columns if name.lower().startswith("unnamed")]:
        row = features[unnamed[0]].notna().idxmax()
        raise ImmError(
            f"{path}, row {row}: a value has no column name above it. "
            f"Correct the row, name the column, or list {unnamed[0]!r} under `ignore`."
        )
    names = {value: class_name(value) for value in labels.unique()}
    return features, [names[value] for value in labels.tolist()]


def read_frame(path: Path, expected: Sequence[str]) -> pd.DataFrame:
    """The cells below the header, which is found by the expected names, indexed by row in the file."""
    try:
        frame = _read_parquet(path) if path.suffix.lower() in PARQUET_SUFFIXES else _read_text(path, expected)
    except ImmError:
        raise
    except UnicodeDecodeError as error:
        raise ImmError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from error
    except (OSError, ValueError) as error:
        raise ImmError(f"{path} cannot be read as a table: {str(error).strip()}") from error
    names = [str(name).strip() or f"unnamed {place + 1}" for place, name in enumerate(frame.columns)]
    used = [bool(str(name).strip()) for name in frame.columns] | frame.notna().any().to_numpy()
    if frame.empty:
        raise ImmError(f"{path} has no rows of data.")
    return frame.set_axis(names, axis=1).loc[:, used]


def column_places(columns: Sequence[Any] | pd.Index, wanted: Sequence[str], where: object) -> list[int]:
    """Find each wanted column, in any order and letter case."""
    places: dict[str, list[int]] = {}
    for place, column in enumerate(columns):
        places.setdefault(folded(column), []).append(place)
    for name in wanted:
        if folded(name) not in places:
            raise ImmError(_no_column(where, name, list(columns)))
        if len(places[folded(name)]) > 1:
            raise ImmError(f"{where} has more than one column named {name!r}.")
    return [places[folded(name)][0] for name in wanted]


def numbers(frame: pd.DataFrame, where: object) -> NDArray[np.float64]:
    """The cells as finite numbers, or an error that names the first cell that is none."""
    columns = [column for _, column in frame.items()]
    comma = any(map(_has_decimal_comma, columns))  # then it holds for the whole table, and a point is an error
    table = np.stack([_parse(column, decimal_comma=comma) for column in columns], axis=1)
    if len(bad := np.argwhere(~(np.abs(table) <= np.finfo(np.float32).max))):
        row, place = bad[0]
        cell, name = frame.iloc[row, place], frame.columns[place]
        at = f"{where}, row {frame.index[row]}, column {name!r}"
        if pd.isna(cell) is True:
            raise ImmError(f"{at}: the value is missing. Fill it in or remove the row.")
        raise ImmError(
            f"{at}: {str(cell)[:40]!r} is not a number that a model can take. Write plain, finite numbers "
            "with one kind of decimal mark and no thousands separator, or list the column under `ignore`."
        )
    return table


def _read_parquet(path: Path) -> pd.DataFrame:
    with path.open("rb") as file:
        frame = pd.read_parquet(file)
    frame = frame.reset_index(drop=not any(frame.index.names))
    return frame.set_axis(range(1, len(frame) + 1))


def _read_text(path: Path, expected: Sequence[str]) -> pd.DataFrame:
    separator, top, header = _find_header(path, expected)
    width = max(map(len, top)) + 1
    names = top[header] + [""] * (width - len(top[header]))
    read: Callable[..., Any] = partial(
        pd.read_csv,
        path.absolute(),
        sep=separator,
        names=range(width),
        skiprows=header + 1,
        skip_blank_lines=False,  # they count in row numbers
        skipinitialspace=True,
        keep_default_na=False,  # NA and None can be class names
        na_values=[""],
        low_memory=False,
    )
    # The label is read as text, so that 01 is not 1.
    frame: pd.DataFrame = read(
        dtype={place: str for place, name in enumerate(names) if folded(name) == folded(expected[0])}
    )
    if any(_has_decimal_comma(column) for _, column in frame.items()):
        frame = read(dtype=str)  # 1.200 may be twelve hundred here, so it must not pass as a number
    frame.index += header + 2
    return frame.dropna(how="all").set_axis(names, axis=1)


def _find_header(path: Path, expected: Sequence[str]) -> tuple[str, list[list[str]], int]:
    """The separator, the first rows, and which of them is the header: the one that has the expected names.

    Sniffers go by the rows' widths instead, which decimal commas mislead, and can take data for a title.
    """
    with path.open(encoding="utf-8-sig") as file:
        lines = list(islice(file, _MAX_TITLE_ROWS + 2))
    tops = {}
    for separator in _SEPARATORS:
        with suppress(csv.Error):  # under the wrong separator, a long row is one overlong cell
            tops[separator] = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    rows = {
        (separator, index): list(filter(None, map(str.strip, row)))
        for separator, top in tops.items()
        for index, row in enumerate(top[: _MAX_TITLE_ROWS + 1])
    }
    wanted = set(map(folded, expected))
    found = {at: count for at, row in rows.items() if (count := len(wanted.intersection(map(folded, row))))}
    if not found:
        raise ImmError(_no_column(path, expected[0], max(rows.values(), key=len, default=[])))
    # A title can be an expected name too, but then it is alone in its row.
    separator, header = max(found, key=lambda at: (found[at], len(rows[at]) > 1))
    for index in range(header):
        row = rows[separator, index]
        if len(row) >= len(rows[separator, header]) and sum(not re.search(r"[^\d\W]", cell) for cell in row) * 2 > len(
            row
        ):
            raise ImmError(f"{path}, row {index + 1}: there is data above the header, which is row {header + 1}.")
    return separator, tops[separator], header


def _parse(column: pd.Series, *, decimal_comma: bool = False) -> NDArray[np.float64]:
    """A column as numbers, with NaN for each cell that is none."""
    if not pd.api.types.is_numeric_dtype(column):
        column = column.astype("string").str.strip().str.lower().replace({"true": "1", "false": "0"})
        if decimal_comma:
            column = column.str.replace(".", "?").str.replace(",", ".")
        column = pd.to_numeric(column, errors="coerce")
    return column.to_numpy(np.float64, na_value=np.nan)


def _has_decimal_comma(column: pd.Series) -> bool:
    """Whether a cell such as 0,5 shows it. 1,234 shows nothing."""
    if pd.api.types.is_numeric_dtype(column):
        return False
    text = column.astype("string").str.strip().str
    return bool((text.fullmatch(_DECIMAL_COMMA) & ~text.fullmatch(_GROUPED_THOUSANDS)).any())


def _no_column(where: object, name: str, found: Sequence[Any]) -> str:
    listed = ", ".join(str(column)[:40] for column in found[:12]) + (", ..." if len(found) > 12 else "")
    return f"{where} has no column {name!r}. It has: {listed or 'nothing'}."
