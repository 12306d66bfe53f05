"""Elastic weight consolidation (Kirkpatrick et al. 2017) and its online form (Schwarz et al. 2018)."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from imm.methods.lesson import Lesson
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


def learn_with_ewc(lesson: Lesson, *, ewc: float) -> None:
    lesson.train(penalties=[ElasticPenalty(lesson.model, ewc, lesson.earlier)])


def learn_with_online_ewc(lesson: Lesson, *, ewc: float, ewc_decay: float) -> None:
    weights = [ewc_decay**age for age in reversed(range(len(lesson.earlier)))]
    lesson.train(penalties=[ElasticPenalty(lesson.model, ewc, lesson.earlier, weights, lesson.earlier[-1])])
