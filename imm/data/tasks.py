"""Sequences of tasks: by class split, by permutation, or from one source each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from imm.data.examples import Examples, from_store
from imm.data.kind import Preprocessing
from imm.data.labelled import Items, Labelled, Source
from imm.data.names import folded, natural_order
from imm.data.options import DEFAULTS
from imm.data.options import Options as Options
from imm.data.stores import sha256
from imm.errors import ImmError


@dataclass(frozen=True)
class Task:
    """One task's examples, whose labels index `classes`."""

    name: str
    classes: tuple[str, ...]
    train: Examples
    validation: Examples
    test: Examples


@dataclass(frozen=True)
class TaskSequence:
    """Tasks in the order of learning. `classes` has every class of the sources; see `factory_shape`."""

    tasks: tuple[Task, ...]
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    input_shape: tuple[int, ...] | None

    def check(self) -> None:
        """Decode every example, so that a bad one is named now and not in the middle of training."""
        for task in self.tasks:
            for examples in (task.train, task.validation, task.test):
                examples.store.check(examples.rows)


def split_by_class(
    source: Source,
    split: int | Sequence[Sequence[str]],
    options: Options = DEFAULTS,
    *,
    shared_labels: bool = False,
) -> TaskSequence:
    """A task for each group of classes. With `shared_labels`, a class is named by its place in its group."""
    groups = _groups(source, split)
    sequence = _sequence([(source, group) for group in groups], source.classes, options)
    if not shared_labels:
        return sequence
    if len({len(group) for group in groups}) != 1:
        sizes = [len(group) for group in groups]
        raise ImmError(f"Shared labels need equally many classes in each task, not {sizes}.")
    places = tuple(str(place) for place in range(len(groups[0])))
    return replace(sequence, tasks=tuple(replace(task, classes=places) for task in sequence.tasks), classes=places)


def permuted(source: Source, count: int, options: Options = DEFAULTS) -> TaskSequence:
    """`count` tasks over all classes: the source as it is, then with its pixels or features shuffled."""
    sequence = one_task_each([source], replace(options, order=None))
    first = sequence.tasks[0]

    def task(number: int) -> Task:
        seed = seed_for(options.seed, f"permutation {number}")
        parts = (part.permute(seed) for part in (first.train, first.validation, first.test))
        return Task(f"task-{number}", first.classes, *parts)

    return replace(sequence, tasks=tuple(first if n == 1 else task(n) for n in _numbers(count, options)))


def one_task_each(sources: Sequence[Source], options: Options = DEFAULTS) -> TaskSequence:
    """A task for each source. Classes of the same name are the same class."""
    classes = sources[0].classes
    if any(source.classes != classes for source in sources):
        classes = tuple(natural_order(name for source in sources for name in source.classes))
    return _sequence([(source, source.classes) for source in sources], classes, options)


def _groups(source: Source, split: int | Sequence[Sequence[str]]) -> list[tuple[str, ...]]:
    classes = source.classes
    if isinstance(split, int):
        if not 1 <= split <= len(classes):
            raise ImmError(f"{source.name} has {len(classes)} classes, which cannot make {split} tasks.")
        parts = torch.arange(len(classes)).tensor_split(split)
        return [tuple(classes[index] for index in part.tolist()) for part in parts]
    known = {name: name for name in classes}
    if not any(name.isdigit() for name in classes):  # then a number can only mean a position
        known |= {str(index): name for index, name in enumerate(classes)}
    for group in split:
        if unknown := [name for name in group if name not in known]:
            listed = ", ".join(classes[:20]) + (", ..." if len(classes) > 20 else "")
            raise ImmError(f"{source.name} has no class {unknown[0]!r}. Its classes are {listed}.")
        if not group or len({known[name] for name in group}) < len(group):
            raise ImmError(f"A task needs one or more classes, each named once, not {list(group)}.")
    return [tuple(known[name] for name in group) for group in split]


def _numbers(count: int, options: Options) -> Sequence[int]:
    numbers = options.order or range(1, count + 1)
    if not numbers or len(set(numbers)) < len(numbers) or not all(1 <= n <= count for n in numbers):
        raise ImmError(f"The order must list tasks from 1 to {count}, each at most once, not {list(numbers)}.")
    return numbers


@dataclass(frozen=True)
class _Part:
    """A task's training, validation or test rows, not yet preprocessed."""

    items: Items
    rows: Tensor
    labels: Tensor


def _sequence(
    plans: Sequence[tuple[Source, tuple[str, ...]]], classes: tuple[str, ...], options: Options
) -> TaskSequence:
    refuse_respellings(classes)
    parts = {number: _parts(*plans[number - 1], options) for number in _numbers(len(plans), options)}
    first, *later = (task[0] for task in parts.values())
    preprocessing = options.preprocessing or first.items.fit(first.rows, options)
    for train in () if options.preprocessing else later:
        preprocessing = train.items.extend(train.rows, preprocessing)
    size = sum(len(part.rows) * part.items.row_bytes(preprocessing) for task in parts.values() for part in task)
    stream = size > options.max_memory_mb * 2**20

    def examples(part: _Part) -> Examples:
        return from_store(part.items.store(part.rows, preprocessing, stream), part.labels)

    tasks = tuple(Task(f"task-{n}", plans[n - 1][1], *map(examples, task)) for n, task in parts.items())
    shapes = {part.store.shape for task in tasks for part in (task.train, task.validation, task.test)}
    if len(shapes) > 1:
        raise ImmError(f"One model cannot take inputs of the shapes {' and '.join(sorted(map(str, shapes)))}.")
    return TaskSequence(tasks, classes, preprocessing, shapes.pop() or preprocessing.factory_shape)


def refuse_respellings(classes: Sequence[str]) -> None:
    """Cat and cat are most likely one class. Single letters are spared, since A and a may well be two."""
    spellings: dict[str, str] = {}
    for name in classes:
        if len(name) > 1 and (other := spellings.setdefault(folded(name), name)) != name:
            raise ImmError(f"The classes {other!r} and {name!r} look like one. Spell them alike, or rename one.")


def _parts(source: Source, classes: tuple[str, ...], options: Options) -> list[_Part]:
    """Training, validation and test rows. Each class is cut by itself, so other classes never affect it."""
    for brought in (source.validation, source.test):
        if brought and (unknown := [name for name in brought.rows if name not in source.train.rows]):
            raise ImmError(f"{source.name}: class {unknown[0]!r} has held-out examples but none to train on.")

    def shuffled(labelled: Labelled, name: str) -> Tensor:
        rows = labelled.rows.get(name, torch.arange(0))
        generator = torch.Generator().manual_seed(seed_for(options.seed, f"class {name}"))
        return rows[torch.randperm(len(rows), generator=generator)]

    def part(items: Items, by_class: list[Tensor]) -> _Part:
        by_class = [rows[: options.max_per_class] for rows in by_class]
        rows, order = torch.cat(by_class).sort()
        return _Part(items, rows, torch.repeat_interleave(torch.tensor(list(map(len, by_class))))[order])

    left = [shuffled(source.train, name) for name in classes]
    parts: list[_Part] = []
    for brought, share in ((source.test, options.test), (source.validation, options.validation)):
        if brought:
            parts.append(part(brought.items, [shuffled(brought, name) for name in classes]))
        else:
            cuts = [len(rows) - held_out_count(len(rows), share) for rows in left]
            parts.append(part(source.train.items, [rows[cut:] for rows, cut in zip(left, cuts, strict=True)]))
            left = [rows[:cut] for rows, cut in zip(left, cuts, strict=True)]
    return [part(source.train.items, left), *reversed(parts)]


def held_out_count(count: int, share: float) -> int:
    """At least one example if any are asked for, but never a class's last."""
    return min(max(round(count * share), 1), count - 1) if share > 0 else 0


def seed_for(seed: int, purpose: str) -> int:
    return int(sha256(str(seed), purpose)[:15], 16)
