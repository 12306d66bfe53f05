"""The checks that a candidate model must pass before it replaces the one in service."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from statistics import fmean

from torch import Tensor

from imm.evaluation.bounds import Gate
from imm.evaluation.checks import Answers, Check, ClassRecord, listed
from imm.evaluation.labels import (
    LEAST_EXAMPLES,
    STANDARD_ERRORS,
    SURE,
    check_classes_agree,
    check_ruled_out,
    has_dropped,
)

# With this many examples of a class in the batch, what is measured on them outranks the estimate.
ENOUGH_TO_MEASURE = 20
# Inputs have moved far if they move three times as far as ever before, within these bounds on the squared distance.
SHIFT_GROWTH, LEAST_SHIFT, MOST_SHIFT = 9, 0.2, 2.0
# Learning a batch that has drifted wins back at least this share of what the champion lost on it.
LEAST_RECOVERY = 0.2


@dataclass(frozen=True)
class Comparison:
    """Both models on the same examples, with all classes equally likely."""

    champion: Answers
    candidate: Answers

    def __getitem__(self, rows: Tensor) -> "Comparison":
        return Comparison(self.champion[rows], self.candidate[rows])

    @property
    def known(self) -> int:
        return self.champion.logits.shape[1]

    @property
    def gains(self) -> Tensor:
        """1 for each example that only the candidate gets right, and -1 for each that only the champion does."""
        return self.candidate.among(self.known).right - self.champion.right


@dataclass(frozen=True)
class Estimate:
    """One earlier class's accuracy on samples from its stored moments, with all classes equally likely."""

    champion: float
    among_known: float
    """The candidate's, when only the champion's classes compete."""
    among_all: float
    examples: float
    """How many examples those moments rest on."""


@dataclass(frozen=True)
class Evidence:
    """What is known about a candidate that has a champion to beat."""

    champion: Answers
    """Its answers for the batch's examples of the classes that it serves, with all classes equally likely."""
    prior: Tensor
    """What it adds to those logits in service."""
    new_prior: Tensor
    """What the candidate would add."""
    records: Mapping[str, ClassRecord]
    shift: float
    """How far those examples have moved together, squared, as a share of the variance within classes."""
    new_inputs: bool
    """Whether a column that has always been constant now varies."""
    batch: Comparison
    holdout: Comparison | None
    estimates: Mapping[str, Estimate]
    carry_error: float | None

    @property
    def has_moved_far(self) -> bool:
        usual = max((record.shift for record in self.records.values()), default=0.0)
        return self.shift > min(max(SHIFT_GROWTH * usual, LEAST_SHIFT), MOST_SHIFT)


def check_against_champion(gate: Gate, evidence: Evidence) -> list[Check]:
    batch, holdout, even = evidence.batch, evidence.holdout, evidence.champion
    checks: list[Check] = []
    if evidence.carry_error is not None:
        error, bound = evidence.carry_error, gate.max_carry_error
        advice = "Training moved the features too far. Lower training.learning_rate"
        checks.append(Check("error in carrying the moments", error, bound, error <= bound, advice=advice))
    # A holdout shows which of the champion and the batch is right, so a batch may contradict the champion there.
    measured = set(_tallied(holdout.champion, 1)) if holdout else set()
    vouched = measured if holdout and _champion_is_wrong(holdout, evidence.records) else set()
    even = even[even.labels.new_tensor([name not in vouched for name in even.classes]).bool()[even.labels]]
    batch = batch[batch.champion.labels < batch.known]
    found, is_steady = _check_champion_on_batch(gate, evidence, even, batch)
    checks += [*found, *_check_measured(gate, batch, "batch", evidence)]
    estimates = evidence.estimates
    if is_steady:
        measured |= set(_tallied(even, ENOUGH_TO_MEASURE))
        if evidence.carry_error is not None:
            estimates = _corrected(estimates, _tallied(even, LEAST_EXAMPLES), batch)
    checks += _check_estimated(gate, {name: one for name, one in estimates.items() if name not in measured})
    if holdout:
        checks += _check_measured(gate, holdout, "holdout", evidence)
        before, after = (_balanced(one) for one in (holdout.champion, holdout.candidate))
        checks.append(_no_worse("earlier classes among all (holdout)", after, before, gate.max_crowding))
    return checks


def _check_champion_on_batch(
    gate: Gate, evidence: Evidence, even: Answers, batch: Comparison
) -> tuple[list[Check], bool]:
    """The checks of whether the champion does as usual on the batch, and whether the batch stands for earlier data."""
    far = evidence.has_moved_far
    # The champion cannot speak for inputs that differ in a column that it never saw vary.
    if not len(even.labels) or (evidence.new_inputs and far):
        return [], evidence.new_inputs or not far
    served = even.plus(evidence.prior)
    checks = list(check_classes_agree(served, even, evidence.records))
    may_be_drift = far or all(check.passed for check in checks)
    # Inputs that have moved far are evidence already, so the drop need not be beyond chance.
    dropped = has_dropped(gate, served, evidence.records, 0 if far else SURE)
    drops = (dropped, check_ruled_out(gate, even, evidence.records))
    checks += [one if one.passed else _explained(one, batch, far) for one in drops if one.passed or may_be_drift]
    return checks, not far and all(one.passed for one in drops)


def _tallied(answers: Answers, least: int) -> list[str]:
    return [name for name, (_, total) in answers.tallies().items() if total >= least]


def _balanced(answers: Answers) -> float:
    return fmean(right / total for right, total in answers.tallies().values())


def _champion_is_wrong(holdout: Comparison, records: Mapping[str, ClassRecord]) -> bool:
    """Whether the holdout contradicts what the champion learnt, as it does after a mislabelled batch."""
    champion = holdout.champion
    agreement = [*check_classes_agree(champion, champion, records), has_dropped(Gate(), champion, records)]
    return not all(check.passed for check in agreement) or _is_better(holdout.gains)


def _is_better(gains: Tensor, standard_errors: float = 2) -> bool:
    """McNemar's test."""
    return float(gains.sum()) > standard_errors * math.sqrt(gains.count_nonzero())


def _explained(drop: Check, batch: Comparison, has_moved_far: bool) -> Check:
    """The champion does worse than usual. That is drift if the inputs are familiar and learning helps."""
    assert drop.champion is not None
    if has_moved_far:
        cause = "The inputs have moved far from the earlier ones. Check their units and format"
    elif not _is_better(batch.gains, 1) or batch.gains.mean() < LEAST_RECOVERY * (drop.champion - drop.value):
        cause = "Learning the batch hardly helps, so its labels or inputs look noisy. Check them"
    else:
        return replace(drop, passed=True, advice="Excused as drift, since learning the batch wins much of it back")
    return replace(drop, advice=f"{cause}, above all for {drop.advice}" if drop.advice else cause)


def _check_measured(gate: Gate, compared: Comparison, source: str, evidence: Evidence) -> Iterator[Check]:
    """Fails if the earlier classes as a whole, or any one of them, is clearly worse off."""
    labels, gains = compared.champion.labels, compared.gains
    if not len(labels):
        return

    def allowance(own: Tensor) -> float:
        return max(gate.max_forgetting, STANDARD_ERRORS * math.sqrt(own.count_nonzero()) / len(own))

    # With equal priors a frequent class has many examples near its border, whose loss no user would see.
    in_service = Comparison(compared.champion.plus(evidence.prior), compared.candidate.plus(evidence.new_prior)).gains

    def is_damaged(own: Tensor) -> bool:
        return bool(-gains[own].mean() > allowance(gains[own]) and -in_service[own].mean() > gate.max_forgetting)

    rows = [row for row in labels.unique().tolist() if is_damaged(labels == row)]
    # A champion that has fallen behind a drift over-predicts some classes, and setting that right costs them accuracy.
    rows = [] if source == "batch" and _is_better(gains) else rows
    before = float(compared.champion.right.mean())
    check = _no_worse(
        f"earlier classes among themselves ({source})", before + float(gains.mean()), before, allowance(gains)
    )
    yield _naming(check, [compared.champion.classes[row] for row in rows])


def _corrected(estimates: Mapping[str, Estimate], present: list[str], batch: Comparison) -> Mapping[str, Estimate]:
    """Carried moments miss what training gained. A loss as large as one that the batch disproves is no evidence."""
    losses = [estimates[name].champion - estimates[name].among_known for name in present if name in estimates]
    if not (losses and len(batch.gains)):
        return estimates
    disproved = max(max(losses) + min(float(batch.gains.mean()), 0), 0)

    def corrected(one: Estimate) -> Estimate:
        excused = min(max(one.champion - one.among_known, 0), disproved)
        return replace(one, among_known=one.among_known + excused, among_all=one.among_all + excused)

    return {name: corrected(one) for name, one in estimates.items()}


def _check_estimated(gate: Gate, estimates: Mapping[str, Estimate]) -> Iterator[Check]:
    if not estimates:
        return

    def allowance(examples: float) -> float:
        """The moments of a few examples say little, and more examples should change their classes' borders."""
        return max(gate.max_forgetting, 1 / math.sqrt(examples))

    damaged = [name for name, one in estimates.items() if one.champion - one.among_known > allowance(one.examples)]
    before, among_known, among_all = (
        fmean(getattr(one, name) for one in estimates.values()) for name in ("champion", "among_known", "among_all")
    )
    slack = allowance(sum(one.examples for one in estimates.values()))
    yield _naming(_no_worse("earlier classes among themselves (estimate)", among_known, before, slack), damaged)
    yield _no_worse("earlier classes among all (estimate)", among_all, before, max(gate.max_crowding, 2 * slack))


def _naming(check: Check, damaged: list[str]) -> Check:
    advice = f"The batch would damage {listed([f'{name!r}' for name in damaged])}. Look for examples that resemble them"
    return replace(check, passed=False, advice=advice) if damaged else check


def _no_worse(name: str, value: float, champion: float, allowance: float) -> Check:
    advice = "The batch would make earlier classes worse. Check its labels"
    return Check(name, value, max(champion - allowance, 0), value >= champion - allowance, champion, advice)
