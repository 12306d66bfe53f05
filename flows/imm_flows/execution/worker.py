"""What runs in a worker process. It shares only the servers and the data with the flow."""

import multiprocessing
import os
import signal
import threading
from functools import lru_cache
from typing import Any

import torch
from prefect.client.schemas.objects import State
from prefect.runtime import flow_run

from imm.errors import ImmError
from imm.hardware import pick_device
from imm_flows.display import console, silence_prefect
from imm_flows.execution.dispatcher import final_state
from imm_flows.execution.executor import Executor
from imm_flows.execution.job import Job
from imm_flows.store.records import without_credentials
from imm_flows.store.store import Store

_one_at_a_time = threading.Lock()
_flow_runs: list[object] = []


def find_or_compute(job: Job, tracking_uri: str, device: str) -> State[Any]:
    """`tracking_uri` has no credentials: a worker brings its own."""
    with _one_at_a_time:
        if job.step.key() != job.key:
            raise ImmError(f"{job.name}: a worker has other imm code than the flow. Install the same version on all.")
        if _flow_runs != [flow_run.id]:
            _flow_runs[:] = [flow_run.id]
            job.step.forget_files()
        return final_state(_executor(str(flow_run.id), tracking_uri, device)(job))


@lru_cache(maxsize=1)
def _executor(flow_run_id: str, tracking_uri: str, device: str) -> Executor:
    """A new one for each flow run, since artifacts may have changed since the last."""
    own = os.environ.get("MLFLOW_TRACKING_URI", "")
    return Executor(Store(own if without_credentials(own) == tracking_uri else tracking_uri), pick_device(device))


def start_local_worker(threads: int) -> None:
    """Leave the terminal and Ctrl-C to the flow's process, and end with it however it ends."""

    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()
    torch.set_num_threads(threads)
    console.quiet = True
    silence_prefect()
