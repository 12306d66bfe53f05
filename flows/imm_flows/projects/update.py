"""The record of an update."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from imm.errors import ImmError
from imm.evaluation.checks import ClassRecord
from imm_flows.display import console
from imm_flows.execution.dispatcher import Dispatcher
from imm_flows.projects.config import Project
from imm_flows.projects.ledger import TURNED_DOWN, Entry, Ledger, Verdict, experiment_of, storable
from imm_flows.projects.observation import Observation
from imm_flows.projects.ownership import other_inbox
from imm_flows.projects.registry import open_project
from imm_flows.steps.history import StoredContribution
from imm_flows.steps.migration import migrated_state
from imm_flows.steps.network import Network
from imm_flows.steps.step import Pointer, Values
from imm_flows.steps.task_runner import StoredState
from imm_flows.steps.work import Work
from imm_flows.store.records import STEPS_EXPERIMENT, Ref, Refs
from imm_flows.store.store import Store

_NOT_SHOWN: dict[str, object] = {"network": None, "observation": None, "state": None, "records": {}, "fingerprints": {}}
_NOT_SHOWN["history"] = ()


class Update(Pointer):
    """What became of one batch. It counts once the project's ledger names it."""

    kind: ClassVar[str] = "update"

    project: str
    number: int
    batch: str
    batch_digest: str
    verdict: Verdict | Literal["merged"]
    reason: str = ""
    accepted: bool = False
    observation: Observation | None = None
    parent: str = ""
    """The run id of the update that made the champion."""
    network: Network | None = None
    weights: Refs = ()
    """The candidate, as far as answering needs it."""
    state: StoredState | None = None
    """All that the next update builds on."""
    history: tuple[StoredContribution, ...] = ()
    """What a re-merge is made of, for the next one to start from."""
    records: dict[str, ClassRecord] = {}
    fingerprints: dict[str, Ref] = {}
    """Those of each batch in the model, by its entry's `examples`."""
    gate: Ref | None = None
    model: Ref | None = None

    def network_in(self, project: Project) -> Network:
        """The architecture. Code is taken from where the project file says, never from the store."""
        stored = self.network
        assert stored
        if project.model is None and stored.is_users_code:
            raise ImmError(f"{project.name} was trained with the model {stored.name}. Name it under `model`.")
        return Network.describe(project.model, stored.input_shape, stored.outputs) if project.model else stored

    def experiment(self) -> str:
        # A stored step must be FINISHED, which MLflow shows as a green tick. So a batch that was turned down has
        # its record among the steps, and a failed row in the project's table.
        return STEPS_EXPERIMENT if self.verdict in TURNED_DOWN else experiment_of(self.project)

    def params(self) -> Mapping[str, object]:
        settings = Pointer.params(self.model_copy(update=_NOT_SHOWN))
        seen = self.observation.params() if self.observation else {}
        return {**settings, **{name: storable(text) for name, text in seen.items()}}

    def compute(self, work: Work) -> Values:
        work.link([*self.weights, *filter(None, [self.gate, self.model])])
        checks = work.store.resolve(self.gate).data.metrics if self.gate else {}
        for name, value in (checks | (self.observation.metrics() if self.observation else {})).items():
            work.run.metric(name, value)
        return {"verdict": self.verdict}


def state_of(run: Dispatcher, ledger: Ledger, entry: Entry) -> StoredState:
    """All that the next update builds on, for an entry in the champion's ancestry."""
    update = Update.model_validate(run.store.record(entry.run_id).step)
    tasks = sum(one.number <= entry.number for one in ledger.ancestry)
    return update.state or migrated_state(run, update.weights, tasks)


def champion_update(store: Store, project: Project) -> Update:
    """The update whose model the alias points to, with the network as the project file describes it."""
    registry = open_project(store, project)
    registry.check_champion_is_ours()
    if (champion := registry.ledger.champion) is None:
        raise ImmError(f"{project.name} has no champion yet. `imm update` makes one from the inbox.")
    # A machine that only predicts has no inbox at all.
    if project.inbox.exists() and (other := other_inbox(registry)):
        console.print(f"The project {project.name} is fed from {other}, not from {project.inbox}.", soft_wrap=True)
    update = Update.model_validate(store.record(champion.run_id).step)
    return update.model_copy(update={"network": update.network_in(project)})
