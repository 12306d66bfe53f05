"""One check of the gate, and the answers that it is made on."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

MOST_NAMED = 8
# A model rules a label out if it gives it less than this share of the probability that a blind guess would.
RULED_OUT = 0.15


@dataclass(frozen=True)
class Check:
    name: str
    value: float
    bound: float
    passed: bool
    champion: float | None = None
    advice: str = ""
    """The cause and what to do, if it failed, or why it passed below its bound."""
    held: bool = False
    """Whether it asks the user a question, which a batch can wait for."""

    def __str__(self) -> str:
        against = "" if self.champion is None else f", champion {100 * self.champion:.1f}%"
        is_excused = self.passed and self.champion is not None and self.value < self.bound
        advice = f". {self.advice}" if self.advice and (is_excused or not self.passed) else ""
        return f"{self.name}: {100 * self.value:.1f}% (bound {100 * self.bound:.1f}%{against}){advice}"


class ClassRecord(NamedTuple):
    """How well a class is served, and how many unseen examples that figure rests on."""

    accuracy: float
    examples: float
    ruled_out: float = 0.0
    """The share of those examples whose label the model ruled out."""
    shift: float = 0.0
    """The furthest that the inputs of an absorbed batch with this class had moved."""


@dataclass(frozen=True)
class Answers:
    """A model's logits for examples that it has not learnt. Labels index `classes`, which begin with its outputs."""

    classes: Sequence[str]
    logits: Tensor
    labels: Tensor

    def __getitem__(self, rows: Tensor) -> "Answers":
        return Answers(self.classes, self.logits[rows], self.labels[rows])

    def among(self, outputs: int) -> "Answers":
        """With only the first outputs competing."""
        return Answers(self.classes, self.logits[:, :outputs], self.labels)

    def plus(self, log_prior: Tensor) -> "Answers":
        return Answers(self.classes, self.logits + log_prior, self.labels)

    @property
    def right(self) -> Tensor:
        return (self.logits.argmax(1) == self.labels).double()

    @property
    def ruled_out(self) -> Tensor:
        """Even a weak model seldom rules out a true label, so this shows wrong ones far sooner than accuracy does."""
        own = self.logits.log_softmax(1).gather(1, self.labels[:, None])[:, 0]
        return (own < math.log(RULED_OUT / self.logits.shape[1])).double()

    def tallies(self) -> dict[str, tuple[int, int]]:
        """How many of each class's examples are right, and how many there are."""
        totals = self.labels.bincount()
        right = self.labels.bincount(self.right, len(totals))
        return {self.classes[row]: (int(right[row]), int(totals[row])) for row in self.labels.unique().tolist()}

    def mistakes(self) -> list[tuple[str, str, int]]:
        """Each label, what it was taken for, and how often: the most common first."""
        pairs = Counter(zip(self.labels.tolist(), self.logits.argmax(1).tolist(), strict=True))
        return [(self.classes[a], self.classes[b], count) for (a, b), count in pairs.most_common() if a != b]


def listed(items: Sequence[str]) -> str:
    more = f" and {len(items) - MOST_NAMED} more" if len(items) > MOST_NAMED else ""
    return ", ".join(items[:MOST_NAMED]) + more
