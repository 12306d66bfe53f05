"""The study file's `model:` section."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    model_serializer,
    model_validator,
)

from imm.data.names import DEFAULT_ENCODER, is_encoder
from imm.errors import ImmError
from imm_flows.config.section import RelativePath, Section, resolve_path, resolve_reference


def _resolve_name(name: str, info: ValidationInfo) -> str:
    if ":" in name or name.endswith(".py"):
        return resolve_reference(name, info)
    if is_encoder(name) and (folder := resolve_path(Path(name), info)).is_dir():
        return str(folder.absolute())
    return name


class Model(Section):
    """The network, and the weights that it starts from."""

    name: Annotated[str, AfterValidator(_resolve_name)] = "mlp"
    """mlp, cnn, a torchvision or timm name, a Hugging Face encoder (owner/name or ./folder), or file.py:factory.

    For text, the default is a small sentence encoder.
    """
    options: dict[str, JsonValue] = {}
    """Keyword arguments for the model's factory."""
    pretrained: bool = False
    """Start from the published weights, as a text encoder does by default. For your own factory: it loads some."""
    checkpoint: RelativePath | None = None
    """Start from this state dict, saved with safetensors or torch.save."""
    mean: tuple[float, ...] = ()
    """What the starting network expects taken from its inputs: one value, or one for each channel or column."""
    std: tuple[Annotated[float, Field(gt=0)], ...] = ()
    """What it expects them divided by."""
    channels: Literal[1, 3] | None = None
    """1 gives the network grey images. timm's option `in_chans` says the same."""
    classes: tuple[Annotated[str, BeforeValidator(lambda name: str(name))], ...] = ()
    """The names of the starting network's outputs, in order, to keep them."""
    start: Literal["backbone", "first-task", "earlier-task"] = "backbone"
    """What the starting network is: only a backbone, the first task's solution, or that of a task before."""
    head: Literal["growing", "fixed", "per-task"] = "growing"
    """One shared head that grows as classes appear, one with every class from the start, or one a task."""
    softmax: Literal["all", "own"] = "all"
    """Whether a task trains a shared head with all its outputs, or only with those of its own classes."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        value = {"name": value} if isinstance(value, str) else value
        if isinstance(value, dict) and is_encoder(str(value.get("name"))):
            return {"pretrained": True, **value}
        return value

    @model_serializer(mode="wrap")
    def _without_default_name(self, default: SerializerFunctionWrapHandler) -> Any:
        """A name that was never given stays open when the settings are written out and read again."""
        return {key: value for key, value in default(self).items() if key != "name" or self._is_named}

    @model_validator(mode="after")
    def _check_start(self) -> Self:
        if (self.start != "backbone" or self.classes) and not self.has_weights:
            raise ValueError("`start` and `classes` describe trained weights: add `pretrained` or `checkpoint`")
        if len(set(self.classes)) < len(self.classes):
            raise ValueError("`classes` names an output twice")
        return self

    @property
    def _is_named(self) -> bool:
        return "name" in self.model_fields_set or bool(self.options) or self.has_weights

    @property
    def encoder(self) -> str | None:
        """The encoder that would read text columns, if this model can have one."""
        if not self._is_named:
            return DEFAULT_ENCODER
        return self.name if is_encoder(self.name) else None

    def for_inputs(self, kind: str) -> Self:
        """The model for this kind of preprocessing."""
        if kind == "text" and not self._is_named:
            return self.model_copy(update={"name": DEFAULT_ENCODER, "pretrained": True})
        if kind != "text" and is_encoder(self.name):
            raise ImmError(f"'{self.name}' is taken for a text encoder, but the data has no text column.")
        return self

    @property
    def has_weights(self) -> bool:
        return self.pretrained or self.checkpoint is not None
