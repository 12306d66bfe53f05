"""Where tasks lie in weight space, and how much of it they share."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from imm.errors import ImmError

State = Mapping[str, Tensor]


class Plane:
    """The plane through three sets of weights, with orthonormal axes and the first as its origin.

    `shapes` gives the tensors that span it.
    """

    def __init__(self, points: Sequence[State], shapes: State) -> None:
        self._shapes = shapes
        self._origin, *others = map(self._flat, points)
        axes, triangle = torch.linalg.qr(torch.stack(others, 1) - self._origin[:, None])
        if not triangle.diag().all():
            raise ImmError("the starting weights and the first two tasks' do not span a plane")
        self._axes = axes * triangle.diag().sign()

    def coordinates(self, state: State) -> list[float]:
        """Of the nearest point in the plane."""
        coordinates: list[float] = ((self._flat(state) - self._origin) @ self._axes).tolist()
        return coordinates

    def at(self, x: float, y: float) -> dict[str, Tensor]:
        flat = self._origin + self._axes @ self._axes.new_tensor([x, y])
        parts = flat.split([tensor.numel() for tensor in self._shapes.values()])
        return {name: part.view_as(like) for (name, like), part in zip(self._shapes.items(), parts, strict=True)}

    def _flat(self, state: State) -> Tensor:
        return torch.cat([state[name].flatten() for name in self._shapes]).float()


def fisher_overlap(first: State, second: State) -> float:
    """Σ √(F₁F₂) of two Fishers scaled to sum to 1: 0 if they rest on different weights, 1 if on the same."""
    shared = 0.0
    for name in first:
        one, other = first[name].flatten().double(), second[name].flatten().double()
        size = min(len(one), len(other))
        shared += (one[:size] * other[:size]).sqrt().sum().item()
    masses = [sum(tensor.double().sum().item() for tensor in fisher.values()) for fisher in (first, second)]
    return float(shared / max(masses[0] * masses[1], 1e-300) ** 0.5)
