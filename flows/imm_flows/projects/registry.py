"""Keeping a project's ledger and MLflow's model registry in agreement, whatever people do in MLflow's UI.

The ledger is written first and the registry follows it. Each repair is one small step that is worked out from
what the two hold now, so whichever command comes after a kill finishes the work.
"""

import os
from contextlib import suppress

from imm.errors import ImmError
from imm_flows.display import console
from imm_flows.projects.config import Project
from imm_flows.projects.ledger import (
    MAKES_MODEL,
    Entry,
    Event,
    Ledger,
    OvertakenError,
    champion_after,
    experiment_of,
    ledger_run,
)
from imm_flows.projects.rows import show_new_entries
from imm_flows.projects.versions import CHAMPION, UPDATE_TAG, Versions
from imm_flows.store.records import json_digest
from imm_flows.store.store import Store

PROMOTED_TAG = "imm.promoted"
RESTORING_TAG = "imm.restoring"


def open_project(store: Store, project: Project) -> Registry:
    """The way in for every command that reads a project."""
    registry = Registry(store, project)
    registry.reconcile()
    return registry


class Registry:
    def __init__(self, store: Store, project: Project) -> None:
        self.store, self.project, self.ledger = store, project, Ledger(store, project.name)
        self.foreign: int | None = None
        """The version that the alias points to, if it is not one of the ledger's."""
        # It is held only for moments, so `imm status` does not wait for an update that is training.
        self._lock = store.workspace.lock(f"registry-{json_digest(project.name)}")

    def reconcile(self) -> None:
        with self._lock:
            agreed = False
            while not agreed:
                with suppress(OvertakenError):
                    agreed = self._mend_one_thing()
            show_new_entries(self.ledger)

    def check_champion_is_ours(self) -> None:
        """Someone chose to serve that version, so only a user's own rollback may displace it."""
        if self.foreign:
            advice = "`imm rollback` takes the alias back" if self.ledger.champion else "Choose another name"
            raise ImmError(
                f"The champion of {self.project.name} is version {self.foreign}, which imm did not make. {advice}."
            )

    def commit(self, entry: Entry) -> Entry:
        """Record the entry, unless the project has changed since it was numbered. Register its model, if it has one."""
        with self._lock:
            self.reconcile()
            if entry.verdict != "rollback":
                self.check_champion_is_ours()
            if entry.number != self.ledger.next_number:
                raise OvertakenError
            if entry.verdict in MAKES_MODEL or (entry.verdict == "rollback" and not entry.version):
                (versions := Versions(self.ledger)).create_model()
                entry = entry.model_copy(update={"version": versions.add(self.ledger.maker_of(entry))})
            os.sync()  # the batch may be deleted once this commits, so a power cut must not take the artifacts
            self.ledger.append(entry)
            if entry.version:
                self._promote()
            self.reconcile()
        return entry

    def _mend_one_thing(self) -> bool:
        """Return True once there is nothing to mend."""
        ledger = self.ledger
        # Another machine may commit at any time, so the registry is read between two equal readings of the ledger.
        before = (ledger.next_number, ledger.progress(PROMOTED_TAG))
        versions = Versions(ledger)
        ledger.reload()
        if before != (ledger.next_number, ledger.progress(PROMOTED_TAG)):
            return False
        alias, champion, registered = versions.champion, ledger.champion, ledger.versions
        served = ledger.makers.get(alias or 0)
        served = served if alias and served and versions.holds(alias, served) else None
        self.foreign = None if served else alias
        if champion is None:
            self._check_history_is_not_elsewhere(versions)
            return True
        lagging, gone = self._lagging(), [one for one in registered.items() if not self._is_there(versions, *one)]
        if versions.model is None or RESTORING_TAG in versions.model.tags:
            self._restore(versions)
        elif served and alias != registered.get(champion.number) and served.number not in lagging:
            self._record("rollback", served.number, alias, f"The champion was moved to version {alias} in MLflow.")
        elif gone:
            self._record("deleted", *gone[0], f"Version {gone[0][1]} was deleted in MLflow.")
        elif self.foreign:
            return True
        elif champion.number not in registered:
            self._register_again(versions, champion)
        elif lagging:
            self._promote()
        elif alias is None:
            version = registered[champion.number]
            reason = f"The alias {CHAMPION} was removed in MLflow. It points to version {version} again."
            self._record("repaired", champion.number, version, reason)
        else:
            return True
        return False

    def _is_there(self, versions: Versions, maker: int, version: int) -> bool:
        return versions.holds(version, self.ledger.entries[maker - 1])

    def _lagging(self) -> set[int | None]:
        """The entries that the alias may still point to because it has not caught up. Empty once it has."""
        entries, done = self.ledger.entries, self.ledger.progress(PROMOTED_TAG)
        if not any(one.verdict in (*MAKES_MODEL, "rollback", "repaired") for one in entries[done:]):
            return set()
        return {champion_after(entries[:count]) for count in range(done, len(entries))}

    def _promote(self) -> None:
        ledger = self.ledger
        # After a commit on another machine the champion's version may be awaiting repair.
        if version := ledger.versions.get(champion_after(ledger.entries) or 0):
            self.store.client.set_registered_model_alias(self.project.name, CHAMPION, str(version))
            ledger.set_progress(PROMOTED_TAG, len(ledger.entries))

    def _restore(self, versions: Versions) -> None:
        """Register every model again, under its old number. The tag marks the work as unfinished."""
        ledger, name = self.ledger, self.project.name
        versions.create_model({RESTORING_TAG: "true"})
        for maker, old in sorted(ledger.versions.items(), key=lambda pair: pair[1]):
            if versions.can_add(entry := ledger.entries[maker - 1]):
                self._register_again(versions, entry, old)
        reason = f"The registered model {name} was deleted or renamed in MLflow. It is registered again."
        self._record("repaired", None, None, reason)
        self.store.client.delete_registered_model_tag(name, RESTORING_TAG)

    def _register_again(self, versions: Versions, entry: Entry, wanted: int | None = None) -> None:
        if (version := versions.add(entry, wanted)) != wanted:
            reason = f"The model of version {entry.version} is registered again, as version {version}."
            self._record("repaired", entry.number, version, reason)

    def _record(self, event: Event, parent: int | None, version: int | None, reason: str) -> None:
        number = self.ledger.next_number
        self.ledger.append(Entry(number=number, verdict=event, parent=parent, version=version, reason=reason))
        console.print(reason, soft_wrap=True)

    def _check_history_is_not_elsewhere(self, versions: Versions) -> None:
        """A project whose experiment was renamed in MLflow would otherwise look new."""
        if self.ledger.run or not self.foreign or not (update := versions.listed[self.foreign].tags.get(UPDATE_TAG)):
            return
        try:
            experiment_id = self.store.run(update).info.experiment_id
        except ImmError:  # the tag is someone else's
            return
        if ledger_run(self.store, experiment_id):
            found, name = self.store.client.get_experiment(experiment_id).name, self.project.name
            raise ImmError(
                f"The history of the registered model {name} is in the experiment '{found}'. "
                f"To go on with it, rename that experiment to '{experiment_of(name)}' in MLflow."
            )
