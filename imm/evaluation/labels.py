"""The gate's checks of a batch: do its labels mean anything, and do they mean what they did before?"""

import difflib
import math
import re
from collections.abc import Iterator, Mapping

import torch

from imm.evaluation.bounds import Gate
from imm.evaluation.checks import Answers, Check, ClassRecord, listed

# A check fails by chance for about one clean batch in 500.
STANDARD_ERRORS = 2.9
FALSE_ALARMS = 0.004
# For a test that is made on many pairs, or against a record that would then shut out every later batch as well.
SURE = 3.5
LEAST_EXAMPLES = 5
# What a calibrated model is taken to do until its records say more.
_CALIBRATED = ClassRecord(accuracy=0, examples=100, ruled_out=0.01)


def check_signal(gate: Gate, candidate: Answers, untrained: Answers, known: int) -> Iterator[Check]:
    """Any candidate beats a champion that lacks the classes, so ask whether the new ones can be told apart at all.

    `untrained` are the answers of features that were not trained on the batch, so they cover all of its examples.
    """
    checks = [check for answers in (untrained, candidate) for check in _signal(gate, answers, known)]
    return iter(sorted(checks, key=lambda check: not check.passed)[:1])


def _signal(gate: Gate, candidate: Answers, known: int) -> Iterator[Check]:
    present, counts = candidate.labels.unique(return_counts=True)
    judged = (present >= known) & (counts >= LEAST_EXAMPLES)
    present, counts = present[judged], counts[judged]
    if len(present) < 2:
        return
    chance = 1 / len(present)
    if math.sqrt(chance * (1 - chance) * float((1 / counts).sum())) / len(present) > gate.margin / 2:
        return  # So few examples could fall short by bad luck.
    guessed = present[candidate.logits[:, present].argmax(1)]
    accuracy = sum(float((guessed[candidate.labels == one] == one).double().mean()) for one in present) / len(present)
    advice = "The new classes' labels look like guessing. Check that they belong to their examples"
    bound = min(chance + gate.margin, 1)
    yield Check("accuracy among the new classes", accuracy, bound, accuracy >= bound, advice=advice)


def check_classes_agree(champion: Answers, even: Answers, records: Mapping[str, ClassRecord]) -> Iterator[Check]:
    """Fails for each known class whose labels the champion picks, or finds possible, under half as often as usual.

    It also fails for two classes that the champion orders the wrong way round. `even` are the same answers with all
    classes equally likely.
    """
    tallies, contradicted = champion.tallies(), _reversed_pairs(champion)
    possible, usually_possible = 1 - even.ruled_out, _usually_possible(even, records)
    steadied = _steadied({name: records[name] for name in tallies})

    def is_halved(count: int, total: int, usual: ClassRecord) -> bool:
        is_few = count / total < usual.accuracy / 2
        return is_few and _chance_of_so_few(count, total, usual) <= FALSE_ALARMS / len(tallies)

    for name, (right, total) in tallies.items():
        own, usual = champion.classes.index(name), steadied[name]
        # A class that is often ruled out has a record that says so, and the others share the usual rate.
        allowed = ClassRecord(min(usually_possible.accuracy, 1 - usual.ruled_out), _CALIBRATED.examples)
        if is_halved(right, total, usual) or is_halved(int(possible[even.labels == own].sum()), total, allowed):
            guesses = champion.logits[champion.labels == own].argmax(1)
            rival = int(guesses[guesses != own].mode().values)
            in_order, _ = _ordering(champion, own, rival)
            # If the two are still ordered rightly, only the champion's threshold between them is off.
            if not ((champion.labels == rival).sum() >= 20 and in_order > 0.65):
                contradicted.setdefault(own, rival)
    if tallies:
        pairs = [f"'{champion.classes[own]}' as '{champion.classes[to]}'" for own, to in sorted(contradicted.items())]
        advice = f"The champion takes {listed(pairs)}. Check these labels, and the inputs' units"
        agreeing = 1 - len(contradicted) / len(tallies)
        yield Check("known classes that agree with the champion", agreeing, 1, not contradicted, advice=advice)


def _reversed_pairs(champion: Answers) -> dict[int, int]:
    """Each class whose examples look more like another's than that class's own examples do, with that other."""
    present, places = champion.labels.unique(return_inverse=True)
    members = torch.nn.functional.one_hot(places).float()
    means = members.T @ champion.logits[:, present] / members.sum(0)[:, None]
    leads = means.diagonal()[:, None] - means
    margins, rivals = (leads + leads.T).min(1)
    pairs = zip(present[margins < 0].tolist(), present[rivals[margins < 0]].tolist(), strict=True)
    return {own: rival for own, rival in pairs if _ordering(champion, own, rival)[1] < -SURE}


def _steadied(records: Mapping[str, ClassRecord]) -> dict[str, ClassRecord]:
    """Each record with two more examples at the accuracy of all, since a few examples can flatter their class."""
    evidence = sum(one.examples for one in records.values())
    overall = (sum(one.accuracy * one.examples for one in records.values()) + 1) / (evidence + 2)
    return {
        name: one._replace(
            accuracy=(one.accuracy * one.examples + 2 * overall) / (one.examples + 2), examples=one.examples + 2
        )
        for name, one in records.items()
    }


def has_dropped(
    gate: Gate, champion: Answers, records: Mapping[str, ClassRecord], standard_errors: float = SURE
) -> Check:
    """Fails if the champion does clearly worse on the batch than it usually does on those classes."""
    tallies = champion.tallies()
    total, accuracy = len(champion.labels), float(champion.right.mean())
    steadied = _steadied({name: records[name] for name in tallies})
    usual = variance = 0.0
    for name, (_, count) in tallies.items():
        record, expected = records[name], steadied[name].accuracy
        usual += count * expected / total
        # Both this batch and the record are samples.
        spread = max(expected * (1 - expected), accuracy * (1 - accuracy))
        variance += count * (spread + expected * (1 - expected) * count / max(record.examples, 1)) / total**2
    bound = max(usual - max(gate.max_forgetting, standard_errors * math.sqrt(variance)), 0)
    losses = {name: count * records[name].accuracy - right for name, (right, count) in tallies.items()}
    worst = [f"'{name}'" for name in sorted(losses, key=losses.__getitem__, reverse=True) if losses[name] > 1]
    return Check("the champion's accuracy on the batch", accuracy, bound, accuracy >= bound, usual, listed(worst))


def check_ruled_out(gate: Gate, champion: Answers, records: Mapping[str, ClassRecord]) -> Check:
    """Fails if the champion, with all classes equally likely, rules out clearly more labels than it usually does."""
    usual, evidence, *_ = _usually_possible(champion, records)
    doubted = champion[champion.ruled_out.bool()]
    total, bound = len(champion.labels), max(usual - gate.max_forgetting, 0)
    kept = total - len(doubted.labels)
    passed = kept / total >= bound or _chance_of_so_few(kept, total, ClassRecord(usual, evidence)) > FALSE_ALARMS
    worst = listed([f"'{label}'" for label in dict.fromkeys(label for label, *_ in doubted.mistakes())])
    return Check("labels that the champion finds possible", kept / total, bound, passed, usual, worst)


def _usually_possible(champion: Answers, records: Mapping[str, ClassRecord]) -> ClassRecord:
    """The share of these classes' labels that the champion does not rule out, and how many examples that rests on."""
    known = [_CALIBRATED, *(records[name] for name in champion.tallies())]
    evidence = sum(one.examples for one in known)
    return ClassRecord(1 - sum(one.ruled_out * one.examples for one in known) / evidence, evidence)


def check_names(champion: Answers, candidate: Answers, known: int) -> Iterator[Check]:
    """Holds a new class that the champion takes for one known class, and that the candidate cannot tell from it."""
    for own in candidate.labels[candidate.labels >= known].unique().tolist():
        guesses = champion.logits[champion.labels == own].argmax(1)
        twin, logits = int(guesses.mode().values), candidate.logits[candidate.labels == own]
        new, old = candidate.classes[own], candidate.classes[twin]
        taken, confused = float((guesses == twin).double().mean()), (logits[:, twin] > logits[:, own]).double()
        # Between two names for one class, the candidate can only guess.
        error = 0.5 / math.sqrt(len(confused))
        if _look_alike(new, old):
            bound = max(0.5 - STANDARD_ERRORS * error, 0.15)
        else:
            bound = max(0.5 - 2 * error, 0.35) if len(confused) >= 15 else math.inf
        if taken >= 0.5 and (share := float(confused.mean())) >= bound:
            advice = f"The new class '{new}' matches the known class '{old}'"
            yield Check(f"examples of '{new}' that fit '{old}' better", share, bound, False, advice=advice, held=True)


def _look_alike(first: str, second: str) -> bool:
    """Whether one could be a misspelling of the other. Names that differ in a number are a series."""
    same_numbers = re.findall(r"\d+", first) == re.findall(r"\d+", second)
    return same_numbers and difflib.SequenceMatcher(None, first.casefold(), second.casefold()).ratio() >= 0.75


def _chance_of_so_few(right: int, total: int, usual: ClassRecord) -> float:
    """The lower tail of the beta-binomial distribution, which allows for the record's own uncertainty."""
    hits, misses = usual.accuracy * usual.examples + 1, (1 - usual.accuracy) * usual.examples + 1
    few = torch.arange(right + 1, dtype=torch.float64)

    def log_beta(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        return first.lgamma() + second.lgamma() - (first + second).lgamma()

    ways = -math.log(total + 1) - log_beta(few + 1, total - few + 1)
    prior = log_beta(*torch.tensor([hits, misses], dtype=torch.float64))
    return float((ways + log_beta(few + hits, total - few + misses) - prior).exp().sum())


def _ordering(champion: Answers, own: int, rival: int) -> tuple[float, float]:
    """The share of pairs from the two classes that the champion orders rightly, and its Mann-Whitney z-score."""
    lead = champion.logits[:, own] - champion.logits[:, rival]
    owns, rivals = lead[champion.labels == own], lead[champion.labels == rival]
    share = float(((owns[:, None] - rivals).sign().double().mean().nan_to_num() + 1) / 2)
    return share, (share - 0.5) * math.sqrt(12 * len(owns) * len(rivals) / (len(owns) + len(rivals) + 1))
