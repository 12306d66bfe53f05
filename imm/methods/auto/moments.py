"""The steps that keep the class moments: measuring a task's own, fitting the drift, and summing them."""

from dataclasses import dataclass

from imm.methods.auto.sample import Reader
from imm.methods.lesson import Lesson
from imm.methods.method import Derivation, Measurement
from imm.posterior import Posterior
from imm.statistics.drift import Drift
from imm.statistics.moments import Moments


@dataclass(frozen=True)
class MeasureMoments(Measurement):
    """Inputs: the merged weights and the features' layout. Held-out examples count too."""

    kind = "moments"
    classes: tuple[str, ...] = ()

    def measure(self, lesson: Lesson, *inputs: Posterior) -> Posterior:
        weights, layout = inputs
        reader = Reader(lesson.model, layout, lesson.classes, lesson.examples, lesson.validation)
        return reader.moments(weights, self.classes).stored()


@dataclass(frozen=True)
class FitDrift(Measurement):
    """Inputs: the weights before and after a merge, and the features' layout. It needs no labels."""

    kind = "drift"
    ridge: float = 1.0
    rank: int = 512

    def measure(self, lesson: Lesson, *inputs: Posterior) -> Posterior:
        before, after, layout = inputs
        reader = Reader(lesson.model, layout, lesson.classes, lesson.examples, lesson.validation)
        return self.fit(reader, before, after).stored()

    def fit(self, reader: Reader, before: Posterior, after: Posterior) -> Drift:
        old, new = (reader.sample(weights, ()).features for weights in (before, after))
        return Drift.fit(old, new, self.ridge, self.rank)


@dataclass(frozen=True)
class SumMoments(Derivation):
    """Inputs: the moments so far, then any drift to carry them by, then any task's own moments to add."""

    kind = "sum"
    decay: float = 1.0

    def derive(self, *inputs: Posterior) -> Posterior:
        moments = Moments.of(inputs[0]).decayed(self.decay)
        for one in inputs[1:]:
            moments = moments + Moments.of(one) if one.classes else Drift.of(one)(moments)
        return moments.stored()
