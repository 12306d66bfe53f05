"""A method's history as references to steps."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from imm.methods.auto.history import Contribution, Names
from imm.methods.auto.merging import MergeWeights
from imm_flows.steps.recipes import Described, describe, rebuild
from imm_flows.steps.task_runner import StoredState
from imm_flows.steps.tensors import StoredPosterior, refs_of
from imm_flows.store.records import Refs, refs_in
from imm_flows.store.store import Store


class StoredContribution(BaseModel):
    """A `Contribution`, as the steps that hold its parts."""

    model_config = ConfigDict(frozen=True)

    name: str = ""
    own: dict[str, Refs] = {}
    merge: Described | None = None
    decay: float = 1.0
    names: Names = ()

    @classmethod
    def of(cls, one: Contribution) -> StoredContribution:
        own = {name: refs_of(part) for name, part in one.own.items()}
        return cls(name=one.name, own=own, merge=describe(one.merge), decay=one.decay, names=one.names)

    def open(self, store: Store) -> Contribution:
        own = {name: StoredPosterior(store, refs) for name, refs in self.own.items()}
        return Contribution(self.name, own, rebuild(self.merge), self.decay, self.names)


def base_of(weights: Refs, **statistics: Refs) -> StoredContribution:
    """The first link of a history. With statistics, it stands for tasks that cannot be told apart."""
    return StoredContribution(own={"trained": weights, **statistics}, merge=describe(MergeWeights()))


def start_of(store: Store, first: StoredState) -> StoredContribution:
    """What the first task was learnt from."""
    merged, summed = _merge_into(store, first), _sum_into(store, first)
    weights = tuple(refs_in(merged["inputs"][0])) if merged else first.weights
    return base_of(weights, **({"moments": tuple(refs_in(summed["inputs"][0]))} if summed else {}))


def contribution_of(store: Store, name: str, state: StoredState) -> StoredContribution:
    """What the last task of this state contributed, with the α and the decay that its steps recorded."""
    own = state.own | {"calibration": state.statistics["calibration"]}
    if "trained" in own and StoredPosterior(store, own["trained"]).details.get("trains") == "nothing":
        del own["trained"]
    merged, summed = _merge_into(store, state), _sum_into(store, state)
    merge = merged["derivation"] if merged else describe(MergeWeights(0.0))
    decay = summed["derivation"]["fields"]["decay"] if summed else 1.0
    return StoredContribution(name=name, own=own, merge=merge if "trained" in own else None, decay=decay)


def _merge_into(store: Store, state: StoredState) -> Any:
    """The step that merged the state's last task into its weights, if one did."""
    if "trained" not in state.own or state.weights[0].kind != MergeWeights.kind:
        return None
    step = store.follow(state.weights[0]).step
    is_own = [ref.digest for ref in refs_in(step["inputs"][-1])] == [ref.digest for ref in state.own["trained"]]
    return step if is_own else None


def _sum_into(store: Store, state: StoredState) -> Any:
    summed = state.statistics["moments"]
    return None if summed == state.own["moments"] else store.follow(summed[0]).step
