"""The rows of a study's table: what each learner and merge needs, and what is recorded of it."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any

from imm.training.loop import DivergedError
from imm_flows.execution.dispatcher import Dispatcher
from imm_flows.steps.recipes import describe, options_of
from imm_flows.store.records import Record, Refs, json_digest
from imm_flows.studies.config import UNMERGED, Study, short_name
from imm_flows.studies.result import Result
from imm_flows.studies.sequence import Stages
from imm_flows.studies.setting import Setting
from imm_flows.studies.sweeps import Variant

DEFAULT_SWEEP = tuple(step / 20 for step in range(1, 20))


class Rows:
    """The rows of one variant of a study, for one learner and seed."""

    def __init__(self, run: Dispatcher, variant: Variant, setting: Setting, learner: str, seed: int) -> None:
        self.run, self.swept = run, variant.swept
        self.study = variant.study.model_copy(update={"model": setting.model})  # the data can decide the model
        self.setting, self.learner, self.seed = setting, learner, seed
        self.method = self.study.method(learner)
        self.strength = self.method.strength if "strength" in self.study.tune else None
        self.last = len(setting.train) - 1

    def __iter__(self) -> Iterator[Record]:
        study = self.study
        for merge in study.merges_of(self.learner):
            yield self._row(study, merge, tuned=False)
            if self.strength or ("alpha" in study.tune and study.rule(merge)):
                yield self._row(self._best_strength(merge) if self.strength else study, merge, tuned=True)

    def _row(self, study: Study, merge: str, tuned: bool) -> Record:
        setting, method, rule = self.setting, study.method(self.learner), study.rule(merge)
        with self.run.trail() as trail:
            stages = Stages(self.run, study, setting, self.learner, self.seed)
            weights, alpha = self._model(stages, merge, self.last, tuned)
            final = stages.evaluate(weights, setting.test).ref
            steps = tuple(record.ref for record in trail.values())
        evaluations = [
            stages.evaluate(self._model(stages, merge, task, tuned)[0], setting.test[: task + 1]).ref
            for task in range(self.last if study.matrix and not method.sees_all_tasks else 0)
        ]
        swept = rule and (study.alpha_sweep or "alpha" in study.tune) and len(alpha) > 1
        mergeable = not (method.sees_all_tasks or method.own_model or method.own_merge)
        options, rule_options = options_of(method), options_of(rule) if rule else {}
        result = Result(
            study=study.name,
            learner=short_name(self.learner),
            merge=short_name(merge),
            tuned=tuned,
            variant=_label(self.swept, options | rule_options),
            seed=self.seed,
            scenario=setting.scenario,
            device="cpu" if study.device == "cpu" else "auto",
            settings={
                **_shared_settings(study, setting),
                **asdict(replace(study.training, precision=self.run.precision(study.training.precision))),
                **({"scale": study.scale} if study.scale else {}),
                **options,
                **({"tuned_strength": self.strength} if tuned and self.strength else {}),
            },
            network=stages.network,
            weights=weights,
            method=describe(method),
            states=tuple(map(stages.state, range(self.last + 1))) if method.own_merge else (),
            posteriors=tuple(stages.posteriors(stages.statistics)) if mergeable else (),
            rule=merge if rule else "",
            rule_options=rule_options,
            alpha=alpha,
            start=(stages.start.ref,),
            test=setting.test,
            validation=setting.validation,
            evaluations=(*evaluations, final),
            sweep=stages.sweep(merge, self.last, study.alpha_sweep or DEFAULT_SWEEP).ref if swept else None,
            steps=steps,
        )
        return self.run(result.named())

    def _model(self, stages: Stages, merge: str, task: int, tuned: bool) -> tuple[Refs, tuple[float, ...]]:
        """The weights that this row's method has after the task, and their mixing weights."""
        study = stages.study
        if merge in UNMERGED:
            return stages.state(task).model, ()
        if tuned and "alpha" in study.tune and (task or stages.original):
            sweep = stages.sweep(merge, task, study.alpha_sweep or DEFAULT_SWEEP)
            return stages.merge(merge, task, sweep.values["best"])
        return stages.merge(merge, task, study.alpha)

    def _best_strength(self, merge: str) -> Study:
        """The study with the strength whose final model does best on all tasks' validation data."""
        study, option = self.study, self.strength
        assert option
        powers = sorted(range(-(study.budget // 2), study.budget - study.budget // 2), key=abs)
        strengths = [float(f"{getattr(self.method, option) * 10.0**power:.6g}") for power in powers]
        candidates = [
            study.model_copy(update={"transfer": study.transfer | {option.lower(): one}}) for one in strengths
        ]

        def validation_accuracy(candidate: Study) -> float:
            stages = Stages(self.run, candidate, self.setting, self.learner, self.seed, candidate=True)
            try:
                weights, _ = self._model(stages, merge, self.last, tuned=True)
            except DivergedError:
                return -1
            return fmean(stages.evaluate(weights, self.setting.validation).values["accuracy"])

        return max(candidates, key=validation_accuracy)


def _label(swept: Mapping[str, Any], options: Mapping[str, Any]) -> str:
    """The swept values that a row with these options reads."""
    own = {name.lower() for name in options}
    names = {key: key.partition(".")[2].lower() for key in swept}
    return ", ".join(
        f"{name}={swept[key]}" for key, name in names.items() if name in own or not key.startswith("transfer.")
    )


def _shared_settings(study: Study, setting: Setting) -> dict[str, Any]:
    """The model, the data and the statistics. Those of their options that are at their defaults are left out."""
    sections = {"model": setting.model, "tasks": study.tasks, "statistics": study.statistics}
    options = {
        f"{name}.{key}": value
        for name, section in sections.items()
        for key, value in section.model_dump(mode="json", exclude={"name", "head"}, exclude_defaults=True).items()
    }
    return {
        "model": setting.model.name,
        "head": setting.model.head,
        "data_digest": json_digest([split.digest for split in (*setting.train, *setting.test)])[:8],
        **({"independent": True} if study.independent else {}),
        **options,
    }
