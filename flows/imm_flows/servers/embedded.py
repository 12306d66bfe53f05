"""The workspace's own Prefect and MLflow servers."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from imm_flows.servers.process import HOST, Server, free_port
from imm_flows.store.workspace import Workspace

# A server for one command only records. By default it takes events one at a time, and lags far behind.
_SCHEDULING = ("SCHEDULER", "LATE_RUNS", "FOREMAN", "PAUSE_EXPIRATIONS", "CANCELLATION_CLEANUP", "TRIGGERS")
# The interval is cut to whole seconds, and 0 would spin.
_RECORDING = {"BATCH_SIZE": "500", "READ_BATCH_SIZE": "500", "FLUSH_INTERVAL": "1"}


@contextmanager
def prefect_server(port: int = 0, *, ui: bool = False, scheduling: bool = False) -> Iterator[Server]:
    workspace = Workspace.current()
    port = free_port(port)
    with ExitStack() as stack:
        with workspace.lock("prefect"):
            home = workspace.folder("prefect") / "server"
            # Prefect's state is only a log of runs, so one whose creation was cut short can go.
            if not (home / "created").exists():
                shutil.rmtree(home, ignore_errors=True)
                home.mkdir()
            services = {f"{name}_ENABLED": str(scheduling) for name in _SCHEDULING} | {
                f"{service}_{name}": value
                for service in ("TASK_RUN_RECORDER", "EVENT_PERSISTER")
                for name, value in _RECORDING.items()
            }
            environment = {f"PREFECT_SERVER_SERVICES_{name}": value for name, value in services.items()} | {
                "PREFECT_HOME": str(home),
                "PREFECT_API_URL": f"http://{HOST}:{port}/api",
                "PREFECT_SERVER_UI_API_URL": "/api",
                "PREFECT_SERVER_UI_ENABLED": str(ui),
                "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),
                "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": str(scheduling),
                "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": f"http://{HOST}:{port}",
                "PREFECT__SERVER_FINAL": "1",
            }
            application = ["-m", "uvicorn", "--factory", "prefect.server.api.server:create_app"]
            address = ["--host", HOST, "--port", str(port), "--log-level", "error"]
            server = stack.enter_context(Server("Prefect", [*application, *address], environment, port))
            server.wait_until_healthy("/api/health")
            (home / "created").touch()
        yield server


@contextmanager
def mlflow_server(port: int = 0) -> Iterator[Server]:
    port = free_port(port)
    workspace = Workspace.current()
    store = os.environ.get("MLFLOW_TRACKING_URI") or workspace.tracking_uri()
    arguments = ["-m", "mlflow", "server", "--host", HOST, "--port", str(port), "--workers", "1"]
    arguments += ["--backend-store-uri", store, "--no-serve-artifacts"]
    arguments += ["--default-artifact-root", workspace.artifacts.as_uri()]
    with Server("MLflow", arguments, {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}, port) as server:
        server.wait_until_healthy("/health")
        yield server
