"""Reads a table from any of its file formats, and takes its labels out."""

import bz2
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import PurePath
from typing import Any

import pandas as pd

from imm.data.folders import MAX_UNPACKED_BYTES, File, open_file
from imm.data.names import class_name, column_places, folded
from imm.data.options import ReadOptions
from imm.data.tables.delimited import MAX_TITLE_ROWS, find_header, read_delimited
from imm.data.tables.values import MISSING_MARKS
from imm.errors import ImmError

_LINES_AT_ONCE = 50_000
_UNPACKERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def is_table(file: File) -> bool:
    return _suffixes(file)[0] in READERS


def read_frame(file: File, expected: Sequence[str]) -> pd.DataFrame:
    """The cells below the header, which is found by the expected names, indexed by row in the file."""
    suffix, packing = _suffixes(file)
    try:
        with open_file(file) as raw:
            data = _UNPACKERS[packing](raw).read(MAX_UNPACKED_BYTES + 1) if packing else raw.read()
        if packing and len(data) > MAX_UNPACKED_BYTES:
            raise ImmError(f"{file} unpacks to more than the limit of {MAX_UNPACKED_BYTES / 2**30:g} GiB.")
        frame = READERS[suffix](data, expected, file)
    except ImmError:
        raise
    except (OSError, ValueError, TypeError, EOFError, zlib.error, lzma.LZMAError) as error:
        # A reader's own message can quote a cell.
        raise ImmError(f"{file} cannot be read as a table: it is damaged, or is not {suffix}{packing}.") from error
    frame = frame.dropna(how="all")
    if frame.empty:
        raise ImmError(f"{file} has no rows of data.")
    names = [str(name).strip() or f"unnamed {place + 1}" for place, name in enumerate(frame.columns)]
    used = [bool(str(name).strip()) for name in frame.columns] | frame.notna().any().to_numpy()
    return frame.set_axis(names, axis=1).loc[:, used]


def split_labels(frame: pd.DataFrame, reading: ReadOptions, where: object) -> tuple[pd.DataFrame, list[str]]:
    """A table's other columns, and each row's class."""
    (place,) = column_places(frame.columns, [reading.label], where)
    features = frame.iloc[:, [other for other in range(frame.shape[1]) if other != place]]
    labels = frame.iloc[:, place]
    # Exports that were joined end to end repeat their header.
    headers = [row for row in labels.index[labels == labels.name] if (frame.loc[row] == frame.columns).all()]
    return features.drop(headers), class_names(labels.drop(headers), reading.classes, where)


def class_names(labels: pd.Series, declared: Sequence[str], where: object) -> list[str]:
    places, distinct = pd.factorize(labels.astype("string").fillna(""))
    names, known = [class_name(label) for label in distinct], set(map(folded, declared))
    for place, name in enumerate(names):
        if not name or ((name == "NA" or name.lower() in MISSING_MARKS) and folded(name) not in known):
            fault = "is missing. If a mark such as NULL really is a class, list it under `classes`."
        elif "\n" in name:
            fault = "runs over several lines. Is a quote unclosed?"
        elif "\0" in name:
            fault = "holds a NUL character. Is the file damaged?"
        else:
            continue
        raise ImmError(f"{where}, row {labels.index[places == place][0]}: the label {fault}")
    return [names[place] for place in places.tolist()]


def _suffixes(file: File) -> tuple[str, str]:
    """The format's suffix, and the compression's or nothing."""
    path = PurePath(str(file).lower())
    return (path.with_suffix("").suffix, path.suffix) if path.suffix in _UNPACKERS else (path.suffix, "")


def _read_parquet(data: bytes, expected: Sequence[str], where: object) -> pd.DataFrame:
    frame = pd.read_parquet(io.BytesIO(data))
    frame = frame.reset_index(drop=not any(frame.index.names))
    return frame.set_axis(range(1, len(frame) + 1))


def _read_json_lines(data: bytes, expected: Sequence[str], where: object) -> pd.DataFrame:
    lines = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig")
    numbered, parts = ((number, line) for number, line in enumerate(lines, 1) if line.strip()), []
    while run := list(islice(numbered, _LINES_AT_ONCE)):
        parts.append(pd.DataFrame([_record(line, number, where) for number, line in run], [row for row, _ in run]))
    return pd.concat(parts) if parts else pd.DataFrame()


def _record(line: str, number: int, where: object) -> dict[str, Any]:
    with suppress(json.JSONDecodeError):
        if isinstance(record := json.loads(line), dict):
            return record
    raise ImmError(f"{where}, line {number}: expected one JSON object on each line.")


def _read_workbook(data: bytes, expected: Sequence[str], where: object) -> pd.DataFrame:
    """The one sheet that has the header. `attrs["unread"]` names the others that are not empty, which may be data."""
    from python_calamine import CalamineError

    try:
        options: dict[str, Any] = {"header": None, "dtype": object, "keep_default_na": False, "na_values": [""]}
        sheets = pd.read_excel(io.BytesIO(data), sheet_name=None, engine="calamine", **options)
    except CalamineError as error:
        raise ImmError(f"{where} is damaged, has a password, or is not a workbook.") from error
    tops = {
        name: sheet.head(MAX_TITLE_ROWS + 1).fillna("").astype(str).to_numpy().tolist()
        for name, sheet in sheets.items()
    }
    chosen, header = find_header(tops, expected, where)
    names = tops.pop(chosen)[header]
    wanted = set(map(folded, names)) - {""}
    for name, top in tops.items():
        if any(wanted <= set(map(folded, row)) for row in top):
            raise ImmError(f"{where} has the table on two sheets, {chosen!r} and {name!r}. Put the rows on one.")
    frame: pd.DataFrame = sheets[chosen].iloc[header + 1 :].infer_objects().set_axis(names, axis=1)
    frame.index += 1
    frame.attrs["unread"] = [f"{where} (sheet {name})" for name in tops if not sheets[name].empty]
    return frame


READERS: dict[str, Callable[[bytes, Sequence[str], object], pd.DataFrame]] = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), read_delimited),
    **dict.fromkeys((".parquet", ".pq"), _read_parquet),
    **dict.fromkeys((".jsonl", ".ndjson"), _read_json_lines),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), _read_workbook),
}
