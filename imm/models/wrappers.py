"""Seeing through what users put around their layers: compilation, DataParallel and activation checkpointing."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from imm.models.forwards import replaced_forward

CHECKPOINT_WRAPPER = "_checkpoint_wrapped_module"


@contextmanager
def eagerly(model: nn.Module) -> Iterator[None]:
    """Run the model's own layers as plain Python in this thread, so that every hook on them fires.

    A compiled model that has already run ignores later hooks, and DataParallel runs copies in other threads.
    """
    parallel = [module for module in model.modules() if isinstance(module, nn.DataParallel)]
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # It is slow to import, and without it nothing is compiled.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(replaced_forward(parallel, lambda layer, *args, **kwargs: layer.module(*args, **kwargs)))
        yield


def stored_name(name: str) -> str:
    """A parameter's name in the state dict, which leaves out torch's wrapper for activation checkpointing."""
    return name.replace(f"{CHECKPOINT_WRAPPER}.", "")
