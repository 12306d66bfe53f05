"""The learner of the controls whose trunk does not move."""

from imm.methods.lesson import Lesson


def keep_trunk(lesson: Lesson) -> None:
    lesson.notes["training"] = "none"
