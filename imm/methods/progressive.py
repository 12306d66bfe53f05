"""Progressive networks (Rusu et al. 2016), as a perceptron."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from imm.methods.learner import Learner
from imm.methods.lesson import Lesson
from imm.models.per_task import PerTaskNetwork
from imm.posterior import Posterior


class ProgressiveNetwork(PerTaskNetwork):
    """A column for each task. Each layer also reads the previous layer of every earlier column."""

    def __init__(self, input_shape: Sequence[int], hidden: Sequence[int] = (800, 800)) -> None:
        super().__init__(input_shape)
        self.hidden = tuple(hidden)
        self.columns = nn.ModuleList()

    def add_task(self, outputs: int) -> None:
        columns = len(self.columns) + 1
        widths = [self.inputs, *(columns * width for width in self.hidden)]
        self.columns.append(nn.ModuleList(map(nn.Linear, widths, self.hidden)))
        self.heads.append(nn.Linear(widths[-1], outputs))

    def forward(self, inputs: Tensor) -> Tensor:
        activations: list[list[Tensor]] = [[] for _ in self.hidden]
        logits = []
        for column, head in zip(self.columns, self.heads, strict=True):
            below = inputs.flatten(1)
            for layer, level in zip(cast(nn.ModuleList, column), activations, strict=True):
                level.append(layer(below).relu())
                below = torch.cat(level, 1)
            logits.append(head(below))
        return torch.cat(logits, 1)


@dataclass(frozen=True)
class Progressive(Learner):
    own_model = ProgressiveNetwork

    def train(self, lesson: Lesson, *inputs: Posterior) -> None:
        network = cast(ProgressiveNetwork, lesson.model)
        network.requires_grad_(False)
        network.add_task(len(lesson.softmaxes[0]))
        network.to(lesson.device)
        lesson.train()
