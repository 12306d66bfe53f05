"""The paper's L2 transfer and drop transfer (Lee et al. 2017)."""

from collections.abc import Sequence
from dataclasses import dataclass

from imm.errors import ImmError
from imm.methods.learner import FineTuning
from imm.methods.lesson import Lesson
from imm.posterior import Posterior
from imm.training.descent import Penalty
from imm.training.transfer import L2Transfer, drop_transfer


@dataclass(frozen=True)
class WithL2(FineTuning):
    strength = "l2"

    l2: float = 1e-3
    """λ, which holds the weights near the last task's."""

    def __post_init__(self) -> None:
        self.refuse_negative_options()

    def penalties(self, lesson: Lesson) -> Sequence[Penalty]:
        return [L2Transfer(lesson.model, self.l2, dict.fromkeys(lesson.head, lesson.known))]

    def train(self, lesson: Lesson, *inputs: Posterior) -> None:
        lesson.train(penalties=self.penalties(lesson))


@dataclass(frozen=True)
class WithDrop(FineTuning):
    drop: float = 0.5
    """The share of nodes that fall back to the last task's weights at each step."""

    def __post_init__(self) -> None:
        self.refuse_negative_options()
        if self.drop >= 1:
            raise ImmError(f"drop must be below 1, not {self.drop}.")

    def penalties(self, lesson: Lesson) -> Sequence[Penalty]:
        return []

    def train(self, lesson: Lesson, *inputs: Posterior) -> None:
        penalties = self.penalties(lesson)
        with drop_transfer(lesson.model, self.drop, lesson.sample()) as uncovered:
            lesson.notes["without_drop_transfer"] = uncovered
            lesson.train(penalties=penalties)


@dataclass(frozen=True)
class WithL2AndDrop(WithDrop, WithL2):
    def penalties(self, lesson: Lesson) -> Sequence[Penalty]:
        return WithL2.penalties(self, lesson)
