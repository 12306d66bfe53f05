"""The study file's `model:` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, ValidationInfo, model_validator

from imm_flows.config.section import RelativePath, Section, resolve_reference


def _resolve_name(name: str, info: ValidationInfo) -> str:
    return resolve_reference(name, info) if ":" in name or name.endswith(".py") else name


class Model(Section):
    """The network, and the weights that it starts from."""

    name: Annotated[str, AfterValidator(_resolve_name)] = "mlp"
    """mlp, cnn, a torchvision or timm model's name, or your own file.py:factory or module:factory."""
    options: dict[str, JsonValue] = {}
    """Keyword arguments for the model's factory."""
    pretrained: bool = False
    """Start a torchvision or timm model from its published weights. For your own factory: it loads some."""
    checkpoint: RelativePath | None = None
    """Start from this state dict, saved with safetensors or torch.save."""
    mean: tuple[float, ...] = ()
    """What the starting network expects taken from its inputs: one value, or one for each channel or column."""
    std: tuple[Annotated[float, Field(gt=0)], ...] = ()
    """What it expects them divided by."""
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
        return {"name": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_start(self) -> Self:
        if (self.start != "backbone" or self.classes) and not self.has_weights:
            raise ValueError("`start` and `classes` describe trained weights: add `pretrained` or `checkpoint`")
        if len(set(self.classes)) < len(self.classes):
            raise ValueError("`classes` names an output twice")
        return self

    @property
    def has_weights(self) -> bool:
        return self.pretrained or self.checkpoint is not None
