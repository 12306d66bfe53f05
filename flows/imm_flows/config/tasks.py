"""The study file's `tasks:` section."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from imm.data.names import BUILT_IN, ColumnKind
from imm.errors import ImmError
from imm.factories import is_reference
from imm_flows.config.section import Section, resolve_path, resolve_reference

if TYPE_CHECKING:
    from imm.data.labelled import Source
    from imm.data.options import Options
    from imm.data.tasks import TaskSequence

MAX_TASKS = 1000


def _resolve_source(source: str, info: ValidationInfo) -> str:
    if source in BUILT_IN:
        return source
    if is_reference(source):
        return resolve_reference(source, info)
    path = str(resolve_path(Path(source), info))
    if source.lower() in BUILT_IN and not Path(path).exists():
        return source.lower()
    return source if path in BUILT_IN else path  # ./mnist stays a folder


def _check_split(split: Any) -> Any:
    """Say what is wrong in one message, where the union would give one for each of its members."""
    if split is None or (type(split) is int and 1 <= split <= MAX_TASKS):
        return split
    if (
        not isinstance(split, list | tuple)
        or not 1 <= len(split) <= MAX_TASKS
        or not all(isinstance(group, list | tuple) and group for group in split)
    ):
        raise ValueError(
            f"expected a number of tasks from 1 to {MAX_TASKS}, or lists of classes such as [[0, 1], [2, 3]]"
        )
    if odd := [name for group in split for name in group if type(name) not in (str, int)]:
        raise ValueError(f"a class name was read as {odd[0]!r}; put it in quotes")
    return [[str(name) for name in group] for group in split]


SourceName = Annotated[str, Field(min_length=1), AfterValidator(_resolve_source)]
Count = Annotated[int, Field(ge=1, strict=True)]


class Tasks(Section):
    """The data, and how it is cut into tasks."""

    source: SourceName | None = None
    """digits, mnist, fashion-mnist, cifar10, cifar100, a folder or zip of class folders, a table or file.py:name."""
    split: Annotated[int | tuple[tuple[str, ...], ...] | None, BeforeValidator(_check_split)] = None
    """Cut the source by class: a number of tasks, or each task's classes."""
    permutations: Annotated[Count, Field(le=MAX_TASKS)] | None = None
    """Make this many tasks by shuffling pixels or features; the first is unshuffled."""
    shared_labels: bool = False
    """With `split`, give each task's classes the same outputs, by position (domain-incremental)."""
    sources: Annotated[tuple[SourceName, ...], Field(max_length=MAX_TASKS)] = ()
    """One source for each task, in place of `source`."""
    test_source: SourceName | None = None
    """Separate test data for `source`."""
    test_sources: tuple[SourceName, ...] = ()
    """Separate test data for each of `sources`."""
    order: tuple[Count, ...] = ()
    """The tasks to learn, numbered from 1, such as [2, 1, 3]. By default all, in order."""
    validation: float = Field(0.1, ge=0, lt=1)
    """The share of each class's training examples held out for tuning, unless the source has a val part."""
    test: float = Field(0.2, gt=0, lt=1)
    """The share of each class held out for testing, unless there is separate test data."""
    seed: int = Field(0, ge=0)
    """Seeds the held-out parts and the permutations, which are the same for every training seed."""
    max_per_class: Count | None = None
    """Use at most this many examples of each class for training, and as many for validation and test."""
    image_size: Annotated[Count, Field(le=4096)] | None = None
    """Resize images to this side. By default the pretrained model's size, or one that suits the data."""
    label: str = Field("label", min_length=1)
    """A table's label column."""
    ignore: tuple[str, ...] = ()
    """A table's columns that are not features, such as ids."""
    columns: dict[str, ColumnKind] = {}
    """What to take a table's columns for, where their values do not make that plain."""
    classes: tuple[Annotated[str, BeforeValidator(lambda name: str(name))], ...] = ()
    """Labels or folders that are real classes although they do not look it, such as "NULL"."""
    max_memory_mb: float = Field(1024, ge=0)
    """Images and Datasets that decode to more than this are streamed from disk, with the same results."""

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if (self.source is None) == (not self.sources):
            raise ValueError("give either `source` or `sources`")
        if self.sources and (self.split or self.permutations or self.test_source):
            raise ValueError("`split`, `permutations` and `test_source` go with `source`, not with `sources`")
        if self.source and (self.split is None) == (self.permutations is None):
            raise ValueError("`source` needs either `split` or `permutations` to cut it into tasks")
        if self.shared_labels and self.split is None:
            raise ValueError("`shared_labels` needs `split`")
        if self.test_sources and len(self.test_sources) != len(self.sources):
            raise ValueError("`test_sources` needs one entry for each of `sources`")
        if len(set(self.order)) < len(self.order) or max(self.order, default=0) > self._available:
            raise ValueError(f"`order` must list tasks from 1 to {self._available}, each at most once")
        return self

    @property
    def count(self) -> int:
        """The number of tasks, known without reading the data."""
        return len(self.order) or self._available

    @property
    def _available(self) -> int:
        if isinstance(self.split, tuple):
            return len(self.split)
        return self.split or self.permutations or len(self.sources)

    def load(self, *, download_dir: Path, expected: Options | None = None) -> TaskSequence:
        """Read the data. `expected` says how the model takes its inputs."""
        from imm.data import tasks

        names = [self.source] if self.source else self.sources
        tests = self.test_sources or [self.test_source] * len(names)
        sources = [self._open(name, test, download_dir) for name, test in zip(names, tests, strict=True)]
        options = replace(
            expected or tasks.Options(),
            validation=self.validation,
            test=self.test,
            seed=self.seed,
            max_per_class=self.max_per_class,
            order=self.order,
            image_size=self.image_size,
            max_memory_mb=self.max_memory_mb,
        )
        if self.split is not None:
            sequence = tasks.split_by_class(sources[0], self.split, options, shared_labels=self.shared_labels)
        elif self.permutations is not None:
            sequence = tasks.permuted(sources[0], self.permutations, options)
        else:
            sequence = tasks.one_task_each(sources, options)
        for task in sequence.tasks:
            if not len(task.test):
                raise ImmError(f"{task.name} has no test examples of its classes, {', '.join(task.classes[:10])}.")
        return sequence

    def _open(self, name: str, test: str | None, download_dir: Path) -> Source:
        from imm.data.options import ReadOptions
        from imm.data.sources import open_source, with_test

        reading = ReadOptions(self.label, self.ignore, self.columns, self.classes)
        read = partial(open_source, download_dir=download_dir, reading=reading)
        return read(name) if test is None else with_test(read(name), read(test))
