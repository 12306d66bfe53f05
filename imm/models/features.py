"""What a classifier's head reads: a backbone's intermediate features, and random cosines of flat inputs."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from imm.errors import ImmError
from imm.models.outputs import Inputs, logits_of

# This keeps the slope of the square root finite at zero.
SOFTENING = 1e-6


class _Call(threading.local):
    """The layers' inputs in the call that this thread is making. Threads that share a model do not mix them up."""

    inputs: dict[nn.Module, Tensor] | None = None


_call = _Call()


def _note_input(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    if _call.inputs is not None and inputs:
        _call.inputs[layer] = inputs[0]


class Reading(NamedTuple):
    """One layer's input, averaged over its positions."""

    layer: str
    grid: int = 1
    """Into how many cells each side of an image is averaged."""
    scale: float = 1.0
    root: bool = False
    """Whether to take the signed square root, which brings rectified activations closer to a Gaussian."""

    def of(self, layer: nn.Module, given: Tensor, mask: Tensor | None) -> Tensor:
        if isinstance(layer, nn.Linear) and given.ndim > 2:
            if mask is not None and mask.shape == given.shape[:-1]:
                given = (given * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp_min(1)
            else:
                given = given.flatten(1, -2).mean(1)
        if torch.compiler.is_exporting() and given.ndim == 4 and not any(side % self.grid for side in given.shape[2:]):
            # The same means as below in one node, which ONNX Runtime runs several times as fast.
            given = nn.functional.avg_pool2d(given, [side // self.grid for side in given.shape[2:]]).flatten(1)
        for side in range(2, given.ndim):
            if given.shape[side] < self.grid:
                given = given.repeat_interleave(self.grid, side)
            given = torch.stack([cell.mean(side) for cell in given.tensor_split(self.grid, side)], side)
        means = given.flatten(1).float()
        return self.scale * (means / (means.abs() + SOFTENING).sqrt() if self.root else means)


class Cosines(nn.Module):
    """Random Fourier features (Rahimi and Recht 2007), followed by the `kept` inputs themselves, scaled."""

    used: Tensor
    projection: Tensor
    phase: Tensor
    scale: Tensor
    kept: Tensor | None

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name in ("used", "projection", "phase", "scale"):
            self.register_buffer(name, tensors[name])
        self.register_buffer("kept", tensors.get("kept"))

    def forward(self, inputs: Tensor) -> Tensor:
        flat = inputs.flatten(1).to(self.phase.dtype)
        with torch.autocast(flat.device.type, enabled=False):
            cosines = torch.addmm(self.phase, flat.index_select(1, self.used), self.projection).cos()
        kept = flat[:, : len(self.scale)] if self.kept is None else flat.index_select(1, self.kept)
        return torch.cat([cosines, kept * self.scale], 1)


class Features(nn.Module):
    """The readings side by side. Any cosines are taken of them, or of the inputs if there are no readings."""

    def __init__(self, readings: Sequence[Reading], cosines: Cosines | None = None) -> None:
        super().__init__()
        self.readings, self.cosines = tuple(readings), cosines

    def attach(self, backbone: nn.Module) -> list[RemovableHandle]:
        """Have the layers report their inputs. The hooks hold no state, so copies of the backbone work alike."""
        layers = (backbone.get_submodule(reading.layer) for reading in self.readings)
        free = [layer for layer in layers if _note_input not in layer._forward_pre_hooks.values()]
        return [layer.register_forward_pre_hook(_note_input) for layer in free]

    @contextmanager
    def attached(self, backbone: nn.Module) -> Iterator[None]:
        with ExitStack() as hooks:
            for hook in self.attach(backbone):
                hooks.enter_context(hook)
            yield

    def forward(self, backbone: nn.Module, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The features, and the backbone's own logits."""
        parts, logits = self.parts(backbone, inputs)
        read = torch.cat(parts, 1) if parts else inputs
        assert isinstance(read, Tensor)
        return read if self.cosines is None else self.cosines(read), logits

    def parts(self, backbone: nn.Module, inputs: Inputs) -> tuple[list[Tensor], Tensor]:
        """Each reading by itself, and the backbone's own logits."""
        given: dict[nn.Module, Tensor] = {}
        _call.inputs = given
        try:
            logits = logits_of(backbone, inputs)
        finally:
            _call.inputs = None
        mask = None if isinstance(inputs, Tensor) else inputs.get("attention_mask")
        parts = []
        for reading in self.readings:
            if (layer := backbone.get_submodule(reading.layer)) not in given:
                raise ImmError(f"The head reads {reading.layer}, which the model skipped this time. Set plain_head.")
            parts.append(reading.of(layer, given[layer], mask))
        return parts, logits
