"""A network's architecture, as steps refer to it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from imm.factories import source_digest
from imm.methods.learners import LEARNERS
from imm.models.catalogue import build_model, call_factory, locate
from imm.models.restore import restore
from imm.posterior import Posterior
from imm.seeds import seeded
from imm_flows.config.model import Model
from imm_flows.store.records import Content, json_digest

# With their published weights, these also rescale their input.
_CHANGED_BY_WEIGHTS = {("torchvision", "googlenet"), ("torchvision", "inception_v3")}


class Network(Content):
    """Its digest covers the user's own source code, and not where that lies."""

    name: str
    options: dict[str, Any]
    input_shape: tuple[int, ...] | None
    outputs: int
    """What the factory is asked for. Stored weights then give the head its size."""
    pretrained: bool = False

    @classmethod
    def describe(cls, model: Model, input_shape: tuple[int, ...] | None, outputs: int) -> "Network":
        fields: dict[str, Any] = {
            "options": model.options,
            "input_shape": input_shape,
            "outputs": outputs,
            "pretrained": model.pretrained,
        }
        return cls(digest=json_digest([_identity(model.name), fields]), name=model.name, **fields)

    @property
    def is_users_code(self) -> bool:
        return ":" in self.name

    @property
    def was_edited(self) -> bool:
        """Whether the user's source differs from what this digest covers."""
        fields = self.model_dump(exclude={"digest", "name"})
        return self.is_users_code and json_digest([_identity(self.name), fields]) != self.digest

    def build(self, *, download: bool = False) -> nn.Module:
        if own := _own_model(self.name):
            return call_factory(self.name, own, {"input_shape": self.input_shape, **self.options}, {})
        return build_model(**self.arguments(download=download))

    def arguments(self, *, download: bool = False) -> dict[str, Any]:
        """For `build_model`."""
        pretrained = self.pretrained and (download or locate(self.name) in _CHANGED_BY_WEIGHTS)
        return self.model_dump(include={"name", "input_shape", "options"}) | {
            "num_classes": self.outputs,
            "pretrained": pretrained,
        }

    def holding(self, posterior: Posterior) -> nn.Module:
        """A new network that is the posterior's classifier."""
        with seeded(0):
            model = restore(self.build(), posterior)
        # Convolutions run up to half again as fast channels last, but a user's `view` of their output would fail.
        return model if self.is_users_code else model.to(memory_format=torch.channels_last)


def _identity(name: str) -> object:
    if ":" in name:
        return source_digest(name)
    return name if _own_model(name) else locate(name)


def _own_model(name: str) -> Callable[..., nn.Module] | None:
    return LEARNERS[name].own_model if name in LEARNERS else None
