"""Where each batch stands, and going back to an earlier version."""

from dataclasses import dataclass
from pathlib import Path

from imm.errors import ImmError
from imm_flows.projects.config import Project, read_project
from imm_flows.projects.inbox import Batch, batches_in
from imm_flows.projects.ledger import Entry, Ledger
from imm_flows.store.records import json_digest
from imm_flows.store.store import Store

PENDING = "pending"


@dataclass(frozen=True)
class Standing:
    name: str
    state: str
    """absorbed, duplicate, rejected, bad, rolled back, pending, settling, empty or unreadable."""
    note: str = ""
    run_id: str = ""
    batch: Batch | None = None
    """None once it has left the inbox."""

    @property
    def safe_to_delete(self) -> bool:
        return self.batch is not None and self.state in ("absorbed", "duplicate")


def standing_of(batch: Batch, project: Project, ledger: Ledger) -> Standing:
    name = batch.path.name
    try:
        if not batch.files:
            return Standing(name, "empty", batch=batch)
        entries = [entry for entry in ledger.entries if entry.digest == batch.digest]
    except (OSError, ImmError) as error:
        return Standing(name, "unreadable", str(error), batch=batch)
    if entries and (entries[-1].verdict in ("absorbed", "duplicate") or entries[-1].judging == project.judging):
        return _recorded(entries[-1], ledger, batch)
    if batch.is_settling(project.settle_seconds):
        return Standing(name, "settling", f"a file changed in the last {project.settle_seconds:g} s", batch=batch)
    return Standing(name, PENDING, batch=batch)


def _recorded(entry: Entry, ledger: Ledger, batch: Batch | None) -> Standing:
    name = batch.path.name if batch else entry.batch
    if entry.verdict in ("rejected", "bad"):
        return Standing(name, entry.verdict, entry.reason, entry.run_id, batch)
    held = next((one for one in ledger.lineage if one.examples == entry.examples), None)
    if held is None:
        return Standing(name, "rolled back", "not in the champion", entry.run_id, batch)
    if held.batch != name or held.digest != entry.digest:
        return Standing(name, "duplicate", f"absorbed as {held.batch}, version {held.version}", held.run_id, batch)
    return Standing(name, "absorbed", f"version {held.version}", held.run_id, batch)


def standings(project: Project, ledger: Ledger) -> list[Standing]:
    """The batches that have left the inbox, then those that are in it."""
    present = [standing_of(batch, project, ledger) for batch in batches_in(project.inbox)]
    shown = {one.run_id for one in present if one.state != "duplicate"}
    last = {entry.digest: entry for entry in ledger.entries if entry.verdict not in ("rollback", "duplicate")}
    return [
        *(_recorded(entry, ledger, None) for entry in last.values() if entry.run_id not in shown),
        *present,
    ]


def project_lock_name(project: Project) -> str:
    return f"project-{json_digest(project.name)}"


def rollback(project: str | Path, version: int | None = None) -> int:
    """Make an earlier version the champion, by default the one that it was built on, and return its number."""
    settings = read_project(project)
    with Store() as store, store.workspace.lock(project_lock_name(settings)):
        ledger = Ledger(store, settings.name)
        versions = {entry.version: entry for entry in ledger.entries if entry.verdict == "absorbed"}
        if version is None:
            if len(ledger.lineage) < 2:
                raise ImmError(f"{settings.name} has no earlier version to go back to.")
            version = ledger.lineage[1].version
        if version is None or version not in versions:
            raise ImmError(
                f"{settings.name} has no version {version}. It has: {', '.join(map(str, versions)) or 'none'}."
            )
        # Never go back to a model whose files are gone.
        store.client.get_model_version(settings.name, str(version))
        store.check_all(store.record(versions[version].run_id).step)
        ledger.commit(Entry(number=len(ledger.entries) + 1, verdict="rollback", parent=versions[version].number))
    return version
