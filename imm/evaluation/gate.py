"""The checks that a candidate model must pass before it replaces the one in service."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from imm.evaluation.bounds import Gate
from imm.moments.estimate import estimate_accuracy
from imm.posterior import Posterior

# One-sided 1%.
STANDARD_ERRORS = 2.33
# A batch too small for a significant margin still passes if nearly all of it is right.
MOST_NEEDED = 0.9
LEAST_EXAMPLES = 5


@dataclass(frozen=True)
class Check:
    name: str
    value: float
    bound: float
    passed: bool
    champion: float | None = None
    advice: str = ""
    """What to do if it failed."""

    def __str__(self) -> str:
        against = "" if self.champion is None else f", champion {100 * self.champion:.1f}%"
        advice = "" if self.passed or not self.advice else f". {self.advice}"
        return f"{self.name}: {100 * self.value:.1f}% (bound {100 * self.bound:.1f}%{against}){advice}"


def balanced_accuracy(predicted: Tensor, labels: Tensor) -> float:
    return fmean((predicted[labels == label] == label).double().mean().item() for label in labels.unique())


def check_signal(gate: Gate, logits: Tensor, labels: Tensor) -> Check:
    """Do the labels mean anything? Any candidate beats a champion that lacks the classes, so ask this too.

    Only the batch's classes compete, or all classes if it has just one.
    """
    present, counts = labels.unique(return_counts=True)
    # One miss in a class with a single held-out example should not decide the fate of a large batch.
    if (common := counts >= LEAST_EXAMPLES).sum() > 1:
        present, counts = present[common], counts[common]
        logits, labels = logits[torch.isin(labels, present)], labels[torch.isin(labels, present)]
    rivals = present if len(present) > 1 else torch.arange(logits.shape[1])
    chance = 1 / len(rivals)
    # The labels of one class cannot be shuffled, so there is no luck to rule out.
    error = math.sqrt(chance * (1 - chance) * (1 / counts).sum().item()) / len(present) if len(present) > 1 else 0
    needed = min(chance + max(gate.margin, STANDARD_ERRORS * error), MOST_NEEDED)
    accuracy = balanced_accuracy(rivals[logits[:, rivals].argmax(1)], labels)
    advice = f"On {len(labels)} examples, that could be guessing. Check the labels, or add examples"
    return Check("held-out accuracy among the batch's classes", accuracy, needed, accuracy >= needed, advice=advice)


def check_batch(gate: Gate, logits: Tensor, champion_logits: Tensor, labels: Tensor) -> Check:
    """On the batch's held-out part, the candidate may not be clearly worse than the champion."""
    right, before = ((one.argmax(1) == labels).double() for one in (logits, champion_logits))
    noise = STANDARD_ERRORS * (right - before).std(correction=0).item() / math.sqrt(len(labels))
    allowance = max(gate.max_forgetting, noise)
    return _no_worse("held-out accuracy among all classes", right.mean().item(), before.mean().item(), allowance)


def check_holdout(gate: Gate, logits: Tensor, champion_logits: Tensor, labels: Tensor) -> Iterator[Check]:
    """On examples of the champion's classes, which are the candidate's first outputs."""
    among, overall, before = (
        balanced_accuracy(one.argmax(1), labels)
        for one in (logits[:, : champion_logits.shape[1]], logits, champion_logits)
    )
    return _earlier(gate, "holdout", among, overall, before)


def check_estimate(gate: Gate, candidate: Posterior, champion: Posterior, classes: Sequence[str]) -> Iterator[Check]:
    """As `check_holdout`, for these of the champion's classes, on samples from the stored moments."""
    rows, known = range(len(candidate.classes)), len(champion.classes)
    groups = [group for group in (rows[:known], rows[known:]) if group]
    estimates = (
        estimate_accuracy(candidate, groups),
        estimate_accuracy(candidate),
        estimate_accuracy(champion),
    )
    among, overall, before = (fmean(one[name] for name in classes) for one in estimates)
    return _earlier(gate, "estimate", among, overall, before)


def check_carry(gate: Gate, error: float) -> Check:
    return Check("error in carrying the moments", error, gate.max_carry_error, error <= gate.max_carry_error)


def _earlier(gate: Gate, source: str, among: float, overall: float, before: float) -> Iterator[Check]:
    yield _no_worse(f"earlier classes among themselves ({source})", among, before, gate.max_forgetting)
    yield _no_worse(f"earlier classes among all ({source})", overall, before, gate.max_crowding)


def _no_worse(name: str, value: float, champion: float, allowance: float) -> Check:
    return Check(name, value, max(champion - allowance, 0), value >= champion - allowance, champion)
