"""The workspace's own Prefect and MLflow servers."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

from imm_flows.servers.process import HOST, Server, free_port
from imm_flows.store.database import sqlite_uri
from imm_flows.store.workspace import Workspace

# A server that lasts for one command only has to record its runs, so these services are switched off in it.
_SCHEDULING = ("SCHEDULER", "LATE_RUNS", "FOREMAN", "PAUSE_EXPIRATIONS", "CANCELLATION_CLEANUP", "TRIGGERS")
# By default Prefect stores events one at a time, and falls far behind. It rounds the interval down to whole seconds,
# and an interval of 0 would keep a core busy.
_RECORDING = {"BATCH_SIZE": "500", "READ_BATCH_SIZE": "500", "FLUSH_INTERVAL": "1"}

Starting = Callable[[], Server]
"""Waits until the server answers."""
_head_start: list[Starting] = []


@contextmanager
def prefect_server(port: int = 0, *, ui: bool = False, scheduling: bool = False) -> Iterator[Server]:
    with nullcontext(_head_start.pop()) if _head_start else _starting_prefect(port, ui, scheduling) as ready:
        yield ready()


@contextmanager
def head_start() -> Iterator[None]:
    """Start the server that a flow in this block will ask for, so that it loads while torch and MLflow do."""
    with _starting_prefect(0, ui=False, scheduling=False) as ready:
        _head_start.append(ready)
        try:
            yield
        finally:
            _head_start.clear()


@contextmanager
def _starting_prefect(port: int, ui: bool, scheduling: bool) -> Iterator[Starting]:
    workspace = Workspace.current()
    port, home = free_port(port), workspace.folder("prefect") / "server"
    with ExitStack() as until_ready:
        until_ready.enter_context(workspace.lock("prefect"))
        # Prefect's state is only a log of runs, so one whose creation was cut short can go.
        if not (home / "created").exists():
            shutil.rmtree(home, ignore_errors=True)
            home.mkdir()
        with Server(
            "Prefect", _uvicorn("prefect", port), _prefect_settings(home, port, ui, scheduling), port
        ) as server:

            def ready() -> Server:
                server.wait_until_healthy("/api/health")
                (home / "created").touch()
                until_ready.close()
                return server

            yield ready


def _prefect_settings(home: Path, port: int, ui: bool, scheduling: bool) -> dict[str, str]:
    services = {f"{name}_ENABLED": str(scheduling) for name in _SCHEDULING} | {
        f"{service}_{name}": value
        for service in ("TASK_RUN_RECORDER", "EVENT_PERSISTER")
        for name, value in _RECORDING.items()
    }
    return {f"PREFECT_SERVER_SERVICES_{name}": value for name, value in services.items()} | {
        "PREFECT_HOME": str(home),
        # Prefect's own address for it is not quoted, so a `?` in the path would put the file elsewhere.
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": sqlite_uri(home / "prefect.db", "sqlite+aiosqlite"),
        "PREFECT_API_URL": f"http://{HOST}:{port}/api",
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_ENABLED": str(ui),
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": str(scheduling),
        "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": f"http://{HOST}:{port}",
        "PREFECT__SERVER_FINAL": "1",
    }


@contextmanager
def mlflow_server(port: int = 0) -> Iterator[Server]:
    port = free_port(port)
    environment = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""}
    with Server("MLflow", _uvicorn("mlflow", port), environment, port) as server:
        server.wait_until_healthy("/health")
        yield server


def _uvicorn(application: str, port: int) -> list[str]:
    factory = f"imm_flows.servers.applications:{application}"
    return ["-m", "uvicorn", "--factory", factory, "--host", HOST, "--port", str(port), "--log-level", "error"]
