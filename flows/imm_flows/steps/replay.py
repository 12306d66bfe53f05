"""A request to merge a history again, and the runner for its steps."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import Field

from imm.data.examples import Examples
from imm.data.names import class_name
from imm.data.preprocessing import preprocessing_from_json
from imm.data.unlabelled import read_inputs
from imm.errors import ImmError
from imm.merging.alpha import Alpha
from imm.methods.auto.replay import Changes, parse_renames
from imm.methods.method import Derivation, Recipe
from imm.methods.runner import TaskExamples, measured
from imm.posterior import Posterior
from imm.training.settings import Training
from imm_flows.execution.dispatcher import Dispatcher
from imm_flows.steps.method import RecipeStep, StoredRecipe
from imm_flows.steps.network import Network
from imm_flows.steps.recipes import classes_in, describe, rebuild
from imm_flows.steps.step import Step, Values
from imm_flows.steps.task_runner import DerivationRunner
from imm_flows.steps.tensors import refs_of
from imm_flows.steps.work import Work

LEAST_INPUTS = 100


@dataclass(frozen=True)
class Request:
    """What a user asks of a re-merge, in the words of the command."""

    without: Sequence[str] = ()
    rename: Sequence[str] = ()
    """Each is OLD=NEW."""
    drop: Sequence[str] = ()
    decay: float | None = None
    method: str | None = None
    alpha: Alpha = None
    inputs: str | None = None

    def described(self) -> list[str]:
        parts = [f"{name} {one}" for name in ("without", "rename", "drop") for one in getattr(self, name)]
        values = {"decay": self.decay, "method": self.method, "alpha": self.alpha}
        parts += [f"{name} {value}" for name, value in values.items() if value is not None]
        return [*parts, "with inputs"] if self.inputs else parts

    def changes(self, without: Iterable[int], known: Collection[str]) -> Changes:
        renames, drops = parse_renames(self.rename, known), tuple(dict.fromkeys(map(class_name, self.drop)))
        return Changes(tuple(sorted(set(without))), renames, drops, self.decay, self.method, self.alpha)

    def runner(self, run: Dispatcher, label: str, network: Network, weights: Posterior) -> DerivationRunner:
        if self.inputs is None:
            return DerivationRunner(run, label)
        path = Path(self.inputs).expanduser()
        _, examples = read_inputs(path, preprocessing_from_json(weights.details["preprocessing"]))
        if len(examples) < LEAST_INPUTS:
            raise ImmError(f"--inputs needs at least {LEAST_INPUTS} examples, and {path} has {len(examples)}.")
        return InputsRunner(run, label, network, examples)


class MeasureInputs(RecipeStep):
    """A measurement that needs no labels. Only a digest of the examples is recorded."""

    measurement: StoredRecipe
    network: Network
    content: str
    examples: Any = Field(exclude=True)

    def code(self) -> tuple[str, ...]:
        return (__name__, Network.__module__, *classes_in(self.measurement))

    def params(self) -> dict[str, object]:
        return dict(self.shown(self.measurement))

    def compute(self, work: Work) -> Values:
        inputs = [work.load(source) for source in self.inputs]
        task = TaskExamples(inputs[0].classes[:1], self.examples, self.examples.select(torch.arange(0)))
        model = work.model(self.network, inputs[0])
        result = measured(rebuild(self.measurement), inputs, model, [task], Training(), 0, False, device=work.device)
        work.save(result)
        return dict(result.details)


@dataclass(frozen=True)
class InputsRunner(DerivationRunner):
    """Runs derivations, and measurements on unlabelled examples."""

    network: Network
    examples: Examples

    def step(self, recipe: Recipe, *inputs: Posterior) -> Step:
        if isinstance(recipe, Derivation):
            return super().step(recipe, *inputs)
        return MeasureInputs(
            label=f"{recipe.kind} {self.label}",
            name=recipe.kind,
            inputs=tuple(map(refs_of, inputs)),
            measurement=describe(recipe),
            network=self.network,
            content=self.examples.digest,
            examples=self.examples,
        )
