"""Writing one step as an MLflow run, which counts only once everything is in it."""

import itertools
import json
import platform
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from mlflow.entities import Metric, Param, RunTag

from imm_flows.store.records import (
    DIGEST_TAG,
    FILE_TAG,
    FORMAT_TAG,
    FORMAT_VERSION,
    KEY_TAG,
    KIND_TAG,
    RECORD_FILE,
    TENSORS_FILE,
    WORKSPACE_TAG,
    Record,
    Ref,
    file_digest,
    json_digest,
    without_credentials,
)
from imm_flows.store.store import Store

_FLUSH_SECONDS = 10
_LONGEST_TEXT = 5000


class RunWriter:
    """Files written to `folder` become the run's artifacts."""

    def __init__(self, store: Store, experiment: str, name: str, kind: str, key: str) -> None:
        self._store, self._client, self._name, self._kind = store, store.client, name, kind
        tags = {KIND_TAG: kind, KEY_TAG: key, FORMAT_TAG: str(FORMAT_VERSION), "mlflow.source.name": "imm"}
        tags[WORKSPACE_TAG] = store.workspace.identity
        self._unfinished = store.workspace.unfinished(key)
        self.folder = self._unfinished / "artifacts"
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        tags |= {f"imm.version.{library}": number for library, number in library_versions().items()}
        self._run = self._client.create_run(store.experiment(experiment), tags=tags, run_name=name[:250])
        self.run_id: str = self._run.info.run_id
        self.params: dict[str, object] = {}
        self.tags: dict[str, str] = {}
        self._metrics: list[Metric] = []
        self._started = self._flushed = time.monotonic()

    def __enter__(self) -> RunWriter:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        shutil.rmtree(self._unfinished if error is None else self.folder, ignore_errors=True)
        if error is not None:
            # The store may be what failed. The next flow then closes the run.
            with suppress(Exception):
                self.tags["imm.error"] = without_credentials(str(error) or type(error).__name__)
                self._flush()
                self._client.set_terminated(self.run_id, "FAILED" if isinstance(error, Exception) else "KILLED")

    def restart_clock(self) -> None:
        """Leave the time so far out of the step's seconds."""
        self._started = time.monotonic()

    def checkpoints(self) -> Iterator[Path]:
        """Files that outlast a failed attempt at this step."""
        return (self._unfinished / f"training-{number}.safetensors" for number in itertools.count(1))

    def metric(self, name: str, value: float, step: int = 0) -> None:
        self._metrics.append(Metric(re.sub(r"[^\w -]", "_", name), float(value), int(time.time() * 1000), step))
        if time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self._flush()

    def finish(self, step: Mapping[str, Any], values: Mapping[str, Any]) -> Record:
        files = (path for path in self.folder.rglob("*") if path.is_file())
        digests = {path.relative_to(self.folder).as_posix(): file_digest(path) for path in files}
        stored: dict[str, Any] = {
            "format": FORMAT_VERSION,
            "kind": self._kind,
            "digest": digests.get(TENSORS_FILE) or json_digest(values),
            "step": step,
            "values": values,
            "seconds": time.monotonic() - self._started,
            "size": (self.folder / TENSORS_FILE).stat().st_size if TENSORS_FILE in digests else 0,
            "versions": library_versions(),
        }
        (self.folder / RECORD_FILE).write_text(json.dumps(stored, indent=1))
        digests[RECORD_FILE] = file_digest(self.folder / RECORD_FILE)
        for name in digests:
            self._store.add_file(self._run, name, self.folder / name)
        self.tags |= {DIGEST_TAG: stored["digest"]} | {FILE_TAG + name: sha for name, sha in digests.items()}
        self._flush()
        self._client.set_terminated(self.run_id)
        ref = Ref(run_id=self.run_id, kind=self._kind, digest=stored["digest"])
        return Record(ref, self._name, step, values, stored["seconds"], stored["size"])

    def _flush(self) -> None:
        # record.json holds long settings whole.
        params = [Param(name, str(value)[:_LONGEST_TEXT]) for name, value in self.params.items()]
        tags = [RunTag(name, value[:_LONGEST_TEXT]) for name, value in self.tags.items()]
        self._client.log_batch(self.run_id, self._metrics, params, tags)
        self._metrics, self.params, self.tags, self._flushed = [], {}, {}, time.monotonic()


@cache
def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for library in ("imm", "torch", "torchvision", "timm", "numpy", "prefect", "mlflow"):
        with suppress(PackageNotFoundError):
            versions[library] = version(library)
    return versions
