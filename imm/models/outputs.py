"""Calling any classifier the same way, whatever it takes and returns."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from imm.data.stores import Inputs as Inputs
from imm.errors import ImmError


def output_of(model: Callable[..., Any], inputs: Inputs) -> Any:
    """Call the model. A mapping is passed as keyword arguments."""
    return model(**inputs) if isinstance(inputs, Mapping) else model(inputs)


def logits_of(model: Callable[..., Any], inputs: Inputs) -> Tensor:
    """The model's [examples, classes] logits."""
    output = output_of(model, inputs)
    if hasattr(output, "logits"):
        output = output.logits
    elif isinstance(output, Mapping) and "logits" in output:
        output = output["logits"]
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    if not isinstance(output, Tensor) or output.ndim != 2:
        found = f"shape {list(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise ImmError(f"The model must return logits of shape [examples, classes], but returned {found}.")
    return output


def to_device(inputs: Inputs, device: torch.device | str) -> Inputs:
    if isinstance(inputs, Mapping):
        return {name: value.to(device) for name, value in inputs.items()}
    return inputs.to(device)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put the model in evaluation mode, then give each submodule its own mode back."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        model.train(modes[model])  # some layers do more in `train` than set the flag
        for module, training in modes.items():
            module.training = training
