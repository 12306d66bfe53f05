"""The one training loop."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import nn

from imm.data.examples import Examples
from imm.errors import ImmError
from imm.hardware import device_of, keep_freed_memory, pick_precision
from imm.seeds import derive_seed, seeded
from imm.training.dropout import fast_dropout
from imm.training.losses import Loss, cross_entropy
from imm.training.settings import Training

# Reading the loss waits for the device, so it is checked only this often.
CHECK_EVERY = 50

Progress = Callable[[int, int, float], None]
"""Called every few steps with the steps done, the steps planned and the mean loss since the last call."""


class DivergedError(ImmError):
    """The loss or the weights turned NaN or infinite."""


class Penalty(Protocol):
    def add_gradient(self) -> None:
        """Add the penalty's gradient to the parameters' gradients."""


def train(
    model: nn.Module,
    examples: Examples,
    settings: Training,
    *,
    seed: int = 0,
    loss: Loss | None = None,
    penalties: Sequence[Penalty] = (),
    optimizer: torch.optim.Optimizer | None = None,
    progress: Progress | None = None,
) -> None:
    """Train the parameters that require gradients, in place and on the model's device."""
    keep_freed_memory()
    device = device_of(model)
    loss = loss or cross_entropy(model)
    optimizer = optimizer or make_optimizer(model, settings)
    rates = [group["lr"] for group in optimizer.param_groups]
    mixed = pick_precision(settings.precision, device) == "bfloat16"
    steps_in_epoch = math.ceil(len(examples) / settings.batch_size)
    steps = settings.epochs * steps_in_epoch
    step, recent = 0, []

    with _training_mode(model, settings) as needs_pairs, fast_dropout(model):
        for epoch in range(settings.epochs):
            epoch_seed = derive_seed(seed, epoch)
            batches = examples.batches(settings.batch_size, device=device, seed=epoch_seed, augment=settings.augment)
            with seeded(epoch_seed):
                for inputs, labels in batches:
                    if settings.schedule == "cosine":
                        for group, rate in zip(optimizer.param_groups, rates, strict=True):
                            group["lr"] = rate * (1 + math.cos(math.pi * step / steps)) / 2
                    if len(labels) > 1 or not needs_pairs:
                        with torch.autocast(device.type, torch.bfloat16, enabled=mixed):
                            batch_loss = loss(inputs, labels)
                        optimizer.zero_grad()
                        batch_loss.backward()
                        for penalty in penalties:
                            penalty.add_gradient()
                        optimizer.step()
                        recent.append(batch_loss.detach())
                    step += 1
                    if recent and (len(recent) == CHECK_EVERY or step % steps_in_epoch == 0):
                        mean_loss, recent = torch.stack(recent).mean().item(), []
                        if not math.isfinite(mean_loss):
                            raise _diverged(epoch, settings, penalties)
                        if progress:
                            progress(step, steps, mean_loss)
    optimizer.zero_grad()
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise _diverged(epoch, settings, penalties)


def make_optimizer(model: nn.Module, settings: Training) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise ImmError("The model has no parameter that requires a gradient, so there is nothing to train.")
    rate, decay, fused = settings.learning_rate, settings.weight_decay, device_of(model).type == "cpu" or None
    if settings.optimizer == "sgd":
        return torch.optim.SGD(parameters, rate, settings.momentum, weight_decay=decay, fused=fused)
    return torch.optim.AdamW(parameters, rate, weight_decay=decay, fused=fused)


@contextmanager
def _training_mode(model: nn.Module, settings: Training) -> Iterator[bool]:
    """Yield whether a BatchNorm layer is learning, since it cannot from a batch of one."""
    modes = {module: module.training for module in model.modules()}
    norms = [module for module in modes if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    learning = bool(norms) and settings.batch_norm == "match"
    if learning and settings.batch_size == 1:
        raise ImmError("BatchNorm cannot learn with batch_size 1. Raise it, or set batch_norm to freeze.")
    model.train()
    for norm in norms:
        norm.train(learning)
    try:
        yield learning
    finally:
        for module, mode in modes.items():
            module.training = mode


def _diverged(epoch: int, settings: Training, penalties: Sequence[Penalty]) -> ImmError:
    also = " or the penalty's strength" if penalties else ""
    return DivergedError(
        f"The loss diverged to NaN or infinity in epoch {epoch + 1}. "
        f"Lower learning_rate (now {settings.learning_rate:g}){also}."
    )
