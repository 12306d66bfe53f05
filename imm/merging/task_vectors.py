"""Merges of task vectors: each task's weights less the weights that training started from."""

from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from imm.errors import ImmError
from imm.merging.rule import MergeRule
from imm.merging.terms import Merged, Terms, total


@dataclass(frozen=True)
class TaskVectors(MergeRule):
    exact = True
    from_base = True

    scale: float = 1.0
    """What the merged vector is multiplied by before it is added to the starting weights."""

    def merge(self, terms: Terms) -> Merged:
        return {"mean": terms.start + self.scale * self.vector(terms)}

    def vector(self, terms: Terms) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class TaskArithmetic(TaskVectors):
    scale: float = 0.4

    def vector(self, terms: Terms) -> Tensor:
        """Σ Kαₖτₖ (Ilharco et al. 2023), which for equal α is the plain sum."""
        return len(terms.posteriors) * total(term.alpha * term.change(terms.start) for term in terms)


@dataclass(frozen=True)
class Ties(TaskVectors):
    density: float = 0.2
    """The share of each tensor's changes that is kept."""

    def __post_init__(self) -> None:
        if not 0 < self.density <= 1:
            raise ImmError(f"density must be above 0 and at most 1, not {self.density}.")

    def vector(self, terms: Terms) -> Tensor:
        """Trim each vector to its largest entries, elect a sign, and average what agrees (Yadav et al. 2023)."""
        sign = total(term.alpha * self._trimmed(term.change(terms.start)) for term in terms).sign()
        agreed, weight = torch.zeros_like(sign), torch.zeros_like(sign)
        for term in terms:
            vector = self._trimmed(term.change(terms.start))
            share = term.alpha * (vector * sign > 0)
            agreed += share * vector
            weight += share
        return agreed / weight.clamp_min(1e-300)

    def _trimmed(self, vector: Tensor) -> Tensor:
        dropped = min(int((1 - self.density) * vector.numel()), vector.numel() - 1)
        return vector * (vector.abs() >= vector.abs().flatten().kthvalue(dropped + 1).values)


@dataclass(frozen=True)
class MagMax(TaskVectors):
    scale: float = 0.5

    def vector(self, terms: Terms) -> Tensor:
        """Keep, for each weight, the change of the largest magnitude (Marczak et al. 2024)."""
        changes = (term.change(terms.start) for term in terms)
        return reduce(lambda kept, new: new.where(new.abs() > kept.abs(), kept), changes)
