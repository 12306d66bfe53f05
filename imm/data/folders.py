"""The files in a folder or a zip that a person would see."""

import io
import os
import re
import zipfile
import zlib
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, NoReturn

from imm.errors import ImmError

_SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}
_NOTES = re.compile(
    r"~\$.*|.*\.(md|rst|lock)|(readme|licen[cs]e|copying|notice|changelog|notes?)(\.(txt|pdf|html|docx|rtf))?|_success",
    re.IGNORECASE,
)
MAX_UNPACKED_BYTES = 2**31


@dataclass(frozen=True)
class Zipped:
    """A file inside a zip, which is read where it is."""

    archive: Path
    member: str

    def __str__(self) -> str:
        return f"{self.archive}/{self.member}"


File = str | Path | Zipped
Tree = dict[tuple[str, ...], File]
"""Files by the parts of their paths below some folder."""


def tree_of(path: Path) -> Tree:
    """The visible files of a folder or a zip."""
    if path.is_dir():
        return {tuple(file[len(str(path)) + 1 :].split(os.sep)): file for file in sorted(visible_files(path))}  # noqa: PTH206
    tree: Tree = {}
    for info in _archive(path).infolist():
        parts = tuple(part for part in re.split(r"[/\\]", _member_name(info)) if part not in ("", ".", ".."))
        if not info.is_dir() and all(map(is_visible, parts)):
            if parts in tree:
                raise ImmError(f"{path} holds two files named {info.filename}.")
            tree[parts] = Zipped(path, info.filename)
    return dict(sorted(tree.items()))


def open_file(file: File) -> IO[bytes]:
    if not isinstance(file, Zipped):
        try:
            return open(file, "rb")  # noqa: PTH123 (a Path costs more than a small file's hash)
        except OSError as error:
            refuse(error)
    archive = _archive(file.archive)
    if archive.getinfo(file.member).file_size > MAX_UNPACKED_BYTES:
        raise ImmError(f"{file} unpacks to more than the limit of {MAX_UNPACKED_BYTES / 2**30:g} GiB.")
    try:
        return io.BytesIO(archive.read(file.member))
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ImmError(f"{file} is damaged, has a password, or is packed in a way that cannot be read.") from error


def is_note(name: str) -> bool:
    """Whether a file is a README, a lock file or the like, which holds no examples."""
    return bool(_NOTES.fullmatch(name))


def _archive(path: Path) -> zipfile.ZipFile:
    try:
        status = path.stat()
        return _open_archive(path, os.getpid(), status.st_ino, status.st_ctime_ns)
    except zipfile.BadZipFile as error:
        raise ImmError(f"{path} is damaged or is not a zip.") from error
    except OSError as error:
        refuse(error)


@lru_cache(maxsize=2)
def _open_archive(path: Path, *identity: int) -> zipfile.ZipFile:
    """Forked processes would share one position in the file, so each opens its own."""
    return zipfile.ZipFile(path)


def _member_name(info: zipfile.ZipInfo) -> str:
    """macOS writes names in UTF-8 without saying so, and `zipfile` then takes them for code page 437."""
    if info.flag_bits & 0x800:
        return info.filename
    name = info.filename.encode("cp437", "replace").decode(errors="replace")
    return info.filename if "\ufffd" in name or "?" in name else name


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
