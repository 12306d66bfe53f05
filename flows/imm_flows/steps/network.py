"""A network's architecture, as steps refer to it."""

from collections.abc import Callable
from typing import Any

from torch import nn

from imm.factories import source_digest
from imm.models.catalogue import build_model, call_factory, locate
from imm.models.restore import restore
from imm.posterior import Posterior
from imm.seeds import seeded
from imm.training.learners import LEARNERS
from imm_flows.config.model import Model
from imm_flows.store.records import Content, json_digest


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
        identity: object = model.name if _own_model(model.name) else locate(model.name)
        if ":" in model.name:
            identity = [model.name.rpartition(":")[2], source_digest(model.name)]
        fields: dict[str, Any] = {
            "options": model.options,
            "input_shape": input_shape,
            "outputs": outputs,
            "pretrained": model.pretrained,
        }
        return cls(digest=json_digest([identity, fields]), name=model.name, **fields)

    @property
    def is_users_code(self) -> bool:
        return ":" in self.name

    def build(self, *, download: bool = False) -> nn.Module:
        if own := _own_model(self.name):
            return call_factory(self.name, own, {"input_shape": self.input_shape, **self.options}, {})
        return build_model(**self.arguments(download=download))

    def arguments(self, *, download: bool = False) -> dict[str, Any]:
        """For `build_model`."""
        # torchvision's published weights can change the architecture, so it always gets them.
        pretrained = self.pretrained and (download or locate(self.name)[0] == "torchvision")
        return self.model_dump(include={"name", "input_shape", "options"}) | {
            "num_classes": self.outputs,
            "pretrained": pretrained,
        }

    def holding(self, posterior: Posterior) -> nn.Module:
        """A new network that is the posterior's classifier."""
        with seeded(0):
            return restore(self.build(), posterior)


def _own_model(name: str) -> Callable[..., nn.Module] | None:
    return LEARNERS[name].own_model if name in LEARNERS else None
