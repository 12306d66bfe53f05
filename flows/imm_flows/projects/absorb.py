"""One batch's way into a project: read it, learn it, judge the candidate, and commit the verdict."""

import os
from dataclasses import replace
from typing import Any

from imm.errors import ImmError
from imm.evaluation.gate import Check
from imm.seeds import derive_seed
from imm.training.loop import DivergedError
from imm_flows.config.model import Model
from imm_flows.execution.runner import Runner
from imm_flows.projects.config import Project
from imm_flows.projects.inbox import Batch
from imm_flows.projects.ledger import Entry, Ledger, Verdict
from imm_flows.projects.package import MODEL_FOLDER, Package
from imm_flows.projects.update import Judge, Update
from imm_flows.steps.auto_stage import AutoStage, check_known_classes
from imm_flows.steps.data import BatchData, Part, expected_by
from imm_flows.steps.network import Network
from imm_flows.steps.start import File, Start
from imm_flows.steps.work import open_posterior
from imm_flows.store.records import Ref, Refs, json_digest
from imm_flows.store.store import unless_it_exists

IMAGE_MODEL = Model(name="resnet18.a1_in1k", pretrained=True)
# A pretrained network sees too little in tiny images, and gains nothing from enlarging them much.
SMALLEST_SIDE, LARGEST_SIDE = 64, 224
PARTS: tuple[Part, ...] = ("train", "validation", "test")


class Absorption:
    def __init__(self, run: Runner, project: Project, ledger: Ledger, batch: Batch) -> None:
        self.run, self.project, self.ledger, self.batch = run, project, ledger, batch
        self.parent, self.number = ledger.champion, len(ledger.entries) + 1
        self.champion = Update.model_validate(run.store.record(self.parent.run_id).step) if self.parent else None
        self.previous = self.champion.weights if self.champion else ()
        self.state = open_posterior(run.store, self.previous) if self.previous else None
        self.model = project.model or (IMAGE_MODEL if batch.path.is_dir() else Model())
        self.checks: list[Check] = []
        self.examples = ""

    def __call__(self) -> Entry | None:
        """Return the committed entry, or None if the batch changed meanwhile.

        A fault of the batch is a verdict. Any other raises, and the batch stays pending.
        """
        expected = {} if self.state else expected_by(self.model)
        try:
            data = self._read(expected)
            train, validation, held_out = (data.splits(part)[0] for part in PARTS)
            if not len(held_out.examples()):
                raise ImmError(f"{self.batch.path} is too small to judge: no class has two examples.")
            if not self.state:
                check_known_classes(self.model.classes, train)
        except ImmError as error:
            return self._commit("bad", reason=str(error))
        self.examples = json_digest([train.digest, validation.digest, held_out.digest])
        if twin := next((one for one in self.ledger.lineage if one.examples == self.examples), None):
            return self._commit("duplicate", reason=f"absorbed as {twin.batch}")

        project, name, sequence = self.project, self.batch.path.name, data.sequence()
        preprocessing = sequence.preprocessing.to_json()
        holdout = None
        if project.holdout and self.state:
            holdout = data.model_copy(update={"path": project.holdout, "held_out": 0}).splits("train")[0]
        start: Refs = ()
        if self.champion:
            network = self.champion.network_in(project)
        else:
            network = Network.describe(self.model, sequence.input_shape, len(self.model.classes or train.classes))
            step = Start(
                label=f"start {project.name}",
                network=network,
                checkpoint=File.at(self.model.checkpoint) if self.model.checkpoint else None,
                sample=train,
                preprocessing=preprocessing,
                kept=self.model.classes or None,
                classes=train.classes,
                seed=project.seed,
            )
            start = (self.run(step).ref,)
        training = replace(project.training, precision=self.run.precision(project.training.precision))
        stage = AutoStage(self.run, network, training, project.auto)
        try:
            candidate = stage(
                start,
                self.previous,
                train,
                validation,
                moves=project.method == "auto" or not (self.state or self.model.has_weights),
                pretrained=self.model.has_weights,
                seed=derive_seed(project.seed, self.examples),
                label=f"{project.name} · {name}",
            )
        except DivergedError as error:
            return self._commit("rejected", reason=str(error))
        judge = Judge(
            label=f"gate {project.name} · {name}",
            network=network,
            candidate=candidate,
            champion=self.previous,
            held_out=held_out,
            holdout=holdout,
            bounds=project.gate,
        )
        judged = self.run(judge)
        self.checks = [Check(**check) for check in judged.values["checks"]]
        made: dict[str, Any] = {"network": network, "weights": candidate, "gate": judged.ref}
        if failed := [str(check) for check in self.checks if not check.passed]:
            return self._commit("rejected", reason="; ".join(failed), **made)
        made["weights"] = stage.complete(candidate, (validation, held_out), f"{project.name} · {name}")
        package = Package(label=f"model {project.name} · {name}", network=network, weights=made["weights"])
        return self._commit("absorbed", model=self.run(package).ref, **made)

    def _read(self, expected: dict[str, Any]) -> BatchData:
        project = self.project
        data = BatchData(
            path=self.batch.path,
            label=project.label,
            ignore=project.ignore,
            held_out=project.held_out,
            seed=project.seed,
        )
        if self.state:
            return data.model_copy(
                update={"preprocessing": self.state.details["preprocessing"], "known": self.state.classes}
            )
        size = project.image_size
        if size is None and project.model is None and (shape := data.sequence().input_shape) and len(shape) == 3:
            size = min(max(2 * min(shape[1:]), SMALLEST_SIDE), LARGEST_SIDE)
        return data.model_copy(update={**expected, "image_size": size})

    def _commit(self, verdict: Verdict, reason: str = "", **made: Any) -> Entry | None:
        if self.batch.has_changed():
            return None
        name, reason = self.batch.path.name, reason[:1000]
        update = Update(
            label=f"{self.number}: {name} {verdict}",
            project=self.project.name,
            number=self.number,
            batch=name,
            batch_digest=self.batch.digest,
            verdict=verdict,
            reason=reason,
            parent=self.parent.run_id if self.parent else "",
            **made,
        )
        run_id = self.run(update).ref.run_id
        entry = Entry(
            number=self.number,
            verdict=verdict,
            parent=self.parent.number if self.parent else None,
            run_id=run_id,
            batch=name,
            digest=self.batch.digest,
            examples=self.examples,
            judging=self.project.judging,
            version=self._register(update.model, run_id) if update.model else None,
            reason=reason,
        )
        os.sync()  # the batch may be deleted once this commits, so a power cut must not take the artifacts
        self.ledger.commit(entry)
        return entry

    def _register(self, model: Ref, run_id: str) -> int:
        """Add a version that names the update, unless a run that was cut short already has."""
        client, name = self.run.store.client, self.project.name
        with unless_it_exists():
            client.create_registered_model(name)
        # A server accepts a version only from the run that holds its files.
        holder = self.run.store.resolve(model).info
        for version in client.search_model_versions(f"run_id = '{holder.run_id}'"):
            if version.tags.get("update") == run_id:
                return int(version.version)
        source, tags = f"{holder.artifact_uri}/{MODEL_FOLDER}", {"batch": self.batch.path.name, "update": run_id}
        return int(client.create_model_version(name, source, holder.run_id, tags).version)
