"""A learner of one's own, with its own state and option: synaptic intelligence (Zenke et al. 2017).

In a study file:  learners: [synaptic.py:Synaptic]  and  transfer: {stiffness: 0.5}
"""

from dataclasses import dataclass

import torch

import imm
from imm.methods.ewc import ElasticPenalty


class PathIntegral:
    """Adds up how much each weight's steps have lowered the loss. The loop calls it after each backward pass."""

    def __init__(self, model):
        self.weights = dict(model.named_parameters())
        self.start = {name: weight.detach().clone() for name, weight in self.weights.items()}
        self.last = {name: (start, torch.zeros_like(start)) for name, start in self.start.items()}
        self.gain = {name: torch.zeros_like(start) for name, start in self.start.items()}

    @torch.no_grad()
    def add_gradient(self):
        for name, weight in self.weights.items():
            before, gradient = self.last[name]
            self.gain[name] -= gradient * (weight - before)
            self.last[name] = weight.clone(), torch.zeros_like(weight) if weight.grad is None else weight.grad.clone()

    @torch.no_grad()
    def importance(self, floor):
        self.add_gradient()  # counts the last step
        moved = {name: (weight - self.start[name]) ** 2 for name, weight in self.weights.items()}
        return {name: self.gain[name].clamp(min=0) / (moved[name] + floor) for name in moved}


@dataclass(frozen=True)
class Synaptic(imm.Method, imm.Measurement):
    kind = "train"
    strength = "stiffness"

    stiffness: float = 1.0
    floor: float = 0.1

    def learn(self, state, task, run):
        trained = run(self, state.weights, *state.statistics.values())
        statistics = {**state.statistics, f"task {state.tasks + 1}": trained}
        return imm.State(trained, statistics=statistics, tasks=state.tasks + 1)

    def measure(self, lesson, weights, *earlier):
        path = PathIntegral(lesson.model)
        # An interrupted run starts again, since a checkpoint would not hold the integral.
        springs = ElasticPenalty(lesson.model, self.stiffness, earlier, anchor=weights)
        lesson.train(penalties=[path, springs], checkpoint=None)
        return lesson.snapshot() | imm.Posterior({}, fisher=path.importance(self.floor))
