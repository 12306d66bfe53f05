"""Which class each image of a folder or a zip belongs to."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from imm.data.folders import Tree, is_note, is_visible
from imm.data.images.files import labelled_images
from imm.data.images.opening import is_image
from imm.data.labelled import Files, Labelled, Source
from imm.data.names import class_name, folded
from imm.data.options import ReadOptions
from imm.errors import ImmError

_PARTS = {"train": "train", "val": "validation", "valid": "validation", "validation": "validation", "test": "test"}


def read_class_folders(path: Path, tree: Tree, reading: ReadOptions) -> Source:
    """Read class folders, or `train`, `test` and `val` folders of them. Files are hashed but not decoded."""
    notes = {parts: file for parts, file in tree.items() if is_note(parts[-1])}
    data = {parts: file for parts, file in tree.items() if parts not in notes}
    layout = _Layout(reading, zipped=not path.is_dir())
    parts: dict[str, Any] = layout.parts(path, data)
    unread = set(layout.unread)
    read = tuple(str(file) for file in data.values() if str(file) not in unread)
    return Source(str(path), **parts, files=Files(read, tuple(map(str, notes.values())), tuple(layout.unread)))


class _Layout:
    def __init__(self, reading: ReadOptions, zipped: bool) -> None:
        self.reading, self.zipped = reading, zipped
        self.known = set(map(folded, reading.classes))
        self.unread: list[str] = []

    def parts(self, path: Path, tree: Tree) -> dict[str, Labelled]:
        folders = self._folders(path, tree)
        if not any(name.lower() == "train" and _inner(files) for name, files in folders.items()):
            if len(folders) == 1 and self._is_wrapper(path, *next(iter(folders.items()))):
                return self.parts(path / next(iter(folders)), *folders.values())
            return {"train": self._classes(path, folders)}
        parts: dict[str, Labelled] = {}
        for name, files in folders.items():
            part = _PARTS.get(name.lower())
            if part is None or part in parts:
                raise ImmError(
                    f"{path / name} is beside a train folder, where only one test and one val folder belong."
                )
            parts[part] = self._classes(path / name, self._folders(path / name, files))
        return parts

    def _folders(self, path: Path, tree: Tree) -> dict[str, Tree]:
        """The subfolders' files. An image beside them would be left out unseen, so it is refused."""
        folders: dict[str, Tree] = defaultdict(dict)
        for (name, *below), file in tree.items():
            if below:
                folders[name][tuple(below)] = file
            elif is_image(name):
                raise ImmError(f"{file} is in no class folder. Put each image in a folder named for its class.")
            else:
                self.unread.append(str(file))
        if not folders:
            raise ImmError(f"{path} holds no class folders with images.")
        return folders

    def _is_wrapper(self, path: Path, name: str, files: Tree) -> bool:
        """Whether a lone folder holds the class folders, as unpacking a zip leaves them, and is no class itself."""
        inner = _inner(files)
        if not inner or _has_images(files) or folded(name) in self.known:
            return False
        if re.fullmatch(re.escape(folded(name)) + r"( ?\(\d+\)| \d+)?(\.zip)?", folded(path.name)):
            return True
        if inner & {*self.known, "train"} or (self.zipped and not self.known):
            return True
        if len(inner) > 1:
            raise _ambiguous(path, f"{name!r} could be one class, or a folder of classes")
        return False

    def _classes(self, path: Path, folders: dict[str, Tree]) -> Labelled:
        if path.is_dir() and not self.reading.skip_empty:
            for child in path.iterdir():
                if child.is_dir() and is_visible(child.name) and child.name not in folders:
                    raise ImmError(f"{child} holds no images.")
        seen = {folded(name) for name in folders} | self.known
        for name, files in folders.items():
            if folded(name) not in self.known and not _has_images(files):
                if shared := (_inner(files) - {folded(name)}) & seen:
                    raise _ambiguous(path, f"the class could be {name!r}, or {min(shared)!r} inside it")
                seen |= _inner(files)
        names = [class_name(name) for name, files in folders.items() for _ in files]
        return labelled_images([file for files in folders.values() for file in files.values()], names)


def _inner(files: Tree) -> set[str]:
    return set(map(folded, {parts[0] for parts in files if len(parts) > 1}))


def _has_images(files: Tree) -> bool:
    return any(len(parts) == 1 and is_image(parts[0]) for parts in files)


def _ambiguous(path: Path, doubt: str) -> ImmError:
    return ImmError(
        f"The classes of {path} are ambiguous: {doubt}. "
        "Put the class folders at the top, or list the outer folders under `classes` if they are the classes."
    )
