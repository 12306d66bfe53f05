"""The control that sees all tasks' data at once."""

import copy
from dataclasses import replace

from imm.evaluation.accuracy import score
from imm.methods.lesson import Lesson
from imm.seeds import derive_seed

MOST_ROUNDS = 4
# A round that gains less validation accuracy than this has converged.
LEAST_GAIN = 0.002


def learn_jointly(lesson: Lesson) -> None:
    """Train in rounds of the study's epochs, each a cosine decay from half the last round's step size.

    Stops once validation accuracy no longer rises, and keeps the best round's weights.
    """
    accuracies: list[float] = []
    for number in range(MOST_ROUNDS):
        rate = lesson.settings.learning_rate / 2**number
        settings = replace(lesson.settings, schedule="cosine", learning_rate=rate)
        lesson.train(settings=settings, seed=derive_seed(lesson.seed, number))
        if not len(lesson.validation):
            return
        accuracy = score(lesson.model, lesson.validation, lesson.softmaxes).accuracy
        gain = accuracy - max(accuracies, default=-1)
        accuracies.append(accuracy)
        if gain > 0:
            best = copy.deepcopy(lesson.model.state_dict())
        if gain < LEAST_GAIN:
            break
    lesson.notes["validation_accuracy_by_round"] = accuracies
    lesson.model.load_state_dict(best)
