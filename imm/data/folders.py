"""The files in a folder that a person would see."""

import os
from pathlib import Path
from typing import NoReturn

from imm.errors import ImmError

_SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}


def visible_files(folder: Path) -> list[str]:
    """Every file at any depth, except hidden ones."""
    files = []
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(parent)
        if here.is_symlink() and here.resolve() in {above.resolve() for above in here.parents}:
            raise ImmError(f"{parent} links to a folder that holds it.")
        folders[:] = filter(is_visible, folders)
        files += [f"{parent}{os.sep}{name}" for name in names if is_visible(name)]
    return files


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _SYSTEM_FILES


def refuse(error: OSError) -> NoReturn:
    raise ImmError(f"Cannot read {error.filename}: {error.strerror}.") from error
