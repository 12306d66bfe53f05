"""The study file."""

import difflib
from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, ValidationInfo, model_validator

from imm.merging.alpha import mixing_weights
from imm.merging.rule import MergeRule
from imm.merging.rules import MERGES, rule_class
from imm.methods.learners import LEARNERS, method_class
from imm.methods.method import Method
from imm.training.settings import Training
from imm_flows.config.auto import AutoOptions
from imm_flows.config.model import Model
from imm_flows.config.section import Section, resolve_reference
from imm_flows.config.tasks import Tasks
from imm_flows.store.records import STEPS_EXPERIMENT
from imm_flows.studies.options import check_known, configured

UNMERGED = ("none", "auto")
"""The entries of `merges` that stand for what the learner itself holds."""


def short_name(name: str) -> str:
    """A learner or merge as tables show it: the user's own without its file."""
    return name.rpartition(":")[2]


def _as_list(value: Any) -> Any:
    """Take one value, or values between commas, for a list."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return value if isinstance(value, list | tuple) else [value]


def _distinct(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(values))


def _one_of(kind: str, known: Collection[str]) -> AfterValidator:
    def check(name: str, info: ValidationInfo) -> str:
        if ":" in name or name.endswith(".py"):
            if short_name(name) in known:
                raise ValueError(f"{short_name(name)} is the name of a built-in {kind}: give yours another")
            return resolve_reference(name, info)
        if name.lower() in known:
            return name.lower()
        near = difflib.get_close_matches(name.lower(), known, 1)
        hint = f"Did you mean '{near[0]}'?" if near else f"Choose from {', '.join(known)}, or file.py:name"
        raise ValueError(f"unknown {kind} '{name}'. {hint}")

    return AfterValidator(check)


def _in_lower_case(options: dict[str, Any]) -> dict[str, Any]:
    return {name.lower(): value for name, value in options.items()}


def _parse_alpha(alpha: Any) -> Any:
    if alpha is None or alpha == "equal":
        return None
    if alpha == "tuned":
        raise ValueError("to tune α on validation data, write `tune: [alpha]`")
    try:
        weights = tuple(map(float, _as_list(alpha)))
    except TypeError, ValueError, OverflowError:
        raise ValueError("expected equal, the last task's weight, or a weight for each task") from None
    return weights if isinstance(alpha, list | tuple) or len(weights) > 1 else weights[0]


Listed = BeforeValidator(_as_list)
Distinct = AfterValidator(_distinct)
Name = Annotated[str, BeforeValidator(lambda name: str(name)), Field(min_length=1, max_length=200)]


class Statistics(Section):
    """What is measured on each task's training data while that task is current."""

    estimator: Literal["auto", "exact", "sampled", "empirical"] = "auto"
    """The Fisher's: exact, sampled, empirical, or auto for exact up to 20 classes and sampled beyond."""
    examples: Annotated[int, Field(ge=1)] | None = 2000
    """Measure on a seeded subset of this many examples, or on all with null."""


class Study(Section):
    name: Name
    """Names the MLflow experiment. By default the file's name."""
    tasks: Tasks
    """The data, and how it is cut into tasks."""
    model: Model = Model()
    """The network, and the weights that it starts from."""
    training: Training = Training()
    """How each task is trained."""
    learners: Annotated[tuple[Annotated[str, _one_of("learner", LEARNERS)], ...], Listed, Distinct] = ("auto",)
    """The learners to compare: built-in ones, or your own as file.py:name."""
    transfer: Annotated[dict[str, JsonValue], AfterValidator(_in_lower_case)] = {}
    """The options of learners and merges. Each reads only its own."""
    independent: bool = False
    """Train every task from the starting weights, not from the task before."""
    merges: Annotated[tuple[Annotated[str, _one_of("merge", [*UNMERGED, *MERGES])], ...], Listed, Distinct] = (
        "none",
        "mode",
    )
    """The merges of each learner's tasks. none is the last task's own weights. auto brings its own."""
    auto: AutoOptions = AutoOptions()
    """What `auto`, `frozen` and `untrained` cannot know from the data."""
    statistics: Statistics = Statistics()
    """What is measured on each task's training data while that task is current."""
    alpha: Annotated[float | tuple[float, ...] | None, BeforeValidator(_parse_alpha)] = None
    """The mixing weights: equal, one number for the last task's weight, or a weight for each task."""
    scale: Annotated[float, Field(gt=0)] | None = None
    """What task-arithmetic, ties and magmax multiply their vector by. By default 0.4, 1 and 0.5."""
    tune: Annotated[tuple[Literal["alpha", "strength"], ...], Listed] = ()
    """Add rows with alpha, or each learner's strength λ, chosen on all tasks' validation data."""
    alpha_sweep: Annotated[tuple[Annotated[float, Field(ge=0, le=1)], ...], Listed, Field(max_length=1000)] = ()
    """The last task's weights to draw a curve over, and to tune from. Tuning defaults to 0.05, 0.1, … 0.95."""
    budget: int = Field(5, ge=2, le=15)
    """How many strengths each learner is tuned over: its own, and the powers of ten around it."""
    matrix: bool = True
    """Evaluate after every task, not only the last. Forgetting needs it."""
    seeds: Annotated[tuple[Annotated[int, Field(ge=0, lt=2**32)], ...], Listed, Distinct] = (0,)
    """Each seed repeats the study with other starting weights, shuffling and dropout."""
    device: str = "auto"
    """auto (CUDA, then MPS, then the CPU), cpu, cuda, cuda:N or mps."""

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        for key in ("learners", "merges", "seeds"):
            if not getattr(self, key):
                raise ValueError(f"`{key}` must list at least one")
        if self.name == STEPS_EXPERIMENT:
            raise ValueError(f"the name {STEPS_EXPERIMENT} is taken by the experiment that holds the steps")
        mixing_weights(self.alpha, self.tasks.count + (self.model.start == "earlier-task"))
        if (self.tune or self.alpha_sweep) and not self.tasks.validation:
            raise ValueError("tuning needs validation data, but tasks.validation is 0")
        if self.independent and self.model.start == "first-task":
            raise ValueError("`independent` tasks cannot start from the first task's solution")
        self._check_options()
        asked = {"merges", "alpha", "alpha_sweep", "tune", "transfer"} & self.model_fields_set
        if asked and self.merges != ("auto",) and "learners" not in self.model_fields_set:
            raise ValueError(
                f"the default learner, auto, does not read `{min(asked)}`: add `learners`, such as [weight]"
            )
        if "auto" in self.merges and "auto" not in self.learners:
            raise ValueError("auto is a learner and a merge together: list it under `learners`")
        for names in (self.learners, self.merges):
            if len(set(map(short_name, names))) < len(names):
                raise ValueError("two of your own learners or merges have the same name")
        for learner in self.learners:
            method, name = method_class(learner), short_name(learner)
            if not self.merges_of(learner):
                raise ValueError(f"`merges` has none for {name}, since auto merges only its own tasks")
            if method.own_merge and self.model.start == "earlier-task":
                raise ValueError(f"{name} needs examples of every class, which an earlier-task start lacks")
            if method.random_start and self.model.pretrained and ":" in self.model.name:
                raise ValueError(f"{name} needs random weights, but this factory loads its own")
            if method.own_model:
                self._check_own_model(learner)
            if self.independent and not method.allows_independent:
                raise ValueError(f"{name} builds on earlier tasks, so it cannot be `independent`")
        return self

    def _check_options(self) -> None:
        """Those of a built-in method count even if it is not listed, so that `--set learners=...` works."""
        rules = [rule_class(merge) for merge in self.merges if merge not in UNMERGED]
        built_in = [*(kind for kind in LEARNERS.values() if not kind.own_merge), *MERGES.values()]
        kinds: list[type] = [*map(method_class, self.learners), *rules, *built_in]
        check_known(self.transfer, kinds)
        for kind in kinds:
            configured(kind, self._options(kind))

    def _options(self, kind: type) -> dict[str, Any]:
        pretrained = self.model.has_weights and not getattr(kind, "random_start", False)
        auto = self.auto.model_dump(exclude_unset=True) if getattr(kind, "own_merge", False) else {}
        scale = {"scale": self.scale} if self.scale and issubclass(kind, MergeRule) else {}
        return {"pretrained": pretrained, **auto, **scale, **self.transfer}

    def method(self, learner: str) -> Method:
        kind = method_class(learner)
        return configured(kind, self._options(kind))

    def rule(self, merge: str) -> MergeRule | None:
        if merge in UNMERGED:
            return None
        kind = rule_class(merge)
        return configured(kind, self._options(kind))

    def merges_of(self, learner: str) -> tuple[str, ...]:
        method = method_class(learner)
        if method.sees_all_tasks or method.own_merge:
            return (learner if learner in UNMERGED else "none",)
        return tuple(merge for merge in self.merges if merge != "auto")

    def _check_own_model(self, learner: str) -> None:
        if self.model.head != "per-task":
            raise ValueError(f"{learner} needs each task's identity at test time: set model.head to per-task")
        if self.merges_of(learner) != ("none",):
            raise ValueError(
                f"{learner} gives each task its own weights, so there is nothing to merge: set merges to [none]"
            )
        if self.model.name != "mlp" or self.model.has_weights:
            raise ValueError(f"{learner} brings its own perceptron, so the model must be an untrained mlp")
