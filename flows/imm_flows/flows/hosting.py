"""Flows that bring their own Prefect server when none is configured."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ParamSpec, TypeVar

from prefect import Flow, get_client
from prefect.context import FlowRunContext
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_API_URL, temporary_settings

from imm.errors import ImmError
from imm_flows.display import progress_bar
from imm_flows.servers.embedded import prefect_server
from imm_flows.steps.runner import latest_task_run
from imm_flows.store.records import without_credentials

P = ParamSpec("P")
R = TypeVar("R")

RECORDING_SECONDS = 60


class HostedFlow(Flow[P, R]):
    """Called from Python, it uses PREFECT_API_URL if that is set, and otherwise a server of its own."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if FlowRunContext.get():
            return super().__call__(*args, **kwargs)
        with _quiet(), _server():
            return super().__call__(*args, **kwargs)


def hosted_flow(name: str) -> Callable[[Callable[P, R]], Flow[P, R]]:
    return lambda function: HostedFlow(function, name=name, persist_result=False, validate_parameters=False)


@contextmanager
def _server() -> Iterator[None]:
    with ExitStack() as stack:
        if url := os.environ.get("PREFECT_API_URL"):
            stack.enter_context(temporary_settings({PREFECT_API_URL: url}))
            with get_client(sync_client=True) as client:
                if client.api_healthcheck() is not None:
                    raise ImmError(f"The Prefect server at {without_credentials(url)} does not answer.")
        else:
            with progress_bar("Starting Prefect"):
                server = stack.enter_context(prefect_server())
            stack.enter_context(temporary_settings({PREFECT_API_URL: f"{server.url}/api"}))
            stack.callback(_wait_until_recorded)
        yield


def _wait_until_recorded() -> None:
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
def _quiet() -> Iterator[None]:
    """Keep Prefect's logs off the console; they still reach its server. Errors reach the caller."""
    loggers = [logging.getLogger(name) for name in ("", "prefect", "prefect.flow_runs", "prefect.task_runs")]
    consoles = {one for logger in loggers for one in logger.handlers if one.name in ("console", "debug")}
    levels = {handler: handler.level for handler in consoles}
    for handler in consoles:
        handler.setLevel(logging.CRITICAL + 1)
    try:
        yield
    finally:
        for handler, level in levels.items():
            handler.setLevel(level)
