"""What a step that reads one task's data is given."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from imm.data.examples import Examples
from imm.models.outputs import Inputs
from imm.posterior import Posterior
from imm.training.loop import Progress, train
from imm.training.losses import Softmaxes, cross_entropy
from imm.training.settings import Training


@dataclass(frozen=True)
class Lesson:
    model: nn.Module
    """Holds the starting weights, with a row for each new class. The learner changes it in place."""
    examples: Examples
    """Labels index the model's outputs."""
    validation: Examples
    settings: Training
    seed: int = 0
    head: Sequence[str] = ()
    known: int = 0
    """How many of the head's rows the starting weights had."""
    softmaxes: Softmaxes = ()
    device: torch.device | str = "cpu"
    progress: Progress | None = None
    checkpoints: Iterator[Path] = iter(())
    """A file for each run of the training loop in turn, so that an interrupted lesson can go on."""
    notes: dict[str, Any] = field(default_factory=dict)
    """Plain values that the learner wants recorded."""
    classes: tuple[str, ...] = ()
    """The name of each output."""
    preprocessing: Mapping[str, Any] | None = None
    """How inputs are prepared, as stored with the starting weights."""
    bar: Callable[[int, int], None] = lambda done, planned: None
    """Shows how far a pass over the examples has come."""

    def snapshot(self, **details: Any) -> Posterior:
        """The model as it is now, with the notes so far and these details."""
        prepared = {} if self.preprocessing is None else {"preprocessing": self.preprocessing}
        return Posterior(
            self.model.state_dict(),
            classes=self.classes,
            head=self.head,
            count=len(self.examples),
            details={**prepared, **self.notes, **details},
        )

    def train(self, **changes: Any) -> None:
        """Run the training loop on this lesson, with any of its arguments replaced."""
        arguments: dict[str, Any] = {
            "settings": self.settings,
            "seed": self.seed,
            "loss": cross_entropy(self.model, self.softmaxes),
            "progress": self.progress,
            "checkpoint": next(self.checkpoints, None),
        }
        train(self.model, self.examples, **arguments | changes)

    def sample(self) -> Inputs:
        """Two inputs, for tracing the model."""
        few = self.examples.select(torch.arange(min(2, len(self.examples))))
        return next(iter(few.batches(2, device=self.device)))[0]
