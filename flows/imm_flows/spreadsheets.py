"""Tables that both programs and spreadsheets will open."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

from imm_flows.display import console

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
# Text that starts like a formula but is harmless: signs alone, a signed number, or a sign and one word. None of these
# can call a function or name a cell.
_INERT = re.compile(r"[+-]+|[+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?%?|[+@-][^\W\d]+")


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    """Write text as it is, except that what a spreadsheet would run as a formula gets an apostrophe before it."""
    text = frame.select_dtypes(exclude=["number", "bool"]).columns
    defused = frame.assign(**{name: frame[name].map(_defused) for name in text})
    defused.to_csv(path, index=False)
    if changed := [name for name in text if frame[name].map(_is_formula).any()]:
        console.print(f"Text in {', '.join(changed)} that a spreadsheet would run is written with ' before it.")


def _is_formula(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(_FORMULA_STARTS) and not _INERT.fullmatch(value)


def _defused(value: Any) -> Any:
    return f"'{value}" if _is_formula(value) else value
