"""Running steps as Prefect tasks, with MLflow as the cache."""

from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.runtime import flow_run, task_run
from prefect.states import Completed
from prefect.utilities.annotations import opaque

from imm.errors import ImmError
from imm_flows.display import console, progress_bar
from imm_flows.steps.step import Step
from imm_flows.steps.work import Work
from imm_flows.store.records import Record
from imm_flows.store.store import Store, UnreachableError
from imm_flows.store.writer import RunWriter

RETRY_DELAYS = [1.0, 2.0, 4.0]
NOTABLE_SECONDS = 2

latest_task_run: deque[str] = deque(maxlen=1)


class Runner:
    """Runs each distinct step of one flow run once, one at a time: threads would share torch's generator."""

    def __init__(self, store: Store, device: torch.device) -> None:
        self.store, self.device = store, device
        self.computed: Counter[str] = Counter()
        self.cached: Counter[str] = Counter()
        self._records: dict[str, Record] = {}
        self._by_run: dict[str, Record] = {}
        self._tasks: dict[str, Task[..., Any]] = {}
        self._trail: dict[str, Record] = {}

    def __call__(self, step: Step) -> Record:
        key = step.key()
        if key not in self._records:
            self._task(step.kind)(opaque(step), key, step.label or step.kind)
        record = self._trail[key] = self._records[key]
        return record

    @contextmanager
    def trail(self) -> Iterator[dict[str, Record]]:
        """Collect the steps that are asked for inside the block, whether or not they are computed."""
        self._trail = {}
        yield self._trail

    def _task(self, kind: str) -> Task[..., Any]:
        def find_or_compute(step: Step, key: str, name: str) -> State[str]:
            return self._find_or_compute(step, key, name)

        if kind not in self._tasks:
            self._tasks[kind] = Task(
                find_or_compute,
                name=kind,
                task_run_name="{name}",
                # Prefect's own cache would be a second record, blind to deleted runs and damaged artifacts.
                cache_policy=NO_CACHE,
                persist_result=False,
                retries=len(RETRY_DELAYS),
                retry_delay_seconds=RETRY_DELAYS,
                retry_condition_fn=lambda task, run, state: isinstance(state.data, UnreachableError),
            )
        return self._tasks[kind]

    def _find_or_compute(self, step: Step, key: str, name: str) -> State[str]:
        latest_task_run.append(str(task_run.id))
        with self.store.reaching(), self.store.workspace.lock(key):
            found = self.store.find(key, step.experiment())
            record = self._records[key] = found or self._compute(step, key, name)
        self._by_run[record.ref.run_id] = record
        (self.cached if found else self.computed)[step.kind] += 1
        return Completed(name="Cached" if found else "Completed", message=f"MLflow run {record.ref.run_id}")

    def _compute(self, step: Step, key: str, name: str) -> Record:
        with RunWriter(self.store, step.experiment(), name, step.kind, key) as run, progress_bar(name) as bar:
            run.params |= step.params()
            run.tags |= {"imm.device": self.device.type, "prefect.flow_run_id": str(flow_run.id)}
            try:
                values = step.compute(Work(self.store, run, self.device, bar, self._by_run))
            except ImmError as error:
                raise type(error)(f"{name}: {error}") from error
            record = run.finish(step.model_dump(mode="json"), values)
        if record.seconds > NOTABLE_SECONDS:
            console.print(f"{name} ({record.seconds:.0f} s)", style="dim", soft_wrap=True)
        return record
