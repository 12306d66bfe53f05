"""Starting from the user's checkpoint."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from imm.errors import ImmError
from imm.models.head import resize_head

# Where training scripts usually keep the weights, and what DataParallel, compile and Lightning put before names.
_WRAPPERS = ("state_dict", "model_state_dict", "model")
_PREFIXES = ("", "module.", "_orig_mod.", "model.", "mean/")


def load_checkpoint(model: nn.Module, head: Sequence[str], path: Path) -> None:
    """Load a safetensors or `torch.save` state dict, running no code from it. The head takes its size."""
    stored = _read(path)
    wanted = model.state_dict()
    prefix = max(_PREFIXES, key=lambda prefix: sum(prefix + name in stored for name in wanted))
    state = {name.removeprefix(prefix): tensor for name, tensor in stored.items() if name.startswith(prefix)}
    if head and head[0] in state:
        resize_head(model, head, len(state[head[0]]))
        wanted = model.state_dict()
    if extra := state.keys() - wanted.keys():
        raise ImmError(f"Checkpoint {path} holds '{min(extra)}', which the model does not have.")
    loaded = {wanted[name].data_ptr() for name in state}
    for name, tensor in wanted.items():
        if name not in state and name not in head and tensor.data_ptr() not in loaded:
            raise ImmError(f"Checkpoint {path} lacks '{name}', which the model has.")
        if name in state and state[name].shape != tensor.shape:
            raise ImmError(
                f"'{name}' has shape {list(state[name].shape)} in {path} and {list(tensor.shape)} in the model."
            )
    model.load_state_dict(state, strict=False)


def _read(path: Path) -> Mapping[str, Tensor]:
    try:
        stored = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except Exception as error:
        raise ImmError(
            f"Cannot read checkpoint {path} ({type(error).__name__}). "
            "Save model.state_dict() with torch.save or safetensors, not the whole model."
        ) from error
    if isinstance(stored, Mapping):
        stored = next((stored[key] for key in _WRAPPERS if isinstance(stored.get(key), Mapping)), stored)
    if not isinstance(stored, Mapping) or not all(isinstance(value, Tensor) for value in stored.values()):
        raise ImmError(f"Checkpoint {path} is not a state dict.")
    return stored
