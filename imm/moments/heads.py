"""The heads that a state dict cannot hold, and having a model answer with one."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from imm.models.head import head_layer
from imm.moments.classes import Moments
from imm.moments.quadratic import QuadraticHead
from imm.moments.taps import Listener, taps_of
from imm.posterior import Posterior

DEEP_ROWS = ("deep_weight", "deep_bias")
"""The names in a posterior's moments of the linear head over all features, the taps' too."""


class DeepHead(nn.Module):
    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight, persistent=False)
        self.register_buffer("bias", bias, persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return nn.functional.linear(features.to(self.weight.dtype), self.weight, self.bias)


def head_tensors(posterior: Posterior) -> dict[str, Tensor]:
    """Those of a posterior's moments that its head answers from: none if the state dict is the whole model."""
    kind = posterior.details.get("head") if posterior.moments else None
    names = {"deep": DEEP_ROWS, "quadratic": tuple(posterior.moments)}.get(str(kind), ())
    return {name: posterior.moments[name] for name in names}


def moment_head_of(posterior: Posterior) -> nn.Module | None:
    if not (tensors := head_tensors(posterior)):
        return None
    return DeepHead(*tensors.values()) if posterior.details["head"] == "deep" else QuadraticHead(Moments.of(posterior))


class _Answer(nn.Module):
    """Answers in the place of the layer whose child it is. It adds nothing to a state dict."""

    def __init__(self, layer: nn.Module, head: nn.Module, listener: Listener) -> None:
        super().__init__()
        self.head, self._listener = head, listener
        self._hook = layer.register_forward_hook(self._answer)

    def _answer(self, layer: nn.Module, inputs: tuple[Tensor, ...], outputs: Tensor) -> Tensor:
        return cast(Tensor, self.head(self._listener.features(inputs[0])).to(outputs.dtype))

    def close(self) -> None:
        self._hook.remove()
        self._listener.close()


def use_moment_head(model: nn.Module, posterior: Posterior) -> None:
    """Have the model answer with the posterior's deep or quadratic head if it has one, else by its weights."""
    use_own_weights(model, posterior.head)
    if (head := moment_head_of(posterior)) is not None:
        layer = head_layer(model, posterior.head)
        answer = _Answer(layer, head, Listener(model, taps_of(posterior)))
        layer.add_module("answer", answer.to(layer.get_parameter("weight").device))


def use_own_weights(model: nn.Module, head: Sequence[str]) -> None:
    if isinstance(answer := getattr(layer := head_layer(model, head), "answer", None), _Answer):
        answer.close()
        del layer.answer
