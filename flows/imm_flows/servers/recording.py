"""Keeping Prefect's record of runs complete, though its server stops or a flow's process is killed."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.objects import State
from prefect.events.worker import EventsWorker
from prefect.exceptions import ObjectNotFound
from prefect.logging.handlers import APILogWorker
from prefect.runtime import flow_run
from prefect.states import Crashed

from imm_flows.store.workspace import Workspace

RECORDING_SECONDS = 60

latest_task_run: deque[str] = deque(maxlen=1)


def wait_until_recorded() -> None:
    """Task runs reach the server as events. Stopping it before the last has arrived would lose some."""
    EventsWorker.drain_all()
    APILogWorker.drain_all()
    deadline = time.monotonic() + RECORDING_SECONDS
    with get_client(sync_client=True) as client:
        while latest_task_run and time.monotonic() < deadline:
            query = {"task_runs": {"id": {"any_": [latest_task_run[0]]}}}
            last = client.request("POST", "/task_runs/filter", json=query).json()
            if last and last[0]["state_type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED"):
                break
            time.sleep(0.05)
    latest_task_run.clear()


@contextmanager
def registered_flow() -> Iterator[None]:
    """Mark the current flow run as under way in the workspace, after closing those whose process is gone."""
    workspace = Workspace.current()
    marker = workspace.folder("flows") / str(flow_run.id)
    with workspace.lock(f"flow-{marker.name}"):
        with workspace.lock("flows"):
            for other in workspace.flows(running=False):
                _mark_crashed(other.name)
                other.unlink()
            marker.touch()
        interrupted = False
        try:
            yield
        except BaseException as error:
            interrupted = not isinstance(error, Exception)
            raise
        finally:
            # After an interrupt the marker stays, since Prefect may not have heard of it.
            if not interrupted:
                with workspace.lock("flows"):
                    marker.unlink()


def _mark_crashed(flow_run_id: str) -> None:
    crashed: State[None] = Crashed(message="Its process ended before it did.")
    query = {"flow_runs": {"id": {"any_": [flow_run_id]}}, "task_runs": {"state": {"type": {"any_": ["RUNNING"]}}}}
    with get_client(sync_client=True) as client, suppress(ObjectNotFound):
        if (state := client.read_flow_run(UUID(flow_run_id)).state) and not state.is_final():
            client.set_flow_run_state(flow_run_id, crashed, force=True)
        for task in client.request("POST", "/task_runs/filter", json=query).json():
            client.set_task_run_state(UUID(task["id"]), crashed, force=True)
