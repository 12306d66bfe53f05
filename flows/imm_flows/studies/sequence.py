"""One seed's pass through a study's tasks: the steps that each stage is made of."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from imm.hardware import Precision
from imm.merging.alpha import Alpha, mixing_weights
from imm.merging.methods import METHODS
from imm.methods.learners import LEARNERS
from imm.seeds import derive_seed
from imm_flows.execution.runner import Runner
from imm_flows.steps.auto_stage import AutoStage, check_known_classes
from imm_flows.steps.data import Split
from imm_flows.steps.evaluate import Evaluate, SweepAlpha
from imm_flows.steps.merge import Merge
from imm_flows.steps.network import Network
from imm_flows.steps.start import Start
from imm_flows.steps.statistics import Covariances, Fisher, Statistic
from imm_flows.steps.train import Train
from imm_flows.store.records import Record, Refs
from imm_flows.studies.config import Study
from imm_flows.studies.setting import Setting

STATISTICS = ("fisher", "covariances")


class Stages:
    """The steps of one learner and seed. Asking for a step twice runs it once."""

    def __init__(
        self, run: Runner, study: Study, setting: Setting, learner: str, seed: int, *, candidate: bool = False
    ) -> None:
        """A `candidate` of tuning may lose, so nothing is measured for it ahead of need."""
        self._candidate = candidate
        self.run, self.study, self.setting, self.learner, self.seed = run, study, setting, learner, seed
        self.precision: Precision = run.precision(study.training.precision)
        self.own_softmax = setting.task_identity or study.model.softmax == "own"
        self._weights: list[Refs] = []
        self._folds: dict[tuple[str, int], Refs] = {}
        self._posteriors: dict[tuple[str, ...], list[Refs]] = {}
        self.network = setting.network
        if LEARNERS[learner].own_model:
            own = study.model.model_copy(update={"name": learner})
            self.network = Network.describe(own, setting.input_shape, 0)
        elif learner == "untrained":
            random = study.model.model_copy(update={"pretrained": False})
            self.network = Network.describe(random, setting.input_shape, setting.network.outputs)
        self.start = self._start()

    def _start(self) -> Record:
        model, setting, untrained = self.study.model, self.setting, self.learner == "untrained"
        kept: tuple[str, ...] | None = None
        if model.start == "first-task":
            prefix = f"{setting.train[0].name}/" if setting.task_identity else ""
            kept = tuple(prefix + name for name in model.classes) or setting.train[0].classes
        elif model.start == "earlier-task" or model.classes:
            kept = model.classes
        step = Start(
            label=f"start · seed {self.seed}",
            network=self.network,
            checkpoint=None if untrained else setting.checkpoint,
            sample=setting.train[0],
            preprocessing=setting.preprocessing,
            kept=None if untrained else kept,
            classes=setting.first_classes,
            seed=self.seed,
        )
        return self.run(step)

    @property
    def original(self) -> Refs:
        """The starting network, if it counts as a task before the first."""
        return (self.start.ref,) if self.study.model.start == "earlier-task" else ()

    @property
    def weights(self) -> list[Refs]:
        """The learner's own weights after each task."""
        # Not a cached_property: in Python 3.11 its one lock would have seeds wait for each other.
        self._weights = self._weights or self._learn()
        return self._weights

    def _learn(self) -> list[Refs]:
        if LEARNERS[self.learner].moments:
            return list(self._with_moments())
        needs = LEARNERS[self.learner].needs
        trained: list[Refs] = []
        earlier = [self._original_posterior(needs)] if self.original and needs else []
        for task, split in enumerate(self.setting.train):
            previous = trained[-1] if trained and not self.study.independent else (self.start.ref,)
            if task == 0 and self.study.model.start == "first-task":
                trained.append(previous)
            else:
                trained.append(self.train(previous, [task], earlier))
            for statistic in STATISTICS if self.stores_statistics and not self._candidate else ():
                self.run.ahead(self._statistic(statistic, trained[-1], task, self._softmax(task)))
            if needs and split is not self.setting.train[-1]:
                earlier.append(self.posterior(trained[-1], task, needs))
        return trained

    def _with_moments(self) -> Iterator[Refs]:
        study, setting, model = self.study, self.setting, self.study.model
        check_known_classes(() if setting.task_identity else model.classes, setting.train[0])
        training = replace(study.training, precision=self.precision)
        stage = AutoStage(self.run, self.network, training, study.auto, setting.task_identity)
        merged: Refs = ()
        for task, (train, validation) in enumerate(zip(setting.train, setting.validation, strict=True)):
            from_scratch = task == 0 and not model.has_weights
            solved = task == 0 and model.start == "first-task"
            merged = stage(
                (self.start.ref,),
                merged,
                train,
                validation,
                moves={"auto": not solved, "frozen": from_scratch, "untrained": False}[self.learner],
                pretrained=model.has_weights,
                seed=derive_seed(self.seed, task),
                label=f"{self.learner} · {self._names([task])}",
            )
            yield merged

    def train(self, start: Refs, tasks: Sequence[int], earlier: Sequence[Refs] = ()) -> Refs:
        study, setting, learner = self.study, self.setting, self.learner
        first = tasks[0] == 0 and not self.original
        # There is nothing to transfer from yet, so all these learners share their first task.
        if first and learner != "joint" and not LEARNERS[learner].own_model and not study.independent:
            learner = "weight"
        step = Train(
            label=f"train {learner} · {self._names(tasks)}",
            network=self.network,
            start=start,
            train=tuple(setting.train[task] for task in tasks),
            validation=tuple(setting.validation[task] for task in tasks),
            learner=learner,
            options=LEARNERS[learner].options(study.transfer),
            training=replace(study.training, precision=self.precision),
            own_softmax=setting.task_identity if len(tasks) > 1 else self.own_softmax,
            seed=derive_seed(self.seed, tasks[0]),
            earlier_classes=() if study.independent else self._earlier_classes(tasks[0]),
            earlier=tuple(earlier),
        )
        return (self.run(step).ref,)

    def _earlier_classes(self, task: int) -> tuple[tuple[str, ...], ...]:
        groups = [split.classes for split in self.setting.train[:task]]
        if self.original:
            groups.insert(0, self._original_classes)
        if self.setting.task_identity or not groups:
            return tuple(groups)
        return (tuple(dict.fromkeys(name for group in groups for name in group)),)

    @property
    def _original_classes(self) -> tuple[str, ...]:
        named = self.study.model.classes
        return named or tuple(name for name in self.start.values["classes"] if name.startswith("start/"))

    def posteriors(self, needs: tuple[str, ...] = STATISTICS) -> list[Refs]:
        """Each task's weights with these statistics, after the starting network's if that is a task."""
        if needs not in self._posteriors:
            own = [self.posterior(weights, task, needs) for task, weights in enumerate(self.weights)]
            self._posteriors[needs] = [self._original_posterior(needs), *own] if self.original else own
        return self._posteriors[needs]

    def posterior(self, weights: Refs, task: int, needs: Sequence[str]) -> Refs:
        steps = (self._statistic(need, weights, task, self._softmax(task)) for need in needs)
        return (*weights, *(self.run(step).ref for step in steps))

    @property
    def stores_statistics(self) -> bool:
        """A study that merges at all stores every statistic, so that any merge is possible once the data is gone."""
        return self.study.merges_of(self.learner) != ("none",)

    def _softmax(self, task: int) -> tuple[str, ...] | None:
        return self.setting.train[task].classes if self.own_softmax else None

    def _original_posterior(self, needs: Sequence[str]) -> Refs:
        """Its data is gone, so it is measured on the first task's inputs, with its own predictions as labels."""
        steps = (self._statistic(need, self.original, 0, self._original_classes) for need in needs)
        return (*self.original, *(self.run(step).ref for step in steps))

    def _statistic(self, statistic: str, weights: Refs, task: int, softmax: tuple[str, ...] | None) -> Statistic:
        statistics, setting = self.study.statistics, self.setting
        seen = {
            *self.start.values["classes"],
            *(name for split in setting.train[: task + 1] for name in split.classes),
        }
        if weights == self.original and statistics.estimator == "empirical":
            statistics = statistics.model_copy(update={"estimator": "auto"})
        measured: dict[str, Any] = {
            "label": f"{statistic} {self.learner} · {self._names([task])}",
            "network": self.network,
            "weights": weights,
            "split": setting.train[task],
            "examples": statistics.examples,
            "seed": derive_seed(self.seed, task, "statistics"),
        }
        if statistic == Covariances.kind:
            return Covariances(**measured)
        return Fisher(
            **measured,
            estimator=statistics.estimator_for(len(softmax or seen)),
            softmax=softmax,
            precision=self.precision,
        )

    def merge_inputs(self, method: str, task: int) -> list[Refs]:
        """What a merge reads after this task."""
        return self.posteriors(METHODS[method].needs)[: task + 1 + bool(self.original)]

    def merge(self, method: str, task: int, alpha: Alpha) -> tuple[Refs, tuple[float, ...]]:
        """The merge of all tasks up to this one, and its mixing weights."""
        inputs = self.merge_inputs(method, task)
        if isinstance(alpha, Sequence):
            alpha = alpha[: len(inputs)] if any(alpha[: len(inputs)]) else None
        weights = tuple(mixing_weights(alpha, len(inputs)))
        if len(inputs) == 1:
            return self.weights[0], weights
        label = f"merge {self.learner} → {method} · {self._names([task])}"
        same_outputs = self.study.model.head == "fixed" or self.setting.scenario == "domain-incremental"
        if not METHODS[method].exact and alpha is None and same_outputs and not self.original:
            # A running sum reads only the last merge and the new task. Its rounding would spoil an exact merge,
            # and it cannot tell which tasks had which rows of a head that grew.
            if (method, task - 1) not in self._folds:
                self._folds[method, task - 1] = inputs[0] if len(inputs) == 2 else self.merge(method, task - 1, None)[0]
            shares = tuple(mixing_weights(weights[-1], 2))
            pair = (self._folds[method, task - 1], inputs[-1])
            fold = Merge(label=label, inputs=pair, method=method, alpha=shares, keep_sums=True)
            self._folds[method, task] = (self.run(fold).ref,)
            return self._folds[method, task], weights
        step = Merge(
            label=label,
            inputs=tuple(inputs),
            method=method,
            alpha=weights,
            base=self._base(method),
            scale=self.study.scale if METHODS[method].from_base else None,
        )
        return (self.run(step).ref,), weights

    def sweep(self, method: str, task: int, alphas: Sequence[float]) -> Record:
        step = SweepAlpha(
            label=f"sweep α of {self.learner} → {method} · {self._names([task])}",
            network=self.network,
            splits=self.setting.validation[: task + 1],
            task_identity=self.setting.task_identity,
            inputs=tuple(self.merge_inputs(method, task)),
            method=method,
            alphas=tuple(alphas),
            base=self._base(method),
            scale=self.study.scale if METHODS[method].from_base else None,
        )
        return self.run(step)

    def _base(self, method: str) -> Refs:
        return (self.start.ref,) if METHODS[method].from_base else ()

    def evaluate(self, weights: Refs, splits: Sequence[Split]) -> Record:
        step = Evaluate(
            label=f"evaluate {self.learner} · {self._names([len(splits) - 1])}",
            network=self.network,
            splits=tuple(splits),
            task_identity=self.setting.task_identity,
            weights=weights,
            original=self.original,
        )
        return self.run(step)

    def _names(self, tasks: Sequence[int]) -> str:
        which = self.setting.train[tasks[0]].name if len(tasks) == 1 else f"{len(tasks)} tasks"
        return f"{which} · seed {self.seed}"
