"""A network's architecture, as steps refer to it."""

from collections.abc import Callable
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

from imm.data.folders import visible_files
from imm.data.names import is_encoder
from imm.data.text.hub import encoder_config
from imm.factories import source_digest
from imm.methods.learners import LEARNERS
from imm.models.catalogue import build_model, call_factory, locate, without_download
from imm.models.restore import restore
from imm.posterior import Posterior
from imm.seeds import seeded
from imm_flows.config.model import Model
from imm_flows.store.records import Content, file_digest, json_digest


class Network(Content):
    """Its digest covers the user's own source code, and not where that lies."""

    name: str
    options: dict[str, Any]
    input_shape: tuple[int, ...] | None
    outputs: int
    """What the factory is asked for. Stored weights then give the head its size."""
    pretrained: bool = False
    encoder: dict[str, Any] | None = None
    """A text encoder's own config, so that it can be built again offline."""

    @classmethod
    def describe(cls, model: Model, input_shape: tuple[int, ...] | None, outputs: int) -> Network:
        fields: dict[str, Any] = {
            "options": model.options,
            "input_shape": input_shape,
            "outputs": outputs,
            "pretrained": model.pretrained,
        }
        if is_encoder(model.name):
            fields["encoder"] = encoder_config(model.name)
        return cls(digest=json_digest([_identity(model.name), fields]), name=model.name, **fields)

    @property
    def is_users_code(self) -> bool:
        return ":" in self.name

    @property
    def was_edited(self) -> bool:
        """Whether the user's source differs from what this digest covers."""
        fields = self.model_dump(exclude={"digest", "name", "encoder"})
        return self.is_users_code and json_digest([_identity(self.name), fields]) != self.digest

    def build(self, *, download: bool = False) -> nn.Module:
        if own := _own_model(self.name):
            return call_factory(self.name, own, {"input_shape": self.input_shape, **self.options}, {})
        return build_model(**self.arguments(download=download))

    def arguments(self, *, download: bool = False) -> dict[str, Any]:
        """For `build_model`."""
        options = ({"config": self.encoder} if self.encoder else {}) | self.options
        arguments = self.model_dump(include={"name", "input_shape", "pretrained"})
        arguments |= {"options": options, "num_classes": self.outputs}
        return arguments if download else without_download(**arguments)

    def holding(self, posterior: Posterior) -> nn.Module:
        """A new network that is the posterior's classifier."""
        with seeded(0):
            model = restore(self.build() if self.is_users_code else deepcopy(_built(self.model_dump_json())), posterior)
        # Convolutions run up to half again as fast channels last, but a user's `view` of their output would fail.
        return model if self.is_users_code else model.to(memory_format=torch.channels_last)


@lru_cache(maxsize=1)
def _built(described: str) -> nn.Module:
    """Copying a network is much quicker than drawing its random weights again."""
    with seeded(0):
        return Network.model_validate_json(described).build()


def _identity(name: str) -> object:
    if ":" in name:
        return source_digest(name)
    if is_encoder(name) and Path(name).is_dir():
        return sorted(file_digest(Path(file)) for file in visible_files(Path(name)))
    return name if _own_model(name) else locate(name)


def _own_model(name: str) -> Callable[..., nn.Module] | None:
    return LEARNERS[name].own_model if name in LEARNERS else None
