"""One tensor of several posteriors, lined up for a merge rule."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from imm.errors import ImmError
from imm.posterior import Posterior

Merged = dict[str, Tensor]
"""A rule's result for one tensor, by the posterior's field: `mean`, and any running sums."""


@dataclass(frozen=True)
class Term:
    """One posterior's part in one tensor, in float64. A head's rows are in the merge's class order."""

    posterior: Posterior
    name: str
    alpha: Tensor
    """The mixing weight: a scalar, or for a head one a row, and 0 for a class that this posterior lacks."""
    classes: Sequence[str] | None
    """The merge's classes, if this tensor has a row for each."""

    @cached_property
    def mean(self) -> Tensor:
        return self.stored("mean").double()

    @cached_property
    def fisher(self) -> Tensor:
        return self.stored("fisher").double()

    def change(self, start: Tensor) -> Tensor:
        """The task vector: how far this task moved from `start`."""
        return (self.mean - start) * (self.alpha > 0)

    def stored(self, group: Literal["mean", "fisher"]) -> Tensor:
        """In the type that it was stored in. A Fisher that is not there is zero."""
        if group == "fisher" and self.name not in self.posterior.fisher:
            return torch.zeros_like(self.stored("mean"))
        tensor: Tensor = getattr(self.posterior, group)[self.name]
        if self.classes is None:
            return tensor
        position = {name: row for row, name in enumerate(self.posterior.classes)}
        padded = torch.cat([tensor, tensor.new_zeros(1, *tensor.shape[1:])])
        return padded[[position.get(name, -1) for name in self.classes]]


@dataclass(frozen=True)
class Terms:
    """Every posterior's part in one tensor. Iterating reads one at a time, so memory does not grow."""

    name: str
    posteriors: Sequence[Posterior]
    alpha: Sequence[float]
    classes: Sequence[str]
    epsilon: float = 0.0
    """What is added to a Fisher to make a precision."""
    base: Posterior | None = None
    """The weights that task vectors start from."""

    @property
    def is_head(self) -> bool:
        return self.name in self.posteriors[-1].head

    @property
    def shape(self) -> torch.Size:
        last = self.posteriors[-1].shape("mean", self.name)
        return torch.Size([len(self.classes), *last[1:]]) if self.is_head else last

    def __iter__(self) -> Iterator[Term]:
        for posterior, alpha in zip(self.posteriors, self._weights, strict=True):
            yield Term(posterior, self.name, alpha, self.classes if self.is_head else None)

    @cached_property
    def start(self) -> Tensor:
        assert self.base is not None
        return Term(self.base, self.name, torch.ones(()), self.classes if self.is_head else None).mean

    @cached_property
    def _weights(self) -> Tensor:
        alpha = torch.tensor(self.alpha, dtype=torch.float64)
        if not self.is_head:
            return alpha
        known = [set(posterior.classes) for posterior in self.posteriors]
        has = torch.tensor([[name in names for name in self.classes] for names in known]).double()
        weights = alpha[:, None] * has
        # A class whose tasks all have α = 0 still needs a row.
        weights = torch.where(weights.sum(0) > 0, weights, has)
        trailing = (1,) * (len(self.shape) - 1)
        return (weights / weights.sum(0).clamp_min(1e-300)).reshape(*weights.shape, *trailing)

    def check_shapes(self) -> None:
        first: torch.Size | None = None
        for number, posterior in enumerate(self.posteriors, 1):
            shape = posterior.shape("mean", self.name)
            if self.name in posterior.fisher and (other := posterior.shape("fisher", self.name)) != shape:
                raise ImmError(
                    f"'{self.name}' in posterior {number} has shape {list(shape)}, but its Fisher has {list(other)}."
                )
            if self.is_head and shape[0] != len(posterior.classes):
                raise ImmError(
                    f"'{self.name}' in posterior {number} has {shape[0]} rows for {len(posterior.classes)} classes."
                )
            first = shape if first is None else first
            if shape[self.is_head :] != first[self.is_head :]:
                raise ImmError(
                    f"'{self.name}' has shape {list(first)} in posterior 1 and {list(shape)} in posterior {number}."
                )


def total(parts: Iterable[Tensor]) -> Tensor:
    """Sum freshly computed tensors in order, in the first one's memory."""
    remaining = iter(parts)
    result = next(remaining)
    for part in remaining:
        result += part
    return result
