"""Data, as steps refer to it: by where to read it and by what it must hold."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, cast

import torch
from pydantic import BaseModel, ConfigDict

from imm.data.examples import Examples
from imm.data.names import folded
from imm.data.preprocessing import ImagePreprocessing, preprocessing_from_json
from imm.data.sources import read_task
from imm.data.tasks import Options, TaskSequence
from imm.errors import ImmError
from imm.factories import is_reference
from imm.models.catalogue import own_preprocessing
from imm.training.losses import Softmaxes
from imm_flows.config.model import Model
from imm_flows.config.tasks import Tasks
from imm_flows.display import progress_bar
from imm_flows.store.records import Content, json_digest
from imm_flows.store.workspace import download_folder

DATA_CODE = ("imm.data.sources", "imm_flows.steps.data")
Part = Literal["train", "validation", "test"]


class Data(BaseModel):
    model_config = ConfigDict(frozen=True)

    images: dict[str, Any] | None = None
    """A trained model's own preprocessing."""
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    centred: bool = False

    def load(self, images: ImagePreprocessing | None) -> TaskSequence:
        raise NotImplementedError

    @property
    def is_users_code(self) -> bool:
        return False

    def sequence(self) -> TaskSequence:
        return _read(type(self), self.model_dump_json())

    def splits(self, part: Part, own_outputs: bool = False) -> tuple["Split", ...]:
        """That part of each task. With `own_outputs`, each task's classes get names of their own."""
        splits = []
        for index, task in enumerate(self.sequence().tasks):
            classes = tuple(f"{task.name}/{name}" if own_outputs else name for name in task.classes)
            digest = json_digest([getattr(task, part).digest, classes])
            data = cast(StudyData | BatchData, self)
            splits.append(Split(digest=digest, data=data, index=index, part=part, name=task.name, classes=classes))
        return tuple(splits)


class StudyData(Data):
    tasks: Tasks

    def load(self, images: ImagePreprocessing | None) -> TaskSequence:
        return self.tasks.load(
            download_dir=download_folder(), images=images, mean=self.mean, std=self.std, centred=self.centred
        )

    @property
    def is_users_code(self) -> bool:
        tasks = self.tasks
        sources = [tasks.source, tasks.test_source, *tasks.sources, *tasks.test_sources]
        return any(is_reference(source) for source in sources if source)


class BatchData(Data):
    """One labelled folder or table of a project. Its test part is what the gate holds out."""

    path: Path
    label: str
    ignore: tuple[str, ...]
    held_out: float
    seed: int
    image_size: int | None = None
    preprocessing: dict[str, Any] | None = None
    """The champion's. The first batch fits its own."""
    known: tuple[str, ...] = ()
    """The champion's classes, whose spelling wins over another letter case."""

    def load(self, images: ImagePreprocessing | None) -> TaskSequence:
        options = Options(
            validation=0.1 if self.held_out else 0,
            test=self.held_out,
            seed=self.seed,
            preprocessing=preprocessing_from_json(self.preprocessing) if self.preprocessing else None,
            images=images,
            mean=self.mean,
            std=self.std,
            centred=self.centred,
            image_size=self.image_size,
        )
        task, preprocessing = read_task(self.path, options, label=self.label, ignore=self.ignore)
        spelling = {folded(name): name for name in self.known if len(name) > 1}
        classes = tuple(spelling.get(folded(name), name) for name in task.classes)
        return TaskSequence((replace(task, classes=classes),), classes, preprocessing, task.train.store.shape)


class Split(Content):
    """One task's training, validation or test examples."""

    data: StudyData | BatchData
    index: int
    part: Part
    name: str
    classes: tuple[str, ...]
    """The outputs that its labels stand for."""

    def examples(self) -> Examples:
        tasks = _checked(type(self.data), self.data.model_dump_json()).tasks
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


def expected_by(model: Model) -> dict[str, Any]:
    """The fields of `Data` that say how this model takes its inputs."""
    images = own_preprocessing(model.name) if model.has_weights else None
    scaling = {"mean": model.mean, "std": model.std, "centred": model.name == "cnn"}
    return {"images": images.to_json() if images else None, **scaling}


def softmaxes(splits: Sequence[Split], outputs: Sequence[str], own: bool) -> Softmaxes:
    """One group for each task's own classes, or no restriction."""
    return [split.rows_in(outputs) for split in splits] if own else ()


def forget_data() -> None:
    """Read the files again next time, since they may have changed."""
    _read.cache_clear()
    _checked.cache_clear()


@lru_cache(maxsize=2)
def _read(kind: type[Data], described: str) -> TaskSequence:
    data = kind.model_validate_json(described)
    with progress_bar("Reading the data"):
        return data.load(cast(ImagePreprocessing, preprocessing_from_json(data.images)) if data.images else None)


@lru_cache(maxsize=2)
def _checked(kind: type[Data], described: str) -> TaskSequence:
    """Bad examples are found before the first step that reads any, and a cached run decodes nothing."""
    sequence = _read(kind, described)
    sequence.check()
    return sequence
