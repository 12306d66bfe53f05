"""The methods that a served model can learn by: `auto`, `frozen`, and the paper's merges by name."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from imm.errors import ImmError
from imm.merging.rule import MergeRule
from imm.merging.rules import merge_rule
from imm.methods.auto.head import SetHead
from imm.methods.auto.layout import ChooseFeatures
from imm.methods.auto.merging import MergeWeights
from imm.methods.auto.method import LEAST_SERVED, Auto, Frozen
from imm.methods.learner import FineTuning, Learner
from imm.methods.method import Runner, State, TaskOutline
from imm.methods.paper import WithDrop, WithL2, WithL2AndDrop
from imm.methods.statistics import Covariances, Fisher
from imm.posterior import Posterior

_TRANSFERS = {"weight": FineTuning, "l2": WithL2, "drop": WithDrop, "l2+drop": WithL2AndDrop}
MERGES = ("mean", "mode", "cov")


@dataclass(frozen=True)
class Paper(Auto):
    """The paper's IMM: train on every task, merge with equal weights, and answer with the merged network itself.

    It keeps the moments of its last layer's input only so that the gate can estimate earlier classes.
    """

    learner: Learner = field(default_factory=FineTuning)
    rule: MergeRule = field(default_factory=lambda: merge_rule("mean"))

    def trains(self, state: State, task: TaskOutline) -> bool:
        return True

    def gains_by_training(self, state: State, layout: Posterior, run: Runner) -> bool:
        return True

    def features(self) -> ChooseFeatures:
        return ChooseFeatures(plain=True)

    def train(self, state: State, task: TaskOutline, layout: Posterior, run: Runner) -> Posterior:
        start = State(state.statistics.get("trained", state.weights), tasks=state.tasks)
        trained = weights = self.learner.learn(start, task, run).weights
        for need in self.rule.needs:
            trained |= run(Fisher() if need == "fisher" else Covariances(), weights)
        return trained

    def merge(self, state: State, task: TaskOutline, trained: Posterior, run: Runner) -> MergeWeights:
        alpha = self.alpha if self.alpha and state.tasks else 1 / (state.tasks + 1)
        return MergeWeights(alpha, alpha, self.rule)

    def set_head(self) -> SetHead:
        return replace(super().set_head(), network_only=True)


def served_method(
    name: str, learner: str = "weight", transfer: Mapping[str, float] | None = None, **options: Any
) -> Auto:
    """`options` are fields of `Auto`. `learner` and its `transfer` options are for the paper's merges."""
    options, transfer = options | {"least_examples": LEAST_SERVED}, transfer or {}
    if name in ("auto", "frozen"):
        if learner != "weight" or transfer:
            raise ImmError(f"{name} brings its own training. A learner goes with {', '.join(MERGES)}.")
        return (Auto if name == "auto" else Frozen)(**options)
    if name not in MERGES or learner not in _TRANSFERS:
        raise ImmError(f"A method is auto, frozen, or one of {', '.join(MERGES)} with {', '.join(_TRANSFERS)}.")
    if unknown := transfer.keys() - {one.name for one in fields(_TRANSFERS[learner])}:
        raise ImmError(f"The learner {learner} has no option '{min(unknown)}'.")
    return Paper(**options, learner=_TRANSFERS[learner](**transfer), rule=merge_rule(name))
