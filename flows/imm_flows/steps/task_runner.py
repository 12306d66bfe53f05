"""Running a method in the pipeline, and keeping its state as references to steps."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from pydantic import BaseModel, ConfigDict

from imm.methods.method import Derivation, Recipe, State, TaskOutline
from imm.posterior import Posterior
from imm.training.settings import Training
from imm_flows.execution.dispatcher import Dispatcher
from imm_flows.steps.data import Split
from imm_flows.steps.method import Derive, Measure
from imm_flows.steps.network import Network
from imm_flows.steps.recipes import describe
from imm_flows.steps.step import Step
from imm_flows.steps.tensors import StoredPosterior, refs_of
from imm_flows.store.records import Refs
from imm_flows.store.store import Store


@dataclass(frozen=True)
class DerivationRunner:
    """Runs steps that need no data, as merging again does."""

    run: Dispatcher
    label: str
    """Follows each step's kind in the name of its run."""

    def __call__(self, recipe: Recipe, *inputs: Posterior) -> Posterior:
        return StoredPosterior(self.run.store, (self.run(self.step(recipe, *inputs)).ref,))

    def step(self, recipe: Recipe, *inputs: Posterior) -> Step:
        assert isinstance(recipe, Derivation), "A measurement needs a task's data."
        sources = tuple(map(refs_of, inputs))
        label = f"{recipe.kind} {self.label}"
        return Derive(label=label, name=recipe.kind, inputs=sources, derivation=describe(recipe))


@dataclass(frozen=True)
class TaskRunner(DerivationRunner):
    """Runs the steps of one task. Several splits are learnt together, as the joint control does."""

    network: Network
    train: tuple[Split, ...]
    validation: tuple[Split, ...]
    training: Training
    seed: int
    own_softmax: bool = False
    """Whether an example competes only among its own task's classes."""

    @property
    def task(self) -> TaskOutline:
        classes = dict.fromkeys(name for split in self.train for name in split.classes)
        examples = (split.data.sequence().tasks[split.index].train for split in self.train)
        return TaskOutline(tuple(classes), sum(map(len, examples)))

    def step(self, recipe: Recipe, *inputs: Posterior) -> Step:
        if isinstance(recipe, Derivation):
            return super().step(recipe, *inputs)
        return Measure(
            label=f"{recipe.kind} {self.label}",
            name=recipe.kind,
            inputs=tuple(map(refs_of, inputs)),
            measurement=describe(recipe),
            network=self.network,
            train=self.train,
            validation=self.validation,
            training=replace(self.training, precision=self.run.precision(self.training.precision)),
            own_softmax=self.own_softmax,
            seed=self.seed,
        )


class StoredState(BaseModel):
    """A method's `State`, as the steps that hold its parts."""

    model_config = ConfigDict(frozen=True)

    weights: Refs
    head: Refs = ()
    statistics: dict[str, Refs] = {}
    own: dict[str, Refs] = {}
    tasks: int = 0

    @classmethod
    def of(cls, state: State) -> StoredState:
        return cls(
            weights=refs_of(state.weights),
            head=() if state.head is None else refs_of(state.head),
            statistics={name: refs_of(part) for name, part in state.statistics.items()},
            own={name: refs_of(part) for name, part in state.own.items()},
            tasks=state.tasks,
        )

    def open(self, store: Store) -> State:
        """Nothing is read until it is used."""

        def opened(parts: Mapping[str, Refs]) -> dict[str, Posterior]:
            return {name: StoredPosterior(store, refs) for name, refs in parts.items()}

        head = StoredPosterior(store, self.head) if self.head else None
        return State(StoredPosterior(store, self.weights), head, opened(self.statistics), opened(self.own), self.tasks)

    @property
    def model(self) -> Refs:
        """What answering needs."""
        return self.weights + self.head
