"""The simplest kind of method: one training step a task, from the last task's weights."""

from dataclasses import dataclass, fields

from imm.errors import ImmError
from imm.methods.lesson import Lesson
from imm.methods.method import Measurement, Method, Runner, State, TaskOutline
from imm.posterior import Posterior


@dataclass(frozen=True)
class Learner(Method, Measurement):
    """A method that is also the recipe of its training step."""

    kind = "train"

    def learn(self, state: State, task: TaskOutline, run: Runner) -> State:
        # Before the first task there is nothing to protect, so learners share that step.
        recipe = self if state.tasks or self.own_model or self.sees_all_tasks else FineTuning()
        return State(run(recipe, state.weights), tasks=state.tasks + 1)

    def measure(self, lesson: Lesson, *inputs: Posterior) -> Posterior:
        self.train(lesson, *inputs[1:])
        return lesson.snapshot()

    def train(self, lesson: Lesson, *inputs: Posterior) -> None:
        """Change `lesson.model` in place. `inputs` are what the step was given besides the weights."""
        raise NotImplementedError

    def refuse_negative_options(self) -> None:
        for option in fields(self):
            if isinstance(value := getattr(self, option.name), int | float) and not value >= 0:
                raise ImmError(f"{option.name} must be 0 or more, not {value}.")


@dataclass(frozen=True)
class FineTuning(Learner):
    """The paper's weight transfer."""

    allows_independent = True

    def train(self, lesson: Lesson, *inputs: Posterior) -> None:
        lesson.train()
