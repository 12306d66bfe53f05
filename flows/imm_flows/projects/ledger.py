"""A project's history: numbered entries that are never changed.

Each is a parameter of one MLflow run. MLflow refuses to give a parameter a second value, so of two runs that
commit the same number, on any machines, exactly one succeeds.
"""

import json
from contextlib import suppress
from typing import Literal

from mlflow.entities import ViewType
from mlflow.exceptions import MlflowException
from pydantic import BaseModel, ConfigDict

from imm.errors import ImmError
from imm_flows.store.records import FORMAT_TAG, FORMAT_VERSION, KIND_TAG, check_format
from imm_flows.store.store import Store

CHAMPION = "champion"
PROMOTED_TAG = "imm.promoted"
Verdict = Literal["absorbed", "rejected", "bad", "duplicate", "rollback"]


class Entry(BaseModel):
    model_config = ConfigDict(frozen=True)

    number: int
    verdict: Verdict
    parent: int | None
    """The absorbed entry that this one was built on or judged against, or that a rollback restores."""
    run_id: str = ""
    """The update run, with the running sums and the gate's figures."""
    batch: str = ""
    digest: str = ""
    """Of the batch's files."""
    examples: str = ""
    """A digest of the batch as it was read, which is the same for a table saved in another format."""
    judging: str = ""
    version: int | None = None
    reason: str = ""


class OvertakenError(ImmError):
    """Another run committed first."""


def experiment_of(project: str) -> str:
    return f"project {project}"


class Ledger:
    def __init__(self, store: Store, project: str) -> None:
        self._store, self.project = store, project
        self.entries: list[Entry] = []
        self._run_id: str | None = None
        self._promoted = 0
        self.reload()

    def reload(self) -> None:
        client, name = self._store.client, experiment_of(self.project)
        if (experiment := client.get_experiment_by_name(name)) is None:
            return
        condition, oldest = (
            f"tags.`{KIND_TAG}` = 'ledger'",
            ["attributes.start_time ASC", "attributes.run_id ASC"],
        )
        runs = client.search_runs([experiment.experiment_id], condition, ViewType.ALL, 1, oldest)
        if experiment.lifecycle_stage != "active" or (runs and runs[0].info.lifecycle_stage != "active"):
            raise ImmError(
                f"The history of {self.project} was deleted. Restore the experiment '{name}' and its ledger run "
                "in MLflow, or give the project another name to start again."
            )
        if runs:
            run = runs[0]
            check_format(run.info.run_id, run.data.tags)
            self._run_id, self._promoted = run.info.run_id, int(run.data.tags.get(PROMOTED_TAG, 0))
            self.entries = [Entry(**json.loads(value)) for _, value in sorted(run.data.params.items())]

    @property
    def lineage(self) -> list[Entry]:
        """The absorbed batches that the champion is made of, the latest first."""
        last = next((one for one in reversed(self.entries) if one.verdict in ("absorbed", "rollback")), None)
        number = last and (last.parent if last.verdict == "rollback" else last.number)
        lineage = []
        while number:
            lineage.append(self.entries[number - 1])
            number = lineage[-1].parent
        return lineage

    @property
    def champion(self) -> Entry | None:
        return next(iter(self.lineage), None)

    def check_name_is_free(self) -> None:
        """A first batch must not displace a champion that came from elsewhere."""
        with suppress(MlflowException):
            if not self.champion and CHAMPION in self._store.client.get_registered_model(self.project).aliases:
                raise ImmError(
                    f"The registered model {self.project} has a champion that imm did not make. Choose another name."
                )

    def commit(self, entry: Entry) -> None:
        client = self._store.client
        if self._run_id is None:
            tags = {KIND_TAG: "ledger", FORMAT_TAG: str(FORMAT_VERSION)}
            run = client.create_run(self._store.experiment(experiment_of(self.project)), tags=tags, run_name="ledger")
            client.set_terminated(run.info.run_id)
            self.reload()
        assert self._run_id
        try:
            client.log_param(self._run_id, f"{entry.number:06}", entry.model_dump_json())
        except MlflowException as error:
            self.reload()
            if len(self.entries) < entry.number:
                raise
            raise OvertakenError("Another run changed the project meanwhile. Try again.") from error
        self.reload()
        self.promote()

    def promote(self) -> None:
        """Move the alias after the commit, so that a run killed between the two is completed by the next."""
        while (champion := self.champion) and self._run_id and self._promoted < (last := self._last_change()):
            self._store.client.set_registered_model_alias(self.project, CHAMPION, str(champion.version))
            self._store.client.set_tag(self._run_id, PROMOTED_TAG, str(last))
            self.reload()

    def _last_change(self) -> int:
        return max(entry.number for entry in self.entries if entry.verdict in ("absorbed", "rollback"))
