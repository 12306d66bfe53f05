"""The statistics that merges need, measured on a task's data while that task is current."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from imm.evaluation.accuracy import batch_size_for
from imm.hardware import pick_precision
from imm.methods.lesson import Lesson
from imm.methods.method import Measurement
from imm.models.outputs import Inputs
from imm.posterior import Posterior
from imm.statistics.covariance import estimate_covariances
from imm.statistics.fisher.estimate import estimate_fisher


@dataclass(frozen=True)
class Statistic(Measurement):
    adds_classes = False

    examples: int | None = 2000
    """Measure on a seeded subset of this many training examples, or on all with None."""
    seed: int = 0

    def batches(self, lesson: Lesson) -> Iterator[tuple[Inputs, Tensor]]:
        examples = lesson.examples
        if self.examples is not None and self.examples < len(examples):
            order = torch.randperm(len(examples), generator=torch.Generator().manual_seed(self.seed))
            examples = examples.select(order[: self.examples].sort().values)
        lesson.notes["examples"] = len(examples)
        size = batch_size_for(examples)
        for number, batch in enumerate(examples.batches(size, device=lesson.device)):
            lesson.bar(number * size, len(examples))
            yield batch


@dataclass(frozen=True)
class Fisher(Statistic):
    kind = "fisher"

    estimator: str = "auto"
    """exact, sampled, empirical, or auto for exact up to `most_exact` classes and sampled beyond."""
    most_exact: int = 20
    softmax: tuple[str, ...] = ()
    """The classes that the softmax covers, if not those that the task is trained with."""

    def measure(self, lesson: Lesson, *inputs: Posterior) -> Posterior:
        trained = lesson.softmaxes[0] if lesson.softmaxes else None
        outputs = [lesson.classes.index(name) for name in self.softmax] or trained
        affordable = "exact" if len(outputs or lesson.classes) <= self.most_exact else "sampled"
        lesson.notes["estimator"] = estimator = affordable if self.estimator == "auto" else self.estimator
        fisher = estimate_fisher(
            lesson.model.to(memory_format=torch.contiguous_format),
            self.batches(lesson),
            estimator,
            outputs=outputs,
            precision=pick_precision(lesson.settings.precision, torch.device(lesson.device)),
            seed=self.seed,
        )
        mass = {name: tensor.sum().item() for name, tensor in fisher.items()}
        lesson.notes.update(mass=mass, trace=sum(mass.values()))
        return Posterior({}, fisher)


@dataclass(frozen=True)
class Covariances(Statistic):
    kind = "covariances"

    def measure(self, lesson: Lesson, *inputs: Posterior) -> Posterior:
        return Posterior({}, covariances=estimate_covariances(lesson.model, self.batches(lesson), seed=self.seed))
