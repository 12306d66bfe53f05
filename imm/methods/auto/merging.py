"""Merging a task's weights into the served ones, and choosing how far they move."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from imm.merging.mean import Mean
from imm.merging.merge import merge
from imm.merging.rule import MergeRule
from imm.methods.auto.moments import FitDrift
from imm.methods.auto.sample import Reader
from imm.methods.auto.temperature import Mixture
from imm.methods.lesson import Lesson
from imm.methods.method import Derivation, Measurement
from imm.models.classifier import NEVER
from imm.posterior import Posterior
from imm.statistics.discriminant import Discriminant
from imm.statistics.moments import Moments


@dataclass(frozen=True)
class MergeWeights(Derivation):
    """Inputs: the last merge and the task's weights. The result is a running sum, so it is all that the next needs."""

    kind = "merge"
    alpha: float = 1.0
    """The task's weight."""
    share: float = 1.0
    """Its share of the evidence, which layer covariances follow whatever α is."""
    rule: MergeRule = Mean()

    def derive(self, *inputs: Posterior) -> Posterior:
        previous, trained = inputs
        weights = {name: tensor.to(previous.mean[name].dtype) for name, tensor in trained.mean.items()}
        merged = trained = replace(trained, mean=weights)
        if self.alpha < 1:
            merged = merge([replace(previous, readout={}, moments={}), trained], self.rule, self.alpha)
        covariances = {**previous.covariances}
        for name, own in trained.covariances.items():
            covariances[name] = covariances.get(name, own).lerp(own, self.share)
        shifted = any(one.details.get("shifted") for one in inputs)
        return replace(merged, covariances=covariances, details={**merged.details, "shifted": shifted})


@dataclass(frozen=True)
class ChooseAlpha(Measurement):
    """Inputs: the last merge, the task's weights, the features' layout, the moments and their calibration."""

    kind = "choose"
    merges: tuple[MergeWeights, ...] = ()
    """The first is taken, unless another is better on held-out examples by two standard errors."""
    drift: FitDrift = FitDrift()
    decay: float = 1.0

    def measure(self, lesson: Lesson, *inputs: Posterior) -> Posterior:
        previous, trained, layout, earlier, calibration = inputs
        reader, chosen = Reader(lesson.model, layout, lesson.classes, lesson.examples, lesson.validation), 0

        def losses(recipe: MergeWeights) -> Tensor:
            weights = recipe.derive(previous, trained) if recipe.alpha else previous
            if trained.details["trains"] == "head":
                sample = reader.sample(weights, weights.classes)
                sample = sample[sample.held_out & (sample.labels >= 0)]
                log_prior = sample.labels.bincount(minlength=len(weights.classes)).log().clamp_min(NEVER)
                return nn.functional.cross_entropy(sample.logits + log_prior, sample.labels, reduction="none")
            moments = Moments.of(earlier).to(torch.device(lesson.device)).decayed(self.decay)
            if recipe.alpha:
                moments = self.drift.fit(reader, previous, weights)(moments)
            sample = reader.sample(weights, lesson.classes)
            moments += Moments.measure(lesson.classes, sample.features, sample.labels)
            sample = reader.sample(weights, moments.classes)
            sample = sample[sample.held_out & (moments.sizes > 1.5)[sample.labels]]
            scores = Discriminant(moments, calibration.details["ridge"]).left_out(sample.features, sample.labels)[0]
            return Mixture.unknown(scores).losses(scores[None], torch.zeros_like(scores[0]), sample.labels)

        if len(lesson.validation) >= 20:
            usual, *others = map(losses, self.merges)
            gains = [float((usual - one).mean() - 2 * (usual - one).std() / math.sqrt(len(one))) for one in others]
            chosen = 1 + gains.index(max(gains)) if max(gains) > 0 else 0
        return Posterior({}, details={"alpha": self.merges[chosen].alpha})
