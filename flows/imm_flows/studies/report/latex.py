"""A table as LaTeX."""

import pandas as pd
from pandas.io.formats.style import Styler

# pandas escapes LaTeX's special characters. These others would be misprinted, or misread at the start of a row.
_SYMBOLS = str.maketrans(
    {"±": r"$\pm$", "→": r"$\rightarrow$", "<": "$<$", ">": "$>$", "|": "$|$", "[": "{[}", "*": "{*}", "\n": " "}
)


def latex_table(table: pd.DataFrame, caption: str) -> str:
    """A booktabs table in which every cell and the caption are plain text."""
    caption = _as_text(pd.DataFrame([[caption]])).hide(axis="columns").to_string().strip()
    styler = _as_text(table).format_index(escape="latex", axis="columns")
    return styler.to_latex(caption=caption, hrules=True, position_float="centering")


def _as_text(table: pd.DataFrame) -> Styler:
    return table.style.hide().format(lambda cell: str(cell).translate(_SYMBOLS), escape="latex")
