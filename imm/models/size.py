"""Refusing a model that is too large to train here, before its weights fill the memory."""

import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from imm.errors import ImmError

# Training holds six copies of the weights: themselves, their gradients, Adam's two moments, the earlier weights that a
# penalty pulls towards, and the saved result.
COPIES = 6
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def memory_limit() -> int:
    """The least of the machine's memory, the container's and this process's address space."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), resource.getrlimit(resource.RLIMIT_AS)[0]]
    if _CONTAINER_LIMIT.exists() and (text := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        limits.append(int(text))
    return min(limit for limit in limits if limit > 0)


@contextmanager
def within_memory() -> Iterator[None]:
    """Judge each tensor by its shape before it is allocated, and the parameters' sum before they are initialised."""
    limit, total = memory_limit(), 0
    sizes: dict[tuple[int, str], int] = {}

    def check(size: int) -> None:
        if COPIES * size > limit:
            raise ImmError(
                f"The model's weights take at least {size / 1e9:.1f} GB. Training needs {COPIES} times that, "
                f"and the memory here is {limit / 1e9:.1f} GB."
            )

    def count(module: nn.Module, name: str, parameter: Tensor) -> None:
        nonlocal total
        size = 0 if nn.parameter.is_lazy(parameter) else parameter.numel() * parameter.element_size()
        total += size - sizes.get((id(module), name), 0)
        sizes[id(module), name] = size
        check(total)

    class Allocations(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            if func in _FACTORIES:
                check(
                    torch.empty(
                        *args, **{key: kwargs[key] for key in kwargs.keys() & {"size", "dtype"}}, device="meta"
                    ).nbytes
                )
            return func(*args, **kwargs)

    with nn.modules.module.register_module_parameter_registration_hook(count), Allocations():
        yield
