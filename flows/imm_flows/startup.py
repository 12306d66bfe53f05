"""Starting and ending our own processes quickly."""

import atexit
import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def collect_rarely() -> None:
    """Importing torch, MLflow and Prefect makes a million objects, and sweeping them is near half of the time."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


@contextmanager
def quick_exit() -> Iterator[None]:
    """If the block exits with a status, end the process once the exit hooks that were added inside it have run.

    Taking the libraries apart would be slow, and Triton would report each of its objects as leaked.
    """
    status: int | None = None

    @atexit.register
    def leave() -> None:
        if status is not None:
            logging.shutdown()
            for stream in filter(None, (sys.stdout, sys.stderr)):
                with suppress(BrokenPipeError):
                    stream.flush()
            os._exit(status)

    try:
        yield
    except SystemExit as ending:
        status = ending.code if isinstance(ending.code, int) else None
        raise
