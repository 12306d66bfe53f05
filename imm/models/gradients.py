"""Ways around four cases in which torch's backward pass fails or is wrong."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import CheckpointFunction

from imm.models.forwards import replaced_forward


def graph_nodes(output: Tensor) -> set[Any]:
    """Every node of the autograd graph behind a tensor."""
    seen: set[Any] = {None}
    pending: list[Any] = [get_gradient_edge(output).node if output.requires_grad else None]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return seen - {None}


def guard_batch_of_one(output: Tensor) -> None:
    """Call this before backward when `output` comes from a single example.

    BatchNorm's fast CPU kernel can then mistake the gradient's memory layout, and gives wrong numbers without an
    error. A gradient with gaps in its memory takes the general kernel.
    """

    def with_gaps(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        return tuple(None if one is None else torch.stack([one, one], -1)[..., 0] for one in gradients)

    for node in graph_nodes(output) if output.is_cpu else ():
        if "BatchNorm" in node.name():
            node.register_prehook(with_gaps)


@contextmanager
def differentiable_recurrence(model: nn.Module) -> Iterator[None]:
    """Keep recurrent layers away from cuDNN in evaluation mode, where it has no backward pass."""

    def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        enabled = torch.backends.cudnn.enabled
        torch.backends.cudnn.enabled = enabled and (layer.training or not torch.is_grad_enabled())
        try:
            return type(layer).forward(layer, *args, **kwargs)
        finally:
            torch.backends.cudnn.enabled = enabled

    with replaced_forward((layer for layer in model.modules() if isinstance(layer, nn.RNNBase)), forward):
        yield


@contextmanager
def safe_narrow_strides(model: nn.Module) -> Iterator[None]:
    """Run a strided 1 × 1 convolution of few channels as a slice and a plain one.

    With AVX2 and channels last, oneDNN's gradient of its weights writes outside its buffer.
    """

    def forward(layer: Any, inputs: Tensor) -> Tensor:
        sliced = inputs[..., :: layer.stride[0], :: layer.stride[1]]
        return nn.functional.conv2d(sliced, layer.weight, layer.bias, groups=layer.groups)

    def is_affected(layer: Any) -> bool:
        is_plain = type(layer).forward is nn.Conv2d.forward and (layer.kernel_size, layer.padding) == ((1, 1), (0, 0))
        return is_plain and max(layer.stride) > 1 and layer.in_channels < 8

    with replaced_forward(filter(is_affected, model.modules()), forward):
        yield


@contextmanager
def without_reentrant_checkpoints() -> Iterator[None]:
    """Call such a checkpoint's function directly, since it would hide its layers from `torch.autograd.grad`."""
    checkpoint: Any = CheckpointFunction
    inherited = "apply" not in vars(checkpoint)
    checkpoint.apply = lambda function, preserve_rng_state, *args: function(*args)
    try:
        yield
    finally:
        if inherited:
            del checkpoint.apply
