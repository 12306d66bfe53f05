"""Elastic weight consolidation (Kirkpatrick et al. 2017) and its online form (Schwarz et al. 2018)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from imm.errors import ImmError
from imm.methods.learner import FineTuning, Learner
from imm.methods.lesson import Lesson
from imm.methods.method import Runner, State, TaskOutline
from imm.methods.statistics import Fisher
from imm.posterior import Posterior


class ElasticPenalty:
    """(λ/2) Σₖ wₖFₖ(θ − μₖ)², or with `anchor` the same around that one posterior's mean.

    The gradient is linear in θ, so a step costs the same however many tasks came before.
    """

    def __init__(
        self,
        model: nn.Module,
        strength: float,
        earlier: Sequence[Posterior],
        weights: Sequence[float] | None = None,
        anchor: Posterior | None = None,
    ) -> None:
        self._tasks = list(zip(earlier, weights or [1.0] * len(earlier), strict=True))
        self._strength, self._anchor = strength, anchor
        self._parameters = {name: now for name, now in model.named_parameters() if now.requires_grad}
        self._lines = []
        for name, now in self._parameters.items():
            slope, offset = torch.zeros_like(now), torch.zeros_like(now)
            for stiffness, centre in self._springs(name):
                slope += stiffness
                offset += stiffness * centre
            self._lines.append((now, slope, offset))

    def value(self) -> Tensor:
        energies = [
            (stiffness * (now - centre) ** 2).sum() / 2
            for name, now in self._parameters.items()
            for stiffness, centre in self._springs(name)
        ]
        return torch.stack(energies).sum()

    @torch.no_grad()
    def add_gradient(self) -> None:
        for now, slope, offset in self._lines:
            if now.grad is not None:
                now.grad.addcmul_(slope, now).sub_(offset)

    def _springs(self, name: str) -> Iterator[tuple[Tensor, Tensor]]:
        now = self._parameters[name]
        for posterior, weight in self._tasks:
            stiffness = self._strength * weight * _padded(posterior.fisher[name], now)
            yield stiffness, _padded((self._anchor or posterior).mean[name], now)


def _padded(tensor: Tensor, like: Tensor) -> Tensor:
    """Add zero rows for the classes that came later."""
    if tensor.shape == like.shape:
        return tensor.to(like)
    return torch.cat([tensor.to(like), like.new_zeros(len(like) - len(tensor), *like.shape[1:])])


@dataclass(frozen=True)
class EWC(Learner):
    """Its state holds each task's weights and Fisher."""

    strength = "ewc"

    ewc: float = 1000.0
    """λ, which holds the weights that earlier tasks need."""

    def __post_init__(self) -> None:
        self.refuse_negative_options()

    def learn(self, state: State, task: TaskOutline, run: Runner) -> State:
        earlier = state.statistics.values()
        weights = run(self if earlier else FineTuning(), state.weights, *earlier)
        return self.adopt(replace(state, weights=weights), task, run)

    def adopt(self, state: State, task: TaskOutline, run: Runner) -> State:
        posterior = state.weights | run(task.statistics.get(Fisher.kind, Fisher()), state.weights)
        statistics = {**state.statistics, f"task {state.tasks + 1}": posterior}
        return State(state.weights, statistics=statistics, tasks=state.tasks + 1)

    def train(self, lesson: Lesson, *inputs: Posterior) -> None:
        lesson.train(penalties=[ElasticPenalty(lesson.model, self.ewc, inputs)])


@dataclass(frozen=True)
class OnlineEWC(EWC):
    ewc_decay: float = 1.0
    """The share of its Fisher that is kept from one task to the next."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ewc_decay > 1:
            raise ImmError(f"ewc_decay must be at most 1, not {self.ewc_decay}.")

    def train(self, lesson: Lesson, *inputs: Posterior) -> None:
        weights = [self.ewc_decay**age for age in reversed(range(len(inputs)))]
        lesson.train(penalties=[ElasticPenalty(lesson.model, self.ewc, inputs, weights, inputs[-1])])
