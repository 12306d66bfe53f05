"""Addresses in the MLflow UI."""

from imm_flows.store.records import LATEST_TAG
from imm_flows.store.store import Store


def results_page(server: str) -> str:
    """The table of the study that ran last."""
    with Store() as store:
        studies = [one for one in store.client.search_experiments() if LATEST_TAG in one.tags]
    if not studies:
        return f"{server}/#/experiments?workflowType=machine_learning"
    latest = max(studies, key=lambda one: one.tags[LATEST_TAG])
    return f"{server}/#/experiments/{latest.experiment_id}/runs?workflowType=machine_learning"
