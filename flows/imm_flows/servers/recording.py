"""Keeping Prefect's record of runs complete, though its server stops or a flow's process is killed."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.objects import TERMINAL_STATES, State
from prefect.events.worker import EventsWorker
from prefect.exceptions import ObjectNotFound
from prefect.logging.handlers import APILogWorker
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
            if last and last[0]["state_type"] in TERMINAL_STATES:
                break
            time.sleep(0.05)
    latest_task_run.clear()


@contextmanager
def registered_flow(id_or_tag: str) -> Iterator[None]:
    """Mark a flow run as under way in the workspace, after closing those whose process is gone."""
    workspace = Workspace.current()
    marker = workspace.folder("flows") / id_or_tag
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


def _mark_crashed(id_or_tag: str) -> None:
    crashed: State[None] = Crashed(message="Its process ended before it did.")
    flows = {"flow_runs": {"operator": "or_", "id": {"any_": [id_or_tag]}, "tags": {"all_": [id_or_tag]}}}
    tasks = flows | {"task_runs": {"state": {"type": {"any_": ["RUNNING"]}}}}
    with get_client(sync_client=True) as client, suppress(ObjectNotFound):
        for flow in client.request("POST", "/flow_runs/filter", json=flows).json():
            if flow["state_type"] not in TERMINAL_STATES:
                client.set_flow_run_state(flow["id"], crashed, force=True)
        for task in client.request("POST", "/task_runs/filter", json=tasks).json():
            client.set_task_run_state(UUID(task["id"]), crashed, force=True)
