"""The project file."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, field_validator

from imm.data.names import class_name
from imm.errors import ImmError
from imm.evaluation.bounds import Gate
from imm.training.settings import Training
from imm_flows.config.auto import AutoOptions
from imm_flows.config.files import read_settings, validated
from imm_flows.config.model import Model
from imm_flows.config.section import RelativePath, Section
from imm_flows.store.records import json_digest

if TYPE_CHECKING:
    from imm.methods.auto.method import Auto


class Project(Section):
    name: str
    """The registered model."""
    inbox: RelativePath
    """A folder in which each batch is a folder of class folders, or a table."""
    model: Model | None = None
    """The network. By default a pretrained ResNet-18 for images, and an MLP for tables."""
    method: Literal["auto", "frozen", "mean", "mode", "cov"] = "auto"
    """frozen never moves a trained backbone, which is quicker and less accurate. The others are the paper's merges."""
    learner: Literal["weight", "l2", "drop", "l2+drop"] = "weight"
    """How the paper's merges train each batch."""
    transfer: dict[str, float] = {}
    """That learner's options, `l2` and `drop`."""
    auto: AutoOptions = AutoOptions()
    """How fast old evidence fades, and the kind of head."""
    training: Training = Training()
    """How each batch is trained."""
    gate: Gate = Gate()
    """What a candidate must show to become the champion."""
    holdout: RelativePath | None = None
    """Labelled examples that you keep, to measure earlier classes on. Without them the gate estimates."""
    held_out: float = Field(0.15, gt=0, le=0.5)
    """The share of each batch that training does not see, so that the gate can judge the network on it."""
    settle_seconds: float = Field(60, ge=0)
    """A batch with a file modified more recently than this is left for the next run."""
    label: str = Field("label", min_length=1)
    """A table's label column."""
    ignore: tuple[str, ...] = ()
    """A table's columns that are not features, such as ids."""
    columns: dict[str, Literal["number", "category", "date", "text", "ignore"]] = {}
    """How to read a table's columns, where their values do not make that plain."""
    classes: tuple[str, ...] = ()
    """Labels that are real classes although they look like missing values, such as "NULL"."""
    rename: dict[str, str] = {}
    """Labels to read as another class in every batch from now on, as OLD: NEW."""
    image_size: Annotated[int, Field(ge=1, le=4096)] | None = None
    """Resize images to this side. The first batch fixes it."""
    seed: int = Field(0, ge=0)
    """Seeds the starting weights, training and the held-out parts."""
    device: str = "auto"
    """auto (CUDA, then MPS, then the CPU), cpu, cuda, cuda:N or mps. With cpu, the registered model stays there too."""

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not (0 < len(name) <= 150 and name.strip() == name and name.isprintable()) or set(name) & set("/:@?#%'\"\\"):
            raise ValueError("a registered model's name has up to 150 characters, and none of / : @ ? # % \\ or quotes")
        return name

    @field_validator("classes", "rename", mode="before")
    @classmethod
    def _as_class_names(cls, value: object) -> object:
        if isinstance(value, dict):
            return {_class_named(old): _class_named(new) for old, new in value.items()}
        return [*map(_class_named, value)] if isinstance(value, list) else value

    @field_validator("rename")
    @classmethod
    def _check_rename(cls, rename: dict[str, str]) -> dict[str, str]:
        if chained := [new for new in rename.values() if rename.get(new, new) != new]:
            raise ValueError(f"'{chained[0]}' is both a new name and an old one; give each label its final name")
        return rename

    @field_validator("model")
    @classmethod
    def _check_model(cls, model: Model | None) -> Model | None:
        if model and (model.head, model.start, model.softmax) != ("growing", "backbone", "all"):
            raise ValueError("a served model has one growing head, so `head`, `start` and `softmax` are for studies")
        return model

    def learning(self) -> Auto:
        from imm.methods.auto.named import served_method  # Commands that only read a project need no torch.

        return served_method(self.method, self.learner, self.transfer, **self.auto.model_dump())

    @property
    def judging(self) -> str:
        """A digest of the settings under which a batch was turned down. When they change, it is tried again."""
        return json_digest(self.model_dump(mode="json", exclude={"inbox", "settle_seconds", "device", "holdout"}))


def _class_named(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float) or not class_name(value):
        raise ValueError("put each class's name in quotes, since YAML reads NULL, true and false as something else")
    return class_name(value)


def read_project(path: str | Path) -> Project:
    file = Path(path).expanduser()
    settings = read_settings(Project, file)
    if "tasks" in settings:
        raise ImmError(f"{file.name} is a study, which `imm run` takes. `imm init project` prints a project file.")
    return validated(Project, settings, file)
