"""Progress bars. They go to standard error, and only to a terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

Bar = Callable[[int, int], None]
"""Takes the work done and the work planned."""

console = Console(stderr=True, markup=False, highlight=False, emoji=False)


@contextmanager
def progress_bar(label: str) -> Iterator[Bar]:
    columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn())
    with Progress(
        *columns,
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        refresh_per_second=4,
    ) as progress:
        task = progress.add_task(label, total=None)
        yield lambda done, planned: progress.update(task, completed=done, total=planned)
