"""The state that a model is put in for training, and is given back from afterwards."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from imm.errors import ImmError
from imm.models.outputs import evaluating
from imm.training.settings import Training


@contextmanager
def training_mode(model: nn.Module, settings: Training, evaluation_mode: bool = False) -> Iterator[bool]:
    """Yield whether a BatchNorm layer is learning, since it cannot from a batch of one."""
    if evaluation_mode:
        with evaluating(model):
            yield False
        return
    modes = {module: module.training for module in model.modules()}
    norms = {
        module: settings.batch_norm == "match" or not _has_statistics(module)
        for module in modes
        if isinstance(module, _BatchNorm)
    }
    if any(norms.values()) and settings.batch_size == 1:
        raise ImmError("BatchNorm cannot learn its statistics with batch_size 1. Raise it.")
    model.train()
    for norm, learns in norms.items():
        norm.train(learns)
    try:
        yield any(norms.values())
    finally:
        for module, mode in modes.items():
            module.training = mode


def _has_statistics(norm: _BatchNorm) -> bool:
    return norm.running_var is not None and bool((norm.running_var != 1).any())


@contextmanager
def channels_last(model: nn.Module, optimizer: torch.optim.Optimizer, rehearse: Callable[[], object]) -> Iterator[None]:
    """Lay convolutions out the way that a CPU runs fastest, unless `rehearse` then fails, as a `view` does."""
    weights: list[Tensor] = [layer.weight for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    weights = [one for one in weights if isinstance(one, nn.Parameter) and one.is_cpu and one.is_contiguous()]

    def lay_out(layout: torch.memory_format) -> None:
        for weight in weights:
            # A fused optimiser takes its state to be laid out as the weight is.
            for tensor in (weight, *optimizer.state.get(weight, {}).values()):
                if isinstance(tensor, Tensor) and tensor.ndim == 4:
                    tensor.data = tensor.data.clone(memory_format=layout)

    lay_out(torch.channels_last)
    try:
        if weights:
            try:
                with evaluating(model), torch.no_grad(), torch.random.fork_rng(devices=[]):
                    rehearse()
            except RuntimeError:
                lay_out(torch.contiguous_format)
        yield
    finally:
        lay_out(torch.contiguous_format)
