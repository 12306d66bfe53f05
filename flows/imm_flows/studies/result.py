"""One row of a study: a learner, a merge and a seed, with all that is needed to merge it again."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any, ClassVar, Literal

from imm.errors import ImmError
from imm.evaluation.matrix import AccuracyMatrix
from imm_flows.servers.links import DESCRIPTION_TAG
from imm_flows.steps.data import Split
from imm_flows.steps.history import StoredContribution
from imm_flows.steps.network import Network
from imm_flows.steps.recipes import Described
from imm_flows.steps.step import Pointer, Values
from imm_flows.steps.task_runner import StoredState
from imm_flows.steps.work import Work
from imm_flows.store.records import Ref, Refs
from imm_flows.store.store import Store
from imm_flows.studies.names import row_name


class Result(Pointer):
    kind: ClassVar[str] = "result"

    study: str
    learner: str
    merge: str
    tuned: bool = False
    variant: str = ""
    """The swept settings that set this row apart."""
    seed: int | None = None
    scenario: str = ""
    device: Literal["auto", "cpu"] = "auto"
    """Where later commands run the model. A study's choice of GPU may not exist where they do."""
    settings: dict[str, Any] = {}
    """More parameters to show."""
    network: Network | None = None
    weights: Refs
    """The final model."""
    method: Described = {}
    """The learner's class and options."""
    states: tuple[StoredState, ...] = ()
    """The state after each task, if the learner brings its own merge."""
    history: tuple[StoredContribution, ...] = ()
    """What its one state is made of, once such a learner was merged again."""
    rule: str = ""
    """The merge as the study named it, with its file if it is the user's own."""
    rule_options: dict[str, Any] = {}
    posteriors: tuple[Refs, ...] = ()
    """Each task's weights and statistics, if the learner's tasks can be merged."""
    alpha: tuple[float, ...] = ()
    start: Refs = ()
    test: tuple[Split, ...] = ()
    validation: tuple[Split, ...] = ()
    evaluations: tuple[Ref, ...] = ()
    """Of the model after each task, or only after the last."""
    sweep: Ref | None = None
    steps: tuple[Ref, ...] = ()
    """Every step that this row rests on."""
    source: str = ""
    """The run id of the row that this one was merged again from."""

    @property
    def task_identity(self) -> bool:
        return self.scenario == "task-incremental"

    def allow_code(self, allowed: bool) -> None:
        """Reading a store runs no code that it names, unless the user says so."""
        if self.network is None:
            raise ImmError("saved posteriors name no model and no data")
        if not allowed and (self.network.is_users_code or self.test[0].data.is_users_code):
            raise ImmError("it would import the Python code that the run names; allow that with --run-code")

    def experiment(self) -> str:
        return self.study

    def params(self) -> Mapping[str, object]:
        named = self.model_dump(include={"study", "learner", "merge", "tuned", "variant", "seed", "scenario", "source"})
        alpha = ", ".join(f"{weight:.3g}" for weight in self.alpha)
        # MLflow's comparison plots the first parameters that differ, by name, so these sort after learner and merge.
        settings = {f"settings.{name}": value for name, value in self.settings.items()}
        settings |= {f"merge.{name}": value for name, value in self.rule_options.items()}
        shown = {**named, "merge.alpha": alpha, "tasks": len(self.test), **settings}
        return {name: value for name, value in shown.items() if value not in ("", None)}

    def named(self) -> Result:
        seed = "" if self.seed is None else f" · seed {self.seed}"
        alpha = "/".join(f"{weight:.3g}" for weight in self.alpha) if self.source and self.rule else ""
        variant = f"{self.variant}, α={alpha}" if alpha else self.variant
        return self.model_copy(update={"label": row_name(self.learner, self.merge, self.tuned, variant) + seed})

    def compute(self, work: Work) -> Values:
        # Accuracy comes first, since MLflow's comparison plots the first metric.
        values = self._log_accuracy(work)
        steps = [work.record(ref) for ref in self.steps]
        work.run.metric("seconds", sum(step.seconds for step in steps if step.ref.kind != "evaluate"))
        work.run.metric("stored_bytes", sum(step.size for step in steps))
        work.link(self.steps)
        if self.source:
            page = f"#/experiments/{work.store.experiment(self.study)}/runs/{self.source}"
            link = f"This was merged again from [the run {self.source[:8]}]({page})."
            work.run.tags[DESCRIPTION_TAG] = f"{link}\n\n{work.run.tags[DESCRIPTION_TAG]}"
        return values

    def _log_accuracy(self, work: Work) -> Values:
        evaluations = [work.record(ref).values for ref in self.evaluations]
        if not evaluations:
            return {}
        rows = [evaluation["accuracy"] for evaluation in evaluations]
        for row in rows:
            work.run.metric("accuracy", fmean(row), len(row))
            for number, accuracy in enumerate(row, 1):
                work.run.metric(f"accuracy_task_{number}", accuracy, len(row))
        for name in evaluations[-1].keys() & {"parameters", "agreement"}:
            work.run.metric(name, evaluations[-1][name])
        if len(rows) == len(rows[-1]) > 1:
            matrix = AccuracyMatrix(rows)
            work.run.metric("forgetting", matrix.forgetting)
            work.run.metric("backward_transfer", matrix.backward_transfer)
        return {"matrix": rows}


def stored_result(store: Store, run_id: str) -> Result:
    record = store.record(run_id)
    if record.ref.kind == "update":
        raise ImmError(f"Run {run_id} is an update of the project {record.step['project']}. Name its file instead.")
    if record.ref.kind != Result.kind:
        raise ImmError(f"Run {run_id} is one {record.ref.kind} step, not a result. `imm runs` lists the results.")
    return Result.model_validate(record.step)


class StudyRun(Pointer):
    """The rows of one run of a study, so that a report does not mix them with those of other settings."""

    kind: ClassVar[str] = "study"

    study: str
    results: tuple[Ref, ...]
    steps: tuple[str, ...]
    """The run ids of all that it used, the candidates of tuning too."""

    def params(self) -> Mapping[str, object]:
        return {"study": self.study}

    def compute(self, work: Work) -> Values:
        return {"rows": len(self.results)}
