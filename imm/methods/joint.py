"""The control that sees all tasks' data at once."""

import copy
from dataclasses import dataclass, replace

import torch

from imm.errors import ImmError
from imm.evaluation.accuracy import score
from imm.methods.learner import FineTuning
from imm.methods.lesson import Lesson
from imm.posterior import Posterior
from imm.seeds import derive_seed


@dataclass(frozen=True)
class Joint(FineTuning):
    """Train in rounds of the study's epochs, each a cosine decay from half the last round's learning rate.

    It stops once validation accuracy no longer rises, and keeps the best round's weights.
    """

    sees_all_tasks = True

    joint_rounds: int = 4
    """The most rounds."""
    joint_gain: float = 0.002
    """A round that gains less validation accuracy than this is the last."""

    def __post_init__(self) -> None:
        if self.joint_rounds < 1:
            raise ImmError(f"joint_rounds must be at least 1, not {self.joint_rounds}.")

    def train(self, lesson: Lesson, *inputs: Posterior) -> None:
        settings = replace(lesson.settings, schedule="cosine")
        buffers = [buffer.clone() for buffer in lesson.model.buffers()]
        accuracies: list[float] = []
        for number in range(self.joint_rounds):
            lesson.train(settings=settings, seed=derive_seed(lesson.seed, number))
            if not len(lesson.validation):
                return
            settings = replace(settings, learning_rate=settings.learning_rate / 2)
            # BatchNorm statistics that the first round learnt would count as an earlier task's, and be frozen.
            if not all(map(torch.equal, buffers, lesson.model.buffers())):
                settings = replace(settings, batch_norm="match")
            accuracy = score(lesson.model, lesson.validation, lesson.softmaxes).accuracy
            gain = accuracy - max(accuracies, default=-1)
            accuracies.append(accuracy)
            if gain > 0:
                best = copy.deepcopy(lesson.model.state_dict())
            if gain < self.joint_gain:
                break
        lesson.notes["validation_accuracy_by_round"] = accuracies
        lesson.model.load_state_dict(best)
