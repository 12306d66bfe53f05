"""Running independent steps side by side, through Prefect's task runners."""

import logging
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import copy_context
from copy import copy
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from prefect.context import get_settings_context
from prefect.futures import PrefectFuture
from prefect.task_runners import ProcessPoolTaskRunner, TaskRunner

from imm.errors import ImmError
from imm.hardware import Precision
from imm_flows.display import progress_bar
from imm_flows.execution.dispatcher import Dispatcher, native_precision
from imm_flows.execution.job import Found, Job, Runnable
from imm_flows.execution.worker import find_or_compute, start_local_worker
from imm_flows.servers.process import HOST
from imm_flows.servers.recording import latest_task_run, wait_until_recorded
from imm_flows.store.records import without_credentials
from imm_flows.store.store import Store

# These threads only submit steps and wait for them.
MOST_STRANDS = 128
CONNECT_SECONDS = 10
WORKER_SECONDS = 300


class PoolRunner(Dispatcher):
    def __init__(
        self,
        store: Store,
        device: str,
        workers: TaskRunner[Any],
        placing: Callable[[], AbstractContextManager[Any]] = nullcontext,
        native: Precision | None = None,
    ) -> None:
        super().__init__(store, device, native)
        self._workers, self._placing = workers, placing
        self._futures: dict[str, PrefectFuture[Any]] = {}
        self._submitting = threading.Lock()

    def ahead(self, step: Runnable) -> None:
        self._submit(Job(step, step.key()))

    def _submit(self, job: Job) -> PrefectFuture[Any]:
        with self._submitting, self._placing():
            if job.key not in self._futures:
                given = {"job": job, "tracking_uri": without_credentials(self.store.uri), "device": self._device}
                self._futures[job.key] = self._workers.submit(self._task(job.step.kind, find_or_compute), given)
            return self._futures[job.key]

    def each[Item](self, strands: Sequence[Callable[[], Item]]) -> list[Item]:
        threads = ThreadPoolExecutor(MOST_STRANDS)
        try:
            futures = [threads.submit(copy_context().run, strand) for strand in strands]
            with progress_bar("Running on the workers") as bar:
                for done, future in enumerate(as_completed(futures), 1):
                    future.result()
                    bar(done, len(futures))
            return [future.result() for future in futures]
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _run(self, job: Job) -> Found:
        try:
            future = self._submit(job)
            found: Found = future.result()
        except Exception as error:
            if not isinstance(error, BrokenExecutor) and not type(error).__module__.startswith("distributed"):
                raise
            raise ImmError(
                f"{job.name}: its worker died or the cluster went away. Finished steps are kept; run again."
            ) from error
        latest_task_run.append(str(future.task_run_id))
        return copy(found)  # each strand gets its own, so that only the first announces it


@contextmanager
def runner_for(store: Store, device: str, workers: int, dask: str | None) -> Iterator[Dispatcher]:
    """`dask` is a scheduler's address, or `local` for a cluster of `workers` on loopback."""
    if workers < 1:
        raise ImmError(f"workers must be at least 1, not {workers}.")
    if workers == 1 and not dask:
        yield Dispatcher(store, device)
        return
    threads = torch.get_num_threads() if "OMP_NUM_THREADS" in os.environ else max(1, torch.get_num_threads() // workers)
    with (
        _on_dask(store, device, dask, workers, threads)
        if dask
        else _on_processes(store, device, workers, threads) as run
    ):
        yield run
        wait_until_recorded()


@contextmanager
def _on_processes(store: Store, device: str, workers: int, threads: int) -> Iterator[Dispatcher]:
    others, settings = set(multiprocessing.active_children()), get_settings_context().model_copy()

    def adopt_settings() -> Any:
        """The pool calls this in the thread that forwards workers' events, which would not know our server."""
        settings.__enter__()
        return lambda kind, message: (kind, message)

    with ProcessPoolTaskRunner(workers, [adopt_settings], start_local_worker, (threads,)) as pool:
        try:
            yield PoolRunner(store, device, pool)
        except BaseException:
            # The pool would wait for the steps that are under way.
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()
            raise


@contextmanager
def _on_dask(store: Store, device: str, address: str, workers: int, threads: int) -> Iterator[Dispatcher]:
    if not find_spec("prefect_dask"):
        raise ImmError("Dask needs prefect-dask: install imm with its `dask` extra.")
    from dask.base import annotate
    from distributed import LocalCluster
    from prefect_dask.task_runners import DaskTaskRunner

    with ExitStack() as stack:
        if address == "local":
            cluster = LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                host=HOST,
                dashboard_address=f"{HOST}:0",
                memory_limit=0,
                silence_logs=logging.CRITICAL,
            )
            pool = stack.enter_context(DaskTaskRunner(stack.enter_context(cluster)))
            pool.client.run(start_local_worker, threads)
        elif not (os.environ.get("MLFLOW_TRACKING_URI") and os.environ.get("PREFECT_API_URL")):
            raise ImmError("A cluster's workers need shared servers: set MLFLOW_TRACKING_URI and PREFECT_API_URL.")
        else:
            pool = stack.enter_context(DaskTaskRunner(address=address, client_kwargs={"timeout": CONNECT_SECONDS}))
        try:
            pool.client.wait_for_workers(1, timeout=WORKER_SECONDS)
            described = pool.client.scheduler_info(n_workers=-1)["workers"].values()
        except (OSError, ValueError) as error:
            raise ImmError(f"Cannot use the Dask scheduler at {without_credentials(address)}: {error}") from error
        resources = {"GPU": 1} if any("GPU" in worker["resources"] for worker in described) else {}
        native = pool.client.submit(native_precision, device, resources=resources, pure=False).result()
        yield PoolRunner(store, device, pool, partial(annotate, resources=resources), native)
