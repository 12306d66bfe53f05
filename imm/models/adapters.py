"""Low-rank adapters in a state dict, as PEFT and loralib name them."""

import re
from collections.abc import Collection, Mapping

from torch import Tensor, nn

from imm.errors import ImmError


def adapter_pairs(names: Collection[str]) -> dict[str, str]:
    """The name of each adapter's B, by the name of its A."""
    downs = [name for name in names if re.search(r"(^|\.)lora_A(\.|$)", name)]
    pairs = {down: "lora_B".join(down.rsplit("lora_A", 1)) for down in downs}
    if lone := [down for down, up in pairs.items() if up not in names]:
        raise ImmError(f"The adapter '{lone[0]}' has no '{pairs[lone[0]]}' to go with it.")
    return pairs


def fit_adapter_ranks(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Give the model's adapters the ranks of those in `state`, which a merge may have raised. Their scale stays."""
    own = model.state_dict(keep_vars=True)
    for down, up in adapter_pairs(own).items():
        if down in state and (rank := len(state[down])) != len(own[down]):
            for name, shape in ((down, (rank, *own[down].shape[1:])), (up, (len(own[up]), rank, *own[up].shape[2:]))):
                path, _, key = name.rpartition(".")
                setattr(
                    model.get_submodule(path), key, nn.Parameter(own[name].new_zeros(shape), own[name].requires_grad)
                )
