"""Finding and reading stored steps."""

import itertools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import cast
from urllib.parse import unquote, urlsplit
from urllib.request import url2pathname

from filelock import Timeout
from mlflow import MlflowClient
from mlflow.entities import Experiment, Run, ViewType
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.db.db_types import DATABASE_ENGINES

from imm.errors import ImmError
from imm_flows.environment import own_settings
from imm_flows.store.failures import FAILURES, explained
from imm_flows.store.failures import UnreachableError as UnreachableError
from imm_flows.store.records import (
    DIGEST_TAG,
    DROPPED_TAG,
    ERASED_TAG,
    FILE_TAG,
    KEY_TAG,
    KIND_TAG,
    RECLAIMED_TAG,
    RECORD_FILE,
    STEPS_EXPERIMENT,
    TENSORS_FILE,
    WORKSPACE_TAG,
    Record,
    Ref,
    check_format,
    file_digest,
    refs_in,
    without_credentials,
)
from imm_flows.store.workspace import Workspace

_IDS_IN_QUERY = 200


class DamagedError(ImmError):
    """A stored artifact is missing, or does not match its digest."""


class Store:
    def __init__(self, uri: str | None = None) -> None:
        self.workspace = Workspace.current()
        named = uri or os.environ.get("MLFLOW_TRACKING_URI")
        self.is_shared = bool(named) and unquote(named or "") != f"sqlite:///{self.workspace.database}"
        self.uri = named if named and self.is_shared else self.workspace.tracking_uri()
        self.is_server = urlsplit(self.uri).scheme.partition("+")[0] not in DATABASE_ENGINES
        with self.reaching():
            self.client = MlflowClient(self.uri, self.uri)
        self._experiments: dict[str, str] = {}
        self._verified: dict[tuple[str, str], Path] = {}
        self._prefetched: dict[str, Run] = {}
        self._downloads = tempfile.TemporaryDirectory(prefix="imm-")
        self._open = ExitStack()

    def __enter__(self) -> Store:
        self._open.enter_context(own_settings())
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._open.close()
        self._downloads.cleanup()
        if isinstance(error, FAILURES):
            raise explained(error, self.uri) from None

    @contextmanager
    def reaching(self) -> Iterator[None]:
        """Use MLflow's client with our settings, and turn its failures into one short message."""
        try:
            with own_settings():
                yield
        except FAILURES as error:
            raise explained(error, self.uri) from None

    def experiment(self, name: str) -> str:
        """The id of the experiment of that name, created if need be. A deleted one blocks its name."""
        for attempt in itertools.count(1):
            if name in self._experiments:
                break
            free = name if attempt == 1 else f"{name} ({attempt})"
            found = self.client.get_experiment_by_name(free) or self._create_experiment(free)
            if found.lifecycle_stage == "active":
                self._experiments[name] = found.experiment_id
        return self._experiments[name]

    def _create_experiment(self, name: str) -> Experiment:
        location = None if self.is_server else (self.workspace.artifacts / "runs").as_uri()
        with unless_it_exists():
            self.client.create_experiment(name, location, {"mlflow.experimentKind": "custom_model_development"})
        return cast(Experiment, self.client.get_experiment_by_name(name))

    def search(
        self, experiment_ids: list[str], condition: str, limit: int | None = None, view: int = ViewType.ACTIVE_ONLY
    ) -> Iterator[Run]:
        """Yield runs, the newest first. `condition` must hold no text of the user's."""
        token = None
        while experiment_ids:
            page = self.client.search_runs(experiment_ids, condition, view, min(limit or 1000, 1000), page_token=token)
            yield from page
            if not (token := page.token):
                return

    def experiments(self, view: int = ViewType.ACTIVE_ONLY) -> list[Experiment]:
        return list(self.client.search_experiments(view, max_results=50_000))

    def runs(self, experiment: str, run_ids: Sequence[str]) -> Iterator[Run]:
        """Those of these runs that are in the experiment and undeleted, in few requests."""
        for start in range(0, len(run_ids), _IDS_IN_QUERY):
            listed = ", ".join(f"'{one}'" for one in run_ids[start : start + _IDS_IN_QUERY] if _is_id(one))
            yield from self.search([self.experiment(experiment)], f"attributes.run_id IN ({listed})")

    def prefetch(self, experiment: str, run_ids: Sequence[str]) -> None:
        """Spare `find` a request for each of these runs."""
        self._prefetched |= {run.data.tags[KEY_TAG]: run for run in self.runs(experiment, run_ids) if is_live(run)}

    def began(self, run: Run) -> bool:
        """Whether this workspace began the run. Only then do its locks show whether the run is still alive."""
        return not self.is_shared or run.data.tags.get(WORKSPACE_TAG) == self.workspace.identity

    def close_abandoned(self) -> None:
        """Mark as killed the runs that this workspace began and no process is working on."""
        everywhere = [experiment.experiment_id for experiment in self.experiments()]
        for run in list(self.search(everywhere, "attributes.status = 'RUNNING'")):
            if self.began(run) and re.fullmatch("[0-9a-f]{64}", key := run.data.tags.get(KEY_TAG, "")):
                with suppress(Timeout), self.workspace.lock(key).acquire(blocking=False):
                    if self.client.get_run(run.info.run_id).info.status == "RUNNING":
                        self.client.set_terminated(run.info.run_id, "KILLED")

    def find(self, key: str, experiment: str = STEPS_EXPERIMENT) -> Record | None:
        """The finished run with this key whose artifacts are whole, if any. Hold the key's lock."""
        prefetched = [self._prefetched.pop(key)] if key in self._prefetched else []
        searched = self.search([self.experiment(experiment)], f"tags.`{KEY_TAG}` = '{key}'")
        for run in itertools.chain(prefetched, searched):
            if run.info.status == "RUNNING" and self.began(run):
                self.client.set_terminated(run.info.run_id, "KILLED")
            elif run.info.status == "FINISHED":
                try:
                    self.check(run)
                    return self.read_record(run)
                except DamagedError as error:
                    self.client.set_tag(run.info.run_id, "imm.error", str(error))
                    self.client.set_terminated(run.info.run_id, "FAILED")
        return None

    def run(self, run_id: str) -> Run:
        """The run that a user named."""
        run = self._get(run_id) if _is_id(run_id) else None
        if run is None or KIND_TAG not in run.data.tags:
            raise ImmError(f"There is no run '{run_id}' in {without_credentials(self.uri)}. `imm runs` lists them.")
        if not is_live(run):
            raise ImmError(f"Run {run_id} {_fate(run)}.")
        return run

    def record(self, run_id: str) -> Record:
        return self.read_record(self.run(run_id))

    def resolve(self, ref: Ref) -> Run:
        """The referenced run, or if that is gone, a recomputation of it with the same digest."""
        run = self._get(ref.run_id)
        if run is None or not is_live(run):
            condition = f"tags.`{DIGEST_TAG}` = '{ref.digest}' and attributes.status = 'FINISHED'"
            twin = next(self.search([self.experiment(STEPS_EXPERIMENT)], condition, 1), None)
            if twin is None:
                fate = "is gone" if run is None else _fate(run)
                raise ImmError(f"The {ref.kind} run {ref.run_id} {fate}, and no other run has its result.")
            run = twin
        if run.data.tags.get(DIGEST_TAG) != ref.digest:
            raise DamagedError(f"Run {ref.run_id} no longer holds the result that was recorded for it.")
        return run

    def follow(self, ref: Ref) -> Record:
        return self.read_record(self.resolve(ref))

    def tensors(self, ref: Ref) -> Path | None:
        """A local file with the step's tensors, checked against their digest, or None if they were dropped."""
        if (path := self._verified.get((ref.run_id, TENSORS_FILE))) and path.exists():
            return path
        if ERASED_TAG in (run := self.resolve(ref)).data.tags:
            raise ImmError(f"The {ref.kind} run {ref.run_id} was erased by `imm erase`.")
        return None if DROPPED_TAG in run.data.tags else self.file(run, TENSORS_FILE)

    def drop_tensors(self, ref: Ref) -> None:
        """The tag comes first, so that a run that is cut short here does not read as damaged."""
        run = self.resolve(ref)
        self.client.set_tag(run.info.run_id, DROPPED_TAG, "true")
        self._verified.pop((run.info.run_id, TENSORS_FILE), None)
        if TENSORS_FILE in {listed.path for listed in self.client.list_artifacts(run.info.run_id)}:
            get_artifact_repository(run.info.artifact_uri, self.uri).delete_artifacts(TENSORS_FILE)

    def add_file(self, run: Run, name: str, path: Path) -> None:
        """Move a file that was just hashed into an unfinished run. This process will not fetch or hash it again."""
        address = urlsplit(run.info.artifact_uri)
        if address.scheme in ("file", ""):
            target = Path(url2pathname(address.path)) / name
        else:
            self.client.log_artifact(run.info.run_id, str(path), name.rpartition("/")[0] or None)
            target = Path(self._downloads.name, run.info.run_id, name)
        target.parent.mkdir(parents=True, exist_ok=True)
        self._verified[run.info.run_id, name] = Path(shutil.move(path, target))
        # The data may be deleted as soon as the run counts, so the file must outlast a power cut.
        with target.open("rb+") as moved:
            os.fsync(moved.fileno())

    def check(self, run: Run) -> None:
        """Raise unless each of the run's artifacts matches its digest. Tensors that were dropped are no loss."""
        dropped = {FILE_TAG + TENSORS_FILE} if DROPPED_TAG in run.data.tags else set()
        for tag in {FILE_TAG + RECORD_FILE, *(() if ERASED_TAG in run.data.tags else run.data.tags)} - dropped:
            if tag.startswith(FILE_TAG):
                self.file(run, tag.removeprefix(FILE_TAG))

    def drop_downloads(self) -> None:
        """Free the space of the files that were fetched from a server."""
        self._verified.clear()
        for folder in Path(self._downloads.name).iterdir():
            shutil.rmtree(folder)

    def check_all(self, settings: object) -> None:
        """Raise unless every step that these settings refer to is whole, or can be computed again from whole ones."""
        pending, checked = list(refs_in(settings)), set()
        while pending:
            if (ref := pending.pop()) not in checked:
                checked.add(ref)
                self.check(run := self.resolve(ref))
                pending += refs_in(self.read_record(run).step) if DROPPED_TAG in run.data.tags else ()

    def file(self, run: Run, name: str) -> Path:
        run_id = run.info.run_id
        check_format(run_id, run.data.tags)
        if (run_id, name) not in self._verified:
            path = self._fetch(run, name)
            if path is None or file_digest(path) != run.data.tags.get(FILE_TAG + name):
                fault = "is missing" if path is None else "is damaged: it does not match its SHA-256"
                raise DamagedError(f"{name} of the {run.data.tags[KIND_TAG]} run {run_id} {fault}.")
            self._verified[run_id, name] = path
        return self._verified[run_id, name]

    def _fetch(self, run: Run, name: str) -> Path | None:
        address = urlsplit(run.info.artifact_uri)
        if address.scheme in ("file", ""):
            path = Path(url2pathname(address.path)) / name
            root = Path(url2pathname(address.path)).parent.parent
            if not root.is_dir() and not root.is_relative_to(self.workspace.home):
                raise ImmError(f"The artifacts in {root} cannot be reached from here. Is the folder mounted?")
            return path if path.is_file() else None
        # A failed download raises, so that a dead server is never taken for a missing file.
        listing = self.client.list_artifacts(run.info.run_id, name.rpartition("/")[0] or None)
        if name not in {listed.path for listed in listing}:
            return None
        folder = tempfile.mkdtemp(dir=self._downloads.name)
        return Path(self.client.download_artifacts(run.info.run_id, name, folder))

    def _get(self, run_id: str) -> Run | None:
        try:
            return self.client.get_run(run_id)
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise

    def read_record(self, run: Run) -> Record:
        stored = json.loads(self.file(run, RECORD_FILE).read_bytes())
        ref = Ref(run_id=run.info.run_id, kind=stored["kind"], digest=stored["digest"])
        return Record(ref, run.info.run_name, stored["step"], stored["values"], stored["seconds"], stored["size"])


@contextmanager
def unless_it_exists() -> Iterator[None]:
    """For creating something by name. Another machine may do so first, and no lock reaches it."""
    try:
        yield
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise


def _is_id(text: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{32}", text))


def is_live(run: Run) -> bool:
    return bool(run.info.status == "FINISHED" and run.info.lifecycle_stage == "active")


def _fate(run: Run) -> str:
    if RECLAIMED_TAG in run.data.tags:
        return "was removed by `imm gc`"
    if run.info.lifecycle_stage != "active":
        return "was deleted (MLflow can restore it)"
    return f"did not finish or was damaged ({run.data.tags.get('imm.error', run.info.status).rstrip('.')})"
