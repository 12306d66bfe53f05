"""Finding or computing one step, in whichever process runs its task."""

import gc

import torch
from prefect.runtime import flow_run

from imm.errors import ImmError
from imm.hardware import fast_products, keep_freed_memory
from imm_flows.display import progress_bar
from imm_flows.execution.job import Facilities, Found, Job, Runnable
from imm_flows.store.records import FLOW_TAG, Record
from imm_flows.store.store import Store
from imm_flows.store.writer import RunWriter


class Executor:
    """It runs one step at a time: threads would share torch's generator."""

    def __init__(self, store: Store, device: torch.device) -> None:
        self.store, self.device = store, device
        self._by_run: dict[str, Record] = {}

    def __call__(self, job: Job) -> Found:
        with self.store.reaching(), self.store.workspace.lock(job.key):
            stored = self.store.find(job.key, job.step.experiment())
            record = stored or self._compute(job.step, job.key, job.name)
        self._by_run[record.ref.run_id] = record
        return Found(record, cached=bool(stored))

    def _compute(self, step: Runnable, key: str, name: str) -> Record:
        keep_freed_memory()
        with RunWriter(self.store, step.experiment(), name, step.kind, key) as run, progress_bar(name) as bar:
            run.tags |= {"imm.device": self.device.type, "prefect.flow_run_id": str(flow_run.id)}
            run.tags[FLOW_TAG] = str(flow_run.flow_name)
            try:
                with fast_products():
                    record = step.perform(Facilities(self.store, run, self.device, bar, self._by_run))
            except ImmError as error:
                raise type(error)(f"{name}: {error}") from error
            except torch.OutOfMemoryError as error:
                raise ImmError(f"{name}: the GPU's memory is full. Lower training.batch_size.") from error
            gc.collect(1)  # a few objects in a cycle can hold a whole model, and would not trigger a collection
            return record
