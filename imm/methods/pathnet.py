"""PathNet (Fernando et al. 2017), as a perceptron."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor, nn

from imm.methods.learner import Learner
from imm.methods.lesson import Lesson
from imm.models.outputs import Inputs
from imm.models.per_task import PerTaskNetwork
from imm.posterior import Posterior
from imm.seeds import derive_seed
from imm.training.descent import make_optimizer
from imm.training.loop import train

LAYERS, MODULES, ACTIVE, UNITS = 3, 10, 3, 20
POPULATION, BATCHES, BATCH_SIZE = 64, 50, 16
LEAST_GENERATIONS = 20


class PathNet(PerTaskNetwork):
    """Layers of small modules. Each task has a head, and a path that sums a few modules a layer."""

    paths: Tensor

    def __init__(self, input_shape: Sequence[int]) -> None:
        super().__init__(input_shape)
        widths = [self.inputs, *[UNITS] * (LAYERS - 1)]
        self.grid = nn.ModuleList(nn.Linear(width, UNITS) for width in widths for _ in range(MODULES))
        self.register_buffer("paths", torch.zeros(0, LAYERS, ACTIVE, dtype=torch.long))

    def add_task(self, outputs: int) -> None:
        self.heads.append(nn.Linear(UNITS, outputs))
        self.paths = torch.cat([self.paths, self.paths.new_zeros(1, LAYERS, ACTIVE)])

    def modules_on(self, path: Tensor) -> list[list[nn.Module]]:
        genes = enumerate(path.tolist())
        return [[self.grid[layer * MODULES + gene] for gene in sorted(set(own))] for layer, own in genes]

    def task_logits(self, inputs: Tensor, task: int) -> Tensor:
        hidden = inputs.flatten(1)
        for modules in self.modules_on(self.paths[task]):
            hidden = torch.stack([module(hidden) for module in modules]).relu().sum(0)
        logits: Tensor = self.heads[task](hidden)
        return logits

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.cat([self.task_logits(inputs, task) for task in range(len(self.heads))], 1)


def mutated(path: Tensor) -> Tensor:
    """Move each gene, with probability 1 / (N·L), by an integer from −2 to 2."""
    moves = torch.randint(-2, 3, path.shape) * (torch.rand(path.shape) < 1 / (ACTIVE * LAYERS))
    return (path + moves) % MODULES


@dataclass(frozen=True)
class EvolvingPaths(Learner):
    own_model = PathNet

    def train(self, lesson: Lesson, *inputs: Posterior) -> None:
        """Run binary tournaments on about as many examples as the study's epochs hold, then train the winner."""
        network = cast(PathNet, lesson.model)
        frozen = {module for path in network.paths for layer in network.modules_on(path) for module in layer}
        network.requires_grad_(False)
        for module in network.grid:
            if module not in frozen:
                cast(nn.Linear, module.requires_grad_(True)).reset_parameters()
        network.add_task(len(lesson.softmaxes[0]))
        network.to(lesson.device)
        first_output = min(lesson.softmaxes[0])
        settings = replace(lesson.settings, epochs=1, batch_size=BATCH_SIZE, schedule="constant")
        optimizer = make_optimizer(network, settings)
        hits: list[Tensor] = []

        def loss(inputs: Inputs, labels: Tensor) -> Tensor:
            logits = network.task_logits(cast(Tensor, inputs), -1)
            hits.append(logits.argmax(1) == labels - first_output)
            return nn.functional.cross_entropy(logits, labels - first_output)

        def fitness(path: Tensor, seed: int) -> float:
            network.paths[-1] = path
            hits.clear()
            some = lesson.examples.select(torch.randperm(len(lesson.examples))[: BATCHES * BATCH_SIZE])
            train(network, some, settings, seed=seed, loss=loss, optimizer=optimizer)
            return torch.cat(hits).float().mean().item()

        population = torch.randint(MODULES, (POPULATION, LAYERS, ACTIVE))
        budget = lesson.settings.epochs * len(lesson.examples) // (2 * BATCHES * BATCH_SIZE)
        best = (-1.0, population[0])
        for generation in range(max(budget, LEAST_GENERATIONS)):
            pair = torch.randperm(POPULATION)[:2].tolist()
            scores = {one: fitness(population[one], derive_seed(lesson.seed, generation, one)) for one in pair}
            loser, winner = sorted(pair, key=scores.__getitem__)
            population[loser] = mutated(population[winner])
            if scores[winner] >= best[0]:
                best = (scores[winner], population[winner].clone())
        # Later tournaments moved modules that the best path shares, so it gets one pass of its own.
        network.paths[-1] = best[1]
        lesson.train(settings=replace(lesson.settings, epochs=1), loss=loss, optimizer=optimizer)
        lesson.notes["path"] = best[1].tolist()
