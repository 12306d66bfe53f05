"""What a column holds, going by its name and its cells. The order of the rows plays no part."""

import re

import numpy as np
import pandas as pd

from imm.data.names import folded
from imm.data.tables.values import looks_like, text_of

_SAMPLE = 5000
_ENOUGH_ROWS = 20
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid)$|^id[\W_])|[a-z](Id|ID)$")
_SERIAL_NAME = re.compile(r"(^|[\W_])(key|no|nr|num|number|ref|serial|phone)\.?$", re.IGNORECASE)
_ROW_NAME = re.compile(r"#|idx|index|row([ _]?(no|nr|num|number))?")
_CODE_NAME = re.compile(r"(^|[\W_])(zip|(zip|post)?code)$", re.IGNORECASE)
_PERSON_NAME = re.compile(r"((full|customer|client|contact)[ _]?)?name|.*address|street")
_TEXT_NAME = re.compile(r"(^|[\W_])(text|title|subject|message|query|description|comment|review|utterance)s?$")
_WITHOUT_SPACES = "[\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff]"


def kinds_of(frame: pd.DataFrame) -> dict[str, str]:
    """Each column as number, date, category, text, id, or undecided while there is too little to go by."""
    kinds = {str(name): _kind(str(name), column) for name, column in frame.items()}
    inputs = [name for name, kind in kinds.items() if kind not in ("id", "undecided")] or list(kinds)
    if len(inputs) == 1 and kinds[inputs[0]] in ("id", "category"):
        # With nothing beside it, a column of short phrases is worth reading as text.
        text = text_of(frame[inputs[0]]).dropna()
        if _words(text) >= 1.5 or (text.nunique() > len(text) / 2 and not text.str.contains(r"\d").any()):
            kinds[inputs[0]] = "text"
    return kinds


def is_index(name: str) -> bool:
    """Whether a column had no name, as the index that pandas and R write has none."""
    return bool(re.fullmatch(r"unnamed:? \d+", folded(name)))


def is_row_number(name: str) -> bool:
    return is_index(name) or bool(_ROW_NAME.fullmatch(folded(name)))


def _kind(name: str, column: pd.Series) -> str:
    if is_index(name):
        return "id"
    if pd.api.types.is_datetime64_any_dtype(column):
        return "date"
    numeric = pd.api.types.is_numeric_dtype(column)
    cells = (column if numeric else text_of(column)).dropna()
    if cells.empty:
        return "undecided"
    sample = cells.iloc[:: max(1, len(cells) // _SAMPLE)]
    numbers, dates = (1, 0) if numeric else looks_like(sample)
    if dates > 0.9:
        return "date"
    distinct = cells.nunique()
    unique, enough = distinct >= 0.9 * len(cells), len(cells) >= _ENOUGH_ROWS
    an_id = "id" if enough else "undecided"
    if _ID_NAME.search(name):
        return an_id if unique else "category"
    if _CODE_NAME.search(name) or (isinstance(column.dtype, pd.CategoricalDtype) and numbers == 1):
        return "id" if unique and enough else "category"
    if numbers > 0.9 and (numbers == 1 or distinct > 20):  # a few values such as 1, 2, 3 and 4+ are categories
        return an_id if unique and _counts_rows(name, cells) else "number"
    if numbers > 0.5 and distinct > 20 and sample.str.fullmatch(r"-?\d+[.,]\d+").mean() > 0.5:
        return "number"  # as categories, measurements would be lost unnoticed, so the words among them are refused
    if len(cells) < len(column) / 5:  # a few remarks are no reason to give a table a text encoder
        return "category"
    wordy = _TEXT_NAME.search(folded(name)) or (_words(sample) >= 4 and not _PERSON_NAME.fullmatch(folded(name)))
    if wordy and distinct > min(len(cells) / 2, 200):
        return "text"
    return "id" if unique and enough else "category"


def _counts_rows(name: str, cells: pd.Series) -> bool:
    """Whether these are whole numbers that repeat far less often than measurements in their range would."""
    values = pd.to_numeric(cells, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    if not np.isfinite(values).all() or (values % 1).any():
        return False
    if is_row_number(name) or (_SERIAL_NAME.search(name) and len(values) >= _ENOUGH_ROWS):
        return True
    count, span = len(values), np.ptp(values) + 1
    repeats = count - len(np.unique(values))
    return bool((span == count >= 8 and not repeats) or count**2 / (2 * span) >= 10 * (1 + repeats))


def _words(text: pd.Series) -> float:
    return float((text.str.count(r"\s+") + 1 + text.str.count(_WITHOUT_SPACES) / 2).mean()) if len(text) else 0
