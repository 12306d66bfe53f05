"""The two steps that run any method's recipes."""

from collections.abc import Mapping
from importlib import import_module
from typing import Annotated, Any

from pydantic import SerializationInfo, SerializerFunctionWrapHandler, WrapSerializer

from imm.methods.runner import TaskExamples, derived, measured
from imm.posterior import Posterior
from imm.training.settings import Training
from imm_flows.steps.data import Split
from imm_flows.steps.merge import Derived
from imm_flows.steps.network import Network
from imm_flows.steps.recipes import Described, classes_in, is_users, rebuild, without_places
from imm_flows.steps.step import Step, Values
from imm_flows.steps.tensors import open_posterior
from imm_flows.steps.work import Work
from imm_flows.store.records import Refs
from imm_flows.store.store import Store


def _in_key(recipe: Described, default: SerializerFunctionWrapHandler, info: SerializationInfo) -> Any:
    return without_places(recipe) if info.context == "key" else recipe


StoredRecipe = Annotated[Described, WrapSerializer(_in_key)]


class RecipeStep(Step):
    name: str
    """The recipe's kind."""
    inputs: tuple[Refs, ...]

    @property
    def kind(self) -> str:  # type: ignore[override]
        return self.name

    def shown(self, recipe: Described) -> Mapping[str, object]:
        hidden = ("name", "measurement.", "derivation.")
        own = {name: value for name, value in super().params().items() if not name.startswith(hidden)}
        options = {f"recipe.{name}": value for name, value in recipe["fields"].items() if value not in (None, [])}
        return {**own, "recipe": recipe["class"], **options}


class Measure(RecipeStep):
    measurement: StoredRecipe
    network: Network
    train: tuple[Split, ...]
    validation: tuple[Split, ...]
    training: Training
    own_softmax: bool
    seed: int

    def code(self) -> tuple[str, ...]:
        return (__name__, Network.__module__, *classes_in(self.measurement))

    def params(self) -> Mapping[str, object]:
        return self.shown(self.measurement)

    def compute(self, work: Work) -> Values:
        def progress(step: int, steps: int, loss: float) -> None:
            work.bar(step, steps)
            work.run.metric("loss", loss, step)

        inputs = [work.load(source) for source in self.inputs]
        pairs = zip(self.train, self.validation, strict=True)
        tasks = [TaskExamples(train.classes, train.examples(), validation.examples()) for train, validation in pairs]
        model = work.model(self.network, inputs[0])
        # A process's first step reads the data and builds the model, and its first optimiser imports much of torch.
        # None of that is the cost of the method that happens to come first.
        if self.name == "train":
            import_module("torch._dynamo")
        work.run.restart_clock()
        notes: Values = {}
        result = measured(
            rebuild(self.measurement),
            inputs,
            model,
            tasks,
            self.training,
            self.seed,
            self.own_softmax,
            device=work.device,
            progress=progress,
            bar=work.bar,
            checkpoints=work.run.checkpoints(),
            notes=notes,
        )
        return _recorded(work, result, notes)


class Derive(RecipeStep, Derived):
    derivation: StoredRecipe

    def code(self) -> tuple[str, ...]:
        return (__name__, *classes_in(self.derivation))

    def params(self) -> Mapping[str, object]:
        return self.shown(self.derivation)

    @property
    def is_users_code(self) -> bool:
        return any(map(is_users, classes_in(self.derivation)))

    @property
    def exact(self) -> bool:
        return bool(rebuild(self.derivation).exact)

    @property
    def tolerance(self) -> float:
        return float(rebuild(self.derivation).tolerance)

    def derive(self, store: Store) -> Posterior:
        return derived(rebuild(self.derivation), [open_posterior(store, source) for source in self.inputs])

    def compute(self, work: Work) -> Values:
        return _recorded(work, self.derive(work.store), {})


def _recorded(work: Work, result: Posterior, notes: Values) -> Values:
    """Save the tensors. The details go into the record too, and their numbers become metrics."""
    work.save(result)
    values = {"examples": result.count} if result.count else {}
    values |= {name: value for name, value in {**notes, **result.details}.items() if name != "preprocessing"}
    for name, value in values.items():
        if isinstance(value, int | float):
            work.run.metric(name, value)
    return values
