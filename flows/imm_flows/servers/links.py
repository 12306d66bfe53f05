"""Addresses in the MLflow UI."""

import json
import os

from imm_flows.store.records import without_credentials
from imm_flows.store.store import Store
from imm_flows.studies.frames import latest_study

# The UI otherwise opens on its view for language models, which shows no runs.
_TRAINING_VIEW = "workflowType=machine_learning"
# Its default table has no metric or parameter, so each study gets a saved view.
_VIEW = "results"
_COLUMNS = ["metrics.`accuracy`", "metrics.`forgetting`", "params.`learner`", "params.`merge`", "params.`tuned`"]
_COLUMNS += ["params.`variant`", "params.`seed`"]


def team_server() -> str | None:
    uri = os.environ.get("MLFLOW_TRACKING_URI", "")
    return without_credentials(uri).rstrip("/") if uri.startswith("http") else None


def default_server() -> str:
    return team_server() or "http://127.0.0.1:5000"


def experiment_page(server: str, experiment_id: str) -> str:
    return f"{server}/#/experiments/{experiment_id}/runs?{_TRAINING_VIEW}&viewStateShareKey={_VIEW}"


def save_view(store: Store, experiment_id: str) -> None:
    view = {"selectedColumns": _COLUMNS, "orderByKey": "metrics.`accuracy`", "orderByAsc": False}
    store.client.set_experiment_tag(experiment_id, f"mlflow.sharedViewState.{_VIEW}", json.dumps(view))


def results_page(server: str) -> str:
    """The table of the study that ran last."""
    with Store() as store:
        latest = latest_study(store)
    if latest is None:
        return f"{server}/#/experiments?{_TRAINING_VIEW}"
    return experiment_page(server, latest.experiment_id)
