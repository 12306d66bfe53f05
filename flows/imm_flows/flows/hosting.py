"""Flows that bring their own Prefect server when none is configured."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any
from uuid import uuid4

import httpx
from prefect import Flow, get_client, tags
from prefect.context import FlowRunContext, TagsContext
from prefect.events.worker import EventsWorker
from prefect.runtime import flow_run
from prefect.settings import PREFECT_API_URL, PREFECT_SERVER_ALLOW_EPHEMERAL_MODE, temporary_settings

from imm.errors import ImmError
from imm_flows.display import progress_bar, silence_prefect
from imm_flows.environment import own_settings
from imm_flows.projects.config import read_project
from imm_flows.servers.embedded import prefect_server
from imm_flows.servers.recording import registered_flow, wait_until_recorded
from imm_flows.steps.data import forget_data
from imm_flows.store.records import without_credentials
from imm_flows.store.store import Store
from imm_flows.studies.sweeps import read_study


class HostedFlow[**P, R](Flow[P, R]):
    """Called from Python, it uses PREFECT_API_URL if that is set, and otherwise a server of its own."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if FlowRunContext.get():
            return super().__call__(*args, **kwargs)
        # The run has no id until it is running, so a tag finds it if this process is killed just then.
        with own_settings(), silence_prefect(), _server(), registered_flow(tag := str(uuid4())), tags(tag):
            return super().__call__(*args, **kwargs)


def hosted_flow[**P, R](name: str) -> Callable[[Callable[P, R]], Flow[P, R]]:
    """Make a flow whose runs are named after its parameter `project`, `study` or `source`."""
    return lambda function: HostedFlow(
        function, name=name, flow_run_name=_run_name, persist_result=False, validate_parameters=False
    )


def _run_name() -> str:
    given = flow_run.parameters
    subject = given.get("project") or given.get("study") or given.get("source") or "the last study"
    subject = str(subject[0] if isinstance(subject, list | tuple) else subject)
    name = Path(subject).stem if subject.endswith((".yaml", ".yml", ".safetensors")) else subject
    # The flow itself says what is wrong with a file or a run that cannot be read.
    with suppress(ImmError):
        if re.fullmatch("[0-9a-f]{32}", subject):
            with Store() as store:
                name = store.client.get_experiment(store.run(subject).info.experiment_id).name
        elif "overrides" in given:
            name = read_study(subject, given["seeds"], given["overrides"] or ())[0].study.name
        elif "project" in given or subject.endswith((".yaml", ".yml")):
            name = read_project(subject).name
    return f"{name} · {datetime.now():%Y-%m-%d %H:%M}"


@contextmanager
def flow_store() -> Iterator[Store]:
    """The store for one flow run, with what killed commands left open closed."""
    # A task that inherited tags would ask the server for their concurrency limits.
    with own_settings(), registered_flow(str(flow_run.id)), TagsContext(current_tags=set()), Store() as store:
        store.close_abandoned()
        try:
            yield store
        finally:
            forget_data()


@contextmanager
def _server() -> Iterator[None]:
    with ExitStack() as stack:
        # A worker that missed the address would start a server of its own, and leave it running.
        stack.enter_context(temporary_settings({PREFECT_SERVER_ALLOW_EPHEMERAL_MODE: False}))
        if url := os.environ.get("PREFECT_API_URL"):
            stack.enter_context(temporary_settings({PREFECT_API_URL: url}))
            with get_client(sync_client=True) as client:
                if client.api_healthcheck() is not None:
                    raise ImmError(f"The Prefect server at {without_credentials(url)} does not answer.")
        else:
            EventsWorker.drain_all()  # one that is left from another server would go on sending there
            with progress_bar("Starting Prefect"):
                url = stack.enter_context(prefect_server()).url
            stack.enter_context(temporary_settings({PREFECT_API_URL: f"{url}/api"}))
        try:
            with ExitStack() as recording:
                if os.environ.get("PREFECT_API_URL"):
                    recording.callback(EventsWorker.drain_all, timeout=10)  # or it logs a warning at exit
                else:
                    recording.callback(wait_until_recorded)
                yield
        except httpx.HTTPError as error:
            cause = without_credentials(str(error)).partition("\n")[0]
            raise ImmError(f"The Prefect server at {without_credentials(url)} failed: {cause}") from error
