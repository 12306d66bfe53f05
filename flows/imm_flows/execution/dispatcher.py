"""Running steps as Prefect tasks, with MLflow as the cache."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.runtime import task_run
from prefect.states import Completed

from imm.hardware import Precision, pick_device, pick_precision
from imm_flows.display import console
from imm_flows.execution.executor import Executor
from imm_flows.execution.job import Found, Job, Runnable
from imm_flows.servers.recording import latest_task_run
from imm_flows.store.records import Record
from imm_flows.store.store import Store, UnreachableError

RETRY_DELAYS = [1.0, 2.0, 4.0]
NOTABLE_SECONDS = 2


class Dispatcher:
    """Runs each distinct step of one flow run once, in this process."""

    def __init__(self, store: Store, device: str = "auto", native: Precision | None = None) -> None:
        """`native` is the fastest precision where the steps run, if that is not this machine."""
        self.store, self._device, self._native = store, device, native or native_precision(device)
        self.found: dict[str, Found] = {}
        self._execute: Executor | None = None
        self._tasks: dict[str, Task[..., Any]] = {}
        self._thread = threading.local()

    def __call__(self, step: Runnable) -> Record:
        key = step.key()
        if key not in self.found:
            found = self._run(Job(step, key))
            if self.found.setdefault(key, found) is found and not found.cached:
                _announce(found.record)
        record = vars(self._thread).setdefault("trail", {})[key] = self.found[key].record
        return record

    def precision(self, asked: Precision | Literal["auto"]) -> Precision:
        return self._native if asked == "auto" else asked

    def ahead(self, step: Runnable) -> None:
        """Say that the step will be asked for, so that an idle worker can begin it."""

    def each[Item](self, strands: Sequence[Callable[[], Item]]) -> list[Item]:
        """The results of functions that ask for steps independently of each other."""
        return [strand() for strand in strands]

    @contextmanager
    def trail(self) -> Iterator[dict[str, Record]]:
        """Collect the steps that are asked for inside the block, whether or not they are computed."""
        self._thread.trail = {}
        yield self._thread.trail

    def counts(self, *, cached: bool) -> dict[str, int]:
        return dict(Counter(one.record.ref.kind for one in self.found.values() if one.cached == cached))

    def _run(self, job: Job) -> Found:
        def find_or_compute(job: Job) -> State[Found]:
            latest_task_run.append(str(task_run.id))
            self._execute = self._execute or Executor(self.store, pick_device(self._device))
            return final_state(self._execute(job))

        found: Found = self._task(job.step.kind, find_or_compute)(job, return_state=True).result()
        return found

    def _task(self, kind: str, function: Callable[..., Any]) -> Task[..., Any]:
        if kind not in self._tasks:
            self._tasks[kind] = Task(
                function,
                name=kind,
                task_run_name="{job.name}",
                # Prefect's own cache would be a second record, blind to deleted runs and damaged artifacts.
                cache_policy=NO_CACHE,
                persist_result=False,
                retries=len(RETRY_DELAYS),
                retry_delay_seconds=RETRY_DELAYS,
                retry_condition_fn=_is_transient,
            )
        return self._tasks[kind]


def native_precision(device: str) -> Precision:
    return pick_precision("auto", pick_device(device))


def final_state(found: Found) -> State[Any]:
    name, message = "Cached" if found.cached else "Completed", f"MLflow run {found.record.ref.run_id}"
    return Completed(name=name, message=message, data=found)


def _is_transient(task: object, run: object, state: State[Any]) -> bool:
    return isinstance(state.data, UnreachableError)


def _announce(record: Record) -> None:
    if record.seconds > NOTABLE_SECONDS:
        console.print(f"{record.name} ({record.seconds:.0f} s)", style="dim", soft_wrap=True)
