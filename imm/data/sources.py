"""Opens any kind of source by the name that a user gives it."""

import difflib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from imm.data.builtin import read_built_in
from imm.data.datasets import read_dataset
from imm.data.folders import File, Tree, is_note, tree_of
from imm.data.images.files import labelled_images
from imm.data.images.layout import read_class_folders
from imm.data.images.listed import listed_images
from imm.data.images.opening import is_image
from imm.data.kind import Preprocessing
from imm.data.labelled import Files, Source, group_by_class
from imm.data.names import BUILT_IN
from imm.data.options import AS_USUAL, DEFAULTS, Options, ReadOptions
from imm.data.rows import TableRows
from imm.data.tables.files import READERS, is_table, read_frame, split_labels
from imm.data.tasks import Task, one_task_each
from imm.errors import ImmError
from imm.factories import is_reference


def open_source(
    name: str,
    *,
    download_dir: Path,
    label: str = "label",
    ignore: Sequence[str] = (),
    reading: ReadOptions | None = None,
) -> Source:
    """Open a built-in data set, a Dataset factory, a folder, a zip or a table.

    `reading` replaces `label` and `ignore`.
    """
    if name in BUILT_IN:
        return read_built_in(name, download_dir)
    if is_reference(name) and not Path(name).exists():
        return read_dataset(name)
    if not Path(name).exists() and (near := difflib.get_close_matches(Path(name).name.lower(), BUILT_IN, 1, 0.75)):
        raise ImmError(f"{name} does not exist. Did you mean the built-in data set {near[0]!r}?")
    return read_path(Path(name), reading or ReadOptions(label, ignore))


def with_test(source: Source, test: Source) -> Source:
    """Test on another source: on its test part if it has one, or else on all of it."""
    return replace(source, test=test.test or test.train)


def read_task(
    path: Path, options: Options = DEFAULTS, *, label: str = "label", ignore: Sequence[str] = ()
) -> tuple[Task, Preprocessing]:
    """One labelled folder or table as a task, under `options.preprocessing` or else one fitted to it.

    An empty class folder is a class without examples this time.
    """
    sequence = one_task_each([read_path(path, ReadOptions(label, ignore, skip_empty=True))], options)
    return replace(sequence.tasks[0], name=path.name), sequence.preprocessing


def read_path(path: Path, reading: ReadOptions = AS_USUAL) -> Source:
    """Read a table, or a folder or zip of class folders, of images with a table of their labels, or of one table."""
    if not path.exists():
        raise ImmError(f"{path} does not exist.")
    if not path.is_dir() and path.suffix.lower() != ".zip":
        if not is_table(path):
            raise ImmError(f"{path} is not a folder, a zip or a table ({', '.join(READERS)}).")
        return _read_table(path, reading, {})
    tree = tree_of(path)
    data = {parts: file for parts, file in tree.items() if not is_note(parts[-1])}
    tables = [parts for parts in data if is_table(parts[-1])]
    images = [parts for parts in data if is_image(parts[-1])]
    if len(tables) > 1 and not images:
        raise ImmError(f"{path} holds {len(tables)} tables. Give each by itself.")
    if len(tables) != 1:
        return read_class_folders(path, tree, reading)
    (table,) = tables
    beside = {parts[len(table) - 1 :]: data[parts] for parts in images if parts[: len(table) - 1] == table[:-1]}
    in_classes = len({parts[:-1] for parts in images}) > 1
    if images and not _lists(data[table], reading, beside, len(images) if in_classes else 1):
        return read_class_folders(path, tree, reading)
    source = _read_table(data[table], reading, beside)
    read = set(source.files.read)
    unread = (*source.files.unread, *(str(file) for file in data.values() if str(file) not in read))
    notes = tuple(str(file) for parts, file in tree.items() if parts not in data)
    return replace(source, name=str(path), files=Files(source.files.read, notes, unread))


def _lists(table: File, reading: ReadOptions, images: Tree, least: int) -> bool:
    """Whether a table labels at least this many of the images. One that does not is reported as unread."""
    try:
        frame = read_frame(table, [reading.label])
    except ImmError:
        return False
    return len(set(listed_images(frame, table, images, reading) or ())) >= least


def _read_table(file: File, reading: ReadOptions, beside: Tree) -> Source:
    frame = read_frame(file, [reading.label])
    features, names = split_labels(frame, reading, file)
    if not names:
        raise ImmError(f"{file} has no rows of data.")
    images = listed_images(features, file, beside, reading)
    labelled = labelled_images(images, names) if images else group_by_class(TableRows(features, reading, file), names)
    read = (str(file), *dict.fromkeys(map(str, images or ())))
    return Source(str(file), labelled, files=Files(read, unread=tuple(frame.attrs.get("unread", ()))))
