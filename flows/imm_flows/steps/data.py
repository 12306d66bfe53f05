"""Data, as steps refer to it: by where to read it and by what it must hold."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal, cast

import torch
from pydantic import BaseModel, ConfigDict

from imm.data.examples import Examples
from imm.data.preprocessing import ImagePreprocessing, preprocessing_from_json
from imm.data.tasks import TaskSequence
from imm.errors import ImmError
from imm.factories import is_reference
from imm.training.losses import Softmaxes
from imm_flows.config.tasks import Tasks
from imm_flows.display import progress_bar
from imm_flows.store.records import Content, json_digest
from imm_flows.store.workspace import download_folder

DATA_CODE = ("imm.data.sources", "imm_flows.steps.data")
Part = Literal["train", "validation", "test"]


class Data(BaseModel):
    model_config = ConfigDict(frozen=True)

    tasks: Tasks
    images: dict[str, Any] | None = None
    """A pretrained model's own preprocessing."""

    @property
    def is_users_code(self) -> bool:
        tasks = self.tasks
        return any(
            map(
                is_reference,
                [tasks.source or "", tasks.test_source or "", *tasks.sources, *tasks.test_sources],
            )
        )

    def sequence(self) -> TaskSequence:
        return _read(self.model_dump_json())

    def splits(self, part: Part, own_outputs: bool) -> tuple["Split", ...]:
        """That part of each task. With `own_outputs`, each task's classes get names of their own."""
        splits = []
        for index, task in enumerate(self.sequence().tasks):
            classes = tuple(f"{task.name}/{name}" if own_outputs else name for name in task.classes)
            digest = json_digest([getattr(task, part).digest, classes])
            splits.append(
                Split(digest=digest, data=self, index=index, part=part, name=task.name, classes=classes)
            )
        return tuple(splits)


class Split(Content):
    """One task's training, validation or test examples."""

    data: Data
    index: int
    part: Part
    name: str
    classes: tuple[str, ...]
    """The outputs that its labels stand for."""

    def examples(self) -> Examples:
        tasks = _checked(self.data.model_dump_json()).tasks
        examples: Examples | None = getattr(tasks[self.index], self.part) if self.index < len(tasks) else None
        if examples is None or json_digest([examples.digest, self.classes]) != self.digest:
            raise ImmError(f"The {self.part} data of {self.name} is not what it was when it was recorded.")
        return examples

    def labelled_for(self, outputs: Sequence[str]) -> Examples:
        """The examples, with labels that index these outputs."""
        return self.examples().relabel(torch.tensor(self.rows_in(outputs)))

    def rows_in(self, outputs: Sequence[str]) -> list[int]:
        rows = {name: row for row, name in enumerate(outputs)}
        return [rows[name] for name in self.classes]


def softmaxes(splits: Sequence[Split], outputs: Sequence[str], own: bool) -> Softmaxes:
    """One group for each task's own classes, or no restriction."""
    return [split.rows_in(outputs) for split in splits] if own else ()


def forget_data() -> None:
    """Read the files again next time, since they may have changed."""
    _read.cache_clear()
    _checked.cache_clear()


@lru_cache(maxsize=2)
def _read(described: str) -> TaskSequence:
    data = Data.model_validate_json(described)
    images = cast(ImagePreprocessing, preprocessing_from_json(data.images)) if data.images else None
    with progress_bar("Reading the data"):
        return data.tasks.load(download_dir=download_folder(), images=images)


@lru_cache(maxsize=2)
def _checked(described: str) -> TaskSequence:
    """Bad examples are found before the first step that reads any, and a cached run decodes nothing."""
    sequence = _read(described)
    sequence.check()
    return sequence
