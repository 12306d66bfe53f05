"""Reads CSV, TSV and Parquet files, and turns their cells into labels and numbers."""

import glob
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from imm.data.names import class_name
from imm.errors import ImmError

PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *PARQUET_SUFFIXES)
_MAX_TITLE_ROWS = 50
_DECIMAL_COMMA = r"[-+]?\d*,\d+(?:[eE][-+]?\d+)?"
_GROUPED_THOUSANDS = r"[-+]?[1-9]\d{0,2},\d{3}"


def read_labelled(path: Path, label: str, ignore: Sequence[str]) -> tuple[pd.DataFrame, list[str]]:
    """A table's features, which are all columns but the label and the ignored ones, and its class names."""
    frame = read_frame(path, [label])
    (labels,) = (frame.iloc[:, place] for place in column_places(frame.columns, [label], path))
    if (missing := labels.isna() | labels.astype(str).str.strip().eq("")).any():
        raise ImmError(f"{path}, row {missing.idxmax()}: the label is missing.")
    left_out = set(map(_key, [label, *ignore]))
    features = frame.loc[:, [_key(column) not in left_out for column in frame.columns]]
    if features.columns.empty:
        raise ImmError(f"{path} has no feature columns.")
    if unnamed := [name for name in features.columns if name.lower().startswith("unnamed")]:
        row = features[unnamed[0]].first_valid_index()
        raise ImmError(
            f"{path}, row {row}: a value has no column name above it. "
            f"Correct the row, name the column, or list {unnamed[0]!r} under `ignore`."
        )
    names = {value: class_name(value) for value in labels.unique()}
    return features, [names[value] for value in labels.tolist()]


def read_frame(path: Path, expected: Sequence[str]) -> pd.DataFrame:
    """The cells below the header, which is found by the expected names, indexed by row in the file."""
    if path.suffix.lower() in PARQUET_SUFFIXES:
        frame = _read_parquet(path)
    else:
        cells = _read_cells(path).dropna(how="all")
        top = [[_key(cell) for cell in row] for row in cells.head(_MAX_TITLE_ROWS).to_numpy(object)]
        matches = [len(set(row) & set(map(_key, expected))) for row in top]
        if not any(matches):
            found = max(top, key=lambda row: len(set(row) - {""}), default=[])
            raise ImmError(_no_column(path, expected[0], found))
        # A title can hold the name too, but then it is alone in its row.
        header = max(range(len(top)), key=lambda row: (matches[row], sum(map(bool, top[row])) > 1))
        frame = cells.iloc[header + 1 :].set_axis(cells.iloc[header].fillna("").tolist(), axis=1)
    names = [str(name).strip() or f"unnamed {place + 1}" for place, name in enumerate(frame.columns)]
    used = [bool(str(name).strip()) for name in frame.columns] | frame.notna().any().to_numpy()
    if frame.empty:
        raise ImmError(f"{path} has no rows of data.")
    return frame.set_axis(names, axis=1).loc[:, used]


def column_places(columns: Sequence[Any] | pd.Index, wanted: Sequence[str], where: object) -> list[int]:
    """Find each wanted column, in any order and letter case."""
    places: dict[str, list[int]] = {}
    for place, column in enumerate(columns):
        places.setdefault(_key(column), []).append(place)
    for name in wanted:
        if _key(name) not in places:
            raise ImmError(_no_column(where, name, list(columns)))
        if len(places[_key(name)]) > 1:
            raise ImmError(f"{where} has more than one column named {name!r}.")
    return [places[_key(name)][0] for name in wanted]


def numbers(frame: pd.DataFrame, where: object) -> NDArray[np.float64]:
    """The cells as finite numbers, or an error that names the first cell that is none."""
    columns = [column for _, column in frame.items()]
    values = [_parse(column) for column in columns]
    unread = [column for column, read in zip(columns, values, strict=True) if np.isnan(read).any()]
    if any(map(_has_decimal_comma, unread)):  # then it holds for the whole table, and a point is an error
        values = [_parse(column, decimal_comma=True) for column in columns]
    table = np.stack(values, axis=1)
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


def _read_cells(path: Path) -> pd.DataFrame:
    """Every row of a text table, as text."""
    import duckdb

    # Left to itself, DuckDB takes rows of another width for titles or comments, and skips them unseen.
    # So it is asked for the separator alone, and then made to read from the first line.
    fixed = """header=false, all_varchar=true, comment='', quote='"', escape='"', hive_partitioning=false"""
    literal = glob.escape(str(path.absolute()))
    try:
        with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
            database.execute("SET enable_progress_bar = false")
            sniff = f"SELECT Delimiter FROM sniff_csv(?, {fixed}, ignore_errors=true)"
            [(separator,)] = database.execute(sniff, [literal]).fetchall()
            read = f"FROM read_csv(?, {fixed}, delim=?, skip=0, null_padding=true, parallel=false)"
            table = database.execute(read, [literal, separator]).to_arrow_table()
    except duckdb.Error as error:
        reason = " ".join(line.strip()[:200] for line in str(error).splitlines()[:3])
        raise ImmError(f"{path} cannot be read as a UTF-8 table: {reason}") from error
    cells: pd.DataFrame = table.to_pandas(types_mapper=pd.ArrowDtype)
    cells = cells.apply(lambda column: column.str.strip().replace("", None))
    with path.open("rb") as file:  # DuckDB passes over empty lines, which people count
        lines = [number for number, line in enumerate(file, 1) if line.strip(b"\r\n")]
    return cells.set_axis(lines if len(lines) == len(cells) else range(1, len(cells) + 1))


def _read_parquet(path: Path) -> pd.DataFrame:
    try:
        with path.open("rb") as file:
            frame = pd.read_parquet(file)
    except (OSError, ValueError) as error:
        raise ImmError(f"{path} cannot be read as Parquet: {error}") from error
    frame = frame.reset_index(drop=not any(frame.index.names))
    return frame.set_axis(range(1, len(frame) + 1))


def _parse(column: pd.Series, *, decimal_comma: bool = False) -> NDArray[np.float64]:
    """A column as numbers, with NaN for each cell that is none."""
    if not pd.api.types.is_numeric_dtype(column):
        column = column.astype("string[pyarrow]")
        if decimal_comma:
            column = column.str.replace(".", "?").str.replace(",", ".")
        try:
            column = column.astype("float64[pyarrow]")
        except ValueError:  # the slow way, which goes on past a bad cell
            column = pd.to_numeric(column.str.lower().replace({"true": "1", "false": "0"}), errors="coerce")
    return column.to_numpy(np.float64, na_value=np.nan)


def _has_decimal_comma(column: pd.Series) -> bool:
    """Whether a cell such as 0,5 shows it. 1,234 shows nothing."""
    text = column.astype("string[pyarrow]").str
    return bool((text.fullmatch(_DECIMAL_COMMA) & ~text.fullmatch(_GROUPED_THOUSANDS)).any())


def _key(name: Any) -> str:
    return "" if name is pd.NA else " ".join(class_name(name).casefold().split())


def _no_column(where: object, name: str, found: Sequence[Any]) -> str:
    listed = ", ".join(str(column)[:40] for column in found[:12]) + (", ..." if len(found) > 12 else "")
    return f"{where} has no column {name!r}. It has: {listed or 'nothing'}."
