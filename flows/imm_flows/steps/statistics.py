"""What is measured on a task's data while it is current, so that merges need no data."""

from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor

from imm.data.examples import Examples
from imm.evaluation.accuracy import batch_size_for
from imm.hardware import Precision
from imm.models.outputs import Inputs
from imm.posterior import Posterior
from imm.statistics.covariance import estimate_covariances
from imm.statistics.fisher.estimate import estimate_fisher
from imm_flows.steps.data import DATA_CODE, Split
from imm_flows.steps.network import Network
from imm_flows.steps.step import Step, Values
from imm_flows.steps.work import Work
from imm_flows.store.records import Refs


class Statistic(Step):
    network: Network
    weights: Refs
    split: Split
    examples: int | None
    seed: int

    def code(self) -> tuple[str, ...]:
        return (__name__, Network.__module__, *DATA_CODE)

    def batches(self, examples: Examples, work: Work) -> Iterator[tuple[Inputs, Tensor]]:
        if self.examples is not None and self.examples < len(examples):
            order = torch.randperm(len(examples), generator=torch.Generator().manual_seed(self.seed))
            examples = examples.select(order[: self.examples].sort().values)
        work.run.metric("examples", len(examples))
        size = batch_size_for(examples)
        for number, batch in enumerate(examples.batches(size, device=work.device)):
            work.bar(number * size, len(examples))
            yield batch


class Fisher(Statistic):
    kind: ClassVar[str] = "fisher"

    estimator: str
    softmax: tuple[str, ...] | None
    """The classes of the softmax that the task was trained with, if not all."""
    precision: Precision

    def compute(self, work: Work) -> Values:
        weights = work.load(self.weights)
        rows = {name: row for row, name in enumerate(weights.classes)}
        # Only the empirical Fisher reads labels, so the others can take any task's inputs.
        labelled = self.estimator == "empirical"
        fisher = estimate_fisher(
            work.model(self.network, weights).to(memory_format=torch.contiguous_format),
            self.batches(self.split.labelled_for(weights.classes) if labelled else self.split.examples(), work),
            self.estimator,
            outputs=None if self.softmax is None else [rows[name] for name in self.softmax],
            precision=self.precision,
            seed=self.seed,
        )
        work.save(Posterior({}, fisher))
        mass = {name: tensor.sum().item() for name, tensor in fisher.items()}
        work.run.metric("trace", sum(mass.values()))
        return {"mass": mass}


class Covariances(Statistic):
    kind: ClassVar[str] = "covariances"

    def compute(self, work: Work) -> Values:
        model = work.model(self.network, work.load(self.weights))
        covariances = estimate_covariances(model, self.batches(self.split.examples(), work), seed=self.seed)
        work.save(Posterior({}, covariances=covariances))
        return {"layers": list(covariances)}
