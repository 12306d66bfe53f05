"""The gate's judgement of a candidate, and the record of an update."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import ClassVar

import torch
from torch import Tensor, nn

from imm.data.examples import Examples
from imm.errors import ImmError
from imm.evaluation import gate
from imm.evaluation.accuracy import logit_batches
from imm.evaluation.bounds import Gate
from imm_flows.projects.config import Project
from imm_flows.projects.ledger import Verdict, experiment_of
from imm_flows.steps.data import DATA_CODE, Split
from imm_flows.steps.network import Network
from imm_flows.steps.step import Pointer, Step, Values
from imm_flows.steps.work import Work
from imm_flows.store.records import Ref, Refs


class Judge(Step):
    kind: ClassVar[str] = "gate"

    network: Network
    candidate: Refs
    champion: Refs
    held_out: Split
    holdout: Split | None
    bounds: Gate

    def code(self) -> tuple[str, ...]:
        return (__name__, gate.__name__, Network.__module__, *DATA_CODE)

    def compute(self, work: Work) -> Values:
        checks = list(self._checks(work))
        for check in checks:
            work.run.metric("".join(letter for letter in check.name if letter not in "()'"), check.value)
        return {"checks": [asdict(check) for check in checks]}

    def _checks(self, work: Work) -> Iterator[gate.Check]:
        candidate = work.load(self.candidate)
        model = work.model(self.network, candidate)
        examples = self.held_out.labelled_for(candidate.classes)
        logits = _logits(model, examples)
        yield gate.check_signal(self.bounds, logits, examples.labels)
        if not self.champion:
            return
        champion = work.load(self.champion)
        serving = work.model(self.network, champion)
        yield gate.check_batch(self.bounds, logits, _logits(serving, examples), examples.labels)
        if error := candidate.details["carry_error"]:
            yield gate.check_carry(self.bounds, error)
        kept = self.holdout.classes if self.holdout else ()
        if self.holdout and set(kept) & set(champion.classes):
            examples = self.holdout.labelled_for(list(dict.fromkeys([*champion.classes, *kept])))
            examples = examples.select((examples.labels < len(champion.classes)).nonzero().flatten())
            yield from gate.check_holdout(
                self.bounds, _logits(model, examples), _logits(serving, examples), examples.labels
            )
        if others := [name for name in champion.classes if name not in kept]:
            yield from gate.check_estimate(self.bounds, candidate, champion, others)


def _logits(model: nn.Module, examples: Examples) -> Tensor:
    return torch.cat([logits.float().cpu() for logits, _ in logit_batches(model, examples)])


class Update(Pointer):
    """What became of one batch. It counts once the project's ledger names it."""

    kind: ClassVar[str] = "update"

    project: str
    number: int
    batch: str
    batch_digest: str
    verdict: Verdict
    reason: str = ""
    parent: str = ""
    """The run id of the update that made the champion."""
    network: Network | None = None
    weights: Refs = ()
    """The candidate, with its running sums."""
    gate: Ref | None = None
    model: Ref | None = None

    def network_in(self, project: Project) -> Network:
        """The architecture. Code is taken from where the project file says, never from the store."""
        stored = self.network
        assert stored
        if project.model is None and stored.is_users_code:
            raise ImmError(f"{project.name} was trained with the model {stored.name}. Name it under `model`.")
        return Network.describe(project.model, stored.input_shape, stored.outputs) if project.model else stored

    def experiment(self) -> str:
        return experiment_of(self.project)

    def params(self) -> Mapping[str, object]:
        return {name: value for name, value in super().params().items() if not name.startswith("network.")}

    def compute(self, work: Work) -> Values:
        work.link([*self.weights, *filter(None, [self.gate, self.model])])
        if self.gate:
            for name, value in work.store.resolve(self.gate).data.metrics.items():
                work.run.metric(name, value)
        return {"verdict": self.verdict}
