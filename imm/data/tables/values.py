"""Cells as numbers, dates and categories, however they are written. No message holds a cell's value."""

import re
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from imm.data.names import class_name, folded
from imm.errors import ImmError

Values = NDArray[np.float64]

_NULLS = ("", "n/a", "#n/a", "#na", "<na>", "nan", "-nan", "nat", "null", "(null)", "\\n")
MISSING_MARKS = (*_NULLS, "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!")
_BLANKS = (*MISSING_MARKS, "na", "none")
_NO_VALUE = ("?", "-", "--", "–", "—", ".", "missing", "unknown", "n.a.", "0000-00-00")
_DECORATION = "[$€£¥₹%'’ \u00a0\u202f\u2009]|^(?:usd|eur|gbp|chf)|(?:usd|eur|gbp|chf)$"
_GROUPED = r"[-+]?[1-9]\d{0,2}(?:X\d{2,3})*X\d{3}"
_EITHER_MARK = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
_ZEROS = re.compile(r"^0+([0-9]+)$")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:[ T]\d\d:\d\d(?::\d\d)?)?", re.ASCII)
_MS_IN_DAY = 86_400_000
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_TIME = r"(?:,?[ t]+\d{1,2}:\d\d.*)?"
_YEAR_FIRST = r"\d{4}[-/.]\d{1,2}[-/.]\d{1,2}" + _TIME
_YEAR_LAST = r"(?:\d{1,2}[-/.]\d{1,2}[-/.]\d{4}|\d{1,2}/\d{1,2}/\d\d|\d\d[-.]\d\d[-.]\d\d)" + _TIME
_NAMED = rf"(?:[a-z]+,? )?(?:\d{{1,2}}\.?[- ]{_MONTH}|{_MONTH} \d{{1,2}}(?:st|nd|rd|th)?),?[- ](?:\d\d){{1,2}}{_TIME}"
_DATE = f"(?:{_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED})"


class Parsed(NamedTuple):
    values: Values
    """NaN where a cell is blank or bad."""
    bad: NDArray[np.bool_]


def text_of(column: pd.Series) -> pd.Series:
    """The cells as stripped text, with NA for blanks and for marks such as NULL."""
    text = _as_text(column).str.strip()
    return text.mask(text.str.lower().isin(_BLANKS))


def categories_of(column: pd.Series) -> tuple[NDArray[np.intp], list[str]]:
    """Each cell's place, or -1, among the categories. Letter case is no difference, nor is 01 from 1.0."""
    places, distinct = _distinct(column)
    names: dict[str, int] = {}
    merged = [
        -1 if one.lower() in _BLANKS else names.setdefault(_ZEROS.sub(r"\1", folded(class_name(one))), len(names))
        for one in distinct
    ]
    return np.array([*merged, -1])[places], list(names)


def decimal_mark(frame: pd.DataFrame) -> str:
    """The mark that a table's numbers show, such as the comma in 0,5, or else nothing. 1,234 shows nothing."""
    samples = [_present(column.dropna().head(5000)).dropna() for _, column in frame.items() if not _is_typed(column)]
    marks = {_shown_mark(_bare(sample)) for sample in samples if looks_like(sample)[0] > 0.5}
    return "," if "," in marks else "." if "." in marks else str(frame.attrs.get("decimal", ""))


def needs_mark(column: pd.Series) -> bool:
    """Whether a column of numbers has any that are written as text."""
    return not pd.api.types.is_numeric_dtype(column) and not column.array.isna().all()


def parse_numbers(column: pd.Series, mark: str) -> Parsed:
    """`mark` settles cells such as 1,234, unless the column itself shows its decimal mark."""
    if not needs_mark(column):
        # Asking for NaN makes pandas look for blanks, which for one row takes longer than all the rest.
        is_plain = isinstance(column.dtype, np.dtype) and column.dtype.kind in "fiub"
        values = np.array(column.array, np.float64) if is_plain else column.to_numpy(np.float64, na_value=np.nan)
        return Parsed(values, np.zeros(len(column), bool))
    places, distinct = pd.factorize(_present(column))
    text = _bare(pd.Series(distinct, dtype="string")).replace({"true": "1", "false": "0"})
    if mark := _shown_mark(text) or mark:
        thousands = "." if mark == "," else ","
        grouped = text.str.fullmatch(_GROUPED.replace("X", f"[{thousands}]") + rf"(?:[{mark}]\d*)?")
        text = text.str.replace(thousands, "?").mask(grouped, text.str.replace(thousands, "")).str.replace(",", ".")
    values = pd.to_numeric(text.astype(object), errors="coerce").to_numpy(np.float64, na_value=np.nan)
    return _spread(values, places)


def day_comes_first(column: pd.Series) -> bool | None:
    """Whether dates such as 01/02/2024 start with the day, if any cell shows it."""
    if _is_typed(column):
        return None
    text = _present(column).dropna().drop_duplicates()
    fields = text[text.str.fullmatch(_YEAR_LAST)].str.extract(r"(\d+)(\D)(\d+)")
    if (fields[0].astype(int) > 12).any():
        return True
    if (fields[2].astype(int) > 12).any():
        return False
    return True if (fields[1] == ".").any() else None


def parse_dates(column: pd.Series, day_first: bool | None, where: object) -> Parsed:
    """Days since 1970, in UTC where a cell names its time zone."""
    if pd.api.types.is_datetime64_any_dtype(column):
        return Parsed(_days(pd.to_datetime(column, utc=True)), np.zeros(len(column), bool))
    places, written = _distinct(column)
    if all(map(_ISO_DATE.fullmatch, written)):
        with suppress(ValueError):  # an impossible date, which is named below
            return _spread(np.array(written, "datetime64[ms]").astype(np.float64) / _MS_IN_DAY, places)
    places, distinct = pd.factorize(_present(column))
    text = pd.Series(distinct, dtype="string")
    day_first = day_first if (shown := day_comes_first(text)) is None else shown
    year_last = text.str.fullmatch(_YEAR_LAST)
    if day_first is None and year_last.any():
        raise ImmError(
            f"{where}, column {column.name!r}: no date shows whether the day or the month comes first. "
            "Write the dates as year-month-day, or list the column under `ignore`."
        )
    # Rewritten with the year first, a date cannot have its day and month swapped to make it valid.
    text = text.mask(year_last, text.str.replace(r"^(\d+\D\d+\D)([0-4]\d)\b", r"\g<1>20\2", regex=True))
    text = text.mask(year_last, text.str.replace(r"^(\d+\D\d+\D)([5-9]\d)\b", r"\g<1>19\2", regex=True))
    order = r"\3-\2-\1" if day_first else r"\3-\1-\2"
    text = text.mask(year_last, text.str.replace(r"^(\d+)\D(\d+)\D(\d+)", order, regex=True))
    text = text.where(text.str.fullmatch(_DATE)).str.upper()
    days = _days(pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True))
    left = np.isnan(days)
    days[left] = _days(pd.to_datetime(text[left], format="mixed", errors="coerce", utc=True))
    return _spread(days, places)


def checked(parsed: Parsed, column: pd.Series, kind: str, where: object) -> Values:
    if parsed.bad.any():
        advice = " Write numbers with one kind of decimal mark and no thousands separator." * (kind == "number")
        raise ImmError(
            f"{where}, row {column.index[parsed.bad].min()}, column {column.name!r}: the value is not a {kind}."
            f"{advice} Correct it, or leave it blank. Before a column is first learnt, `columns` can say what it holds."
        )
    return parsed.values


def looks_like(column: pd.Series) -> tuple[float, float]:
    """The shares of the filled cells that are written like numbers, and like dates."""
    if not len(text := _present(column).dropna()):
        return 0, 0
    numbers = _bare(text).str.fullmatch(r"[-+]?(?:[\d.,]*\d[.,]?(?:e[-+]?\d+)?|inf|infinity)|true|false")
    dates = text.str.fullmatch(_DATE)
    return float((numbers & ~dates).mean()), float(dates.mean())


def _as_text(column: pd.Series) -> pd.Series:
    try:
        return column.astype("string")
    except UnicodeDecodeError as error:
        raise ImmError(f"Column {column.name!r} holds bytes that are not text. Leave it out of the table.") from error


def _distinct(column: pd.Series) -> tuple[NDArray[np.intp], list[str]]:
    """Each cell's place, or -1, among the stripped texts. For a few rows, Python is far quicker than pandas."""
    places, distinct = (column if isinstance(column.dtype, pd.StringDtype) else _as_text(column)).array.factorize()
    return places, [one.strip() for one in distinct.tolist()]


def _is_typed(column: pd.Series) -> bool:
    return pd.api.types.is_numeric_dtype(column) or pd.api.types.is_datetime64_any_dtype(column)


def _present(column: pd.Series) -> pd.Series:
    text = text_of(column).str.lower()
    return text.mask(text.isin(_NO_VALUE))


def _bare(text: pd.Series) -> pd.Series:
    """Without currency signs and spacing, and with a plain minus for (12), 12- and −12."""
    if (full_width := text.str.contains("[０-９]", na=False)).any():
        text = text.mask(full_width, text.str.normalize("NFKC"))
    text = text.str.replace(_DECORATION, "", regex=True).str.replace("[−–]", "-", regex=True)
    return text.str.replace(r"^\(([\d.,]+)\)$", r"-\1", regex=True).str.replace(r"^([\d.,]+)-$", r"-\1", regex=True)


def _shown_mark(text: pd.Series) -> str:
    text = text[~text.str.fullmatch(_EITHER_MARK)]
    counts = {
        mark: text.str.fullmatch(
            rf"[-+]?\d*[{mark}]\d+(?:e[-+]?\d+)?|{_GROUPED.replace('X', f'[{other}]')}(?:[{mark}]\d+)?"
        ).sum()
        for mark, other in (".,", ",.")
    }
    return max(counts, key=counts.__getitem__) if any(counts.values()) else ""


def _days(dates: pd.Series) -> Values:
    return np.array(
        (dates.dt.tz_localize(None).to_numpy("datetime64[ms]") - np.datetime64(0, "ms")) / np.timedelta64(1, "D")
    )


def _spread(values: Values, places: NDArray[np.intp]) -> Parsed:
    """From the distinct cells' values to every cell's. A blank has the place -1."""
    return Parsed(np.append(values, np.nan)[places], np.append(np.isnan(values), False)[places])
