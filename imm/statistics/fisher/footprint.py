"""Measuring the memory that a forward pass needs."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from imm.models.outputs import Inputs
from imm.statistics.fisher.tracing import logits_of_one

# A part of the model that saves nothing for backward still has a few results alive at once.
LIVE_RESULTS = 3


def activation_bytes(model: nn.Module, example: Inputs) -> int:
    """What one example saves for backward, plus its temporaries."""
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    saved: dict[int, int] = {}
    results = [0]

    def storage(value: Any) -> dict[int, int]:
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            return {}
        memory = value.untyped_storage()
        return {} if memory.data_ptr() in weights else {memory.data_ptr(): memory.nbytes()}

    def pack(tensor: Tensor) -> Tensor:
        saved.update(storage(tensor))
        return tensor.detach()

    class Results(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **kwargs or {})
            results.extend(storage(result).values())
            return result

    # Attention is unfused here because it is under vmap.
    with saved_tensors_hooks(pack, lambda tensor: tensor), sdpa_kernel(SDPBackend.MATH), Results():
        logits_of_one(model, example)
    return sum(saved.values()) + LIVE_RESULTS * max(results)
