"""What each task contributed to a state, and the steps that put those parts together again without data."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from imm.methods.auto.merging import MergeWeights
from imm.methods.method import Derivation
from imm.posterior import Posterior
from imm.statistics.drift import Drift
from imm.statistics.moments import Moments

Names = tuple[tuple[str, str | None], ...]
"""The name that a class has now, or None if it was dropped. A class that is not listed keeps its name."""


@dataclass(frozen=True)
class Contribution:
    """One link of a history. The first holds the starting weights, and one with only a drift is a re-merge's."""

    name: str = ""
    """The task's. Only a link with a name can be left out."""
    own: Mapping[str, Posterior] = field(default_factory=dict)
    """Any of `trained`, `drift`, `moments` and `calibration`. A task that was left out has neither of the last two."""
    merge: MergeWeights | None = None
    """How `trained` entered the served weights."""
    decay: float = 1.0
    """The share of its weight that earlier evidence kept when these moments came."""
    names: Names = ()

    @property
    def counts(self) -> bool:
        return "moments" in self.own

    @property
    def is_merged(self) -> bool:
        return bool(self.merge and self.merge.alpha)

    def without(self, *parts: str) -> "Contribution":
        own = {name: part for name, part in self.own.items() if name not in parts}
        return replace(self, own=own, merge=self.merge if "trained" in own else None)

    def renamed(self, names: Mapping[str, str | None]) -> "Contribution":
        own = dict.fromkeys(name for part in self.own.values() for name in part.classes)
        before = {name: dict(self.names).get(name, name) for name in own}
        after = {name: None if now is None else names.get(now, now) for name, now in before.items()}
        return replace(self, names=tuple((name, now) for name, now in after.items() if now != name))


@dataclass(frozen=True)
class SumHistory(Derivation):
    """Inputs: tasks' own moments and the drifts between them, in order. Each has a decay and names."""

    kind = "sum"
    decays: tuple[float, ...]
    names: tuple[Names, ...]

    def derive(self, *inputs: Posterior) -> Posterior:
        total: Moments | None = None
        for one, decay, names in zip(inputs, self.decays, self.names, strict=True):
            if not one.classes:
                total = total and Drift.of(one)(total)
                continue
            total = total and total.decayed(decay)
            # Dropping from each task's own moments is exact for a task that held nothing else.
            own = Moments.of(one).without([old for old, new in names if new is None])
            if own.classes:
                own = own.renamed({old: new for old, new in names if new is not None}) if names else own
                total = total + own if total else own
        assert total, "No class is left."
        return total.stored()


@dataclass(frozen=True)
class MergeHistory(Derivation):
    """Inputs: the starting weights, then each task's. Each has names, and each after the first a merge."""

    kind = "merge"
    merges: tuple[MergeWeights, ...]
    names: tuple[Names, ...]

    def derive(self, *inputs: Posterior) -> Posterior:
        def named(weights: Posterior, names: Names) -> Posterior:
            return weights | Relabel(names, outputs_of(weights, names) or ("",)).derive(weights) if names else weights

        merged = named(inputs[0], self.names[0])
        for merge, trained, names in zip(self.merges, inputs[1:], self.names[1:], strict=True):
            merged = merge.derive(merged, named(trained, names))
        return merged


@dataclass(frozen=True)
class Relabel(Derivation):
    """Input: weights. The result is their last layer with a row for each of `classes`, to be laid over them."""

    kind = "relabel"
    names: Names
    classes: tuple[str, ...]
    """Joined classes get the mean of their rows, and one that has no row gets zeros."""

    def derive(self, *inputs: Posterior) -> Posterior:
        (weights,) = inputs
        now = [dict(self.names).get(name, name) for name in weights.classes]
        shares = torch.tensor([[old == new for old in now] for new in self.classes]).double()
        shares /= shares.sum(1, keepdim=True).clamp_min(1)

        def rows(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            own = {name: tensors[name] for name in weights.head if name in tensors}
            return {name: torch.tensordot(shares, one.double(), 1).to(one.dtype) for name, one in own.items()}

        return Posterior(rows(weights.mean), rows(weights.fisher), classes=self.classes, head=weights.head)


@dataclass(frozen=True)
class Reopen(Derivation):
    """To be laid over a calibration that was made for other moments, so that the next task chooses the ridge again."""

    kind = "reopen"
    exact = True
    trusted: bool
    """Whether the network's logits still count."""

    def derive(self, *inputs: Posterior) -> Posterior:
        return Posterior({}, details={"searched_at": 0.0, "trusted": self.trusted})


def outputs_of(posterior: Posterior, names: Names) -> tuple[str, ...]:
    """Its classes under their present names, each once."""
    renamed = dict(names)
    now = (renamed.get(name, name) for name in posterior.classes)
    return tuple(dict.fromkeys(name for name in now if name is not None))
