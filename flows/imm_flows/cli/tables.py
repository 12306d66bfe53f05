"""Tables in the terminal."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_WIDE = 10_000
_WIDEST_NOTE = 50


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print cells as plain text, never cut short: a run id is of use only whole."""
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0))
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=_WIDE)
    if console.is_terminal and columns[-1] == "note":
        table.columns[-1].max_width, table.columns[-1].overflow = _WIDEST_NOTE, "fold"
    console.print(table)


def printable(cell: object) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in str(cell))
