"""The learner of the controls whose trunk does not move."""

from imm.training.lesson import Lesson


def keep_trunk(lesson: Lesson) -> None:
    lesson.notes["training"] = "none"
