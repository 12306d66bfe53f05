"""The flow that folds an inbox's new batches into a served model."""

import shlex
from dataclasses import dataclass, field, replace

from prefect.artifacts import create_table_artifact

from imm.errors import ImmError
from imm.evaluation.checks import Check
from imm_flows.execution.dispatcher import Dispatcher
from imm_flows.flows.hosting import flow_store, hosted_flow
from imm_flows.projects.absorb import Absorption
from imm_flows.projects.config import read_project
from imm_flows.projects.decision import commit
from imm_flows.projects.inbox import Batch, batches_in
from imm_flows.projects.ledger import TURNED_DOWN, OvertakenError
from imm_flows.projects.observation import Observation
from imm_flows.projects.ownership import claim_inbox
from imm_flows.projects.registry import Registry, open_project
from imm_flows.projects.status import PASSED_OVER, PENDING, Standing, project_lock_name, standing_of
from imm_flows.servers.links import link_to_view
from imm_flows.steps.data import forget_data

FAILURES = (*TURNED_DOWN, "unreadable")
_WHAT_TO_DO = {
    "rejected": "Mend the batch, or if it is right as it is, run `imm update` with `--accept {name}`.",
    "held": "If the class is the known one, add `rename: {{ITS_NAME: KNOWN_NAME}}` to the project file. "
    "If it is new, run `imm update` with `--accept {name}`.",
}


@dataclass(frozen=True)
class Outcome:
    standing: Standing
    checks: list[Check] = field(default_factory=list)
    observation: Observation = field(default_factory=Observation)


class TurnedDownError(ImmError):
    """Some batches were bad, held or rejected. All the others were absorbed."""

    def __init__(self, message: str, outcomes: list[Outcome] | None = None) -> None:
        super().__init__(message)
        self.outcomes = outcomes or []


@hosted_flow("imm-update")
def update_project(
    project: str, retry: list[str] | None = None, accept: list[str] | None = None, inbox_moved: bool = False
) -> list[Outcome]:
    """Absorb each new batch in order. Fails, after the last, if any was bad, or was held or rejected by the gate.

    `retry` names batches to try again although they were turned down or rolled back, and `accept` names held or
    rejected ones to absorb whatever the gate says. `inbox_moved` records that the project has a new inbox.
    """
    settings, retry, accept = read_project(project), retry or [], accept or []
    outcomes = []
    with flow_store() as store, store.workspace.lock(project_lock_name(settings)):
        batches = batches_in(settings.inbox)
        registry = open_project(store, settings)
        registry.check_champion_is_ours()
        claim_inbox(registry, moved=inbox_moved)
        if unknown := {*retry, *accept} - {batch.name for batch in batches}:
            raise ImmError(f"There is no batch '{min(unknown)}' in {settings.inbox}.")
        for batch in batches:
            if batch.name in accept:
                _check_was_judged(registry, batch)
        run = Dispatcher(store, settings.device)
        for batch in batches:
            try:
                if outcome := _take(run, registry, batch, retry=batch.name in retry, accept=batch.name in accept):
                    outcomes.append(outcome)
            finally:
                forget_data()
        registry.reconcile()
        outcomes = [replace(one, standing=_by_now(one.standing, registry)) for one in outcomes]
        if registry.ledger.run:
            link_to_view(registry.ledger.run.info.experiment_id)
    if rows := [
        {"batch": one.standing.name, "state": one.standing.state, "note": one.standing.note} for one in outcomes
    ]:
        create_table_artifact(rows, description="What became of each new batch")
    if failed := [one for one in outcomes if one.standing.state in FAILURES]:
        raise TurnedDownError("\n".join(map(_explain, failed)), outcomes)
    return outcomes


def _check_was_judged(registry: Registry, batch: Batch) -> None:
    """A user accepts objections that they have seen, so a batch whose files have changed is judged first."""
    judged = (entry for entry in registry.ledger.entries if entry.verdict in ("held", "rejected"))
    if not any(entry.digest == batch.digest for entry in judged):
        state = standing_of(batch, registry).state
        raise ImmError(f"Only a batch that was held or rejected can be accepted, and {batch.name} is {state}.")


def _take(run: Dispatcher, registry: Registry, batch: Batch, *, retry: bool, accept: bool) -> Outcome | None:
    while True:
        standing = standing_of(batch, registry)
        is_out = standing.is_partly_out or standing.state in (*TURNED_DOWN, "rolled back", "left out")
        if standing.state != PENDING and not (is_out and (retry or accept)):
            return Outcome(standing) if standing.state in ("settling", "unreadable", PASSED_OVER) else None
        decision = Absorption(run, registry.project, registry.ledger, batch, accept=accept)()
        if batch.has_changed():
            return Outcome(Standing(batch.name, "settling", "its files changed while it was read"))
        try:
            commit(run, registry, batch, decision)
        except OvertakenError:
            # Whoever came first may have been another project file of the same name.
            claim_inbox(registry)
            continue
        return Outcome(standing_of(batch, registry), list(decision.checks), decision.observation)


def _by_now(standing: Standing, registry: Registry) -> Standing:
    """While later batches were learnt, someone may have moved the alias or added a file to this one."""
    if not (standing.safe_to_delete and standing.batch):
        return standing
    if standing.batch.has_changed():
        return replace(standing, keep="its files have changed since they were read")
    return standing_of(standing.batch, registry)


def _explain(outcome: Outcome) -> str:
    one = outcome.standing
    cause = f"Batch {one.name} is {one.state}: {one.note.rstrip('.')}."
    # Training that diverged left no candidate to accept.
    return f"{cause} {_WHAT_TO_DO[one.state].format(name=shlex.quote(one.name))}" if outcome.checks else cause
