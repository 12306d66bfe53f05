"""The gate's judgement of a candidate, and the record of an update."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from imm.data.examples import Examples
from imm.errors import ImmError
from imm.evaluation import gate
from imm.evaluation.accuracy import logit_batches
from imm.evaluation.bounds import Gate
from imm_flows.display import console
from imm_flows.projects.config import Project
from imm_flows.projects.ledger import TURNED_DOWN, Verdict, experiment_of, storable
from imm_flows.projects.observation import Confusion, Observation, Tally
from imm_flows.projects.ownership import other_inbox
from imm_flows.projects.registry import open_project
from imm_flows.steps.data import DATA_CODE, Split
from imm_flows.steps.network import Network
from imm_flows.steps.step import Pointer, Step, Values
from imm_flows.steps.work import Work
from imm_flows.store.records import STEPS_EXPERIMENT, Ref, Refs
from imm_flows.store.store import Store

MOST_CONFUSIONS = 20


class Judge(Step):
    kind: ClassVar[str] = "gate"

    network: Network
    candidate: Refs
    champion: Refs
    learnt: tuple[Split, ...]
    held_out: Split
    holdout: Split | None
    bounds: Gate

    def code(self) -> tuple[str, ...]:
        return (__name__, gate.__name__, Network.__module__, *DATA_CODE)

    def compute(self, work: Work) -> Values:
        checks = list(self._checks(work))
        for check in checks:
            work.run.metric("".join(letter for letter in check.name if letter not in "()'"), check.value)
        return {"checks": [asdict(check) for check in checks], "observed": self._observed(work)}

    def _observed(self, work: Work) -> Values:
        """The fields of an `Observation` that need a model."""
        after = _tallies(self._answers(work, self.candidate, [self.held_out]))
        before = self._answers(work, self.champion, [*self.learnt, self.held_out]) if self.champion else Counter()
        mistakes = [Confusion(*pair, count) for pair, count in before.most_common() if pair[0] != pair[1]]
        return {
            "class_accuracy": {name: tally.accuracy for name, tally in after.items()},
            "before": _tallies(before),
            "confusions": mistakes[:MOST_CONFUSIONS],
        }

    def _answers(self, work: Work, weights: Refs, splits: Sequence[Split]) -> Counter[tuple[str, str]]:
        """How often each class that the model knows was given each name."""
        posterior = work.load(weights)
        model, names = work.model(self.network, posterior), posterior.classes
        answers: Counter[tuple[str, str]] = Counter()
        for split in splits:
            examples = split.labelled_for(list(dict.fromkeys([*names, *split.classes])))
            if len(examples := examples.select((examples.labels < len(names)).nonzero().flatten())):
                pairs = zip(examples.labels.tolist(), _logits(model, examples).argmax(1).tolist(), strict=True)
                answers.update((names[label], names[prediction]) for label, prediction in pairs)
        return answers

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


def _tallies(answers: Counter[tuple[str, str]]) -> dict[str, Tally]:
    totals: Counter[str] = Counter()
    for (label, _), count in answers.items():
        totals[label] += count
    return {label: Tally(answers[label, label], total) for label, total in totals.items()}


def _logits(model: nn.Module, examples: Examples) -> Tensor:
    return torch.cat([logits.float().cpu() for logits, _ in logit_batches(model, examples)])


class Update(Pointer):
    """What became of one batch. It counts once the project's ledger names it."""

    kind: ClassVar[str] = "update"

    project: str
    number: int
    batch: str
    batch_digest: str
    verdict: Verdict | Literal["merged"]
    reason: str = ""
    accepted: bool = False
    observation: Observation | None = None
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
        # A stored step must be FINISHED, which MLflow shows as a green tick. So a batch that was turned down has
        # its record among the steps, and a failed row in the project's table.
        return STEPS_EXPERIMENT if self.verdict in TURNED_DOWN else experiment_of(self.project)

    def params(self) -> Mapping[str, object]:
        settings = Pointer.params(self.model_copy(update={"network": None, "observation": None}))
        seen = self.observation.params() if self.observation else {}
        return {**settings, **{name: storable(text) for name, text in seen.items()}}

    def compute(self, work: Work) -> Values:
        work.link([*self.weights, *filter(None, [self.gate, self.model])])
        checks = work.store.resolve(self.gate).data.metrics if self.gate else {}
        for name, value in (checks | (self.observation.metrics() if self.observation else {})).items():
            work.run.metric(name, value)
        return {"verdict": self.verdict}


def champion_update(store: Store, project: Project) -> Update:
    """The update whose model the alias points to, with the network as the project file describes it."""
    registry = open_project(store, project)
    registry.check_champion_is_ours()
    if (champion := registry.ledger.champion) is None:
        raise ImmError(f"{project.name} has no champion yet. `imm update` makes one from the inbox.")
    # A machine that only predicts has no inbox at all.
    if project.inbox.exists() and (other := other_inbox(registry)):
        console.print(f"The project {project.name} is fed from {other}, not from {project.inbox}.", soft_wrap=True)
    update = Update.model_validate(store.record(champion.run_id).step)
    return update.model_copy(update={"network": update.network_in(project)})
