"""The paper's L2 transfer and drop transfer. Weight transfer is just not resetting the model."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from imm.errors import ImmError
from imm.models.convolutions import fast_convolutions
from imm.models.forwards import replaced_forward
from imm.models.head import WEIGHT_LAYERS, call_order
from imm.models.outputs import Inputs
from imm.models.wrappers import eagerly
from imm.training.dropout import dropout_mask


class L2Transfer:
    """The penalty λ‖θ − μ‖², where μ is the model's weights when this is made.

    Add `value()` to the loss, or call `add_gradient()` after `backward()`, which is faster.
    `head` says how many rows of each head tensor were learnt before; later rows are new, and free to move.
    """

    def __init__(self, model: nn.Module, strength: float, head: Mapping[str, int] | None = None) -> None:
        self.strength = strength
        self._terms = [
            (parameter, parameter.detach().clone(), (head or {}).get(name))
            for name, parameter in model.named_parameters()
            if parameter.requires_grad
        ]

    def value(self) -> Tensor:
        distances = [_first(now - anchor, rows).square().sum() for now, anchor, rows in self._terms]
        return self.strength * torch.stack(distances).sum()

    def add_gradient(self) -> None:
        for parameter, _, _ in self._terms:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        for (parameter, _, rows), (now, anchor) in zip(self._terms, self._pairs(), strict=True):
            gradient = _first(cast(Tensor, parameter.grad), rows)
            gradient.add_(now, alpha=2 * self.strength).sub_(anchor, alpha=2 * self.strength)

    def descend(self, rate: float) -> None:
        """Take plain SGD's step on the penalty alone, which is one pass over the weights and not two."""
        for now, anchor in self._pairs():
            now.lerp_(anchor, 2 * self.strength * rate)

    def _pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        for parameter, anchor, rows in self._terms:
            now = parameter.detach()
            if anchor.stride() != now.stride():  # training chose another layout, and mixing two is slow
                anchor.data = torch.empty_like(now).copy_(anchor)
            yield _first(now, rows), _first(anchor, rows)


def _first(tensor: Tensor, rows: int | None) -> Tensor:
    return tensor if rows is None else tensor[:rows]


@contextmanager
def drop_transfer(model: nn.Module, rate: float, inputs: Inputs) -> Iterator[list[str]]:
    """Inside the block, dropout's zero point is the weights that the model has now: z₀ + dropout(z − z₀).

    It covers each linear and convolution layer that the model calls on `inputs`, but for the last, and
    switches off the dropout layers after the first of them. A convolution's node is a channel.
    Yields the names of the other layers that have parameters.
    """
    if not 0 <= rate < 1:
        raise ImmError(f"The drop transfer rate must be from 0 to below 1, not {rate}.")
    modules = dict(model.named_modules())
    called, _ = call_order(model, inputs)
    weighted = [name for name in called if isinstance(modules[name], WEIGHT_LAYERS)]
    covered = dict.fromkeys(name for name in weighted if name != weighted[-1])
    after_first = called[called.index(weighted[0]) :] if covered else []
    dropouts = [modules[name] for name in after_first if isinstance(modules[name], nn.modules.dropout._DropoutNd)]
    with ExitStack() as stack:
        stack.enter_context(eagerly(model))
        anchors = {name: _frozen_copy(modules[name], stack) for name in covered}
        stack.enter_context(replaced_forward(dropouts, lambda layer, inputs: inputs))
        for name, anchor in anchors.items():
            stack.enter_context(modules[name].register_forward_hook(partial(_drop_towards, anchor, rate)))
        yield [
            name
            for name, module in modules.items()
            if name not in weighted and next(module.parameters(recurse=False), None) is not None
        ]


def _drop_towards(
    anchor: Callable[[torch.dtype], nn.Module],
    rate: float,
    layer: nn.Module,
    inputs: tuple[Tensor, ...],
    outputs: Tensor,
) -> Tensor:
    if not layer.training:
        return outputs
    nodes = outputs.shape if isinstance(layer, nn.Linear) else (*outputs.shape[:2], *[1] * (outputs.ndim - 2))
    return torch.lerp(anchor(outputs.dtype).forward(*inputs), outputs, dropout_mask(outputs, nodes, rate))


def _frozen_copy(layer: nn.Module, stack: ExitStack) -> Callable[[torch.dtype], nn.Module]:
    """The layer as it is now, in any type. Autocast would convert its weights anew at each step."""
    frozen = copy.deepcopy(layer).requires_grad_(False)

    @cache
    def converted(dtype: torch.dtype) -> nn.Module:
        one: Any = copy.deepcopy(frozen).to(dtype)
        if isinstance(layer.weight, nn.Parameter):
            one.weight.data = torch.empty_like(layer.weight, dtype=dtype).copy_(one.weight)  # in training's layout
        stack.enter_context(fast_convolutions(one))
        return cast(nn.Module, one)

    return converted
