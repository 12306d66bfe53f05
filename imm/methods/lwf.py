"""Learning without forgetting (Li and Hoiem 2016)."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from imm.errors import ImmError
from imm.hardware import constant, device_of
from imm.methods.learner import FineTuning, Learner
from imm.methods.lesson import Lesson
from imm.methods.method import Runner, State, TaskOutline
from imm.models.outputs import Inputs, logits_of
from imm.posterior import Posterior
from imm.training.losses import Softmaxes, restrictor


def distillation(logits: Tensor, teacher: Tensor, softmaxes: Softmaxes, temperature: float) -> Tensor:
    """T² times the cross-entropy from the teacher's softened outputs, summed over the softmaxes."""
    losses = []
    for outputs in softmaxes:
        columns = constant(tuple(outputs), logits.device, torch.int64)
        own, wanted = logits.index_select(1, columns), teacher.index_select(1, columns)
        losses.append(nn.functional.cross_entropy(own / temperature, (wanted / temperature).softmax(1)))
    return temperature**2 * torch.stack(losses).sum()


class _KeepRows:
    """Zeroes the gradient of the head's rows that earlier tasks trained."""

    def __init__(self, head: Sequence[Tensor], rows: list[int]) -> None:
        self._head, self._rows = head, rows

    def add_gradient(self) -> None:
        for tensor in self._head:
            assert tensor.grad is not None
            tensor.grad.index_fill_(0, constant(tuple(self._rows), tensor.device, torch.int64), 0)


@dataclass(frozen=True)
class LwF(Learner):
    strength = "lwf"

    lwf: float = 1.0
    """The weight of the distillation loss."""
    lwf_temperature: float = 2.0
    """The temperature of the distillation."""

    def __post_init__(self) -> None:
        self.refuse_negative_options()
        if not self.lwf_temperature:
            raise ImmError("lwf_temperature must be above 0.")

    def learn(self, state: State, task: TaskOutline, run: Runner) -> State:
        recipe = Distilling(self.lwf, self.lwf_temperature, task.earlier) if state.tasks else FineTuning()
        return State(run(recipe, state.weights), tasks=state.tasks + 1)


@dataclass(frozen=True)
class Distilling(LwF):
    earlier: tuple[tuple[str, ...], ...] = ()
    """The classes of each softmax to keep. By default one over all earlier outputs."""

    def train(self, lesson: Lesson, *inputs: Posterior) -> None:
        rows = {name: row for row, name in enumerate(lesson.classes)}
        earlier = [[rows[name] for name in group if name in rows] for group in self.earlier] or [
            list(range(lesson.known))
        ]
        model = lesson.model
        teacher = copy.deepcopy(model).eval()
        _warm_up_new_rows(lesson, earlier)
        restrict = restrictor(lesson.softmaxes, device_of(model))

        def loss(inputs: Inputs, labels: Tensor) -> Tensor:
            logits = logits_of(model, inputs)
            with torch.no_grad():
                before = logits_of(teacher, inputs)
            kept = distillation(logits, before, earlier, self.lwf_temperature)
            return nn.functional.cross_entropy(restrict(logits, labels), labels) + self.lwf * kept

        lesson.train(loss=loss)


def _warm_up_new_rows(lesson: Lesson, earlier: Softmaxes) -> None:
    old = {output for outputs in earlier for output in outputs}
    if not lesson.head or set(lesson.examples.labels.unique().tolist()) <= old:
        return
    trunk = [p for name, p in lesson.model.named_parameters() if p.requires_grad and name not in lesson.head]
    head = [lesson.model.get_parameter(name) for name in lesson.head]
    settings = replace(lesson.settings, epochs=1, weight_decay=0.0, batch_norm="freeze")
    for parameter in trunk:
        parameter.requires_grad_(False)
    lesson.train(settings=settings, penalties=[_KeepRows(head, sorted(old))], progress=None)
    for parameter in trunk:
        parameter.requires_grad_(True)
