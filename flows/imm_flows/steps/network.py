"""A network's architecture, as steps refer to it."""

from typing import Any

from torch import nn

from imm.errors import ImmError
from imm.factories import source_digest
from imm.models.catalogue import build_model, call_factory, locate
from imm.models.head import load_posterior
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
        identity: object = model.name if model.name in LEARNERS else locate(model.name)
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
        if self.name in LEARNERS and (own := LEARNERS[self.name].own_model):
            return call_factory(self.name, own, {"input_shape": self.input_shape, **self.options}, {})
        # torchvision's published weights can change the architecture, so it always gets them.
        pretrained = self.pretrained and (download or locate(self.name)[0] == "torchvision")
        return build_model(self.name, self.input_shape, self.outputs, self.options, pretrained)

    def holding(self, posterior: Posterior) -> nn.Module:
        """A new network with the posterior's mean as its weights."""
        with seeded(0):
            model = self.build()
            try:
                load_posterior(model, posterior)
            except (RuntimeError, AttributeError) as error:
                cause = " ".join(str(error).split())[:300]
                raise ImmError(
                    f"The stored weights do not fit model '{self.name}' as it is now: {cause}"
                ) from error
        return model
