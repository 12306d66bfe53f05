"""Epoch checkpoints, from which an interrupted training goes on to the same weights."""

import hashlib
import io
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from imm.data.stores import sha256
from imm.errors import ImmError

# An epoch's end is skipped if the last checkpoint is younger than this.
SECONDS_BETWEEN = 20.0


class EpochCheckpoint:
    """Make it before training. A file from other starting weights or another `recipe` is ignored.

    The file is a line with a digest, and then what `torch.save` wrote.
    """

    def __init__(
        self, path: Path, model: nn.Module, optimizer: torch.optim.Optimizer, scheduler: LRScheduler | None, recipe: str
    ) -> None:
        self._path, self._model, self._optimizer, self._scheduler = path, model, optimizer, scheduler
        self._training = sha256(recipe, *self._tensors())
        self._saved = time.monotonic()

    def load(self) -> int:
        """Restore the training's state, and return the epochs done: 0 without a whole file of this training."""
        digest, _, content = (self._path.read_bytes() if self._path.is_file() else b"").partition(b"\n")
        if digest != self._digest(content):
            return 0
        saved = torch.load(io.BytesIO(content), "cpu", weights_only=True)
        for tensor, value in zip(self._tensors(), saved["tensors"], strict=True):
            tensor.detach().copy_(value)
        # Loading makes new parameter groups, and a penalty may hold on to the present ones.
        groups = self._optimizer.param_groups
        self._optimizer.load_state_dict(saved["optimizer"])
        for group, loaded in zip(groups, self._optimizer.param_groups, strict=True):
            group.update(loaded)
        self._optimizer.param_groups = groups
        if self._scheduler:
            self._scheduler.load_state_dict(saved["scheduler"])
        return int(saved["epochs"])

    def save(self, epochs: int) -> None:
        if time.monotonic() - self._saved < SECONDS_BETWEEN:
            return
        state = {
            "epochs": epochs,
            "tensors": [tensor.detach() for tensor in self._tensors()],
            "optimizer": self._optimizer.state_dict(),
            "scheduler": self._scheduler and self._scheduler.state_dict(),
        }
        torch.save(state, buffer := io.BytesIO())
        content, partial = buffer.getvalue(), self._path.with_name(f".{self._path.name}.partial")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.writelines([self._digest(content), b"\n", content])
            partial.replace(self._path)
        except OSError as error:
            raise ImmError(f"Cannot write {self._path}: {error.strerror}.") from error
        finally:
            partial.unlink(missing_ok=True)
        self._saved = time.monotonic()

    def _digest(self, content: bytes) -> bytes:
        return f"{self._training} {hashlib.sha256(content).hexdigest()}".encode()

    def _tensors(self) -> list[Tensor]:
        optimised = [one for group in self._optimizer.param_groups for one in group["params"]]
        return list(dict.fromkeys([*self._model.parameters(), *self._model.buffers(), *optimised]))
