"""What is measured on a task's data while it is current, so that merges need no data."""

from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor

from imm.data.examples import Examples
from imm.evaluation.accuracy import batch_size_for
from imm.models.outputs import Inputs
from imm.posterior import Posterior
from imm.statistics.covariance import estimate_covariances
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


class Covariances(Statistic):
    kind: ClassVar[str] = "covariances"

    def compute(self, work: Work) -> Values:
        model = work.model(self.network, work.load(self.weights))
        covariances = estimate_covariances(model, self.batches(self.split.examples(), work), seed=self.seed)
        work.save(Posterior({}, covariances=covariances))
        return {"layers": list(covariances)}
