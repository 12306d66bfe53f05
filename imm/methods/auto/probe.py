"""Measuring how well a pretrained network's features already do, before any time is spent on training."""

from dataclasses import dataclass

from imm.methods.auto.calibration import fair_part, first_ridge
from imm.methods.auto.sample import Reader
from imm.methods.lesson import Lesson
from imm.methods.method import Measurement
from imm.posterior import Posterior
from imm.statistics.discriminant import Discriminant
from imm.statistics.moments import Moments


@dataclass(frozen=True)
class Probe(Measurement):
    """Inputs: the weights and the features' layout. The result is how many of the task's examples they get wrong."""

    kind = "probe"

    def measure(self, lesson: Lesson, *inputs: Posterior) -> Posterior:
        weights, layout = inputs
        reader = Reader(lesson.model, layout, lesson.classes, lesson.examples, lesson.validation)
        sample = reader.sample(weights, lesson.classes)
        moments = Moments.measure(lesson.classes, sample.features, sample.labels)
        sample, error = sample[fair_part(sample, moments, 2, unseen=True)], 1.0
        if len(sample):
            scores = Discriminant(moments, first_ridge(moments)).left_out(sample.features, sample.labels)[0]
            error = float((scores.argmax(1) != sample.labels).float().mean())
        return Posterior({}, details={"mistakes": error * (len(lesson.examples) + len(lesson.validation))})
