"""The step in which the gate judges a candidate."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import ClassVar

from imm.evaluation.bounds import Gate
from imm.evaluation.checks import ClassRecord
from imm.methods.auto.judging import judge
from imm.methods.runner import TaskExamples
from imm_flows.steps.data import Split
from imm_flows.steps.method import StoredRecipe
from imm_flows.steps.network import Network
from imm_flows.steps.recipes import rebuild
from imm_flows.steps.step import Step, Values
from imm_flows.steps.task_runner import StoredState
from imm_flows.steps.work import Work


class Judge(Step):
    kind: ClassVar[str] = "gate"

    network: Network
    head: StoredRecipe
    candidate: StoredState
    champion: StoredState
    records: dict[str, ClassRecord]
    train: Split
    validation: Split
    holdout: Split | None
    bounds: Gate

    def code(self) -> tuple[str, ...]:
        return (__name__, Network.__module__)

    def params(self) -> Mapping[str, object]:
        return {f"gate.{name}": bound for name, bound in asdict(self.bounds).items()}

    def compute(self, work: Work) -> Values:
        candidate, champion = (state.open(work.store) for state in (self.candidate, self.champion))
        judgement = judge(
            self.bounds,
            rebuild(self.head),
            work.model(self.network, candidate.weights),
            candidate,
            champion,
            self.records,
            TaskExamples(self.train.classes, self.train.examples(), self.validation.examples()),
            (self.holdout.classes, self.holdout.examples()) if self.holdout else None,
        )
        # A check that holds a batch has class names in its own, and MLflow refuses many characters there.
        for check in (one for one in judgement.checks if not one.held):
            work.run.metric("".join(letter for letter in check.name if letter not in "()',"), check.value)
        return asdict(judgement)
