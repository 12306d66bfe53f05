"""One batch's way into a project: read it, learn it, and judge the candidate."""

from collections import Counter
from dataclasses import replace
from typing import Any

from imm.errors import ImmError
from imm.evaluation.gate import Check
from imm.seeds import derive_seed
from imm.training.loop import DivergedError
from imm_flows.config.model import Model
from imm_flows.execution.runner import Runner
from imm_flows.projects.config import Project
from imm_flows.projects.decision import Decision, verdict_of
from imm_flows.projects.inbox import Batch
from imm_flows.projects.ledger import Ledger
from imm_flows.projects.observation import Observation
from imm_flows.projects.package import Package
from imm_flows.projects.update import Judge, Update
from imm_flows.steps.auto_stage import AutoStage, check_known_classes
from imm_flows.steps.data import BatchData, Part, Split, expected_by
from imm_flows.steps.network import Network
from imm_flows.steps.start import File, Start
from imm_flows.steps.work import open_posterior
from imm_flows.store.records import Refs, json_digest

IMAGE_MODEL = Model(name="resnet18.a1_in1k", pretrained=True)
# A pretrained network sees too little in tiny images, and gains nothing from enlarging them much.
SMALLEST_SIDE, LARGEST_SIDE = 64, 224
PARTS: tuple[Part, ...] = ("train", "validation", "test")


class Absorption:
    def __init__(self, run: Runner, project: Project, ledger: Ledger, batch: Batch, *, accept: bool = False) -> None:
        self.run, self.project, self.ledger, self.batch = run, project, ledger, batch
        self.parent, self.accept = ledger.champion, accept
        self.champion = Update.model_validate(run.store.record(self.parent.run_id).step) if self.parent else None
        self.previous = self.champion.weights if self.champion else ()
        self.state = open_posterior(run.store, self.previous) if self.previous else None
        self.model = project.model or (IMAGE_MODEL if batch.path.is_dir() else Model())

    def __call__(self) -> Decision:
        """A fault of the batch is a verdict. Any other raises, and the batch stays pending."""
        expected = {} if self.state else expected_by(self.model)
        try:
            data = self._read(expected)
            train, validation, held_out = (data.splits(part)[0] for part in PARTS)
            if not len(held_out.examples()):
                raise ImmError(f"{self.batch.path} is too small to judge: no class has two examples.")
            if not self.state:
                check_known_classes(self.model.classes, train)
        except ImmError as error:
            return Decision("bad", str(error))
        examples = json_digest([train.digest, validation.digest, held_out.digest])
        seen = self._observe((train, validation, held_out))
        if twin := next((one for one in self.ledger.lineage if one.examples == examples), None):
            return Decision("duplicate", f"absorbed as {twin.batch}", examples, seen)

        project, name, sequence = self.project, self.batch.name, data.sequence()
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
                seed=derive_seed(project.seed, examples),
                label=f"{project.name} · {name}",
            )
        except DivergedError as error:
            return Decision("rejected", str(error), examples, seen)
        judge = Judge(
            label=f"gate {project.name} · {name}",
            network=network,
            candidate=candidate,
            champion=self.previous,
            learnt=(train, validation),
            held_out=held_out,
            holdout=holdout,
            bounds=project.gate,
        )
        judged = self.run(judge)
        checks = [Check(**check) for check in judged.values["checks"]]
        seen = Observation.model_validate(seen.model_dump() | judged.values["observed"])
        verdict, reason = verdict_of(checks, accept=self.accept)
        decision = Decision(verdict, reason, examples, seen, checks, network, candidate, judged.ref)
        if verdict != "absorbed":
            return decision
        weights = stage.complete(candidate, (validation, held_out), f"{project.name} · {name}")
        package = Package(
            label=f"model {project.name} · {name}", network=network, weights=weights, on_cpu=project.device == "cpu"
        )
        return replace(decision, weights=weights, model=self.run(package).ref)

    def _observe(self, splits: tuple[Split, ...]) -> Observation:
        counts = Counter(split.classes[label] for split in splits for label in split.examples().labels.tolist())
        known = self.state.classes if self.state else ()
        passed_over, unread = self.batch.beside_class_folders()
        return Observation(
            files_read=len(self.batch.files) - len(passed_over) - len(unread),
            passed_over=passed_over,
            unread=unread,
            new_classes={name: counts[name] for name in splits[0].classes if name not in known},
            known_classes={name: counts[name] for name in splits[0].classes if name in known},
        )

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
