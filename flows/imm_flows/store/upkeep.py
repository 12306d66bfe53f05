"""Checking all that is stored, and reclaiming the space of what nothing needs."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from time import time

from mlflow.entities import Run, ViewType
from mlflow.entities.model_registry import ModelVersion
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from imm.errors import ImmError
from imm_flows.display import progress_bar
from imm_flows.store.records import DIGEST_TAG, FLOW_TAG, KEY_TAG, KIND_TAG, RECLAIMED_TAG, Ref, check_format, refs_in
from imm_flows.store.store import DamagedError, Store, is_live


@dataclass
class Survey:
    """Every step in the store, and which of them are needed."""

    store: Store
    runs: dict[str, Run] = field(default_factory=dict)
    needed: set[str] = field(default_factory=set)
    lost: dict[Ref, str] = field(default_factory=dict)
    """What is needed and not there, with the name of a run that needs it."""
    unreadable: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, store: Store) -> Survey:
        everywhere = [experiment.experiment_id for experiment in store.experiments(ViewType.ALL)]
        steps = store.search(everywhere, f"tags.`{KEY_TAG}` != ''", view=ViewType.ALL)
        survey = cls(store, {run.info.run_id: run for run in steps if RECLAIMED_TAG not in run.data.tags})
        for run_id, run in survey.runs.items():
            check_format(run_id, run.data.tags)
        roots = [run_id for run_id, run in survey.runs.items() if _is_root(run)]
        for version in _versions(store):
            roots.append(version.run_id or "")
            if update := version.tags.get("update"):
                roots.append(update)
                if not survey._has_live(update):
                    lost = Ref(run_id=update, kind="update", digest="")
                    survey.lost[lost] = f"version {version.version} of {version.name}"
        survey._follow(roots)
        return survey

    def _has_live(self, run_id: str) -> bool:
        return run_id in self.runs and is_live(self.runs[run_id])

    def _follow(self, pending: list[str]) -> None:
        twins = {run.data.tags.get(DIGEST_TAG): run_id for run_id, run in self.runs.items() if is_live(run)}
        while pending:
            if (run_id := pending.pop()) in self.needed or run_id not in self.runs:
                continue
            self.needed.add(run_id)
            run = self.runs[run_id]
            try:
                step = self.store.read_record(run).step
            except DamagedError as error:
                self.unreadable += [str(error)] if run.info.status == "FINISHED" else []
                continue
            refs = list(refs_in(step))
            if run.data.tags[KIND_TAG] in ("study", "report"):
                # These only list rows. Once one of them is deleted, they hold nothing else back.
                if not all(self._has_live(ref.run_id) for ref in refs if ref.kind == "result"):
                    continue
                pending += step.get("steps", ())
            for ref in refs:
                pending.append(ref.run_id)
                if not self._has_live(ref.run_id):
                    if ref.digest in twins:
                        pending.append(twins[ref.digest])
                    else:
                        self.lost.setdefault(ref, run.info.run_name)


def _is_root(run: Run) -> bool:
    """All that an update finished stays, even if deleted: its data may be gone, and MLflow can restore a run."""
    if run.data.tags.get(FLOW_TAG) == "imm-update" or run.data.tags[KIND_TAG] == "update":
        return bool(run.info.status == "FINISHED")
    return run.data.tags[KIND_TAG] in ("result", "report", "study") and is_live(run)


def _versions(store: Store) -> Iterator[ModelVersion]:
    token = None
    while True:
        page = store.client.search_model_versions(page_token=token)
        yield from page
        if not (token := page.token):
            return


def check_store(store: Store) -> tuple[int, list[str]]:
    """How many runs were checked against their digests, and each fault that was found."""
    store.close_abandoned()
    survey = Survey.of(store)
    faults = [f"The {ref.kind} run {ref.run_id}, which '{name}' needs, is gone." for ref, name in survey.lost.items()]
    live = [run for run in survey.runs.values() if is_live(run)]
    with progress_bar("Checking") as bar:
        for done, run in enumerate(live):
            bar(done, len(live))
            try:
                store.check(run)
            except DamagedError as error:
                faults.append(str(error))
            store.drop_downloads()
    return len(live), faults


@dataclass(frozen=True)
class Garbage:
    name: str
    size: int
    place: Run | Path | Ref
    """A whole run, a folder, or the step whose tensors alone are to go."""


@contextmanager
def garbage_in(store: Store, hours: float) -> Iterator[list[Garbage]]:
    """What nothing needs and is older than `hours`. No flow starts in this workspace inside the block."""
    workspace, before = store.workspace, time() - 3600 * hours
    with workspace.lock("flows"):
        if workspace.flows(running=True):
            raise ImmError("A flow is running in this workspace, and may be using any step. Try again after it.")
        store.close_abandoned()
        survey = Survey.of(store)
        for run_id, run in survey.runs.items():
            if run.info.status == "RUNNING" and run.info.lifecycle_stage == "active":
                raise ImmError(f"Run {run_id} is under way elsewhere. Try again after it, or delete it if it is dead.")
        if survey.unreadable:
            raise ImmError(f"{survey.unreadable[0]} So what it needs is unknown. Delete what rests on it first.")
        runs = [
            Garbage(f"{run.info.run_name} ({run_id})", _artifact_bytes(store, run_id), run)
            for run_id, run in survey.runs.items()
            if run_id not in survey.needed and run.info.start_time < 1000 * before
        ]
        yield runs + [
            Garbage("an unfinished step's checkpoints", sum(one.stat().st_size for one in folder.rglob("*")), folder)
            for folder in workspace.folder("unfinished").iterdir()
            if folder.stat().st_mtime < before
        ]


def reclaim(store: Store, garbage: Sequence[Garbage]) -> None:
    for one in garbage:
        if isinstance(run := one.place, Path):
            shutil.rmtree(run)
            continue
        if isinstance(run, Ref):
            store.drop_tensors(run)
            continue
        # The files go first: if this is cut short, the run reads as damaged and is listed again.
        get_artifact_repository(run.info.artifact_uri, store.uri).delete_artifacts()
        if run.info.lifecycle_stage != "active":
            store.client.restore_run(run.info.run_id)  # only an active run takes a tag
        store.client.set_tag(run.info.run_id, RECLAIMED_TAG, "true")
        store.client.delete_run(run.info.run_id)


def _artifact_bytes(store: Store, run_id: str, folder: str | None = None) -> int:
    listed = store.client.list_artifacts(run_id, folder)
    return sum(_artifact_bytes(store, run_id, one.path) if one.is_dir else one.file_size or 0 for one in listed)
