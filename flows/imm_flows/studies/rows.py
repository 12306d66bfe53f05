"""The rows of a study's table: what each learner and merge needs, and what is recorded of it."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any

from imm.merging.methods import METHODS
from imm.methods.learners import LEARNERS
from imm.training.loop import DivergedError
from imm_flows.execution.runner import Runner
from imm_flows.store.records import Record, Refs
from imm_flows.studies.config import Study
from imm_flows.studies.result import Result
from imm_flows.studies.sequence import Stages
from imm_flows.studies.setting import Setting
from imm_flows.studies.sweeps import Variant

DEFAULT_SWEEP = tuple(step / 20 for step in range(1, 20))


class Rows:
    """The rows of one variant of a study, for one learner and seed."""

    def __init__(self, run: Runner, variant: Variant, setting: Setting, learner: str, seed: int) -> None:
        self.run, self.study, self.setting, self.learner, self.seed = (
            run,
            variant.study,
            setting,
            learner,
            seed,
        )
        self.variant = _label(variant.swept, learner, variant.study)
        self.last = len(setting.train) - 1

    def __iter__(self) -> Iterator[Record]:
        study = self.study
        for merge in study.merges_of(self.learner):
            yield self._row(study, merge, tuned=False)
            tune_strength = "strength" in study.tune and LEARNERS[self.learner].strength
            if tune_strength or ("alpha" in study.tune and merge in METHODS):
                yield self._row(self._best_strength(merge) if tune_strength else study, merge, tuned=True)

    def _row(self, study: Study, merge: str, tuned: bool) -> Record:
        setting = self.setting
        with self.run.trail() as trail:
            stages = Stages(self.run, study, setting, self.learner, self.seed)
            weights, alpha = self._model(stages, merge, self.last, tuned)
            final = stages.evaluate(weights, setting.test).ref
            steps = tuple(record.ref for record in trail.values())
        evaluations = [
            stages.evaluate(self._model(stages, merge, task, tuned)[0], setting.test[: task + 1]).ref
            for task in range(self.last if study.matrix and self.learner != "joint" else 0)
        ]
        swept = merge in METHODS and (study.alpha_sweep or "alpha" in study.tune) and len(alpha) > 1
        result = Result(
            study=study.name,
            learner=self.learner,
            merge=merge,
            tuned=tuned,
            variant=self.variant,
            seed=self.seed,
            scenario=setting.scenario,
            settings=_settings(stages, tuned),
            network=stages.network,
            weights=weights,
            posteriors=self._posteriors(stages),
            alpha=alpha,
            start=(stages.start.ref,),
            test=setting.test,
            validation=setting.validation,
            evaluations=(*evaluations, final),
            sweep=stages.sweep(merge, self.last, study.alpha_sweep or DEFAULT_SWEEP).ref if swept else None,
            steps=steps,
        )
        return self.run(result.named())

    def _posteriors(self, stages: Stages) -> tuple[Refs, ...]:
        if self.learner == "joint" or LEARNERS[self.learner].own_model or LEARNERS[self.learner].moments:
            return ()
        return tuple(stages.posteriors() if stages.stores_statistics else stages.posteriors(()))

    def _model(self, stages: Stages, merge: str, task: int, tuned: bool) -> tuple[Refs, tuple[float, ...]]:
        """The weights that this row's method has after the task, and their mixing weights."""
        study = stages.study
        if self.learner == "joint":
            return stages.train((stages.start.ref,), range(task + 1)), ()
        if merge not in METHODS:
            return stages.weights[task], ()
        if tuned and "alpha" in study.tune and (task or stages.original):
            sweep = stages.sweep(merge, task, study.alpha_sweep or DEFAULT_SWEEP)
            return stages.merge(merge, task, sweep.values["best"])
        return stages.merge(merge, task, study.alpha)

    def _best_strength(self, merge: str) -> Study:
        """The study with the strength whose final model does best on all tasks' validation data."""
        study, option = self.study, LEARNERS[self.learner].strength
        assert option
        powers = sorted(range(-(study.budget // 2), study.budget - study.budget // 2), key=abs)
        strengths = [float(f"{getattr(study.transfer, option) * 10.0**power:.6g}") for power in powers]
        candidates = [
            study.model_copy(update={"transfer": replace(study.transfer, **{option: one})}) for one in strengths
        ]

        def validation_accuracy(candidate: Study) -> float:
            stages = Stages(self.run, candidate, self.setting, self.learner, self.seed, candidate=True)
            try:
                weights, _ = self._model(stages, merge, self.last, tuned=True)
            except DivergedError:
                return -1
            return fmean(stages.evaluate(weights, self.setting.validation).values["accuracy"])

        return max(candidates, key=validation_accuracy)


def _label(swept: Mapping[str, Any], learner: str, study: Study) -> str:
    """The swept values that this learner reads."""
    own = LEARNERS[learner].options(study.transfer)
    names = {key: key.partition(".")[2] for key in swept}
    return ", ".join(
        f"{name}={swept[key]}" for key, name in names.items() if name in own or not key.startswith("transfer.")
    )


def _settings(stages: Stages, tuned: bool) -> dict[str, Any]:
    study, strength = stages.study, LEARNERS[stages.learner].strength
    return {
        "model": study.model.name,
        "head": study.model.head,
        **asdict(replace(study.training, precision=stages.precision)),
        **LEARNERS[stages.learner].options(study.transfer),
        **({"scale": study.scale} if study.scale else {}),
        **({"tuned_strength": strength} if tuned and strength and "strength" in study.tune else {}),
    }
