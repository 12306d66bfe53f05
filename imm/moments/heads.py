"""The heads that a state dict cannot hold, and having a model answer with one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor, nn

from imm.models.head import head_layer
from imm.moments.classes import Moments
from imm.moments.quadratic import QuadraticHead
from imm.moments.taps import Listener, Tap, taps_of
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
    names = {"deep": DEEP_ROWS, "quadratic": tuple(posterior.moments)}.get(_kind(posterior), ())
    return {name: posterior.moments[name] for name in names}


def moment_head_of(posterior: Posterior) -> nn.Module | None:
    if _kind(posterior) == "deep":
        return DeepHead(*(posterior.moments[name] for name in DEEP_ROWS))
    return QuadraticHead(Moments.of(posterior)) if _kind(posterior) == "quadratic" else None


def _kind(posterior: Posterior) -> str:
    return str(posterior.details.get("head", "")) if posterior.moments else ""


class _Answer(nn.Module):
    """Answers in the place of the layer whose child it is. It adds nothing to a state dict."""

    def __init__(self, head: nn.Module, taps: Sequence[Tap]) -> None:
        super().__init__()
        self.head, self._taps = head, taps

    def attach(self, model: nn.Module, layer: nn.Module) -> None:
        self._listener, self._hook = Listener(model, self._taps), layer.register_forward_hook(self._answer)
        layer.add_module("answer", self)
        # Other weights would make the moments stale.
        if _detach not in layer._load_state_dict_post_hooks.values():
            layer.register_load_state_dict_post_hook(_detach)

    def _answer(self, layer: nn.Module, inputs: tuple[Tensor, ...], outputs: Tensor) -> Tensor:
        return cast(Tensor, self.head(self._listener.features(inputs[0])).to(outputs.dtype))


def _detach(layer: nn.Module, *_: object) -> None:
    if answer := _answer_of(layer):
        answer._hook.remove()
        answer._listener.close()
        del layer.answer


def _answer_of(layer: nn.Module) -> _Answer | None:
    return next((child for child in layer.children() if isinstance(child, _Answer)), None)


def use_moment_head(model: nn.Module, posterior: Posterior) -> None:
    """Have the model answer with the posterior's deep or quadratic head if it has one, else by its weights."""
    use_own_weights(model)
    if (head := moment_head_of(posterior)) is not None:
        layer = head_layer(model, posterior.head)
        _Answer(head, taps_of(posterior)).to(layer.get_parameter("weight").device).attach(model, layer)


def use_own_weights(model: nn.Module) -> None:
    for layer in list(model.modules()):
        _detach(layer)


@contextmanager
def own_weights(model: nn.Module) -> Iterator[None]:
    """Inside the block, the model is what its state dict says."""
    answers = {layer: answer for layer in model.modules() if (answer := _answer_of(layer))}
    use_own_weights(model)
    try:
        yield
    finally:
        for layer, answer in answers.items():
            answer.attach(model, layer)
