"""A study's data and network, described so that steps can refer to them."""

from imm_flows.steps.data import StudyData, expected_by
from imm_flows.steps.network import Network
from imm_flows.steps.start import File
from imm_flows.studies.config import Study


class Setting:
    def __init__(self, study: Study) -> None:
        self.data = StudyData(tasks=study.tasks, **expected_by(study.model))
        sequence = self.data.sequence()
        self.model = model = study.model.for_inputs(sequence.preprocessing.kind)
        self.task_identity = model.head == "per-task"
        self.train = self.data.splits("train", self.task_identity)
        self.validation = self.data.splits("validation", self.task_identity)
        self.test = self.data.splits("test", self.task_identity)
        self.preprocessing = sequence.preprocessing.to_json()
        self.input_shape = sequence.input_shape
        self.checkpoint = File.at(model.checkpoint) if model.checkpoint else None
        if model.head == "fixed":
            self.first_classes = sequence.classes
        elif study.independent:
            # The head starts with only the classes that all tasks share. Each task adds outputs for its own classes, so
            # that a merge does not average those with the untrained outputs of other tasks.
            shared = set.intersection(*(set(split.classes) for split in self.train))
            self.first_classes = tuple(name for name in self.train[0].classes if name in shared)
        else:
            self.first_classes = () if model.start == "earlier-task" else self.train[0].classes
        outputs = len(model.classes or self.first_classes or self.train[0].classes)
        self.network = Network.describe(model, self.input_shape, outputs)

    @property
    def scenario(self) -> str:
        if self.task_identity:
            return "task-incremental"
        same = len({frozenset(split.classes) for split in self.train}) == 1
        return "domain-incremental" if same else "class-incremental"
