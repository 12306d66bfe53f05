"""Where a browser finds MLflow's UI."""

import os

from imm_flows.store.records import without_credentials
from imm_flows.store.workspace import Workspace

REDIRECT = "/mlflow"
"""The path at which the workspace's own Prefect server forwards to MLflow."""
_FILE = "mlflow-address"


def team_server() -> str | None:
    uri = os.environ.get("MLFLOW_TRACKING_URI", "")
    return without_credentials(uri).rstrip("/") if uri.startswith("http") else None


def remember_mlflow_address(address: str) -> None:
    (Workspace.current().folder("prefect") / _FILE).write_text(address)


def last_mlflow_address() -> str:
    """Where `imm ui` or `imm schedule` last served this workspace, or else where they would by default."""
    file = Workspace.current().folder("prefect") / _FILE
    return file.read_text() if file.exists() else "http://127.0.0.1:5000"
