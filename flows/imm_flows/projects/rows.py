"""How a project looks in MLflow: a row for each entry, curves across updates, and a prepared view.

This follows the ledger after each commit. Nothing is ever read back from it.
"""

from contextlib import suppress

from mlflow.entities import Metric, Param, Run
from mlflow.exceptions import MlflowException

from imm.errors import ImmError
from imm_flows.projects.ledger import MAKES_MODEL, TURNED_DOWN, Entry, Ledger
from imm_flows.projects.versions import model_run
from imm_flows.servers.links import save_view

SHOWN_TAG = "imm.shown"
ENTRY_TAG = "imm.entry"
CURVES = ("accuracy", "accuracy before", "weakest class accuracy", "calibration error", "drift")
COLUMNS = ["params.verdict", "metrics.accuracy before", "metrics.accuracy", "metrics.drift", "metrics.examples"]
COLUMNS += ["params.reason"]


def show_new_entries(ledger: Ledger) -> None:
    if ledger.run is None or not (entries := ledger.entries[ledger.progress(SHOWN_TAG) :]):
        return
    try:
        for entry in entries:
            # A run that someone has deleted has nothing to show, and must not stop the command.
            with suppress(ImmError):
                _show(ledger, ledger.run, entry)
        save_view(ledger.store, ledger.run.info.experiment_id, COLUMNS, "attributes.start_time")
        ledger.set_progress(SHOWN_TAG, entries[-1].number)
    except MlflowException as error:
        # A user who may only read the project leaves this to the next who may write.
        if error.error_code != "PERMISSION_DENIED":
            raise


def _show(ledger: Ledger, ledger_run: Run, entry: Entry) -> None:
    store, experiment_id = ledger.store, ledger_run.info.experiment_id
    update = store.run(entry.run_id) if entry.run_id else None
    # Each figure carries the update's own time, so MLflow ignores it if it is logged again after an interruption.
    figures = update.data.metrics if update else {}
    time = update.info.start_time if update else 0
    metrics = [Metric(name, value, time, entry.number) for name, value in figures.items()]
    if entry.verdict in MAKES_MODEL:
        store.client.log_batch(ledger_run.info.run_id, [one for one in metrics if one.key in CURVES])
        # MLflow compares two registered versions by the runs that hold their files.
        store.client.log_batch(model_run(store, entry).info.run_id, metrics)
    if entry.verdict == "inbox" or (update and update.info.experiment_id == experiment_id):
        return
    row = next(store.search([experiment_id], f"tags.`{ENTRY_TAG}` = '{entry.number}'", 1), None)
    if row is None:
        tags = {ENTRY_TAG: str(entry.number), "mlflow.source.name": "imm"}
        if update:
            page = f"#/experiments/{update.info.experiment_id}/runs/{entry.run_id}"
            tags["mlflow.note.content"] = f"- [The update's own run]({page})"
        row = store.client.create_run(experiment_id, tags=tags, run_name=_title(entry, update))
    params = update.data.params if update else {"verdict": entry.verdict, "reason": entry.reason}
    store.client.log_batch(row.info.run_id, metrics, [Param(*pair) for pair in params.items()])
    store.client.set_terminated(row.info.run_id, "FAILED" if entry.verdict in TURNED_DOWN else "FINISHED")


def _title(entry: Entry, update: Run | None) -> str:
    if update:
        return str(update.info.run_name)
    return f"{entry.number}: {entry.verdict}" + (f", version {entry.version}" if entry.version else "")
