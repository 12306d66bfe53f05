"""`auto`, the default method, and its two controls."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from imm.errors import ImmError
from imm.merging.cov import Cov
from imm.merging.mean import Mean
from imm.methods.auto.calibration import Calibrate
from imm.methods.auto.head import SetHead
from imm.methods.auto.layout import ChooseFeatures
from imm.methods.auto.merging import ChooseAlpha, MergeWeights
from imm.methods.auto.moments import FitDrift, MeasureMoments, SumMoments
from imm.methods.auto.probe import Probe
from imm.methods.auto.training import Train
from imm.methods.method import Derivation, Method, Runner, State, TaskOutline
from imm.posterior import Posterior

LEAST_COVERAGE = 0.5
FIRST_ALPHA = 0.5
"""Halfway from pretrained weights, features gain on the first classes and still suit others (Wortsman et al. 2022)."""
FEWEST_MISTAKES = 20
"""If pretrained features make fewer on the first task, training has too little to learn from."""
LEAST_SERVED = 3
"""The `least_examples` of a served model. The mean of one or two examples would give them away."""


@dataclass(frozen=True)
class Auto(Method):
    """Keep exact moments of wide features, and answer by linear discriminant analysis of them.

    When a task brings back at least half of the known classes, train on it from the last task's weights, merge those
    into the served weights by IMM, and carry the moments along.
    """

    own_merge = True
    decay: float = 1.0
    """The share of its weight that earlier evidence keeps at each new task. Below 1 for drifting data."""
    plain_head: bool = False
    """Read only the last layer, so that the network's own state dict is the whole model. It is less accurate."""
    priors: Literal["seen", "equal"] = "seen"
    """Take classes to be as frequent as they have been so far, or all equally frequent."""
    alpha: float | None = None
    """Each task's weight in the merge. By default it is chosen from the data; 1 serves the last task's weights."""
    pretrained: bool = False
    """Whether the network is trained before the first task."""
    least_examples: int = 1
    """A class with fewer examples so far is remembered, but not served."""

    def __post_init__(self) -> None:
        if not 0 < self.decay <= 1:
            raise ImmError(f"decay must be above 0 and at most 1, not {self.decay}.")
        if self.priors not in ("seen", "equal"):
            raise ImmError(f"priors must be seen or equal, not {self.priors}.")
        if self.alpha is not None and not 0 < self.alpha <= 1:
            raise ImmError(f"alpha must be above 0 and at most 1, not {self.alpha}.")

    def learn(self, state: State, task: TaskOutline, run: Runner) -> State:
        return self._advance(state, task, run, self.trains(state, task))

    def adopt(self, state: State, task: TaskOutline, run: Runner) -> State:
        return self._advance(state, task, run, trains=False)

    def trains(self, state: State, task: TaskOutline) -> bool:
        """Training helps only the classes that it sees, and the moments of the others are harder to carry."""
        if not state.tasks:
            return True
        known = evidence_in(state)
        return len(task.classes) > 1 and sum(name in known for name in task.classes) >= LEAST_COVERAGE * len(known)

    def gains_by_training(self, state: State, layout: Posterior, run: Runner) -> bool:
        if state.tasks or not self.pretrained:
            return True
        return bool(run(Probe(), state.weights, layout).details["mistakes"] >= FEWEST_MISTAKES)

    def _advance(self, state: State, task: TaskOutline, run: Runner, trains: bool) -> State:
        kept, own, weights = dict(state.statistics), {}, state.weights
        if not state.tasks:
            kept["features"] = run(self.features(), weights)
        self.check_suits(kept["features"])
        layout, carries = kept["features"], bool(state.tasks and kept["features"].details["readings"])
        if trains and self.gains_by_training(state, layout, run):
            kept["trained"] = own["trained"] = self.train(state, task, layout, run)
            merge = self.merge(state, task, own["trained"], run)
            weights = run(merge, weights, own["trained"]) if merge.alpha else weights
        moved = weights is not state.weights
        if moved and carries:
            own["drift"] = run(FitDrift(), state.weights, weights, layout)
        classes = task.classes if state.tasks else tuple(dict.fromkeys([*weights.classes, *task.classes]))
        own["moments"] = run(MeasureMoments(classes), weights, layout)
        added = [own[name] for name in ("drift", "moments") if name in own]
        kept["moments"] = run(SumMoments(self.decay), kept["moments"], *added) if state.tasks else own["moments"]
        earlier = [kept["calibration"]] if state.tasks else []
        kept["calibration"] = run(Calibrate(moved, self.least_examples), weights, layout, kept["moments"], *earlier)
        return State(weights, self.head(weights, kept, run), kept, own, state.tasks + 1)

    def features(self) -> ChooseFeatures:
        return ChooseFeatures(self.plain_head, self.pretrained)

    def check_suits(self, layout: Posterior) -> None:
        if self.features().plain and (layout.readout or len(layout.details["readings"]) > 1):
            raise ImmError(
                "This model's head reads wide features, which its first batch fixed. "
                "`plain_head` and the methods mean, mode and cov need a model that was begun with them."
            )

    def train(self, state: State, task: TaskOutline, layout: Posterior, run: Runner) -> Posterior:
        earlier = [state.weights, state.statistics["moments"]] if state.tasks else []
        start = state.statistics.get("trained", state.weights)
        return run(Train(self.pretrained, self.decay, self.least_examples), start, layout, *earlier)

    def merge(self, state: State, task: TaskOutline, trained: Posterior, run: Runner) -> MergeWeights:
        """A task weighs twice its share of the evidence, since its weights have also learnt from the tasks before."""
        if trained.details["trains"] == "nothing":
            return MergeWeights(0.0)
        if not state.tasks:
            keeps_start = self.pretrained and trained.details["trains"] == "features"
            return MergeWeights((self.alpha or FIRST_ALPHA) if keeps_start else 1.0)
        share = task.examples / (self.decay * sum(evidence_in(state).values()) + task.examples)
        rule = Cov() if trained.covariances and state.weights.covariances else Mean()
        alpha = self.alpha
        if alpha is None:
            # A trained head can follow drift by leaning on the task. Features that training made worse can stay.
            others = (0.6, 0.9) if trained.details["trains"] == "head" else (0.0,)
            merges = tuple(MergeWeights(one, share, rule) for one in (2 * share / (1 + share), *others))
            statistics = (state.statistics[name] for name in ("features", "moments", "calibration"))
            alpha = run(ChooseAlpha(merges, decay=self.decay), state.weights, trained, *statistics).details["alpha"]
        return MergeWeights(alpha, share, rule)

    def set_head(self) -> SetHead:
        return SetHead(self.priors == "equal", self.least_examples, self.plain_head)

    def head(self, weights: Posterior, kept: dict[str, Posterior], run: Runner) -> Posterior:
        head = run(self.set_head(), weights, kept["moments"], kept["calibration"])
        return head if self.plain_head else kept["features"] | head


@dataclass(frozen=True)
class Frozen(Auto):
    """The same features and head, on a network that stays as it was pretrained or as the first task left it."""

    def trains(self, state: State, task: TaskOutline) -> bool:
        return not (state.tasks or self.pretrained)


@dataclass(frozen=True)
class Untrained(Auto):
    """The same features and head, on a random network."""

    random_start = True

    def trains(self, state: State, task: TaskOutline) -> bool:
        return False


@dataclass(frozen=True)
class Prepare(Derivation):
    """Holds the preprocessing, which grows when a table brings new columns or categories."""

    kind = "prepare"
    exact = True
    preprocessing: Mapping[str, Any]

    def derive(self, *inputs: Posterior) -> Posterior:
        return Posterior({}, details={"preprocessing": self.preprocessing})


def with_preprocessing(state: State, preprocessing: Mapping[str, Any], run: Runner) -> State:
    """The state to learn a batch from, whose examples have this preprocessing."""
    if json.dumps(state.weights.details.get("preprocessing"), sort_keys=True) == json.dumps(
        preprocessing, sort_keys=True
    ):
        return state
    grown = run(Prepare(preprocessing))
    trained = {"trained": state.statistics["trained"] | grown} if "trained" in state.statistics else {}
    return replace(state, weights=state.weights | grown, statistics={**state.statistics, **trained})


def sizes_in(state: State) -> dict[str, int]:
    """How many examples each class's mean is worth."""
    moments = state.statistics["moments"]
    return dict(zip(moments.classes, moments.moments["sizes"].round().long().tolist(), strict=True))


def evidence_in(state: State) -> dict[str, float]:
    """The count of each class that has had examples."""
    moments = state.statistics["moments"]
    counts = zip(moments.classes, moments.moments["counts"].tolist(), strict=True)
    return {name: count for name, count in counts if count}
