"""Epoch checkpoints, from which an interrupted training goes on to the same weights."""

import json
import time
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from imm.data.stores import sha256
from imm.posterior import write_tensors

# An epoch's end is skipped if the last checkpoint is younger than this.
SECONDS_BETWEEN = 20.0


class EpochCheckpoint:
    """Make it before training. A file from other starting weights or another `recipe` is ignored."""

    def __init__(self, path: Path, model: nn.Module, optimizer: torch.optim.Optimizer, recipe: str) -> None:
        self._path, self._model, self._optimizer = path, model, optimizer
        self._optimised: list[Tensor] = [one for group in optimizer.param_groups for one in group["params"]]
        self._training = sha256(recipe, *self._tensors())
        self._saved = time.monotonic()

    def load(self) -> int:
        """Restore the model and the optimiser, and return the epochs done: 0 without a whole file of this training."""
        try:
            with safe_open(self._path, "pt") as file:
                digest, _, described = (file.metadata() or {}).get("imm.epoch", "").partition(" ")
                saved = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError):
            return 0
        if digest != sha256(self._training, described, saved):
            return 0
        header = json.loads(described)
        for number, tensor in enumerate(self._tensors()):
            tensor.detach().copy_(saved.pop(str(number)))
        for name, value in saved.items():
            number_text, _, key = name.partition("/")
            owner = self._optimised[int(number_text)]
            self._optimizer.state[owner][key] = torch.empty_like(owner).copy_(value) if key != "step" else value.clone()
        for group, options in zip(self._optimizer.param_groups, header["groups"], strict=True):
            group.update(options)
        return int(header["epochs"])

    def save(self, epochs: int) -> None:
        if time.monotonic() - self._saved < SECONDS_BETWEEN:
            return
        tensors = {str(number): tensor for number, tensor in enumerate(self._tensors())}
        for number, owner in enumerate(self._optimised):
            state = self._optimizer.state.get(owner, {})
            tensors |= {f"{number}/{key}": value for key, value in state.items() if value is not None}
        groups = [{key: group[key] for key in group.keys() - {"params"}} for group in self._optimizer.param_groups]
        described = json.dumps({"epochs": epochs, "groups": groups})
        copies = {name: one.detach().clone(memory_format=torch.contiguous_format) for name, one in tensors.items()}
        self._path.parent.mkdir(parents=True, exist_ok=True)
        write_tensors(copies, self._path, {"imm.epoch": f"{sha256(self._training, described, copies)} {described}"})
        self._saved = time.monotonic()

    def _tensors(self) -> list[Tensor]:
        return list(dict.fromkeys([*self._model.parameters(), *self._model.buffers(), *self._optimised]))
