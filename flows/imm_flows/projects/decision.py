"""Recording what became of a batch: the update's run, then the ledger's entry and the registered version."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from imm.evaluation.checks import Check, ClassRecord
from imm_flows.execution.dispatcher import Dispatcher
from imm_flows.projects.inbox import Batch
from imm_flows.projects.ledger import Entry, Verdict, storable
from imm_flows.projects.observation import Observation
from imm_flows.projects.ownership import inbox_of
from imm_flows.projects.registry import Registry
from imm_flows.projects.update import Update
from imm_flows.steps.network import Network
from imm_flows.steps.task_runner import StoredState
from imm_flows.steps.tensors import drop_tensors
from imm_flows.store.records import Ref
from imm_flows.store.store import Store

LONGEST_REASON = 1000


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    reason: str = ""
    """For an absorbed batch, the objections that a user overruled."""
    examples: str = ""
    """A digest of the batch as it was read."""
    observation: Observation = field(default_factory=Observation)
    checks: Sequence[Check] = ()
    network: Network | None = None
    state: StoredState | None = None
    records: Mapping[str, ClassRecord] = field(default_factory=dict)
    fingerprints: Mapping[str, Ref] = field(default_factory=dict)
    gate: Ref | None = None
    model: Ref | None = None
    repeats_from: int | None = None


def verdict_of(checks: Sequence[Check], *, accept: bool) -> tuple[Verdict, str]:
    """The gate's verdict and its reason. With `accept`, the objections stay on the record but do not count."""
    failed = [check for check in checks if not check.passed]
    # A known class under a new name also fails other checks, which then only hide the cause.
    held = [check for check in failed if check.held]
    if accept or not failed:
        return "absorbed", "; ".join(map(str, failed))
    return "held" if held else "rejected", "; ".join(map(str, held or failed))


def commit(run: Dispatcher, registry: Registry, batch: Batch, decision: Decision) -> Entry:
    """Raises `OvertakenError` if the project has changed since the registry was last reconciled."""
    ledger, project = registry.ledger, registry.project
    number, parent, reason = ledger.next_number, ledger.champion, storable(decision.reason)[:LONGEST_REASON]
    accepted = decision.verdict == "absorbed" and bool(reason)
    update = Update(
        label=f"{number}: {batch.name} {decision.verdict}",
        project=project.name,
        number=number,
        batch=batch.name,
        batch_digest=batch.digest,
        verdict=decision.verdict,
        reason=reason,
        accepted=accepted,
        parent=parent.run_id if parent else "",
        observation=decision.observation,
        network=decision.network,
        weights=decision.state.model if decision.state else (),
        state=decision.state,
        records=dict(decision.records),
        fingerprints=dict(decision.fingerprints),
        gate=decision.gate,
        model=decision.model,
    )
    entry = Entry(
        number=number,
        verdict=decision.verdict,
        parent=parent.number if parent else None,
        run_id=run(update).ref.run_id,
        batch=batch.name,
        digest=batch.digest,
        examples=decision.examples,
        judging=project.judging,
        reason=reason,
        unread=len(decision.observation.unread),
        repeats_from=decision.repeats_from,
        accepted=accepted,
    )
    committed = registry.commit(entry.model_copy(update=inbox_of(registry)))
    champion = Update.model_validate(run.store.record(parent.run_id).step).state if parent else None
    kept, superseded = (decision.state, champion) if decision.verdict == "absorbed" else (champion, decision.state)
    if kept and superseded:
        drop_running_sums(run.store, superseded, kept)
    return committed


def drop_running_sums(store: Store, superseded: StoredState, kept: StoredState) -> None:
    """They follow from each batch's own tensors, so only the champion's need to take space."""
    needed = {ref.run_id for ref in (*kept.weights, *kept.statistics["moments"])}
    for ref in (*superseded.weights, *superseded.statistics["moments"]):
        if ref.kind in ("sum", "merge") and ref.run_id not in needed:
            drop_tensors(store, ref)
