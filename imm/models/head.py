"""A classifier's output layer: finding it, and giving it a row for each class."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from imm.errors import ImmError
from imm.models.outputs import Inputs, evaluating, logits_of
from imm.posterior import Posterior

WEIGHT_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def call_order(model: nn.Module, inputs: Inputs) -> tuple[list[str], Tensor]:
    """Run the model, and return its modules' names in the order that they finish, and the logits."""
    called: list[str] = []
    hooks = [
        module.register_forward_hook(lambda *_, name=name: called.append(name))
        for name, module in model.named_modules()
    ]
    try:
        with evaluating(model), torch.no_grad():
            return called, logits_of(model, inputs)
    finally:
        for hook in hooks:
            hook.remove()


def find_head(model: nn.Module, inputs: Inputs) -> tuple[str, ...]:
    """Name the weight and bias of the layer that makes the logits, or nothing if no plain layer does."""
    called, logits = call_order(model, inputs)
    for name in reversed(called):
        layer = model.get_submodule(name)
        own = [f"{name}.{key}".lstrip(".") for key, _ in layer.named_parameters(recurse=False)]
        if isinstance(layer, WEIGHT_LAYERS):
            plain = isinstance(layer.weight, nn.Parameter) and len(layer.weight) == logits.shape[1]
            return tuple(own) if plain else ()
        if own and name:
            break
    return ()


def head_layer(model: nn.Module, head: Sequence[str]) -> nn.Module:
    return model.get_submodule(head[0].rpartition(".")[0])


def resize_head(model: nn.Module, head: Sequence[str], rows: int) -> None:
    """Keep the head's first rows. New rows are drawn from torch's global generator, as `nn.Linear` does."""
    layer = head_layer(model, head)
    bound = 1 / math.sqrt(math.prod(layer.get_parameter("weight").shape[1:]))
    for name, old in list(layer.named_parameters(recurse=False)):
        new = torch.empty(rows, *old.shape[1:]).uniform_(-bound, bound).to(old)
        new[: len(old)] = old.detach()[:rows]
        setattr(layer, name, nn.Parameter(new, old.requires_grad))
    setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", rows)


def add_classes(model: nn.Module, head: Sequence[str], classes: Sequence[str], new: Sequence[str]) -> tuple[str, ...]:
    """Grow the head by the classes that it lacks, and return all its classes. Known ones keep their rows."""
    grown = tuple(dict.fromkeys([*classes, *new]))
    if len(grown) > len(classes):
        if not head:
            raise ImmError("The model does not end in a linear layer, so it cannot grow. Use a fixed head.")
        resize_head(model, head, len(classes))
        resize_head(model, head, len(grown))
    return grown


def load_posterior(model: nn.Module, posterior: Posterior) -> None:
    """Load a posterior's mean, first giving the head as many rows as the posterior has classes."""
    if posterior.head and len(model.get_parameter(posterior.head[0])) != len(posterior.classes):
        with torch.random.fork_rng(devices=[]):
            resize_head(model, posterior.head, len(posterior.classes))
    model.load_state_dict(posterior.mean)
