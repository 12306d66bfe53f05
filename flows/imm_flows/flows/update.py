"""The flow that folds an inbox's new batches into a served model."""

from dataclasses import dataclass, field

from prefect.artifacts import create_table_artifact

from imm.errors import ImmError
from imm.evaluation.gate import Check
from imm_flows.execution.runner import Runner
from imm_flows.flows.hosting import flow_store, hosted_flow
from imm_flows.projects.absorb import Absorption
from imm_flows.projects.config import Project, read_project
from imm_flows.projects.inbox import Batch, batches_in
from imm_flows.projects.ledger import Ledger, OvertakenError
from imm_flows.projects.status import PENDING, Standing, project_lock_name, standing_of
from imm_flows.steps.data import forget_data

FAILURES = ("bad", "rejected", "unreadable")


@dataclass(frozen=True)
class Outcome:
    standing: Standing
    checks: list[Check] = field(default_factory=list)


class TurnedDownError(ImmError):
    """Some batches were bad or rejected. All the others were absorbed."""

    def __init__(self, message: str, outcomes: list[Outcome] | None = None) -> None:
        super().__init__(message)
        self.outcomes = outcomes or []


@hosted_flow("imm-update")
def update_project(project: str, retry: list[str] | None = None) -> list[Outcome]:
    """Absorb each new batch in order. Fails, after the last, if any was bad or was rejected by the gate.

    `retry` names batches to try again although they were turned down or rolled back.
    """
    settings, retry = read_project(project), retry or []
    outcomes = []
    with flow_store() as store, store.workspace.lock(project_lock_name(settings)):
        ledger = Ledger(store, settings.name)
        ledger.check_name_is_free()
        ledger.promote()
        batches = batches_in(settings.inbox)
        if unknown := set(retry) - {batch.path.name for batch in batches}:
            raise ImmError(f"There is no batch '{min(unknown)}' in {settings.inbox}.")
        run = Runner(store, settings.device)
        for batch in batches:
            try:
                if outcome := _take(run, settings, ledger, batch, batch.path.name in retry):
                    outcomes.append(outcome)
            finally:
                forget_data()
    if rows := [
        {"batch": one.standing.name, "state": one.standing.state, "note": one.standing.note} for one in outcomes
    ]:
        create_table_artifact(rows, description="What became of each new batch")
    if failed := [one.standing for one in outcomes if one.standing.state in FAILURES]:
        raise TurnedDownError("\n".join(f"Batch {one.name} is {one.state}: {one.note}" for one in failed), outcomes)
    return outcomes


def _take(run: Runner, project: Project, ledger: Ledger, batch: Batch, retry: bool) -> Outcome | None:
    while True:
        standing = standing_of(batch, project, ledger)
        if standing.state != PENDING and not (retry and standing.state in ("bad", "rejected", "rolled back")):
            return Outcome(standing) if standing.state in ("settling", "unreadable") else None
        absorption = Absorption(run, project, ledger, batch)
        try:
            entry = absorption()
        except OvertakenError:
            continue
        if entry is None:
            return Outcome(Standing(batch.path.name, "settling", "its files changed while it was read"))
        return Outcome(standing_of(batch, project, ledger), absorption.checks)
