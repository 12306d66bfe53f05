"""Running a method's steps as plain calls. The pipeline runs each measurement through `measured` too."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from imm.data.examples import Examples, concatenate
from imm.errors import ImmError
from imm.hardware import fast_products, keep_freed_memory
from imm.methods.lesson import Lesson
from imm.methods.method import Derivation, Measurement, Recipe, TaskOutline
from imm.models.head import add_classes, load_posterior
from imm.models.per_task import PerTaskNetwork
from imm.posterior import Posterior
from imm.seeds import seeded
from imm.training.settings import Training


class TaskExamples(NamedTuple):
    classes: Sequence[str]
    """The names that the labels index."""
    train: Examples
    validation: Examples


def measured(
    recipe: Measurement,
    inputs: Sequence[Posterior],
    model: nn.Module,
    tasks: Sequence[TaskExamples],
    settings: Training,
    seed: int,
    own_softmax: bool,
    **facilities: Any,
) -> Posterior:
    """Prepare the lesson and take the measurement. The model holds the first input's weights.

    With `own_softmax`, an example competes only among its own task's classes. `facilities` go to the `Lesson`.
    """
    keep_freed_memory()
    start = inputs[0]
    classes = tuple(dict.fromkeys([*start.classes, *(name for task in tasks for name in task.classes)]))
    position = {name: row for row, name in enumerate(classes)}
    rows = [[position[name] for name in task.classes] for task in tasks]
    labelled = list(zip(tasks, map(torch.tensor, rows), strict=True))
    with seeded(seed), fast_products():
        if recipe.adds_classes and not isinstance(model, PerTaskNetwork):
            add_classes(model, start.head, start.classes, classes)
        lesson = Lesson(
            model,
            concatenate([task.train.relabel(own) for task, own in labelled]),
            concatenate([task.validation.relabel(own) for task, own in labelled]),
            settings,
            seed=seed,
            head=start.head,
            known=len(start.classes),
            softmaxes=rows if own_softmax else (),
            classes=classes if recipe.adds_classes else tuple(start.classes),
            preprocessing=start.details.get("preprocessing"),
            **facilities,
        )
        return _checked(recipe, recipe.measure(lesson, *inputs))


def derived(recipe: Derivation, inputs: Sequence[Posterior]) -> Posterior:
    with fast_products():
        return _checked(recipe, recipe.derive(*inputs))


def _checked(recipe: Recipe, result: object) -> Posterior:
    if not isinstance(result, Posterior):
        raise ImmError(f"{type(recipe).__name__} must return a Posterior, not {type(result).__name__}.")
    return result


@dataclass(frozen=True)
class DirectRunner:
    """Runs the steps of one task on this model, whose weights they overwrite. Labels index `classes`."""

    model: nn.Module
    classes: Sequence[str]
    train: Examples
    validation: Examples
    settings: Training
    seed: int = 0
    task_identity: bool = False

    def __post_init__(self) -> None:
        labels = torch.cat([self.train.labels, self.validation.labels])
        if not len(self.train) or labels.min() < 0 or labels.max() >= len(self.classes):
            raise ImmError(f"A task needs training examples, with labels from 0 to {len(self.classes) - 1}.")

    @property
    def task(self) -> TaskOutline:
        return TaskOutline(tuple(map(str, self.classes)), len(self.train))

    def __call__(self, recipe: Recipe, *inputs: Posterior) -> Posterior:
        if isinstance(recipe, Derivation):
            return derived(recipe, inputs)
        model, task = self.model, TaskExamples(self.task.classes, self.train, self.validation)
        load_posterior(model, inputs[0])
        device = next(model.parameters(), torch.empty(0)).device  # a network that grows may start with nothing
        trainable = {name: parameter.requires_grad for name, parameter in model.named_parameters()}
        modes = {module: module.training for module in model.modules()}
        try:
            return measured(recipe, inputs, model, [task], self.settings, self.seed, self.task_identity, device=device)
        finally:
            # In the pipeline each step gets a new network, so one step must leave nothing for the next here either.
            model.zero_grad()
            for name, parameter in model.named_parameters():
                parameter.requires_grad_(trainable.get(name, parameter.requires_grad))
            for module, mode in modes.items():
                module.training = mode
