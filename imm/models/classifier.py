"""A classifier as one module: a backbone, the features that are read from it, and a head."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from imm.models.features import Cosines, Features, Reading
from imm.models.novelty import Novelty
from imm.models.wrappers import eagerly
from imm.posterior import Posterior

NEVER = -1e4
"""The logit of a class that is not served."""


class LinearHead(nn.Module):
    """A linear function of the features, `softened` if it has a knee, plus a share of the backbone's own logits."""

    rows: Tensor
    trust: Tensor
    knee: Tensor | None
    offset: Tensor | None

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(tensors["weight"]), nn.Parameter(tensors["bias"])
        # For each class, the backbone's output that stands for it, and what that output is multiplied by.
        self.register_buffer("rows", tensors["rows"])
        self.register_buffer("trust", tensors["trust"])
        # The log priors are added after the softening. A head without a knee has them in its bias.
        self.register_buffer("knee", tensors.get("knee"))
        self.register_buffer("offset", tensors.get("offset"))

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            scores = nn.functional.linear(features.to(self.weight.dtype), self.weight, self.bias)
            if self.knee is not None and self.offset is not None:
                scores = softened(scores, self.knee) + self.offset
            return scores + self.trust * logits.index_select(1, self.rows)


def softened(scores: Tensor, knee: Tensor | float) -> Tensor:
    """Beyond the knee, scores grow only as a logarithm, since classes have heavier tails than Gaussians do."""
    return knee * (scores / knee).asinh()


class Classifier(nn.Module):
    """It takes the backbone's inputs and returns logits. Its state dict is the whole model."""

    def __init__(self, backbone: nn.Module, features: Features, head: nn.Module, novelty: Novelty | None) -> None:
        super().__init__()
        self.backbone, self.features, self.head, self.novelty = backbone, features, head, novelty
        self._is_wrapped = any(
            isinstance(one, nn.DataParallel) or one._compiled_call_impl or "_orig_mod" in one._modules
            for one in backbone.modules()
        )
        features.attach(backbone)

    def forward(self, inputs: Tensor | None = None, **named: Tensor) -> Tensor:
        logits: Tensor = self.head(*self._read(inputs, named))
        return logits

    def with_novelty(self, inputs: Tensor | None = None, **named: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and each input's `Novelty`, which is NaN for a model that has no measure of it."""
        features, own = self._read(inputs, named)
        unknown = torch.full_like(features[:, 0], torch.nan)
        return self.head(features, own), unknown if self.novelty is None else self.novelty(features)

    def _read(self, inputs: Tensor | None, named: Mapping[str, Tensor]) -> Any:
        with eagerly(self.backbone) if self._is_wrapped else nullcontext():
            return self.features(self.backbone, named if inputs is None else inputs)


def part_of(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Copies of the tensors whose names start with the prefix, without it."""
    return {name.removeprefix(prefix): tensors[name].clone() for name in tensors if name.startswith(prefix)}


def features_in(posterior: Posterior) -> Features:
    cosines = part_of(posterior.readout, "features.cosines.")
    return Features([Reading(*one) for one in posterior.details["readings"]], Cosines(cosines) if cosines else None)
