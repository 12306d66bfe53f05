"""A method: one function from a state and a task to the next state, which asks a runner for each step."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

from imm.methods.lesson import Lesson
from imm.posterior import Posterior


@dataclass(frozen=True)
class Measurement:
    """A step that reads the current task's data. Every number that decides its result is a field."""

    kind: ClassVar[str]

    def measure(self, lesson: Lesson, *inputs: Posterior) -> Posterior:
        """`lesson.model` holds the first input's weights, with an output for each class so far."""
        raise NotImplementedError


@dataclass(frozen=True)
class Derivation:
    """A step that reads stored tensors alone, so that it can be computed again once the data is gone."""

    kind: ClassVar[str]
    exact: ClassVar[bool] = False
    """Whether it gives the same bits on any machine. A linear solver does not."""

    def derive(self, *inputs: Posterior) -> Posterior:
        raise NotImplementedError


Recipe = Measurement | Derivation


class Runner(Protocol):
    """Runs steps for the current task: as plain calls in the library, and as cached tasks in the pipeline."""

    def __call__(self, recipe: Recipe, *inputs: Posterior) -> Posterior:
        """Each input is a part of the state, or what this runner has returned."""


@dataclass(frozen=True)
class State:
    """All that a method keeps from one task to the next."""

    weights: Posterior
    """The network, with its class names and preprocessing. Before the first task, the starting weights."""
    head: Posterior | None = None
    """What answers in the place of the network's own last layer, if anything does."""
    statistics: Mapping[str, Posterior] = field(default_factory=dict)
    """Whatever else the next task needs, by name."""
    own: Mapping[str, Posterior] = field(default_factory=dict)
    """What the last task alone contributed. Only merging again reads it."""
    tasks: int = 0
    """How many tasks have been learnt."""


@dataclass(frozen=True)
class TaskOutline:
    """What a method may know about a task without running a step."""

    classes: tuple[str, ...]
    examples: int


@dataclass(frozen=True)
class Method:
    """Its fields are its options."""

    def learn(self, state: State, task: TaskOutline, run: Runner) -> State:
        raise NotImplementedError
