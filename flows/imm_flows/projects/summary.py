"""A project's observations in a few lines, for the terminal."""

from collections.abc import Iterator, Sequence

from imm_flows.projects.ledger import Entry, Ledger
from imm_flows.projects.observation import Observation, Tally, counted, percent

HISTORY_COLUMNS = ["update", "batch", "verdict", "examples", "new classes", "accuracy before", "calibration error"]
HISTORY_COLUMNS += ["drift", "accuracy after", "note"]
WEAKEST_COLUMNS = ["weakest classes", "accuracy now", "right in its last batch, before learning it", "update"]
LATEST_UPDATES, WEAKEST_CLASSES, MOST_NAMED = 20, 5, 8


def describe(seen: Observation) -> Iterator[str]:
    if seen.examples:
        repeated = f" Of them, {seen.repeated:,} were seen before." if seen.repeated else ""
        files = "1 file" if seen.files_read == 1 else f"{seen.files_read:,} files"
        yield f"Read {seen.examples:,} examples from {files}.{repeated}"
    lists = {
        "Passed over": list(seen.passed_over),
        "New classes": counted(seen.new_classes),
        "Known classes": counted(seen.known_classes),
        "Remembered, but served only from three examples": counted(seen.unserved_classes),
    }
    yield from (f"{title}: {_first_few(items)}." for title, items in lists.items() if items)
    yield from seen.notes
    if seen.before:
        weakest = min(seen.before, key=lambda name: seen.before[name].accuracy)
        yield (
            f"Before learning it, the champion was right on {percent(seen.accuracy_before)} of the known classes' "
            f"examples, and on {_fraction(seen.before[weakest])} of its weakest, {weakest}."
        )
    if seen.confusions:
        mistakes = [f"{one.label} for {one.prediction} ({one.examples:,})" for one in seen.confusions[:3]]
        yield f"It most often took {', '.join(mistakes)}."
    if seen.drift is not None:
        yield f"It found {percent(seen.drift)} of the batch unlike anything that it had seen."


def latest_observations(ledger: Ledger) -> list[tuple[Entry, Observation]]:
    """Only the latest are read, so that a project of many years answers as quickly as a new one."""
    return [(entry, ledger.observation(entry) or Observation()) for entry in ledger.entries[-LATEST_UPDATES:]]


def history(observed: Sequence[tuple[Entry, Observation]]) -> Iterator[tuple[object, ...]]:
    for entry, seen in observed:
        counts = (f"{seen.examples:,}", len(seen.new_classes)) if seen.examples else ("", "")
        shares = map(percent, (seen.accuracy_before, seen.calibration_error, seen.drift, seen.accuracy))
        # The table of batches already says why one was turned down.
        note = f"Accepted despite: {entry.reason}" if entry.accepted else "" if entry.batch else entry.reason
        yield entry.number, entry.batch, entry.verdict, *counts, *shares, note


def of_champion(ledger: Ledger, observed: Sequence[tuple[Entry, Observation]]) -> list[tuple[Entry, Observation]]:
    """The observations of the updates that led to the champion, the oldest first.

    Those before a re-merge may be of classes and batches that it took out.
    """
    merged = next((entry.number for entry in ledger.ancestry if entry.verdict == "merged"), 0)
    ancestry = {entry.number for entry in ledger.ancestry if entry.number >= merged}
    return [(entry, seen) for entry, seen in observed if entry.number in ancestry]


def weakest_classes(observed: Sequence[tuple[Entry, Observation]]) -> Iterator[tuple[object, ...]]:
    """Each class by its latest accuracy, beside how it last did in service."""
    after = {name: (share, entry.number) for entry, seen in observed for name, share in seen.class_accuracy.items()}
    before = {name: tally for _, seen in observed for name, tally in seen.before.items()}
    for name in sorted(after, key=lambda name: after[name][0])[:WEAKEST_CLASSES]:
        yield name, percent(after[name][0]), _fraction(before[name]) if name in before else "", after[name][1]


def _fraction(tally: Tally) -> str:
    return f"{tally.right:,} of {tally.total:,}"


def _first_few(items: Sequence[str]) -> str:
    more = f" and {len(items) - MOST_NAMED:,} more" if len(items) > MOST_NAMED else ""
    return ", ".join(items[:MOST_NAMED]) + more
