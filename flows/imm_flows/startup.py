"""Starting and ending our own processes quickly."""

import atexit
import gc


def collect_rarely() -> None:
    """Importing torch, MLflow and Prefect makes a million objects, and sweeping them is near half of the time."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
