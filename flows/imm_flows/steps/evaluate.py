"""Accuracy of stored weights on test or validation data."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, ClassVar

import torch
from torch import nn

from imm.evaluation.accuracy import Score, logit_batches, score
from imm.merging.merge import merge
from imm.models.head import load_posterior
from imm.posterior import Posterior
from imm_flows.steps.data import DATA_CODE, Split, softmaxes
from imm_flows.steps.merge import Merge
from imm_flows.steps.network import Network
from imm_flows.steps.step import Step, Values
from imm_flows.steps.work import Work
from imm_flows.store.records import Refs


class Scoring(Step):
    network: Network
    splits: tuple[Split, ...]
    task_identity: bool
    """Whether each example competes only among its own task's outputs."""

    def code(self) -> tuple[str, ...]:
        return (__name__, Network.__module__, *DATA_CODE)

    def scores(self, model: nn.Module, classes: Sequence[str]) -> list[Score]:
        return [self._score(model, classes, split) for split in self.splits]

    def _score(self, model: nn.Module, classes: Sequence[str], split: Split) -> Score:
        if missing := [name for name in split.classes if name not in classes]:
            # A class without an output can never be predicted.
            labelled = split.labelled_for([*classes, *missing])
            right = sum((logits.argmax(1) == labels).sum().item() for logits, labels in logit_batches(model, labelled))
            return Score(right / len(labelled), torch.inf)
        return score(model, split.labelled_for(classes), softmaxes([split], classes, self.task_identity))


class Evaluate(Scoring):
    kind: ClassVar[str] = "evaluate"

    weights: Refs
    original: Refs = ()
    """A starting network whose own data is gone. Agreement with its predictions stands in for accuracy."""

    def compute(self, work: Work) -> Values:
        weights = work.load(self.weights)
        model = work.model(self.network, weights)
        accuracy = [one.accuracy for one in self.scores(model, weights.classes)]
        for number, value in enumerate(accuracy, 1):
            work.run.metric(f"accuracy_task_{number}", value)
        work.run.metric("accuracy", fmean(accuracy))
        values: Values = {"accuracy": accuracy, "parameters": sum(p.numel() for p in model.parameters())}
        if self.original:
            original = work.load(self.original)
            before, now = (self._choices(one, original) for one in (work.model(self.network, original), model))
            values["agreement"] = (before == now).float().mean().item()
        return values

    def _choices(self, model: nn.Module, original: Posterior) -> torch.Tensor:
        batches = logit_batches(model, self.splits[0].examples())
        return torch.cat([logits[:, : len(original.classes)].argmax(1) for logits, _ in batches])


class SweepAlpha(Scoring):
    """Validation accuracy for each weight of the last task, loading each posterior once."""

    kind: ClassVar[str] = "sweep"

    merge: Merge
    """Its own α is not used."""
    alphas: tuple[float, ...]

    def code(self) -> tuple[str, ...]:
        return (*super().code(), *self.merge.code())

    def compute(self, work: Work) -> Values:
        posteriors = [_in_memory(work.load(source)) for source in self.merge.inputs]
        rule, base = self.merge.rule, _in_memory(work.load(self.merge.base)) if self.merge.base else None
        model = work.model(self.network, posteriors[-1])
        curve = []
        for done, alpha in enumerate(self.alphas):
            work.bar(done, len(self.alphas))
            merged = merge(posteriors, rule, alpha, base=base)
            load_posterior(model, merged)
            curve.append([one.accuracy for one in self.scores(model, merged.classes)])
            # MLflow's steps are whole numbers, so a curve's step is α in thousandths.
            work.run.metric("validation_accuracy", fmean(curve[-1]), round(1000 * alpha))
            for number, value in enumerate(curve[-1], 1):
                work.run.metric(f"validation_accuracy_task_{number}", value, round(1000 * alpha))
        equal = 1 / len(posteriors)
        best, _ = max(zip(self.alphas, curve, strict=True), key=lambda one: (fmean(one[1]), -abs(one[0] - equal)))
        return {"alphas": list(self.alphas), "accuracy": curve, "best": best}


def _in_memory(posterior: Posterior) -> Posterior:
    groups: dict[str, Any] = {name: dict(getattr(posterior, name)) for name in ("mean", "fisher", "covariances")}
    return replace(posterior, **groups)
