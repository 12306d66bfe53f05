"""What running a step needs to know about it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import torch

from imm_flows.display import Bar
from imm_flows.store.records import Record
from imm_flows.store.store import Store
from imm_flows.store.writer import RunWriter


@dataclass(frozen=True)
class Facilities:
    """What the process that computes a step provides."""

    store: Store
    run: RunWriter
    device: torch.device
    bar: Bar
    known: Mapping[str, Record]
    """The steps of this flow run so far, by run id."""


class Runnable(Protocol):
    @property
    def kind(self) -> str: ...

    @property
    def label(self) -> str: ...

    def key(self) -> str: ...

    def experiment(self) -> str: ...

    def perform(self, facilities: Facilities) -> Record:
        """Compute the step, and finish its run."""

    def forget_files(self) -> None:
        """Make this process read the data again, since it may have changed."""


# Plain classes, since Prefect searches and copies the tuples, dataclasses and models that a task takes or returns.
class Job:
    def __init__(self, step: Runnable, key: str) -> None:
        self.step, self.key, self.name = step, key, step.label or step.kind


class Found:
    def __init__(self, record: Record, *, cached: bool) -> None:
        self.record, self.cached = record, cached
