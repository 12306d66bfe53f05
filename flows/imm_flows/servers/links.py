"""Prepared views in MLflow's UI, and links to them."""

import json
import os
import time
from collections.abc import Sequence
from typing import Any

from mlflow.entities import Experiment

from imm_flows.servers.addresses import REDIRECT, last_mlflow_address, team_server
from imm_flows.store.store import Store

VIEW_TAG = "mlflow.sharedViewState.results"
DESCRIPTION_TAG = "mlflow.note.content"
# The UI otherwise opens on its pages for language models, which show no runs.
_TRAINING = "workflowType=machine_learning"


def save_view(
    store: Store, experiment_id: str, columns: Sequence[str], order_by: str, *, ascending: bool = False
) -> None:
    """Give an experiment a table with these columns, since MLflow's own shows no metric or parameter.

    Columns are written as `metrics.accuracy`, `params.seed`, `tags.reason` or `attributes.start_time`.
    The view is in the experiment's Views menu, and its description links to it.
    """
    state = {
        "selectedColumns": [*map(_quoted, columns)],
        # MLflow would cut each column's name short after a few letters.
        "columnWidths": {_quoted(column): max(110, 8 * len(column.partition(".")[2]) + 40) for column in columns},
        "orderByKey": _quoted(order_by),
        "orderByAsc": ascending,
    }
    view = {"name": "Results", "createdAt": int(1000 * time.time()), "state": json.dumps(state)}
    store.client.set_experiment_tag(experiment_id, VIEW_TAG, json.dumps(view))
    if DESCRIPTION_TAG not in store.client.get_experiment(experiment_id).tags:
        link = f"imm keeps its results here. [Open the table of results]({view_page('', experiment_id)})"
        store.client.set_experiment_tag(experiment_id, DESCRIPTION_TAG, link)


def link_to_view(experiment_id: str) -> None:
    """Add a link to the experiment's view to the artifacts of the Prefect flow run that calls this."""
    from prefect.artifacts import create_link_artifact

    # Our own Prefect server forwards to wherever MLflow is served when the link is followed.
    own_prefect = os.environ.get("PREFECT_API_URL") in (None, "", os.environ.get("IMM_OWN_PREFECT"))
    server = team_server() or (REDIRECT if own_prefect else last_mlflow_address())
    note = None if team_server() else "`imm ui` or `imm schedule` must be running."
    create_link_artifact(view_page(f"{server}/", experiment_id), "Open the results in MLflow", "mlflow", note)


def view_page(root: str, experiment_id: str) -> str:
    return f"{root}#/experiments/{experiment_id}/runs?{_TRAINING}&viewStateShareKey={VIEW_TAG.rpartition('.')[2]}"


def experiments_page(root: str) -> str:
    return f"{root}#/experiments?{_TRAINING}"


def with_views(store: Store) -> list[Experiment]:
    """The experiments of studies and projects, the one that ran last first."""
    found = (one for one in store.experiments() if VIEW_TAG in one.tags)
    return sorted(found, key=lambda one: view_of(one)["createdAt"], reverse=True)


def view_of(experiment: Experiment) -> dict[str, Any]:
    """MLflow takes a view either with a name and a date, or as its bare state."""
    saved = experiment.tags[VIEW_TAG]
    return {"createdAt": 0, "state": saved, **json.loads(saved)}


def _quoted(column: str) -> str:
    kind, _, name = column.partition(".")
    return column if "`" in column or column == "attributes.start_time" else f"{kind}.`{name}`"
