"""The classification loss."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from imm.hardware import device_of
from imm.models.outputs import Inputs, logits_of

Loss = Callable[[Inputs, Tensor], Tensor]
Softmaxes = Sequence[Sequence[int]]
"""Disjoint groups of outputs. An example competes only within its label's group. No groups: all outputs."""


def restrictor(softmaxes: Softmaxes, device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
    """Return a function of (logits, labels) that sets the logits outside each label's group to −∞."""
    if not softmaxes:
        return lambda logits, labels: logits
    group = torch.full((max(map(max, softmaxes)) + 1,), -1, device=device)
    for number, outputs in enumerate(softmaxes):
        group[list(outputs)] = number
    return lambda logits, labels: logits[:, : len(group)].masked_fill(group != group[labels, None], -torch.inf)


def cross_entropy(model: nn.Module, softmaxes: Softmaxes = ()) -> Loss:
    restrict = restrictor(softmaxes, device_of(model))
    return lambda inputs, labels: nn.functional.cross_entropy(restrict(logits_of(model, inputs), labels), labels)
