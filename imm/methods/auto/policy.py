"""Which head `auto` uses, and how much a task weighs. Both follow from stored statistics."""

import math
from typing import Literal

import torch
from torch import Tensor

from imm.moments.classes import Moments
from imm.moments.taps import taps_of
from imm.posterior import Posterior

Head = Literal["trained", "linear", "deep", "quadratic"]

# A class's own covariance is worth using once it has this many examples for each feature.
EXAMPLES_PER_FEATURE = 3
# One task's classes can suit either head by this much, though the others' do not.
LEAST_LOSS = 0.015
LEAST_VOTES = 100


def moment_head(moments: Moments, votes: Tensor) -> Head:
    """Quadratic if classes are large enough for it, unless held-out examples have voted against it."""
    if moments.is_pooled or moments.counts[moments.counts > 0].median() < EXAMPLES_PER_FEATURE * moments.width:
        return "linear"
    return "linear" if clearly_lost(votes) else "quadratic"


def vote(logits: Tensor, rival: Tensor, labels: Tensor) -> Tensor:
    """How many examples only `logits` gets right, how many only `rival` does, and how many there are."""
    right, rival_right = logits.argmax(1) == labels, rival.argmax(1) == labels
    return torch.tensor([(right & ~rival_right).sum(), (rival_right & ~right).sum(), len(labels)]).float()


def clearly_lost(votes: Tensor) -> bool:
    """Whether losses exceed wins by three standard errors (McNemar's test), and by enough to matter."""
    wins, losses, examples = votes.tolist()
    return bool(losses - wins > max(3 * math.sqrt(wins + losses), LEAST_LOSS * examples))


def holds_its_own(votes: Tensor) -> bool:
    """Whether there are enough examples to tell, and losses do not exceed wins by enough to matter."""
    wins, losses, examples = votes.tolist()
    return bool(examples >= LEAST_VOTES and losses - wins <= LEAST_LOSS * examples)


def votes_of(previous: Posterior | None) -> Tensor:
    """The quadratic head's `vote` against the linear one, over all held-out examples so far."""
    return torch.zeros(3) if previous is None else previous.moments["votes"]


def keeps_trained_head(previous: Posterior, labels: Tensor) -> bool:
    """A trained head stays fair only while every task has the same classes."""
    known = previous.moments["counts"].nonzero().flatten()
    return previous.details.get("head") == "trained" and torch.equal(known, labels.unique())


def moving_can_pay(previous: Posterior) -> bool:
    """Carrying the moments of taps, or each class's own covariance, loses more than a better trunk gains."""
    return not taps_of(previous) and moment_head(Moments.of(previous), votes_of(previous)) == "linear"


def evidence_share(previous: Posterior, count: int, decay: float) -> float:
    """The share of all evidence that `count` new examples make."""
    return count / (decay * float(previous.moments["counts"].sum()) + count)
