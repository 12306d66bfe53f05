"""Running the `imm` command in a workspace that is thrown away afterwards."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch


def python(*arguments: str) -> str:
    return subprocess.run([sys.executable, "-P", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def imm_command(*arguments: str) -> str:
    return python("-m", "imm_flows", *arguments)


@contextmanager
def new_workspace() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, IMM_HOME=folder):
        for name in ("MLFLOW_TRACKING_URI", "PREFECT_API_URL"):
            os.environ.pop(name, None)
        yield Path(folder)


def stored_megabytes(home: Path) -> float:
    """A file with several links counts once."""
    return sum({one.st_ino: one.st_size for one in map(Path.stat, home.rglob("*"))}.values()) / 1e6
