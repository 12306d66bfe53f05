"""The optimisers, their schedules, and the update of the weights that follows each backward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, LRScheduler, OneCycleLR

from imm.errors import ImmError
from imm.hardware import device_of
from imm.training.settings import Training
from imm.training.transfer import L2Transfer


class Penalty(Protocol):
    def add_gradient(self) -> None:
        """Add the penalty's gradient to the parameters' gradients."""


def make_optimizer(model: nn.Module, settings: Training) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise ImmError("The model has no parameter that requires a gradient, so there is nothing to train.")
    rate, decay, fused = settings.learning_rate, settings.weight_decay, device_of(model).type == "cpu" or None
    if settings.optimizer == "sgd":
        return torch.optim.SGD(parameters, rate, settings.momentum, weight_decay=decay, fused=fused)
    return torch.optim.AdamW(parameters, rate, weight_decay=decay, fused=fused)


@contextmanager
def scheduled(optimizer: torch.optim.Optimizer, settings: Training, steps: int) -> Iterator[LRScheduler | None]:
    """Yield the scheduler, or None for a constant rate. Afterwards the optimiser has its own rates again."""
    rates = [group["lr"] for group in optimizer.param_groups]
    try:
        if settings.schedule == "one-cycle" and steps:
            yield OneCycleLR(optimizer, rates, total_steps=steps, cycle_momentum=False)
        else:
            yield CosineAnnealingLR(optimizer, steps) if settings.schedule == "cosine" else None
    finally:
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
            group.pop("initial_lr", None)


def descent(optimizer: torch.optim.Optimizer, penalties: Sequence[Penalty], *, plain: bool) -> Callable[[], None]:
    """Return a function that applies the gradients and the penalties, and then clears the gradients.

    `plain` promises SGD with no momentum, decay or schedule. That is one addition, and on a small network the
    optimiser's own bookkeeping costs more.
    """
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    pulls = [penalty for penalty in penalties if plain and isinstance(penalty, L2Transfer)]
    others = [penalty for penalty in penalties if penalty not in pulls]

    def descend() -> None:
        for penalty in others:
            penalty.add_gradient()
        if plain:
            rate = optimizer.param_groups[0]["lr"]
            for pull in pulls:
                pull.descend(rate)
            for parameter in parameters:
                if parameter.grad is not None:
                    parameter.detach().add_(parameter.grad, alpha=-rate)
        else:
            optimizer.step()
        for parameter in parameters:
            parameter.grad = None

    return descend
