"""Networks that add a part for each task."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn


class PerTaskNetwork(nn.Module):
    """Outputs are every task's logits side by side. Loading a state dict adds the tasks that it holds."""

    def __init__(self, input_shape: Sequence[int]) -> None:
        super().__init__()
        self.inputs = math.prod(input_shape)
        self.heads = nn.ModuleList()
        self.register_load_state_dict_pre_hook(_add_stored_tasks)  # type: ignore[no-untyped-call]

    def add_task(self, outputs: int) -> None:
        raise NotImplementedError


def _add_stored_tasks(network: PerTaskNetwork, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    while (name := f"{prefix}heads.{len(network.heads)}.weight") in state:
        network.add_task(len(state[name]))
