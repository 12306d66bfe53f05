"""A step: a frozen description of one computation, whose key decides whether it is reused."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict

from imm_flows.execution.job import Facilities
from imm_flows.steps.code import code_digest
from imm_flows.steps.data import forget_data
from imm_flows.steps.work import Work
from imm_flows.store.records import STEPS_EXPERIMENT, Record, json_digest, refs_in

Values = dict[str, Any]


class Step(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    kind: ClassVar[str]
    label: str = ""
    """Names the run. Not part of the key."""

    def compute(self, work: Work) -> Values:
        """Save any tensors with `work.save`, and return what else was found."""
        raise NotImplementedError

    def perform(self, facilities: Facilities) -> Record:
        facilities.run.params |= self.params()
        return facilities.run.finish(self.model_dump(mode="json"), self.compute(Work(**vars(facilities))))

    def forget_files(self) -> None:
        forget_data()

    def code(self) -> tuple[str, ...]:
        """The modules or classes that compute this step, apart from the library modules that they import."""
        return (type(self).__module__,)

    def key(self) -> str:
        settings = self.model_dump(mode="json", exclude={"label"}, context="key")
        return json_digest([self.kind, settings, code_digest(self.code())])

    def experiment(self) -> str:
        return STEPS_EXPERIMENT

    def params(self) -> Mapping[str, object]:
        """The settings as MLflow shows them."""
        return dict(_flattened("", self.model_dump(mode="json", exclude={"label"})))


class Pointer(Step):
    """A step that points at runs and files, and so is made anew when one of them has moved."""

    def key(self) -> str:
        return json_digest([self.kind, self.model_dump(mode="json")])


def _flattened(name: str, value: Any) -> Iterator[tuple[str, object]]:
    if name.endswith((".data", ".encoder")):  # these can hold a whole tokeniser or model config
        return
    if isinstance(value, list) and (refs := list(refs_in(value))):
        yield name, " ".join(ref.run_id for ref in refs)
    elif isinstance(value, list) and value and isinstance(value[0], Mapping) and "digest" in value[0]:
        yield name, ", ".join(f"{split['name']} ({split['digest'][:12]})" for split in value)
    elif isinstance(value, Mapping) and name.count(".") < 1 and not name.endswith("options"):
        for key, part in value.items():
            yield from _flattened(f"{name}.{key}".lstrip("."), part)
    elif value not in (None, [], {}):
        yield name, value
