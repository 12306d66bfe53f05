"""A project's history: numbered entries that are never changed.

Each is a parameter of one MLflow run. MLflow refuses to give a parameter a second value, so of two runs that
commit the same number, on any machines, exactly one succeeds.
"""

import json
from collections.abc import Sequence
from typing import Literal

from mlflow.entities import Run, ViewType
from mlflow.exceptions import MlflowException
from mlflow.utils.validation import MAX_PARAM_VAL_LENGTH
from pydantic import BaseModel, ConfigDict

from imm.errors import ImmError
from imm_flows.projects.observation import Observation
from imm_flows.store.records import FORMAT_TAG, FORMAT_VERSION, KIND_TAG, check_format
from imm_flows.store.store import Store

# What became of a batch.
Verdict = Literal["absorbed", "duplicate", "held", "rejected", "bad"]
# A re-merge, a return to an earlier model, a version deleted in MLflow, a mended registry, a new inbox, and the
# erasure of a batch.
Event = Literal["merged", "rollback", "deleted", "repaired", "inbox", "erased"]

TURNED_DOWN = ("held", "rejected", "bad")
MAKES_MODEL = ("absorbed", "merged")


class Entry(BaseModel):
    """Stored entries are never rewritten, so a new field needs a default."""

    model_config = ConfigDict(frozen=True)

    number: int
    verdict: Verdict | Event
    parent: int | None
    """The entry whose model this one was built on or judged against, or whose model it restores or deletes."""
    run_id: str = ""
    """The update run, with the running sums and the gate's figures."""
    batch: str = ""
    digest: str = ""
    """Of the batch's files."""
    examples: str = ""
    """A digest of the batch as it was read, which is the same for a table saved in another format."""
    judging: str = ""
    version: int | None = None
    """The registered version that this entry made, restored or found deleted."""
    reason: str = ""
    unread: int | None = None
    """How many of the batch's files were not read, where that was counted."""
    repeats_from: int | None = None
    """The earliest entry whose examples this batch repeated. Those were not learnt again."""
    accepted: bool = False
    """A user overruled the gate, and `reason` keeps what the gate had said."""
    inbox: str = ""
    inbox_from_home: str = ""
    """The same folder as seen from the workspace, which does not change when the two are moved together."""
    without: tuple[int, ...] = ()
    """The entries whose batches a re-merge leaves out, or an erasure is about."""
    renames: dict[str, str] = {}
    drops: tuple[str, ...] = ()
    erased: tuple[int, ...] = ()
    """The entries whose models an erasure removes."""


class OvertakenError(ImmError):
    """Another run committed first."""

    def __init__(self, message: str = "Another run changed the project meanwhile. Try again.") -> None:
        super().__init__(message)


def experiment_of(project: str) -> str:
    return f"project {project}"


def storable(text: str) -> str:
    """Text that any database takes. PostgreSQL refuses a NUL, and a file's name need not be valid Unicode."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def ledger_run(store: Store, experiment_id: str) -> Run | None:
    """Two first updates may each make one, so the oldest counts."""
    oldest = ["attributes.start_time ASC", "attributes.run_id ASC"]
    runs = store.client.search_runs([experiment_id], f"tags.`{KIND_TAG}` = 'ledger'", ViewType.ALL, 1, oldest)
    return next(iter(runs), None)


def champion_after(entries: Sequence[Entry]) -> int | None:
    """The number of the entry whose model is the champion once these have happened."""
    last = next((one for one in reversed(entries) if one.verdict in (*MAKES_MODEL, "rollback")), None)
    if last is None:
        return None
    return last.parent if last.verdict == "rollback" else last.number


def entries_named(entries: Sequence[Entry], name: str) -> list[Entry]:
    """Those of one batch, which a user names as `imm status` does, or by a run id that it shows."""
    found = [entry for entry in entries if entry.digest and name in (entry.batch, entry.run_id)]
    if len(different := {entry.digest: entry.run_id for entry in found}) > 1:
        raise ImmError(f"Several batches were named '{name}'. Give the run id of one: {', '.join(different.values())}.")
    return found


class Ledger:
    """Commands get theirs from `open_project`, which first makes it agree with the registry."""

    def __init__(self, store: Store, project: str) -> None:
        self.store, self.project = store, project
        self.entries: list[Entry] = []
        self.run: Run | None = None
        self.reload()

    def reload(self) -> None:
        name = experiment_of(self.project)
        if (experiment := self.store.client.get_experiment_by_name(name)) is None:
            return
        run = ledger_run(self.store, experiment.experiment_id)
        if experiment.lifecycle_stage != "active" or (run and run.info.lifecycle_stage != "active"):
            raise ImmError(
                f"The history of {self.project} was deleted. Restore the experiment '{name}' and its ledger run "
                "in MLflow, or give the project another name to start again."
            )
        if run:
            check_format(run.info.run_id, run.data.tags)
            self.run = run
            self.entries = [Entry(**json.loads(value)) for _, value in sorted(run.data.params.items())]

    @property
    def next_number(self) -> int:
        return len(self.entries) + 1

    @property
    def ancestry(self) -> list[Entry]:
        """The champion's entry, then the one that it was built on, and so on."""
        ancestry, number = [], champion_after(self.entries)
        while number:
            ancestry.append(self.entries[number - 1])
            number = ancestry[-1].parent
        return ancestry

    @property
    def champion(self) -> Entry | None:
        return next(iter(self.ancestry), None)

    @property
    def lineage(self) -> list[Entry]:
        """The absorbed batches that the champion is made of, the latest first."""
        ancestry = self.ancestry
        left_out = {number for entry in ancestry for number in entry.without}
        return [entry for entry in ancestry if entry.verdict == "absorbed" and entry.number not in left_out]

    @property
    def renames(self) -> dict[str, str]:
        """The class that each label stands for after the champion's re-merges. A name in use stands for itself."""
        names: dict[str, str] = {}
        for renames in (entry.renames for entry in reversed(self.ancestry)):
            names = {old: renames.get(new, new) for old, new in names.items()} | renames
            names = {old: new for old, new in names.items() if old not in renames.values()}
        return names

    def dropped_since(self, entry: Entry) -> set[str]:
        """The classes of an absorbed batch that later re-merges dropped, by their last names."""
        seen = self.observation(entry)
        classes, dropped = {*seen.new_classes, *seen.known_classes} if seen else set(), set()
        for later in (one for one in reversed(self.ancestry) if one.number > entry.number):
            dropped |= classes & set(later.drops)
            classes = {later.renames.get(name, name) for name in classes - dropped}
        return dropped

    @property
    def erased(self) -> set[int]:
        return {number for entry in self.entries for number in entry.erased}

    @property
    def versions(self) -> dict[int, int]:
        """The version of each model that is in the registry, by the number of the entry that made it."""
        versions = {}
        for entry in self.entries:
            if entry.version:
                maker = self.maker_of(entry).number
                versions[maker] = entry.version
                if entry.verdict == "deleted":
                    del versions[maker]
            for maker in entry.erased:
                versions.pop(maker, None)
        return versions

    @property
    def makers(self) -> dict[int, Entry]:
        """The entry behind every version number that was ever given out. A number never passes to another."""
        return {entry.version: self.maker_of(entry) for entry in self.entries if entry.version}

    def maker_of(self, entry: Entry) -> Entry:
        return self.entries[entry.parent - 1] if entry.parent and entry.verdict not in MAKES_MODEL else entry

    def observation(self, entry: Entry) -> Observation | None:
        """What the update saw, unless it recorded nothing or someone has deleted its run."""
        if entry.unread is None and entry.verdict != "merged":
            return None
        try:
            stored = self.store.record(entry.run_id).step.get("observation")
        except ImmError:
            return None
        return Observation.model_validate(stored) if stored else None

    def progress(self, tag: str) -> int:
        """The last entry for which some work that follows a commit is known to be done."""
        return int(self.run.data.tags.get(tag, 0)) if self.run else 0

    def set_progress(self, tag: str, number: int) -> None:
        assert self.run
        self.store.client.set_tag(self.run.info.run_id, tag, str(number))
        self.run.data.tags[tag] = str(number)

    def append(self, entry: Entry) -> None:
        client, stored = self.store.client, entry.model_dump_json(exclude_defaults=True)
        # MLflow would cut a longer value short, and no command could read the ledger again.
        if len(stored) > MAX_PARAM_VAL_LENGTH:
            raise ImmError(f"This change is over the limit of {MAX_PARAM_VAL_LENGTH:,} characters. Make it in parts.")
        if self.run is None:
            tags = {KIND_TAG: "ledger", FORMAT_TAG: str(FORMAT_VERSION)}
            run = client.create_run(self.store.experiment(experiment_of(self.project)), tags=tags, run_name="ledger")
            client.set_terminated(run.info.run_id)
            self.reload()
        assert self.run
        if self.run.info.status != "FINISHED":  # the command that made it was killed
            client.set_terminated(self.run.info.run_id)
        if self.run.data.tags[FORMAT_TAG] != str(FORMAT_VERSION):  # an older imm must not build on this entry
            client.set_tag(self.run.info.run_id, FORMAT_TAG, str(FORMAT_VERSION))
        try:
            client.log_param(self.run.info.run_id, f"{entry.number:06}", stored)
        except MlflowException as error:
            self.reload()
            if len(self.entries) < entry.number:
                raise
            raise OvertakenError from error
        self.reload()
