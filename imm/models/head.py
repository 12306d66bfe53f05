"""A classifier's output layers: finding them, and giving them a row for each class."""

import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from imm.errors import ImmError
from imm.models.adapters import fit_adapter_ranks
from imm.models.flow import OTHER_PARAMETER, LastLayers
from imm.models.flow import WEIGHT_LAYERS as WEIGHT_LAYERS
from imm.models.outputs import Inputs, evaluating, logits_of, output_of
from imm.models.wrappers import CHECKPOINT_WRAPPER, eagerly, stored_name
from imm.posterior import Posterior


def call_order(model: nn.Module, inputs: Inputs) -> tuple[list[str], Tensor]:
    """Run the model, and return its modules' names in the order that they finish, and the logits."""
    called: list[str] = []
    hooks = [
        module.register_forward_hook(lambda *_, name=name: called.append(name))
        for name, module in model.named_modules()
    ]
    try:
        with evaluating(model), eagerly(model), torch.no_grad():
            return called, logits_of(model, inputs)
    finally:
        for hook in hooks:
            hook.remove()


def find_head(model: nn.Module, inputs: Inputs) -> tuple[str, ...]:
    """Name every tensor that has one row for each class, or nothing if plain layers do not make the logits.

    The first is the weight of the main output layer. Then come any layers that are added to it, such as a second
    head or an adapter, and last the auxiliary heads that only run in training.
    """
    with evaluating(model), LastLayers(model) as flow:
        logits = logits_of(model, inputs)
    layers, last = dict(model.named_modules()), flow.of(logits)
    fitting = [name for name, layer in layers.items() if _has_rows(layer, logits.shape[1])]
    names = [name for name in dict.fromkeys(flow.called) if name in last and name in fitting]
    if not names or OTHER_PARAMETER in last:
        return ()
    # An adapter reads fewer features than the layer that it adapts, and has no bias.
    names.sort(key=lambda name: (layers[name].bias is None, -layers[name].get_parameter("weight")[0].numel()))
    if idle := [name for name in fitting if name not in flow.called]:
        in_training = _output_layers_in_training(model, inputs)
        names += [name for name in idle if name in in_training]
    own = [f"{name}.{key}" for name in names for key, _ in layers[name].named_parameters(recurse=False)]
    return tuple(stored_name(name).lstrip(".") for name in own)


def _has_rows(layer: nn.Module, rows: int) -> bool:
    return isinstance(layer, WEIGHT_LAYERS) and isinstance(layer.weight, nn.Parameter) and len(layer.weight) == rows


def _output_layers_in_training(model: nn.Module, inputs: Inputs) -> set[str]:
    with evaluating(model), LastLayers(model) as flow, torch.random.fork_rng(devices=[]):
        for module in model.modules():
            # A layer with buffers of its own, such as BatchNorm, would learn from these inputs.
            module.training = next(module.buffers(recurse=False), None) is None
        try:
            return flow.of(output_of(model, inputs))
        except RuntimeError:
            # Inception's auxiliary head needs larger images than the rest of it, and cannot train on these.
            return set()


def head_layers(model: nn.Module, head: Sequence[str]) -> list[nn.Module]:
    """The layers that own the head's tensors, the main one first."""
    layers = [model.get_submodule(name) for name in dict.fromkeys(name.rpartition(".")[0] for name in head)]
    return [getattr(layer, CHECKPOINT_WRAPPER, layer) for layer in layers]


def head_layer(model: nn.Module, head: Sequence[str]) -> nn.Module:
    """The main output layer, whose input is the model's last features."""
    return head_layers(model, head)[0]


def resize_head(model: nn.Module, head: Sequence[str], rows: int) -> None:
    """Keep the head's first rows. New rows are drawn from torch's global generator, as `nn.Linear` does."""
    for layer in head_layers(model, head):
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
    if any(len(model.get_parameter(name)) != len(posterior.classes) for name in posterior.head):
        with torch.random.fork_rng(devices=[]):
            resize_head(model, posterior.head, len(posterior.classes))
    load_state(model, posterior.mean)


def load_state(model: nn.Module, state: Mapping[str, Tensor], *, strict: bool = True) -> tuple[list[str], list[str]]:
    """Load tensors that have lost torch's record of the layers' versions, which MNASNet insists on.

    Returns the names that are missing from `state`, and those that the model does not have.
    """
    fit_adapter_ranks(model, state)
    versioned: Any = OrderedDict(state)
    versioned._metadata = getattr(model.state_dict(), "_metadata", None)
    missing, extra = model.load_state_dict(versioned, strict)
    return missing, extra


class Headed(nn.Module):
    """A backbone that returns features, followed by a linear head."""

    def __init__(self, backbone: nn.Module, head: nn.Linear) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        logits: Tensor = self.head(self.backbone(*args, **kwargs))
        return logits


def with_head(backbone: nn.Module, inputs: Inputs, classes: int) -> Headed:
    """Put a linear head on a model that returns one vector of features for each of these inputs."""
    with evaluating(backbone), torch.no_grad():
        features = output_of(backbone, inputs)
    if not isinstance(features, Tensor) or features.ndim != 2:
        raise ImmError("A model without an output layer must return features of shape [examples, features].")
    return Headed(backbone, nn.Linear(features.shape[1], classes).to(features))
