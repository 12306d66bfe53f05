"""Learning without forgetting (Li and Hoiem 2016)."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from imm.hardware import device_of
from imm.methods.lesson import Lesson
from imm.models.outputs import Inputs, logits_of
from imm.training.losses import Softmaxes, restrictor


def distillation(logits: Tensor, teacher: Tensor, softmaxes: Softmaxes, temperature: float) -> Tensor:
    """T² times the cross-entropy from the teacher's softened outputs, summed over the softmaxes."""
    losses = [
        nn.functional.cross_entropy(
            logits[:, list(outputs)] / temperature, (teacher[:, list(outputs)] / temperature).softmax(1)
        )
        for outputs in softmaxes
    ]
    return temperature**2 * torch.stack(losses).sum()


class _KeepRows:
    """Zeroes the gradient of the head's rows that earlier tasks trained."""

    def __init__(self, head: Sequence[Tensor], rows: list[int]) -> None:
        self._head, self._rows = head, rows

    def add_gradient(self) -> None:
        for tensor in self._head:
            assert tensor.grad is not None
            tensor.grad[self._rows] = 0


def learn_with_lwf(lesson: Lesson, *, lwf: float, lwf_temperature: float) -> None:
    model = lesson.model
    teacher = copy.deepcopy(model).eval()
    _warm_up_new_rows(lesson)
    restrict = restrictor(lesson.softmaxes, device_of(model))

    def loss(inputs: Inputs, labels: Tensor) -> Tensor:
        logits = logits_of(model, inputs)
        with torch.no_grad():
            before = logits_of(teacher, inputs)
        kept = distillation(logits, before, lesson.earlier_softmaxes, lwf_temperature)
        return nn.functional.cross_entropy(restrict(logits, labels), labels) + lwf * kept

    lesson.train(loss=loss)


def _warm_up_new_rows(lesson: Lesson) -> None:
    old = {output for outputs in lesson.earlier_softmaxes for output in outputs}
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
