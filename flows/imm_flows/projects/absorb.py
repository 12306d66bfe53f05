"""One batch's way into a project: read it, learn it, and judge the candidate."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from imm.data.batches import Seen
from imm.errors import ImmError
from imm.evaluation.checks import Check, ClassRecord
from imm.methods.auto.method import sizes_in, with_preprocessing
from imm.seeds import derive_seed
from imm.training.loop import DivergedError
from imm_flows.execution.dispatcher import Dispatcher
from imm_flows.projects.config import Project
from imm_flows.projects.decision import Decision, verdict_of
from imm_flows.projects.fingerprints import Fingerprints, read_fingerprints
from imm_flows.projects.inbox import Batch
from imm_flows.projects.judge import Judge
from imm_flows.projects.ledger import Ledger
from imm_flows.projects.observation import Observation
from imm_flows.projects.package import Package
from imm_flows.projects.reading import Examined, ReadBatch, read_batch
from imm_flows.projects.update import Update, state_of
from imm_flows.steps.data import Split
from imm_flows.steps.network import Network
from imm_flows.steps.recipes import describe
from imm_flows.steps.start import File, Start
from imm_flows.steps.task_runner import StoredState, TaskRunner
from imm_flows.steps.tensors import open_posterior
from imm_flows.store.records import json_digest


class Absorption:
    def __init__(
        self, run: Dispatcher, project: Project, ledger: Ledger, batch: Batch, *, accept: bool = False
    ) -> None:
        self.run, self.project, self.ledger, self.batch, self.accept = run, project, ledger, batch, accept
        parent = ledger.champion
        self.champion = Update.model_validate(run.store.record(parent.run_id).step) if parent else None
        served = open_posterior(run.store, self.champion.weights) if self.champion else None
        self.known = tuple(served.classes) if served else ()
        self.preprocessing = served.details["preprocessing"] if served else None
        self.renames = ledger.renames
        self.label = f"{project.name} · {batch.name}"

    def __call__(self) -> Decision:
        """A fault of the batch is a verdict. Any other raises, and the batch stays pending."""
        kept = self.champion.fingerprints if self.champion else {}
        earlier = read_fingerprints(self.run.store, kept)
        try:
            seen = self._seen(earlier)
            read = read_batch(self.project, self.batch.path, self.preprocessing, self.known, self.renames, seen)
            if read.examined and not self.champion:
                _check_starting_classes(read.examined)
        except ImmError as error:
            return Decision("bad", str(error))
        searched = self.ledger.lineage if len(read.repeats) else []
        twins = [one for one in searched if np.isin(read.repeats, earlier.get(one.examples, ())).any()]
        repeats_from = twins[-1].number if twins else None
        if read.examined is None:
            twin, observed = twins[0], self._observed(read)
            return Decision(
                "duplicate", f"absorbed as {twin.batch}", twin.examples, observed, repeats_from=repeats_from
            )
        examples = json_digest([read.examined.train.digest, read.examined.validation.digest, len(kept)])
        try:
            decision = self._judged(read.examined, self._observed(read))
        except DivergedError as error:
            return Decision("rejected", str(error), examples, self._observed(read))
        if decision.verdict != "absorbed":
            return replace(decision, examples=examples)
        assert decision.network and decision.state
        package = Package(
            label=f"model {self.label}",
            network=decision.network,
            weights=decision.state.model,
            on_cpu=self.project.device == "cpu",
        )
        own = self.run(Fingerprints.of(read.fingerprints, f"fingerprints {self.label}")).ref
        decision = replace(decision, examples=examples, repeats_from=repeats_from)
        return replace(decision, model=self.run(package).ref, fingerprints=kept | {examples: own})

    def _seen(self, earlier: Mapping[str, NDArray[np.int64]]) -> Seen:
        """A class that was dropped has only the examples that came after that."""

        def since(number: int) -> NDArray[np.int64]:
            later = (one.examples for one in self.ledger.lineage if one.number > number)
            return np.concatenate([np.zeros(0, np.int64), *(earlier[key] for key in later if key in earlier)])

        drops = {name: one.number for one in reversed(self.ledger.ancestry) for name in one.drops}
        return Seen(since(0), {self.renames.get(name, name): since(number) for name, number in drops.items()})

    def _judged(self, examined: Examined, seen: Observation) -> Decision:
        project, store, holdout = self.project, self.run.store, self._holdout(examined)
        method = replace(project.learning(), pretrained=examined.model.has_weights)
        network, champion = self._champion_or_start(examined)
        seed = derive_seed(project.seed, champion.tasks)
        run = TaskRunner(
            self.run, self.label, network, (examined.train,), (examined.validation,), project.training, seed
        )
        candidate = method.learn(with_preprocessing(champion.open(store), examined.preprocessing, run), run.task, run)
        judge = Judge(
            label=f"gate {self.label}",
            network=network,
            head=describe(method.set_head()),
            candidate=StoredState.of(candidate),
            champion=champion,
            records=self.champion.records if self.champion else {},
            train=examined.train,
            validation=examined.validation,
            holdout=holdout,
            bounds=project.gate,
        )
        judged = self.run(judge)
        found, checks = judged.values, [Check(**check) for check in judged.values["checks"]]
        records = {name: ClassRecord(*record) for name, record in found["records"].items()}
        sizes = sizes_in(candidate)
        measured = {name: found[name] for name in ("before", "confusions", "calibration_error", "drift")}
        measured["class_accuracy"] = {name: record.accuracy for name, record in records.items()}
        measured["unserved_classes"] = {name: size for name, size in sizes.items() if 0 < size < method.least_examples}
        verdict, reason = verdict_of(checks, accept=self.accept)
        return Decision(
            verdict,
            reason,
            observation=Observation.model_validate(seen.model_dump() | measured),
            checks=checks,
            network=network,
            state=judge.candidate,
            records=records,
            gate=judged.ref,
        )

    def _champion_or_start(self, examined: Examined) -> tuple[Network, StoredState]:
        if self.champion and (entry := self.ledger.champion):
            return self.champion.network_in(self.project), state_of(self.run, self.ledger, entry)
        model, train = examined.model, examined.train
        network = Network.describe(model, examined.input_shape, len(model.classes or train.classes))
        step = Start(
            label=f"start {self.project.name}",
            network=network,
            checkpoint=File.at(model.checkpoint) if model.checkpoint else None,
            sample=train,
            preprocessing=examined.preprocessing,
            kept=model.classes or None,
            classes=train.classes,
            seed=self.project.seed,
        )
        return network, StoredState(weights=(self.run(step).ref,))

    def _holdout(self, examined: Examined) -> Split | None:
        if not (self.project.holdout and self.champion):
            return None
        path = self.project.holdout
        kept = read_batch(self.project, path, examined.preprocessing, self.known, self.renames, held_out=0).examined
        return kept.train if kept else None

    def _observed(self, read: ReadBatch) -> Observation:
        counts = read.examined.counts if read.examined else {}
        return Observation(
            files_read=len(read.files.read),
            passed_over=read.files.passed_over,
            unread=read.files.unread,
            new_classes={name: count for name, count in counts.items() if name not in self.known},
            known_classes={name: count for name, count in counts.items() if name in self.known},
            repeated=len(read.repeats),
            notes=read.notes,
        )


def _check_starting_classes(first: Examined) -> None:
    """The head is set from moments, so a class of the checkpoint's that has no examples would be lost."""
    if lost := [name for name in first.model.classes if name not in first.train.classes]:
        raise ImmError(
            f"The starting network knows '{lost[0]}', but the first batch has no example of it, so it would be "
            "forgotten. Include some examples of each of model.classes."
        )
