"""Data, as steps refer to it: by where to read it and by what it must hold."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict

from imm.data.batches import LabelledBatch
from imm.data.examples import Examples
from imm.data.labelled import Source
from imm.data.names import ColumnKind
from imm.data.options import ReadOptions
from imm.data.packing import packed, unpacked
from imm.data.preprocessing import ImagePreprocessing, preprocessing_from_json
from imm.data.sources import read_path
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


class Expected(BaseModel):
    """How a model takes its inputs. The fields are those of `Options`."""

    model_config = ConfigDict(frozen=True)

    images: dict[str, Any] | None = None
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    centred: bool = False
    channels: int | None = None
    plain_tables: bool = True
    encoder: str | None = None

    def options(self) -> Options:
        fields = self.model_dump(include=set(Expected.model_fields) - {"images"})
        images = cast(ImagePreprocessing, preprocessing_from_json(self.images)) if self.images else None
        return Options(images=images, **fields)


class Data(Expected):
    def load(self) -> TaskSequence:
        raise NotImplementedError

    @property
    def is_users_code(self) -> bool:
        return False

    def sequence(self) -> TaskSequence:
        return _read(type(self), self.model_dump_json())

    def splits(self, part: Part, own_outputs: bool = False) -> tuple[Split, ...]:
        """That part of each task. With `own_outputs`, each task's classes get names of their own."""
        splits = []
        for index, task in enumerate(self.sequence().tasks):
            classes = tuple(f"{task.name}/{name}" if own_outputs else name for name in task.classes)
            digest = json_digest([getattr(task, part).digest, classes])
            data = cast(StudyData | BatchRows, self)
            splits.append(Split(digest=digest, data=data, index=index, part=part, name=task.name, classes=classes))
        return tuple(splits)


class StudyData(Data):
    tasks: Tasks

    def load(self) -> TaskSequence:
        return self.tasks.load(download_dir=download_folder(), expected=self.options())

    @property
    def is_users_code(self) -> bool:
        tasks = self.tasks
        sources = [tasks.source, tasks.test_source, *tasks.sources, *tasks.test_sources]
        return any(is_reference(source) for source in sources if source)


class BatchFiles(BaseModel):
    """One labelled folder, zip or table of a project, and how to read it."""

    model_config = ConfigDict(frozen=True)

    path: Path
    label: str
    ignore: tuple[str, ...]
    columns: dict[str, ColumnKind]
    declared: tuple[str, ...]
    known: tuple[str, ...]
    """The champion's classes, whose spelling wins over another letter case."""
    rename: dict[str, str]

    def read(self, *, afresh: bool = False) -> tuple[Source, LabelledBatch]:
        if afresh:
            forget_data()
        return _read_files(self.model_dump_json())


class BatchRows(Data):
    """The examples that a project learns from a batch, in a training and a validation part."""

    files: BatchFiles
    held_out: float
    seed: int
    skipped: str
    """Which examples were seen before, from `packed_mask`."""
    preprocessing: dict[str, Any]

    def load(self) -> TaskSequence:
        _, batch = self.files.read()
        bits = np.unpackbits(np.frombuffer(unpacked(self.skipped), np.uint8), count=len(batch.fingerprints))
        preprocessing = preprocessing_from_json(self.preprocessing)
        task = batch.cut(self.held_out, self.seed, bits.astype(bool)).task(self.files.path.name, preprocessing)
        return TaskSequence((task,), task.classes, preprocessing, preprocessing.factory_shape)


def packed_mask(mask: np.ndarray) -> str:
    return packed(np.packbits(mask).tobytes())


class Split(Content):
    """One task's training, validation or test examples."""

    data: StudyData | BatchRows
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


def expected_by(model: Model, *, fitted: bool = False) -> dict[str, Any]:
    """The fields of `Expected`. For preprocessing that is `fitted` already, timm need not be imported."""
    images = own_preprocessing(model.name) if model.has_weights and not fitted else None
    channels = model.channels or model.options.get("in_chans")
    return Expected(
        images=images.to_json() if images else None,
        mean=model.mean,
        std=model.std,
        centred=model.name == "cnn",
        channels=channels if isinstance(channels, int) else None,
        plain_tables=":" in model.name or model.checkpoint is not None,
        encoder=model.encoder,
    ).model_dump()


def softmaxes(splits: Sequence[Split], outputs: Sequence[str], own: bool) -> Softmaxes:
    """One group for each task's own classes, or no restriction."""
    return [split.rows_in(outputs) for split in splits] if own else ()


def forget_data() -> None:
    """Read the files again next time, since they may have changed."""
    _read_files.cache_clear()
    _read.cache_clear()
    _checked.cache_clear()


@lru_cache(maxsize=2)
def _read_files(described: str) -> tuple[Source, LabelledBatch]:
    files = BatchFiles.model_validate_json(described)
    classes = (*files.declared, *files.known, *files.rename)
    with progress_bar("Reading the data"):
        source = read_path(files.path, ReadOptions(files.label, files.ignore, files.columns, classes, skip_empty=True))
        return source, LabelledBatch(source, files.known, files.rename)


@lru_cache(maxsize=2)
def _read(kind: type[Data], described: str) -> TaskSequence:
    data = kind.model_validate_json(described)
    with progress_bar("Reading the data"):
        return data.load()


@lru_cache(maxsize=2)
def _checked(kind: type[Data], described: str) -> TaskSequence:
    """Bad examples are found before the first step that reads any, and a cached run decodes nothing."""
    sequence = _read(kind, described)
    sequence.check()
    return sequence
