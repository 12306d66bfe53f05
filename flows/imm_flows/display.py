"""What the console shows during work. Progress bars go to standard error, and only to a terminal."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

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


def silence_prefect() -> ExitStack:
    """Keep Prefect's logs off the console, until the result is closed. They still reach its server."""
    loggers = [logging.getLogger(name) for name in ("", "prefect", "prefect.flow_runs", "prefect.task_runs")]
    undo = ExitStack()
    for handler in {one for logger in loggers for one in logger.handlers if one.name in ("console", "debug")}:
        undo.callback(handler.setLevel, handler.level)
        handler.setLevel(logging.CRITICAL + 1)
    return undo
