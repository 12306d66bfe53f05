"""The paper's four learners."""

from collections.abc import Sequence

from imm.methods.lesson import Lesson
from imm.training.descent import Penalty
from imm.training.transfer import L2Transfer, drop_transfer


def learn_plainly(lesson: Lesson) -> None:
    lesson.train()


def learn_with_l2(lesson: Lesson, *, l2: float) -> None:
    lesson.train(penalties=[_anchor(lesson, l2)])


def learn_with_drop(lesson: Lesson, penalties: Sequence[Penalty] = (), *, drop: float) -> None:
    with drop_transfer(lesson.model, drop, lesson.sample()) as uncovered:
        lesson.notes["without_drop_transfer"] = uncovered
        lesson.train(penalties=penalties)


def learn_with_both(lesson: Lesson, *, l2: float, drop: float) -> None:
    learn_with_drop(lesson, [_anchor(lesson, l2)], drop=drop)


def _anchor(lesson: Lesson, strength: float) -> L2Transfer:
    return L2Transfer(lesson.model, strength, dict.fromkeys(lesson.head, lesson.known))
