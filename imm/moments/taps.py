"""Taps: the pooled inputs of earlier layers, which keep what the last layer has thrown away."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from imm.errors import ImmError
from imm.models.head import WEIGHT_LAYERS
from imm.models.outputs import Inputs, evaluating, logits_of
from imm.posterior import Posterior

MOST_FEATURES = 2048
FINEST_GRID = 4
# Keeps the root's slope finite at zero.
SOFTENING = 1e-6

Hook = Callable[[str, nn.Module, tuple[Tensor, ...]], None]


class Tap(NamedTuple):
    layer: str
    grid: int
    """Into how many cells each side of the layer's input is averaged."""
    scale: float


def taps_of(posterior: Posterior | None) -> list[Tap]:
    return [Tap(*tap) for tap in posterior.details.get("taps", ())] if posterior else []


def pooled(layer: nn.Module, inputs: Tensor, grid: int) -> Tensor:
    """The signed root of each cell's mean, which is closer to a Gaussian than the mean is."""
    if isinstance(layer, nn.Linear):
        inputs = inputs.flatten(1, -2).mT
    for side in range(2, inputs.ndim):
        if inputs.shape[side] < grid:
            inputs = inputs.repeat_interleave(grid, side)
        inputs = torch.stack([cell.mean(side) for cell in inputs.tensor_split(grid, side)], side)
    means = inputs.flatten(1).float()
    return means / (means.abs() + SOFTENING).sqrt()


class Listener:
    """Collects the taps' features as a model runs. Threads that share the model do not see each other's."""

    def __init__(self, model: nn.Module, taps: Sequence[Tap]) -> None:
        self._taps = list(taps)
        self._heard: dict[tuple[int, str], Tensor] = {}
        self._hooks = [
            model.get_submodule(tap.layer).register_forward_pre_hook(partial(self._hear, tap)) for tap in taps
        ]

    def _hear(self, tap: Tap, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._heard[threading.get_ident(), tap.layer] = tap.scale * pooled(layer, inputs[0], tap.grid)

    def features(self, last: Tensor) -> Tensor:
        """The head's input, followed by the taps' features from the same call of the model."""
        try:
            heard = [self._heard.pop((threading.get_ident(), tap.layer)) for tap in self._taps]
        except KeyError as error:
            skipped = error.args[0][1]
            raise ImmError(f"The head reads {skipped}, which the model skipped this time. Set plain_head.") from None
        return torch.cat([last.float(), *heard], 1) if heard else last

    def __getstate__(self) -> dict[str, object]:
        """A call that stopped short of the head leaves tensors that cannot be copied."""
        return vars(self) | {"_heard": {}}

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


def choose_taps(model: nn.Module, head: nn.Module, inputs: Inputs) -> list[Tap]:
    """Layers spread over the depth, as many and as finely pooled as fit, each scaled to vary like the head's input.

    A model of tokens gets none, since their mean would depend on the padding.
    """
    if not isinstance(inputs, Tensor) or not inputs.is_floating_point():
        return []
    alone = _layer_inputs(model, head, inputs[:1])
    layers = {name: model.get_submodule(name) for name, one in alone.items() if _has_positions(one)}
    names = _spread({name: pooled(layer, alone[name], 1).shape[1] for name, layer in layers.items()})
    if not names:
        return []

    def grids(finest: int) -> dict[str, int]:
        sides = {name: [1] if isinstance(layers[name], nn.Linear) else alone[name].shape[2:] for name in names}
        return {name: min(finest, *sides[name]) for name in names}

    def width(finest: int) -> int:
        return sum(pooled(layers[name], alone[name], grid).shape[1] for name, grid in grids(finest).items())

    chosen = grids(max(grid for grid in range(1, FINEST_GRID + 1) if width(grid) <= MOST_FEATURES))
    return list(_scaled(model, head, inputs, chosen))


def _has_positions(one_example: Tensor) -> bool:
    # A nested tensor shows that the model masks padding.
    return not one_example.is_nested and one_example.ndim > 2 and len(one_example) == 1


def _scaled(model: nn.Module, head: nn.Module, inputs: Tensor, grids: Mapping[str, int]) -> Iterator[Tap]:
    heard: dict[str, list[Tensor]] = {}

    def hear(name: str, layer: nn.Module, given: tuple[Tensor, ...]) -> None:
        heard.setdefault(name, []).append(given[0] if layer is head else pooled(layer, given[0], grids[name]))

    _run(model, inputs, {"": head} | {name: model.get_submodule(name) for name in grids}, hear)
    spread = {name: _deviation(torch.cat(all_).float()) for name, all_ in heard.items()}
    for name, grid in grids.items():
        # A layer that sees windows or positions as its batch has no row for each example.
        if sum(map(len, heard.get(name, ()))) == len(inputs):
            yield Tap(name, grid, spread[""] / spread[name] if spread[""] and spread[name] else 1.0)


def _deviation(features: Tensor) -> float:
    """With a floor, since a barely trained network's features can vary by no more than their rounding."""
    return float((features.var(0, correction=0).mean() + 1e-4 * features.square().mean()).sqrt())


def _layer_inputs(model: nn.Module, head: nn.Module, inputs: Tensor) -> dict[str, Tensor]:
    """What each layer after the first and before the head is given, if it is called once and no other had that."""
    calls: list[tuple[str, Tensor]] = []
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, WEIGHT_LAYERS)}
    _run(model, inputs, layers, lambda name, layer, given: calls.extend((name, one) for one in given[:1]))
    names = [name for name, _ in calls]
    last = next((number for number, name in enumerate(names) if layers[name] is head), 0)
    first = {id(given): name for name, given in reversed(calls)}
    return {name: given for name, given in calls[1:last] if names.count(name) == 1 and first[id(given)] == name}


def _run(model: nn.Module, inputs: Tensor, layers: Mapping[str, nn.Module], hear: Hook) -> None:
    with ExitStack() as hooks, evaluating(model), torch.no_grad():
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(hear, name)))
        logits_of(model, inputs)


def _spread(widths: Mapping[str, int]) -> list[str]:
    """Cut the layers into as many stretches as fit, and take the last of the narrowest in each."""
    names = list(widths)
    for count in range(len(names), 0, -1):
        bounds = [number * len(names) // count for number in range(count + 1)]
        chosen = [min(reversed(names[start:end]), key=widths.__getitem__) for start, end in pairwise(bounds)]
        if sum(widths[name] for name in chosen) <= MOST_FEATURES:
            return chosen
    return []
