"""0.1.0's `auto` as one step, until it is rewritten as a method."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from imm.methods.auto.stage import learn_task
from imm.methods.lesson import Lesson
from imm.methods.method import Measurement, Method, Runner, State, TaskOutline
from imm.posterior import Posterior


@dataclass(frozen=True)
class Auto(Method, Measurement):
    kind = "train"
    own_merge = True
    name: ClassVar[Any] = "auto"

    decay: float = 1.0
    plain_head: bool = False
    pretrained: bool = False

    def learn(self, state: State, task: TaskOutline, run: Runner) -> State:
        return State(run(self, state.weights), tasks=state.tasks + 1)

    def measure(self, lesson: Lesson, *inputs: Posterior) -> Posterior:
        previous = inputs[0] if inputs[0].moments else None
        given = (lesson.model, previous, lesson.classes, lesson.examples, lesson.validation, lesson.settings)
        learnt = learn_task(*given, method=self.name, seed=lesson.seed, **vars(self))
        return replace(learnt, details={**learnt.details, "preprocessing": lesson.preprocessing})


@dataclass(frozen=True)
class Frozen(Auto):
    name = "frozen"


@dataclass(frozen=True)
class Untrained(Auto):
    name = "untrained"
    random_start = True
