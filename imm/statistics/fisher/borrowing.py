"""Differentiating someone else's model and leaving no trace on it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from imm.models.gradients import differentiable_recurrence, without_reentrant_checkpoints
from imm.models.outputs import evaluating
from imm.models.wrappers import eagerly


def is_recurrent(model: nn.Module) -> bool:
    return any(isinstance(module, nn.RNNBase) for module in model.modules())


@contextmanager
def borrowed(model: nn.Module, device: torch.device, dtype: torch.dtype | None) -> Iterator[None]:
    """Evaluation mode, gradients on for all parameters, and scratch copies (in `dtype`) of all tensors.

    Tensors keep their identity, so ties and closures hold. Whatever a forward pass writes to a tensor or an
    attribute is undone, and so are its draws from the global generators.
    """
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        accelerators = [] if device.type == "cpu" else [device]
        stack.enter_context(torch.random.fork_rng(accelerators, device_type=device.type))
        stack.enter_context(eagerly(model))
        for module in model.modules():
            for attributes in (vars(module), module._buffers):
                stack.callback(attributes.update, dict(attributes))
                stack.callback(attributes.clear)
        stack.enter_context(differentiable_recurrence(model))
        stack.enter_context(without_reentrant_checkpoints())
        for tensor in (*model.parameters(), *model.buffers()):
            stack.callback(setattr, tensor, "data", tensor.data)
            tensor.data = tensor.data.to(dtype if tensor.is_floating_point() else None, copy=True)
        for parameter in model.parameters():
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(parameter.is_floating_point() and parameter.numel() > 0)
        stack.enter_context(evaluating(model))
        yield
