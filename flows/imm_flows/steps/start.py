"""The weights that a sequence starts from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from imm.errors import ImmError
from imm.models.checkpoint import load_checkpoint
from imm.models.head import add_classes, call_order, find_head, resize_head
from imm.models.outputs import Inputs
from imm.models.per_task import PerTaskNetwork
from imm.models.size import within_memory
from imm.posterior import Posterior
from imm.seeds import derive_seed, seeded
from imm_flows.steps.data import Split
from imm_flows.steps.network import Network
from imm_flows.steps.step import Step, Values
from imm_flows.steps.work import Work
from imm_flows.store.records import Content, file_digest, json_digest


class File(Content):
    path: Path

    @classmethod
    def at(cls, path: Path) -> File:
        """A file, a folder of files, or an index with the shards beside it."""
        try:
            folder = path.parent if path.is_file() and path.name.endswith(".index.json") else path
            files = sorted(filter(Path.is_file, folder.iterdir())) if folder.is_dir() else None
            digest = file_digest(path) if files is None else json_digest(list(map(file_digest, files)))
            return cls(digest=digest, path=path.absolute())
        except OSError as error:
            raise ImmError(f"Cannot read {path}: {error.strerror}.") from error


class Start(Step):
    kind: ClassVar[str] = "start"

    network: Network
    checkpoint: File | None
    sample: Split
    """Inputs for finding the head."""
    preprocessing: dict[str, Any]
    kept: tuple[str, ...] | None
    """The names of the network's own outputs, if they stay. No names: they are numbered."""
    classes: tuple[str, ...]
    """The outputs to add to those."""
    seed: int

    def code(self) -> tuple[str, ...]:
        return (__name__, Network.__module__)

    def params(self) -> Mapping[str, object]:
        """Preprocessing can hold a whole tokeniser, which the record keeps."""
        return Step.params(self.model_copy(update={"preprocessing": {"kind": self.preprocessing["kind"]}}))

    def compute(self, work: Work) -> Values:
        details = {"preprocessing": self.preprocessing}
        with seeded(derive_seed(self.seed, "start")):
            with within_memory():
                model = self.network.build(download=True)
            if isinstance(model, PerTaskNetwork):
                work.save(Posterior(model.state_dict(), details=details))
                return {"classes": [], "head": []}
            inputs, _ = next(iter(self.sample.examples().batches(2)))
            head = self._find_head(model, inputs)
            if self.checkpoint:
                load_checkpoint(model, head, self.checkpoint.path)
            classes = self._name_outputs(model, head, call_order(model, inputs)[1].shape[1])
        work.save(Posterior(model.state_dict(), classes=classes, head=head, details=details))
        return {"classes": list(classes), "head": list(head)}

    def _find_head(self, model: nn.Module, inputs: Inputs) -> tuple[str, ...]:
        try:
            return find_head(model, inputs)
        except ImmError:
            raise
        except Exception as error:
            shape = list(self.network.input_shape or inputs)
            raise ImmError(
                f"Model '{self.network.name}' cannot run on inputs of {shape}: {type(error).__name__}: {error}"
            ) from error

    def _name_outputs(self, model: nn.Module, head: tuple[str, ...], outputs: int) -> tuple[str, ...]:
        if self.kept is not None:
            kept = self.kept or tuple(f"start/{output}" for output in range(outputs))
            if len(kept) != outputs:
                raise ImmError(
                    f"The starting network has {outputs} outputs, for {len(kept)} classes. "
                    "Name each of its outputs in model.classes."
                )
            return add_classes(model, head, kept, self.classes)
        if not head and outputs != len(self.classes):
            raise ImmError(
                f"The model has {outputs} outputs for {len(self.classes)} classes, and does not end in a linear "
                "layer that could be resized. Let its factory take `num_classes`."
            )
        if head and (outputs != len(self.classes) or self.checkpoint or self.network.pretrained):
            resize_head(model, head, 0)
            resize_head(model, head, len(self.classes))
        return self.classes
