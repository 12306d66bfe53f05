"""What a project's report says. It reads only the ledger and what each update observed, so it needs no data."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime

import pandas as pd

from imm_flows.pages.page import Chapter, omitted, render
from imm_flows.projects.ledger import TURNED_DOWN, Entry, Ledger
from imm_flows.projects.observation import Observation, percent
from imm_flows.projects.report import figures

MOST_CLASSES = 30
MOST_CONFUSIONS = 20
NOTHING_KNOWN = "no batch has yet held a class that the champion already knew"
VERDICTS = {
    "absorbed": "The batch was learnt, and the new model became the champion, which is the version that is served.",
    "duplicate": "The batch had been learnt before, so nothing changed.",
    "held": "The batch waits for your decision, and the champion is unchanged.",
    "rejected": "The model that learnt the batch failed a check, so the champion is unchanged.",
    "bad": "The batch could not be read or learnt.",
    "merged": "The stored batches were merged again into a new champion.",
    "rollback": "An earlier version became the champion again.",
    "deleted": "A version was deleted in MLflow.",
    "repaired": "The model registry was brought back into line with this history.",
    "inbox": "The project moved to another inbox.",
    "erased": "A batch's statistics were erased, with the versions that held them.",
}


def project_page(ledger: Ledger) -> str:
    champion = ledger.champion
    served = f"The champion is version {ledger.versions.get(champion.number)}." if champion else "It has no champion."
    lead = (
        f"This is the project's history up to {datetime.now(UTC):%Y-%m-%d at %H:%M} UTC. {served} "
        f"It has learnt {len(ledger.lineage)} of the batches below."
    )
    return render(ledger.project, lead, _History(ledger).chapters(), {})


class _History:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.seen = {entry.number: found for entry in ledger.entries if (found := ledger.observation(entry))}
        self.turned_down = [entry.number for entry in ledger.entries if entry.verdict in TURNED_DOWN]
        # A batch that was turned down may have wrong labels, and one that was rolled back is no longer served.
        served = [one for one in ledger.ancestry if one.verdict == "merged"] + ledger.lineage
        self.trusted = {number: seen for number, seen in self.seen.items() if number in {one.number for one in served}}

    def chapters(self) -> Iterator[Chapter]:
        yield self._accuracy()
        yield self._classes()
        yield self._confusions()
        yield self._trend(
            "Calibration",
            "A calibrated model is right as often as its probabilities say. The expected calibration error is the "
            "mean gap between the two, measured for the champion on each batch before learning it. Lower is better.",
            "calibration error",
            lambda seen: seen.calibration_error,
        )
        yield self._trend(
            "Drift",
            "Drift is the share of a batch that the champion found unlike anything that it had seen. It rises with "
            "new classes, and when the data changes, as it does with a new camera or new units.",
            "drift",
            lambda seen: seen.drift,
        )
        yield self._verdicts()

    def _series(self, measure: Callable[[Observation], float | None]) -> dict[int, float]:
        return {number: share for number, seen in self.seen.items() if (share := measure(seen)) is not None}

    def _accuracy(self) -> Chapter:
        before, after = self._series(lambda seen: seen.accuracy_before), self._series(lambda seen: seen.accuracy)
        weakest = self._series(lambda seen: min(seen.class_accuracy.values(), default=None))
        lines = {
            "Before learning the batch": {"champion": before} if before else {},
            "After learning the batch": {"mean class": after, "weakest class": weakest} if after else {},
        }
        unobserved = (
            f"update {one.number} ({one.batch})"
            for one in self.ledger.entries
            if one.verdict in ("absorbed", "rejected") and one.number not in self.seen
        )
        return Chapter(
            "Accuracy over updates",
            "Before it learns a batch, the champion is tested on the batch's examples of the classes that it knows. "
            "That is the honest measure of how it does in service. The figure after learning is what the checks "
            "found for the new model, and is an estimate for classes whose data is gone. Updates are numbered as in "
            "the history below.",
            panels={
                title: figures.over_updates(one, "accuracy, %", self.turned_down, from_zero=False)
                for title, one in lines.items()
                if one
            },
            left_out=[
                "" if before else f"the accuracy in service, because {NOTHING_KNOWN}",
                omitted(unobserved, "no figures are stored for it"),
            ],
        )

    def _classes(self) -> Chapter:
        latest = next(reversed(self.trusted.values())).class_accuracy if self.trusted else {}
        classes = sorted(latest, key=latest.__getitem__)
        before = {
            number: {name: tally.accuracy for name, tally in seen.before.items()}
            for number, seen in self.trusted.items()
            if seen.before
        }
        after = {number: seen.class_accuracy for number, seen in self.trusted.items()}
        return Chapter(
            "Accuracy by class",
            "These are the updates that the champion is built on, with its weakest class at the top. A cell is blank "
            "where the batch or the model did not have the class.",
            panels={
                title: figures.by_class(updates, classes[:MOST_CLASSES])
                for title, updates in {"Before learning the batch": before, "After learning the batch": after}.items()
                if updates and classes
            },
            left_out=[
                omitted(classes[MOST_CLASSES:], f"only the {MOST_CLASSES} weakest classes are drawn"),
                "" if classes else "no figures are stored for the champion's classes",
            ],
        )

    def _confusions(self) -> Chapter:
        mistakes: Counter[tuple[str, str]] = Counter()
        tested: Counter[str] = Counter()
        updates = defaultdict(list)
        for number, seen in self.trusted.items():
            tested.update({name: tally.total for name, tally in seen.before.items()})
            for label, prediction, examples in seen.confusions:
                mistakes[label, prediction] += examples
                updates[label, prediction].append(number)
        rows = [
            (*pair, f"{count:,} of {tested[pair[0]]:,}", updates[pair][-1])
            for pair, count in mistakes.most_common(MOST_CONFUSIONS)
        ]
        rarer = len(mistakes) - MOST_CONFUSIONS
        return Chapter(
            "Confusions",
            "These are the champion's most common mistakes in service, added up over the batches that it is built on. "
            "Each update keeps only its most common ones, so a rare mistake may be undercounted.",
            pd.DataFrame(rows, columns=["class", "taken for", "examples", "last in update"]) if rows else None,
            left_out=[
                f"{rarer} rarer pairs of classes" if rarer > 0 else "",
                "" if rows else "the champion has made no mistake" if tested else NOTHING_KNOWN,
            ],
        )

    def _trend(self, title: str, text: str, name: str, measure: Callable[[Observation], float | None]) -> Chapter:
        if not (series := self._series(measure)):
            return Chapter(title, text, left_out=["no update has measured it yet"])
        figure = figures.over_updates({name: series}, f"{name}, %", self.turned_down, from_zero=True)
        return Chapter(title, text, panels={f"{title} over updates": figure})

    def _verdicts(self) -> Chapter:
        entries = self.ledger.entries[::-1]
        return Chapter(
            "History",
            "This is every verdict with its reason, the latest first. Before and after are the accuracies above.",
            pd.DataFrame([dict(self._row(entry)) for entry in entries]),
            {entry.verdict: VERDICTS[entry.verdict] for entry in entries},
        )

    def _row(self, entry: Entry) -> Mapping[str, object]:
        seen = self.seen.get(entry.number, Observation())
        notes = [
            f"A user accepted it, although: {entry.reason}" if entry.accepted else entry.reason,
            "It passed every check." if entry.verdict == "absorbed" and not entry.reason else "",
            f"New classes: {', '.join(list(seen.new_classes)[:MOST_CLASSES])}." if seen.new_classes else "",
            f"Not read: {', '.join(seen.unread)}." if seen.unread else "",
            *seen.notes,
        ]
        return {
            "update": entry.number,
            "batch": entry.batch,
            "verdict": entry.verdict,
            "version": entry.version or "",
            "examples": f"{seen.examples:,}" if seen.examples else "",
            "before": percent(seen.accuracy_before),
            "after": percent(seen.accuracy),
            "reason": " ".join(filter(None, notes)),
        }
