"""One seed's pass through a study's tasks: the steps that each stage is made of."""

from collections.abc import Sequence
from dataclasses import replace

from imm.merging.alpha import Alpha, mixing_weights
from imm.methods.learners import LEARNERS
from imm.methods.method import Measurement, TaskOutline
from imm.methods.statistics import Covariances, Fisher
from imm.seeds import derive_seed
from imm_flows.execution.dispatcher import Dispatcher
from imm_flows.steps.data import Split
from imm_flows.steps.evaluate import Evaluate, SweepAlpha
from imm_flows.steps.merge import Merge
from imm_flows.steps.network import Network
from imm_flows.steps.recipes import options_of
from imm_flows.steps.start import Start
from imm_flows.steps.step import Step
from imm_flows.steps.task_runner import StoredState, TaskRunner
from imm_flows.steps.tensors import StoredPosterior
from imm_flows.store.records import Record, Refs
from imm_flows.studies.config import Study, short_name
from imm_flows.studies.setting import Setting

STATISTICS = (Fisher.kind, Covariances.kind)


class Stages:
    """The steps of one learner and seed. Asking for a step twice runs it once."""

    def __init__(
        self, run: Dispatcher, study: Study, setting: Setting, learner: str, seed: int, *, candidate: bool = False
    ) -> None:
        """A `candidate` of tuning may lose, so nothing is measured for it ahead of need."""
        self.run, self.study, self.setting, self.seed = run, study, setting, seed
        self.method, self.name = study.method(learner), short_name(learner)
        # A study that merges at all stores every statistic, so that any merge is possible once the data is gone.
        self.statistics = STATISTICS if any(map(study.rule, study.merges_of(learner))) else ()
        self._ahead = () if candidate else self.statistics
        self._states: list[StoredState] = []
        self._folds: dict[tuple[str, int], Refs] = {}
        self._posteriors: dict[tuple[str, ...], list[Refs]] = {}
        self.network = setting.network
        if self.method.own_model:
            own = study.model.model_copy(update={"name": learner if learner in LEARNERS else f"{learner}.own_model"})
            self.network = Network.describe(own, setting.input_shape, 0)
        elif self.method.random_start:
            random = study.model.model_copy(update={"pretrained": False})
            self.network = Network.describe(random, setting.input_shape, setting.network.outputs)
        self.start = self._start()

    def _start(self) -> Record:
        model, setting, untrained = self.study.model, self.setting, self.method.random_start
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

    def state(self, task: int) -> StoredState:
        """What the method holds after this task."""
        if self.method.sees_all_tasks:
            return self._learn(StoredState(weights=(self.start.ref,)), range(task + 1))
        while len(self._states) <= task:
            number = len(self._states)
            if self.study.independent:
                before = StoredState(weights=(self.start.ref,), tasks=1)
            else:
                before = self._states[-1] if number else self._first_state()
            self._states.append(self._learn(before, [number]))
            for statistic in self._ahead:
                self.run.ahead(self._measure(statistic, self._states[-1].weights, number))
        return self._states[task]

    def _first_state(self) -> StoredState:
        state = StoredState(weights=(self.start.ref,))
        if not self.original:
            return state
        outline = TaskOutline(self._original_classes, 0, statistics=self._recipes(0, original=True))
        return StoredState.of(self.method.adopt(state.open(self.run.store), outline, self._runner([0])))

    def _learn(self, state: StoredState, tasks: Sequence[int]) -> StoredState:
        run, first = self._runner(tasks), tasks[0]
        outline = replace(run.task, earlier=self._earlier_classes(first), statistics=self._recipes(first))
        solved = first == 0 and self.study.model.start == "first-task" and not self.method.sees_all_tasks
        learn = self.method.adopt if solved else self.method.learn
        return StoredState.of(learn(state.open(self.run.store), outline, run))

    def _runner(self, tasks: Sequence[int]) -> TaskRunner:
        setting = self.setting
        return TaskRunner(
            self.run,
            f"{self.name} · {self._names(tasks)}",
            self.network,
            tuple(setting.train[task] for task in tasks),
            tuple(setting.validation[task] for task in tasks),
            self.study.training,
            derive_seed(self.seed, tasks[0]),
            own_softmax=setting.task_identity or (self.study.model.softmax == "own" and len(tasks) == 1),
        )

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

    def _recipes(self, task: int, *, original: bool = False) -> dict[str, Measurement]:
        asked, seed = self.study.statistics, derive_seed(self.seed, task, "statistics")
        fisher = Fisher(asked.examples, seed, asked.estimator)
        if original:
            # The data that the starting model learnt from is gone. Its statistics are measured on the first task's
            # inputs instead, with its own predictions as labels.
            estimator = "auto" if asked.estimator == "empirical" else asked.estimator
            fisher = replace(fisher, estimator=estimator, softmax=self._original_classes)
        return {Fisher.kind: fisher, Covariances.kind: Covariances(asked.examples, seed)}

    def _measure(self, statistic: str, weights: Refs, task: int) -> Step:
        recipe = self._recipes(task, original=weights == self.original)[statistic]
        return self._runner([task]).step(recipe, StoredPosterior(self.run.store, weights))

    def posteriors(self, needs: tuple[str, ...]) -> list[Refs]:
        """Each task's weights with these statistics, after the starting network's if that is a task."""
        if needs not in self._posteriors:
            own = [(self.state(task).weights, task) for task in range(len(self.setting.train))]
            self._posteriors[needs] = [
                (*weights, *(self.run(self._measure(need, weights, task)).ref for need in needs))
                for weights, task in ([(self.original, 0), *own] if self.original else own)
            ]
        return self._posteriors[needs]

    def _merge_of_all(self, merge: str, task: int) -> Merge:
        """The merge of the tasks up to this one, with equal weights."""
        rule = self.study.rule(merge)
        assert rule
        inputs = self.posteriors(rule.needs)[: task + 1 + bool(self.original)]
        return Merge(
            label=f"merge {self.name} → {short_name(merge)} · {self._names([task])}",
            inputs=tuple(inputs),
            method=merge,
            options=options_of(rule),
            alpha=tuple(mixing_weights(None, len(inputs))),
            base=(self.start.ref,) if rule.from_base else (),
        )

    def merge(self, merge: str, task: int, alpha: Alpha) -> tuple[Refs, tuple[float, ...]]:
        """The merge of all tasks up to this one, and its mixing weights."""
        step = self._merge_of_all(merge, task)
        inputs = step.inputs
        if isinstance(alpha, Sequence):
            alpha = alpha[: len(inputs)] if any(alpha[: len(inputs)]) else None
        weights = tuple(mixing_weights(alpha, len(inputs)))
        if len(inputs) == 1:
            return self.state(0).weights, weights
        same_outputs = self.study.model.head == "fixed" or self.setting.scenario == "domain-incremental"
        # A running sum reads only the last merge and the new task, so it cannot tell which tasks had which
        # rows of a head that grew.
        if not (step.rule.running and alpha is None and same_outputs and not self.original):
            return (self.run(step.model_copy(update={"alpha": weights})).ref,), weights
        if (merge, task - 1) not in self._folds:
            self._folds[merge, task - 1] = inputs[0] if len(inputs) == 2 else self.merge(merge, task - 1, None)[0]
        pair, shares = (self._folds[merge, task - 1], inputs[-1]), tuple(mixing_weights(weights[-1], 2))
        fold = step.model_copy(update={"inputs": pair, "alpha": shares, "keep_sums": True})
        self._folds[merge, task] = (self.run(fold).ref,)
        return self._folds[merge, task], weights

    def sweep(self, merge: str, task: int, alphas: Sequence[float]) -> Record:
        step = SweepAlpha(
            label=f"sweep α of {self.name} → {short_name(merge)} · {self._names([task])}",
            network=self.network,
            splits=self.setting.validation[: task + 1],
            task_identity=self.setting.task_identity,
            merge=self._merge_of_all(merge, task).model_copy(update={"label": ""}),
            alphas=tuple(alphas),
        )
        return self.run(step)

    def evaluate(self, weights: Refs, splits: Sequence[Split]) -> Record:
        step = Evaluate(
            label=f"evaluate {self.name} · {self._names([len(splits) - 1])}",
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
