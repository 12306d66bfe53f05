"""Choosing the head's few numbers on the current task: its ridge, its temperature and its trust in the network."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache

import torch
from torch import Tensor

from imm.methods.auto.sample import Reader, Sample
from imm.methods.auto.temperature import Mixture
from imm.methods.lesson import Lesson
from imm.methods.method import Measurement
from imm.models.classifier import NEVER, softened
from imm.models.novelty import Misfit, signs, squared_distances
from imm.posterior import Posterior
from imm.statistics.discriminant import Discriminant
from imm.statistics.moments import Moments
from imm.training.losses import Softmaxes

MOST_EXAMPLES = 768


@dataclass(frozen=True)
class Calibration:
    ridge: float = 0.1
    searched_at: float = 0.0
    """How much evidence there was when the ridge was last chosen."""
    spread: float = 0.0
    """See `Discriminant.left_out`."""
    deviation: float = 0.0
    """Of the discriminant's scores."""
    knee: float = 0.0
    """Where those scores are `softened`: at their deviation, or with 0 nowhere."""
    alone: float = 0.1
    """The weight of the discriminant's scores by themselves."""
    together: Mixture | None = None
    """The weights of those scores and of the network's logits in their sum."""
    trusted: bool = False
    """Whether the network's logits count."""
    novelty: tuple[tuple[float, ...], ...] = ()
    """The centre and spread of each of the novelty score's `signs`."""
    distance_weight: float = 0.0
    """How much more an input's distance from the nearest class counts in its `Misfit` than its progress towards one."""
    examples: float = 0.0
    """How many examples `spread`, `deviation`, `alone` and `novelty` rest on."""

    @classmethod
    def of(cls, posterior: Posterior) -> "Calibration":
        fields = {name: posterior.details[name] for name in cls.__dataclass_fields__ if name in posterior.details}
        together = fields.pop("together", None)
        return cls(**fields, together=Mixture(**together) if together else None)

    @property
    def weights(self) -> tuple[float, float]:
        """Of the discriminant's scores and the network's logits."""
        if self.trusted and self.together:
            return self.together.weights[0], self.together.weights[1]
        return self.alone, 0.0

    def soften(self, scores: Tensor) -> Tensor:
        return softened(scores, self.knee).masked_fill(scores <= NEVER, NEVER) if self.knee else scores


@dataclass(frozen=True)
class Calibrate(Measurement):
    """Inputs: the merged weights, the features' layout, the moments with this task and any earlier calibration."""

    kind = "calibrate"
    moved: bool = False
    """Whether the weights were trained on this task, so that only its held-out examples are a fair test of them."""
    least_examples: int = 1
    memory: float = 0.5
    """The share of their weight that earlier tasks' examples keep."""
    growth: float = 2.0
    """The ridge is chosen again each time that the evidence has grown by this factor."""
    least_coverage: float = 0.95
    """The network's logits count only if the task's classes make up this share of the evidence."""
    least_lead: float = 0.03
    """Once the inputs have shifted, the current task flatters the network, so it must lead by this much accuracy."""
    distance_weight: float = 3.0

    def measure(self, lesson: Lesson, *inputs: Posterior) -> Posterior:
        weights, layout, summed, *earlier = inputs
        moments = Moments.of(summed).to(torch.device(lesson.device))
        now = Calibration.of(earlier[0]) if earlier else Calibration(first_ridge(moments))
        reader = Reader(lesson.model, layout, lesson.classes, lesson.examples, lesson.validation)
        whole = reader.sample(weights, moments.classes)
        unseen = not (self.moved and layout.details["readings"])
        sample = whole[fair_part(whole, moments, self.least_examples, unseen)]
        if len(sample):
            rivals = _rivals(lesson.softmaxes, lesson.classes, moments.classes).to(moments.counts.device)
            # A head that may be written into the network's own last layer has to stay linear.
            is_linear = not layout.readout and len(layout.details["readings"]) == 1
            now = self._calibrated(now, moments, sample, weights, rivals, is_linear)
        coverage = moments.counts[whole.labels.unique()].sum() / moments.counts.sum()
        served = Discriminant(moments, now.ridge, self.least_examples).served.tolist()
        knows_all = all(name in weights.classes for name, one in zip(moments.classes, served, strict=True) if one)
        trusted = now.trusted and knows_all and bool(coverage >= self.least_coverage)
        now = replace(now, trusted=trusted, together=now.together if trusted or not earlier else _together(earlier[0]))
        return Posterior({}, details=asdict(now))

    def _calibrated(
        self, before: Calibration, moments: Moments, sample: Sample, weights: Posterior, rivals: Tensor, is_linear: bool
    ) -> Calibration:
        log_prior, labels, evidence = log_prior_of(moments), sample.labels, float(moments.counts.sum())

        @cache
        def left_out(ridge: float) -> tuple[Tensor, float]:
            return Discriminant(moments, ridge, self.least_examples).left_out(sample.features, labels)

        @cache
        def loss(ridge: float) -> float:
            """The Brier score. The log loss would follow a few confident mistakes to a larger, less accurate ridge."""
            terms = left_out(ridge)[0].masked_fill(~rivals, NEVER)[None]
            chances = Mixture.unknown(terms).fitted(terms, log_prior, labels).logits(terms, log_prior).softmax(1)
            return float((chances - torch.nn.functional.one_hot(labels, chances.shape[1])).square().sum(1).mean())

        now = before
        # Once the inputs have shifted, this task no longer stands for the earlier ones.
        if len(sample) >= 50 and evidence >= self.growth * before.searched_at and not weights.details.get("shifted"):
            now = replace(now, ridge=_descended(loss, before.ridge, _least_ridge(moments)), searched_at=evidence)
        (scores, spread), discriminant = left_out(now.ridge), Discriminant(moments, now.ridge, self.least_examples)
        deviation = float(scores[:, discriminant.served].std(correction=0))
        # What was learnt about scores on another scale, as under another ridge or among easier classes, hardly counts.
        is_alike = before.deviation / 3 < deviation < 3 * before.deviation
        examples = is_alike * (self.memory if now.ridge == before.ridge else 0.05) * before.examples + len(sample)
        share = len(sample) / examples

        def blended(old: float, new: float) -> float:
            return old + share * (new - old)

        novelty = _novelty(sample, scores, discriminant, spread, self.distance_weight)
        novelty = torch.tensor(before.novelty).lerp(novelty, share) if before.novelty else novelty
        now = replace(now, novelty=tuple(map(tuple, novelty.tolist())), distance_weight=self.distance_weight)
        deviation, spread = blended(before.deviation, deviation), blended(before.spread, spread)
        now = replace(now, deviation=deviation, knee=0.0 if is_linear else deviation, spread=spread, examples=examples)
        scores = now.soften(scores.masked_fill(~rivals, NEVER))
        (fitted,) = Mixture.unknown(scores).fitted(scores[None], log_prior, labels).weights
        now = replace(now, alone=(alone := before.alone ** (1 - share) * fitted**share))
        if weights.details.get("trains") != "head":
            return replace(now, trusted=False)
        fair = sample.held_out | (not self.moved)
        logits = aligned(sample.logits, weights.classes, moments.classes)
        terms, labels = torch.stack([scores, logits])[:, fair], labels[fair]
        keeps = is_alike and now.ridge == before.ridge
        belief = before.together.faded(self.memory**0.5) if keeps and before.together else Mixture.starting_from(alone)
        together = belief.fitted(terms, log_prior, labels)
        right = [one.logits(terms, log_prior).argmax(1) == labels for one in (together, Mixture.starting_from(alone))]
        leads = bool(right[0].sum() - right[1].sum() > self.least_lead * len(labels))
        return replace(now, together=together, trusted=leads or not weights.details.get("shifted"))


def first_ridge(moments: Moments) -> float:
    return max(0.1, 3 * _least_ridge(moments))


def _least_ridge(moments: Moments) -> float:
    """With less, the head would fit each example so closely that rounding spoils leaving it out."""
    return min(max(1e-3, 0.01 * moments.width / float(moments.counts.sum())), 1.0)


def _descended(loss: Callable[[float], float], start: float, lowest: float) -> float:
    """Step down by threes while the loss falls, or else up."""
    ridge = start
    for factor in (1 / 3, 3):
        while lowest <= ridge * factor <= 30 and loss(ridge) > loss(ridge * factor):
            ridge *= factor
        if ridge != start:
            break
    return ridge


def _together(earlier: Posterior) -> Mixture | None:
    return Calibration.of(earlier).together


def fair_part(sample: Sample, moments: Moments, least_examples: int, unseen: bool) -> Tensor:
    """The rows that can be scored as if they were new. `unseen` says that the features were not trained on any."""
    usable = (moments.sizes > max(least_examples, 2) - 0.5)[sample.labels] & (sample.held_out | unseen)
    order = torch.randperm(len(sample), generator=torch.Generator().manual_seed(0)).to(usable.device)
    # Held-out examples come first, since they are a fair test of the network too.
    order = order[(~sample.held_out[order]).int().argsort(stable=True)]
    return order[usable[order]][:MOST_EXAMPLES]


def log_prior_of(moments: Moments) -> Tensor:
    return (moments.counts + 1).log()


def aligned(logits: Tensor, outputs: Sequence[str], classes: Sequence[str]) -> Tensor:
    """The network's logit for each of these classes. One that it lacks gets its first, and must not be trusted."""
    return logits[:, rows_of(outputs, classes).to(logits.device)]


def rows_of(outputs: Sequence[str], classes: Sequence[str]) -> Tensor:
    rows = {name: row for row, name in enumerate(outputs)}
    return torch.tensor([rows.get(name, 0) for name in classes])


def _rivals(softmaxes: Softmaxes, outputs: Sequence[str], classes: Sequence[str]) -> Tensor:
    own = {outputs[row] for group in softmaxes for row in group}
    return torch.tensor([not own or name in own for name in classes])


def _novelty(sample: Sample, scores: Tensor, discriminant: Discriminant, spread: float, weight: float) -> Tensor:
    """Each sign's centre, and a unit that puts 5% of the examples above 1."""
    moments, served = discriminant.moments, discriminant.served
    rows, bias = discriminant.rows(spread)
    misfit = Misfit(rows[served], bias[served], moments.means[served], weight)
    # An example is closer to a mean that it is a part of than a new one would be.
    own = torch.nn.functional.one_hot(sample.labels, len(moments.classes))
    inflation = (moments.counts / (moments.counts - own).clamp_min(1e-3)).square()
    distances = squared_distances(sample.features, moments.means) * inflation
    found = signs(misfit(scores[:, served]), distances[:, served]).cpu()
    centre = found.mean(0)
    # The distance says less about new classes, so it counts only when it is extreme.
    unit = torch.tensor([1.0, 2.0]) * found.std(0, correction=0) + 1e-3 * centre.abs() + 1e-6
    return torch.stack([centre, unit * ((found - centre) / unit).amax(1).quantile(0.95).clamp_min(0.5)])
