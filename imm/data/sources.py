"""Opens any kind of source by the name that a user gives it."""

import difflib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from imm.data.builtin import read_built_in
from imm.data.cells import TABLE_SUFFIXES
from imm.data.datasets import read_dataset
from imm.data.images import read_folder
from imm.data.labelled import Source
from imm.data.names import BUILT_IN
from imm.data.preprocessing import Preprocessing
from imm.data.tables import read_table
from imm.data.tasks import DEFAULTS, Options, Task, one_task_each
from imm.errors import ImmError
from imm.factories import is_reference


def open_source(name: str, *, download_dir: Path, label: str = "label", ignore: Sequence[str] = ()) -> Source:
    """Open a built-in data set, a Dataset factory, a folder of class folders or a table."""
    if name in BUILT_IN:
        return read_built_in(name, download_dir)
    if is_reference(name) and not Path(name).exists():
        return read_dataset(name)
    if not Path(name).exists() and (near := difflib.get_close_matches(Path(name).name.lower(), BUILT_IN, 1, 0.75)):
        raise ImmError(f"{name} does not exist. Did you mean the built-in data set {near[0]!r}?")
    return _read_path(Path(name), label, ignore)


def with_test(source: Source, test: Source) -> Source:
    """Test on another source: on its test part if it has one, or else on all of it."""
    return replace(source, test=test.test or test.train)


def read_task(
    path: Path, options: Options = DEFAULTS, *, label: str = "label", ignore: Sequence[str] = ()
) -> tuple[Task, Preprocessing]:
    """One labelled folder or table as a task, under `options.preprocessing` or else one fitted to it.

    An empty class folder is a class without examples this time.
    """
    sequence = one_task_each([_read_path(path, label, ignore, skip_empty=True)], options)
    return replace(sequence.tasks[0], name=path.name), sequence.preprocessing


def _read_path(path: Path, label: str, ignore: Sequence[str], *, skip_empty: bool = False) -> Source:
    if not path.exists():
        raise ImmError(f"{path} does not exist.")
    if path.is_dir():
        return read_folder(path, skip_empty=skip_empty)
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise ImmError(f"{path} is neither a folder of class folders nor a table ({', '.join(TABLE_SUFFIXES)}).")
    return read_table(path, label, ignore)
