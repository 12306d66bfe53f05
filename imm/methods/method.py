"""A method: one function from a state and a task to the next state, which asks a runner for each step."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, Protocol

from torch import nn

from imm.methods.lesson import Lesson
from imm.posterior import Posterior


@dataclass(frozen=True)
class Measurement:
    """A step that reads the current task's data. Every number that decides its result is a field."""

    kind: ClassVar[str] = "measure"
    adds_classes: ClassVar[bool] = True
    """Whether the head first gets a row for each new class. If not, new classes' labels lie beyond its outputs."""

    def measure(self, lesson: Lesson, *inputs: Posterior) -> Posterior:
        """`lesson.model` holds the first input's weights, with an output for each class so far."""
        raise NotImplementedError


@dataclass(frozen=True)
class Derivation:
    """A step that reads stored tensors alone, so that it can be computed again once the data is gone."""

    kind: ClassVar[str] = "derive"
    exact: ClassVar[bool] = False
    """Whether it gives the same bits on any machine. A linear solver does not."""
    tolerance: ClassVar[float] = 1e-5
    """Otherwise, by how much of its norm each tensor may differ between machines."""

    def derive(self, *inputs: Posterior) -> Posterior:
        raise NotImplementedError


Recipe = Measurement | Derivation


class Runner(Protocol):
    """Runs steps for the current task: as plain calls in the library, and as cached tasks in the pipeline."""

    def __call__(self, recipe: Recipe, *inputs: Posterior) -> Posterior:
        """Each input is a part of the state, what this runner has returned, or several of those joined by `|`."""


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
    earlier: tuple[tuple[str, ...], ...] = ()
    """The classes of each softmax that earlier tasks trained, if that is not one over all the network's outputs."""
    statistics: Mapping[str, Measurement] = field(default_factory=dict)
    """How a study measures this task's `fisher` and `covariances`. A method that uses these shares their steps."""


@dataclass(frozen=True)
class Method:
    """Its fields are its options."""

    own_merge: ClassVar[bool] = False
    """Whether its state is already the merge of all tasks, so that a study merges nothing for it."""
    sees_all_tasks: ClassVar[bool] = False
    """Whether it learns all tasks so far at once, from the starting weights."""
    own_model: ClassVar[type[nn.Module] | None] = None
    """The network that it brings. Such a method needs task identity, and has no merge."""
    random_start: ClassVar[bool] = False
    """Whether it starts from random weights, whatever the study's model has."""
    allows_independent: ClassVar[bool] = False
    """Whether each task can be learnt from the starting weights alone."""
    strength: ClassVar[str | None] = None
    """The option that tuning varies."""

    def learn(self, state: State, task: TaskOutline, run: Runner) -> State:
        raise NotImplementedError

    def adopt(self, state: State, task: TaskOutline, run: Runner) -> State:
        """The state after a task that the starting weights have already learnt."""
        return self.learn(state, task, run) if self.own_merge else replace(state, tasks=state.tasks + 1)
