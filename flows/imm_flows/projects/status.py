"""Where each batch stands, and going back to an earlier version."""

from dataclasses import dataclass, replace
from pathlib import Path

from imm.errors import ImmError
from imm_flows.projects.config import Project, read_project
from imm_flows.projects.inbox import Batch, batches_in
from imm_flows.projects.ledger import TURNED_DOWN, Entry, Ledger, storable
from imm_flows.projects.ownership import check_inbox
from imm_flows.projects.registry import Registry, open_project
from imm_flows.store.records import ERASED_TAG, json_digest
from imm_flows.store.store import Store

PENDING = "pending"
PASSED_OVER = "passed over"


@dataclass(frozen=True)
class Standing:
    name: str
    state: str
    """A verdict, or rolled back, left out, pending, settling, empty, unreadable or passed over."""
    note: str = ""
    run_id: str = ""
    batch: Batch | None = None
    """None once it has left the inbox."""
    keep: str = ""
    """Why a batch that was learnt must not be deleted."""
    is_partly_out: bool = False
    """Whether a re-merge took some of its examples out, so that a retry would learn them again."""

    @property
    def safe_to_delete(self) -> bool:
        """Every file was read, and is in the model that the alias points to."""
        return self.batch is not None and self.state in ("absorbed", "duplicate") and not self.keep


def standing_of(batch: Batch, registry: Registry) -> Standing:
    name, project = batch.name, registry.project
    if batch.is_passed_over:
        return Standing(name, PASSED_OVER, "not a batch", batch=batch)
    if any("\ud800" <= letter <= "\udfff" for letter in batch.path.name):
        return Standing(name, "unreadable", "its name is not valid UTF-8, so rename it", batch=batch)
    try:
        if not batch.files:
            return Standing(name, "empty", batch=batch)
        entries = [entry for entry in registry.ledger.entries if entry.digest == batch.digest]
    except (OSError, ImmError) as error:
        return Standing(name, "unreadable", storable(str(error)), batch=batch)
    if entries and (entries[-1].verdict not in TURNED_DOWN or entries[-1].judging == project.judging):
        standing = _recorded(entries[-1], registry.ledger, batch)
        if not standing.safe_to_delete:
            return standing
        if lost := _what_left(entries[-1], registry.ledger):
            return replace(standing, keep=f"{lost}; `imm update --retry` learns them again", is_partly_out=True)
        return replace(standing, keep=_why_keep(entries[-1], registry, batch))
    if batch.is_settling(project.settle_seconds):
        return Standing(name, "settling", f"a file changed in the last {project.settle_seconds:g} s", batch=batch)
    return Standing(name, PENDING, batch=batch)


def _recorded(entry: Entry, ledger: Ledger, batch: Batch | None) -> Standing:
    name = batch.name if batch else entry.batch
    if entry.verdict in TURNED_DOWN:
        return Standing(name, entry.verdict, entry.reason, entry.run_id, batch)
    learnt = next((one for one in ledger.lineage if one.examples == entry.examples), None)
    if learnt is None:
        state = "left out" if any(one.examples == entry.examples for one in ledger.ancestry) else "rolled back"
        return Standing(name, state, _erasure_of(entry, ledger) or "not in the champion", entry.run_id, batch)
    version = f"version {ledger.versions.get(learnt.number, learnt.version)}"
    if learnt.batch != name or learnt.digest != entry.digest:
        return Standing(name, "duplicate", f"absorbed as {learnt.batch}, {version}", learnt.run_id, batch)
    note = f"{version}, accepted against the gate" if learnt.accepted else version
    return Standing(name, "absorbed", note, learnt.run_id, batch)


def _erasure_of(entry: Entry, ledger: Ledger) -> str:
    later = [one for one in ledger.entries[entry.number :] if one.verdict == "erased" and entry.number in one.without]
    if not later:
        return ""
    return "erased" if ledger.progress(f"{ERASED_TAG}.{later[-1].number}") else "partly erased; run `imm erase` again"


def _what_left(entry: Entry, ledger: Ledger) -> str:
    """Which of an absorbed or duplicate batch's examples re-merges have since taken out of the champion."""
    span = range(entry.repeats_from or entry.number, entry.number)
    later = [one for one in ledger.ancestry if one.number > entry.number]
    if gone := [number for one in later for number in one.without if number in span]:
        return f"it may repeat examples of {ledger.entries[gone[0] - 1].batch}, which were left out"
    if any(one.drops for one in later):
        sources = (one for one in ledger.lineage if one.number in (*span, entry.number))
        if dropped := {name for one in sources for name in ledger.dropped_since(one)}:
            return f"it may hold examples of '{min(dropped)}', which were dropped"
    return ""


def _why_keep(entry: Entry, registry: Registry, batch: Batch) -> str:
    if registry.foreign:
        return f"the champion is version {registry.foreign}, which imm did not make"
    if entry.unread == 0:
        return ""
    # imm 0.1 did not count unread files. It read only what lay in class folders, so any other file is unread.
    if entry.unread is None:
        unread = batch.beside_class_folders()[1]
    else:
        seen = registry.ledger.observation(entry)
        unread = seen.unread if seen else (f"{entry.unread} of its files",)
    return f"not read: {', '.join(unread)}" if unread else ""


def standings(registry: Registry) -> list[Standing]:
    """The batches that have left the inbox, then those that are in it."""
    ledger = registry.ledger
    present = [standing_of(batch, registry) for batch in batches_in(registry.project.inbox)]
    shown = {one.run_id for one in present if one.state != "duplicate"}
    waiting = {one.batch.digest for one in present if one.batch and one.state == PENDING}
    last = {entry.digest: entry for entry in ledger.entries if entry.verdict in ("absorbed", *TURNED_DOWN)}
    gone = [entry for entry in last.values() if entry.run_id not in shown and entry.digest not in waiting]
    return [*(_recorded(entry, ledger, None) for entry in gone), *present]


def project_lock_name(project: Project) -> str:
    return f"project-{json_digest(project.name)}"


def rollback(project: str | Path, version: int | None = None) -> int:
    """Make an earlier version the champion, by default the one that it was built on, and return its number.

    A version that was deleted in MLflow is registered again, under a new number.
    """
    settings = read_project(project)
    with Store() as store, store.workspace.lock(project_lock_name(settings)):
        registry = open_project(store, settings)
        check_inbox(registry)
        ledger = registry.ledger
        # The step back from a version that imm did not make is to the last champion that it did.
        earlier = ledger.ancestry[0 if registry.foreign else 1 :]
        if version is None and not earlier:
            raise ImmError(f"{settings.name} has no earlier version to go back to.")
        if version is not None and version not in ledger.makers:
            known = ", ".join(map(str, sorted(ledger.makers))) or "none"
            raise ImmError(f"{settings.name} has no version {version}. It has: {known}.")
        target = earlier[0] if version is None else ledger.makers[version]
        if target.number in ledger.erased:
            raise ImmError(f"Version {target.version} was erased. `--to` names another.")
        # Never go back to a model whose files are gone.
        store.check_all(store.record(target.run_id).step)
        entry = registry.commit(
            Entry(
                number=ledger.next_number,
                verdict="rollback",
                parent=target.number,
                version=ledger.versions.get(target.number),
                reason=f"`imm rollback` went back to the model of version {target.version}.",
            )
        )
    assert entry.version
    return entry.version
