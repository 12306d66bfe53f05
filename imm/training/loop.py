"""The one training loop."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import nn

from imm.data.examples import Examples
from imm.errors import ImmError
from imm.hardware import device_of, fast_products, keep_freed_memory, pick_precision
from imm.models.convolutions import fast_convolutions
from imm.models.gradients import differentiable_recurrence, guard_batch_of_one, safe_narrow_strides
from imm.seeds import derive_seed, seeded
from imm.training.descent import Penalty, descent, make_optimizer, scheduled
from imm.training.dropout import fast_dropout
from imm.training.losses import Loss, cross_entropy
from imm.training.modes import channels_last, training_mode
from imm.training.resume import EpochCheckpoint
from imm.training.settings import Training

# Reading the loss waits for the device, so it is checked only this often.
CHECK_EVERY = 50

Progress = Callable[[int, int, float], None]
"""Called every few steps with the steps done, the steps planned and the mean loss since the last call."""


class DivergedError(ImmError):
    """The loss or the weights turned NaN or infinite."""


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
    checkpoint: Path | None = None,
    evaluation_mode: bool = False,
) -> None:
    """Train the parameters that require gradients, in place and on the model's device.

    With `checkpoint`, long training is saved to that file between epochs, and goes on from it if it exists.
    With `evaluation_mode`, dropout is off and BatchNorm keeps its statistics, in the backward pass too.
    """
    keep_freed_memory()
    device = device_of(model)
    loss = loss or cross_entropy(model)
    recipe = (settings.optimizer, settings.schedule, settings.momentum, settings.weight_decay)
    plain = optimizer is None and recipe == ("sgd", "constant", 0, 0)
    optimizer = optimizer or make_optimizer(model, settings)
    optimizer.zero_grad()
    descend = descent(optimizer, penalties, plain=plain)
    autocast = torch.autocast(device.type, torch.bfloat16, pick_precision(settings.precision, device) == "bfloat16")
    steps_in_epoch = math.ceil(len(examples) / settings.batch_size)
    steps = settings.epochs * steps_in_epoch
    recent: list[torch.Tensor] = []

    def rehearse() -> None:
        for batch in examples.select(torch.arange(min(2, len(examples)))).batches(2, device=device):
            loss(*batch)

    with (
        scheduled(optimizer, settings, steps) as scheduler,
        training_mode(model, settings, evaluation_mode) as needs_pairs,
        differentiable_recurrence(model),
        safe_narrow_strides(model),
        channels_last(model, optimizer, rehearse),
        fast_dropout(model),
        fast_convolutions(model),
        fast_products(),
    ):
        saved = None
        if checkpoint:
            described = repr((settings, seed, evaluation_mode, device.type, examples.digest))
            saved = EpochCheckpoint(checkpoint, model, optimizer, scheduler, described)
        for epoch in range(saved.load() if saved else 0, settings.epochs):
            epoch_seed = derive_seed(seed, epoch)
            batches = examples.batches(
                settings.batch_size, device=device, seed=epoch_seed, augment=settings.augment, mirror=settings.mirror
            )
            with seeded(epoch_seed):
                for step, (inputs, labels) in enumerate(batches, epoch * steps_in_epoch + 1):
                    if len(labels) > 1 or not needs_pairs:
                        with autocast:
                            batch_loss = loss(inputs, labels)
                        if len(labels) == 1:
                            guard_batch_of_one(batch_loss)
                        batch_loss.backward()
                        descend()
                        recent.append(batch_loss.detach())
                    if scheduler:
                        scheduler.step()
                    if recent and (len(recent) == CHECK_EVERY or step % steps_in_epoch == 0):
                        mean_loss, recent = torch.stack(recent).mean().item(), []
                        if not math.isfinite(mean_loss):
                            raise _diverged(epoch + 1, settings, penalties)
                        if progress:
                            progress(step, steps, mean_loss)
            if saved:
                saved.save(epoch + 1)
    if not all(parameter.detach().sum().isfinite() for parameter in model.parameters()):
        raise _diverged(settings.epochs, settings, penalties)


def _diverged(epoch: int, settings: Training, penalties: Sequence[Penalty]) -> ImmError:
    also = " or the penalty's strength" if penalties else ""
    return DivergedError(
        f"The loss diverged to NaN or infinity in epoch {epoch}. "
        f"Lower learning_rate (now {settings.learning_rate:g}){also}."
    )
