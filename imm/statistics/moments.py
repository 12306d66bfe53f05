"""Class moments: each class's count and mean of the features, and their scatter within classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from imm.errors import ImmError
from imm.posterior import Posterior
from imm.symmetric import packed_gram

_TENSORS = ("counts", "sizes", "means", "scatter")


@dataclass(frozen=True)
class Moments:
    """Sums over examples, so neither the order of the examples nor their cut into tasks changes them."""

    classes: tuple[str, ...]
    counts: Tensor
    """[classes]: the evidence, in examples. A class that was only named has 0."""
    sizes: Tensor
    """[classes]: how many examples of equal weight would give as steady a mean. Without decay, the counts."""
    means: Tensor
    """[classes, features]."""
    scatter: Tensor
    """Σ (x − mean)(x − mean)ᵀ over all examples, each about its own class's mean, as a packed symmetric matrix."""

    @classmethod
    def measure(cls, classes: Sequence[str], features: Tensor, labels: Tensor) -> "Moments":
        """The moments of [examples, features], whose labels index `classes`."""
        members = torch.nn.functional.one_hot(labels, len(classes)).to(features)
        counts = members.sum(0)
        means = members.T @ features / counts.clamp_min(1)[:, None]
        return cls(tuple(classes), counts, counts, means, packed_gram(features - means[labels]))

    @classmethod
    def of(cls, posterior: Posterior) -> "Moments":
        return cls(tuple(posterior.classes), *(posterior.moments[name] for name in _TENSORS))

    def stored(self) -> Posterior:
        tensors = {name: getattr(self, name) for name in _TENSORS}
        return Posterior({}, moments=tensors, classes=self.classes, head=())

    def to(self, device: torch.device) -> "Moments":
        return Moments(self.classes, *(getattr(self, name).to(device) for name in _TENSORS))

    @property
    def width(self) -> int:
        return self.means.shape[1]

    def equals(self, other: "Moments") -> bool:
        pairs = ((getattr(self, name), getattr(other, name)) for name in _TENSORS)
        return all(one is two or (one.device == two.device and torch.equal(one, two)) for one, two in pairs)

    def __add__(self, other: "Moments") -> "Moments":
        """The moments of both sets of examples. Classes are matched by name, and new ones come last."""
        rows = (torch.cat([getattr(self, name), getattr(other, name)]) for name in _TENSORS[:-1])
        return _joined((*self.classes, *other.classes), *rows, scatter=self.scatter + other.scatter)

    def renamed(self, names: Mapping[str, str]) -> "Moments":
        """Classes that end up with one name become one class, exactly."""
        classes = [names.get(name, name) for name in self.classes]
        return _joined(classes, self.counts, self.sizes, self.means, scatter=self.scatter)

    def without(self, dropped: Sequence[str]) -> "Moments":
        """The scatter is shared by all classes, so it keeps the dropped ones' part, scaled to the examples left."""
        rows = [row for row, name in enumerate(self.classes) if name not in dropped]
        share = self.counts[rows].sum() / self.counts.sum().clamp_min(1e-30)
        classes = tuple(self.classes[row] for row in rows)
        return Moments(classes, self.counts[rows], self.sizes[rows], self.means[rows], share * self.scatter)

    def decayed(self, decay: float) -> "Moments":
        """The same moments as `decay` times the evidence."""
        if not 0 < decay <= 1:
            raise ImmError(f"decay must be above 0 and at most 1, not {decay}.")
        if decay == 1:
            return self
        # However long ago a class was last seen, it stays known.
        counts = torch.where(self.counts > 0, (self.counts * decay).clamp_min(1e-6), 0)
        return replace(self, counts=counts, scatter=decay * self.scatter)


def _joined(names: Sequence[str], *rows: Tensor, scatter: Tensor) -> Moments:
    """Join the rows of one name. The scatter gains the spread of their means (Chan, Golub and LeVeque 1983)."""
    counts, sizes, means = rows
    place = {name: row for row, name in enumerate(dict.fromkeys(names))}
    target = torch.tensor([place[name] for name in names], device=counts.device)

    def summed(values: Tensor) -> Tensor:
        return values.new_zeros(len(place), *values.shape[1:]).index_add_(0, target, values)

    total = summed(counts)
    shares = counts / total[target].clamp_min(1e-30)
    joint = summed(shares[:, None] * means)
    steadiness = torch.where(total > 0, 1 / summed(shares.square() / sizes.clamp_min(1)), 0)
    if (moved := (shares > 0) & (shares < 1)).any():
        scatter = scatter + packed_gram(((means - joint[target]) * counts.sqrt()[:, None])[moved])
    return Moments(tuple(place), total, steadiness, joint, scatter)
