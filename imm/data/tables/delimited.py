"""Reads CSV and its relatives, below a header that is found by the names that it should have."""

import csv
import io
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import pandas as pd

from imm.data.names import folded
from imm.data.tables.values import decimal_mark
from imm.errors import ImmError

MAX_TITLE_ROWS = 50
_SEPARATORS = ",;\t|"
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # those that Excel saves


def read_delimited(data: bytes, expected: Sequence[str], where: object) -> pd.DataFrame:
    """The cells below the header, indexed by row as a spreadsheet shows it. The first expected column stays text."""
    from charset_normalizer import from_bytes

    text = from_bytes(data, cp_isolation=_ENCODINGS, threshold=1, preemptive_behaviour=False).best()
    if text is None or b"\0" in (data := str(text).lstrip("\ufeff").encode()):
        raise ImmError(f"{where} is damaged, or is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV UTF-8.")
    del text
    lines = list(islice(io.TextIOWrapper(io.BytesIO(data), "utf-8"), MAX_TITLE_ROWS + 2))
    tops = {}
    for separator in _SEPARATORS:
        with suppress(csv.Error):  # under the wrong separator, a long row is one overlong cell
            tops[separator] = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    separator, header = find_header(tops, expected, where)
    top = tops[separator]
    width = max(map(len, top)) + 1
    names = top[header] + [""] * (width - len(top[header]))
    read: Callable[..., Any] = partial(
        pd.read_csv,
        sep=separator,
        names=range(width),
        skiprows=header + 1,
        skip_blank_lines=False,  # they count in row numbers
        skipinitialspace=True,
        keep_default_na=False,  # None can be a class's name
        na_values=[""],
        low_memory=False,
    )
    label = next((place for place, name in enumerate(names) if folded(name) == folded(expected[0])), width - 1)
    try:
        frame: pd.DataFrame = read(io.BytesIO(data), dtype={label: str})  # so that 01 is not 1
    except pd.errors.ParserError as error:
        raise ImmError(f"{where} has an unclosed quote or a row that is too long: {str(error).strip()}") from error
    if decimal_mark(frame) == ",":
        frame = read(io.BytesIO(data), dtype=str)  # 1.200 may be twelve hundred here, so it must not pass as a number
    frame.index += header + 2
    _refuse_swallowed_rows(frame, len(top[header]), label, separator, where)
    if separator == ",":  # where the comma is the decimal mark, files are separated by something else
        frame.attrs["decimal"] = "."
    return frame.set_axis(names, axis=1)


def find_header[Key](tops: Mapping[Key, list[list[str]]], expected: Sequence[str], where: object) -> tuple[Key, int]:
    """Which reading of a file's first rows, and which row of it, has most of the expected names.

    Sniffers go by the rows' widths instead, which decimal commas mislead, and can take data for a title.
    """
    rows = {
        (key, index): list(filter(None, map(str.strip, row)))
        for key, top in tops.items()
        for index, row in enumerate(top[: MAX_TITLE_ROWS + 1])
    }
    wanted = set(map(folded, expected))
    found = {at: count for at, row in rows.items() if (count := len(wanted.intersection(map(folded, row))))}
    if not found:
        # Without a header the first row is data, so the message cannot list what was found.
        raise ImmError(f"{where} has no column {expected[0]!r}. It needs a header row with that name.")
    # The header is the row with the most expected names. A title may be such a name too, but is alone in its row.
    key, header = max(found, key=lambda at: (found[at], len(rows[at]) > 1))
    for index in range(header):
        row = rows[key, index]
        without_letters = sum(not re.search(r"[^\d\W]", cell) for cell in row)
        if len(row) >= len(rows[key, header]) and 2 * without_letters > len(row):
            raise ImmError(f"{where}, row {index + 1}: there is data above the header, which is row {header + 1}.")
    return key, header


def _refuse_swallowed_rows(frame: pd.DataFrame, width: int, label: int, separator: str, where: object) -> None:
    """Two stray quotes make one cell of all the rows between them, whose lines still look like rows."""
    labels = set(frame[label].dropna().unique())
    for place in range(width):
        if not pd.api.types.is_string_dtype(frame[place]):
            continue
        cells: Any = frame[place][frame[place].str.contains("[\r\n]", na=False)]
        for row, cell in cells.items():
            whole = separator * place + cell + separator * (width - 1 - place)
            lines = [line.split(separator) for line in whole.splitlines() if line]
            fits = [line for line in lines if len(line) == width]
            labelled = label < width and label != place and any(line[label].strip() in labels for line in fits)
            if labelled or (len(fits) == len(lines) and width > 1 and (width > 3 or len(lines) > 3)):
                raise ImmError(f"{where}, row {row}: a cell runs over the rows below it. Is there a stray quote?")
