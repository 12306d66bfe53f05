"""Settings that our libraries take only from the environment. They hold during our own work, and are then undone."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from urllib.request import getproxies_environment

_DEFAULTS = {
    # MLflow would retry a dead server in silence for four minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # MLflow would fetch a list of language models' prices.
    "MLFLOW_MODEL_CATALOG_URI": "",
}
_LOOPBACK = "127.0.0.1,localhost"

# Blocks in several threads can overlap, so the first to begin applies the settings and the last to end undoes them.
_counting, _open_blocks, _undo = threading.Lock(), 0, ExitStack()


@contextmanager
def own_settings() -> Iterator[None]:
    """Make MLflow quiet and quick to give up, unless the user chose otherwise, and keep loopback off any proxy."""
    global _open_blocks
    with _counting:
        if not _open_blocks:
            _apply()
        _open_blocks += 1
    try:
        yield
    finally:
        with _counting:
            _open_blocks -= 1
            if not _open_blocks:
                _undo.close()


def _apply() -> None:
    for name in _DEFAULTS.keys() - os.environ.keys():
        _set(name, _DEFAULTS[name])
    proxies = getproxies_environment()
    if proxies.keys() & {"http", "https", "all", "ws"} and proxies.get("no") != "*":
        for name in ("no_proxy", "NO_PROXY"):
            _set(name, ",".join(filter(None, [proxies.get("no"), _LOOPBACK])))
    if "MLFLOW_LOGGING_LEVEL" not in os.environ:
        # MLflow logs a traceback for errors that it also raises.
        for logger in map(logging.getLogger, ("mlflow", "alembic")):
            _undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)


def _set(name: str, value: str) -> None:
    if name in os.environ:
        _undo.callback(os.environ.update, {name: os.environ[name]})
    else:
        _undo.callback(os.environ.pop, name, None)
    os.environ[name] = value
