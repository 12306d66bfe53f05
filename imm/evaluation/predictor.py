"""A classifier that takes raw images, table rows or texts, and answers with class names."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from imm.data.examples import Examples, from_encoded
from imm.data.kind import Preprocessing
from imm.data.passes import in_order
from imm.data.unlabelled import numbered
from imm.errors import ImmError
from imm.hardware import device_of, fast_products
from imm.models.classifier import Classifier
from imm.models.outputs import Inputs, logits_of, output_of
from imm.posterior import Posterior

NOVEL_ABOVE = 1.0
Outputs = tuple[Tensor, Tensor]
"""The logits of the classes that compete, and each input's novelty, which is NaN if the model has no measure of it."""


def served_classes(posterior: Posterior) -> dict[int, str]:
    """The name of each output, except for classes that have too few examples so far."""
    unserved = set(posterior.details.get("unserved", ()))
    return {row: name for row, name in enumerate(posterior.classes) if name not in unserved}


@dataclass(frozen=True)
class Predictor:
    model: nn.Module
    """In evaluation mode."""
    preprocessing: Preprocessing
    classes: Mapping[int, str]
    """The name of each output that competes."""

    @property
    def has_novelty(self) -> bool:
        return isinstance(self.model, Classifier) and self.model.novelty is not None

    def predict(self, model_input: pd.DataFrame, top: int = 1, probabilities: bool = False) -> pd.DataFrame:
        """Take a table's rows, or an `image` column of files' bytes, plain or in base64. Answers keep their index.

        `top` adds the next likeliest classes, and `probabilities` a column for every class.
        """
        return self.answers(self.outputs(model_input), top, probabilities, model_input.index)

    def outputs(self, frame: pd.DataFrame) -> Outputs:
        frame, step = numbered(frame), self.preprocessing.rows_at_once
        parts = [] if len(frame) else [(torch.empty(0, len(self.classes)), torch.empty(0))]
        for start in range(0, len(frame), step):
            encoded = self.preprocessing.encode(frame.iloc[start : start + step], "The input")
            parts += self.run(from_encoded(encoded, self.preprocessing))
        return joined(parts)

    def run(self, examples: Examples) -> Iterator[Outputs]:
        """The outputs for runs of prepared examples, in order."""
        with_products = fast_products()(torch.no_grad()(self.outputs_of))
        for (logits, novelty), _ in in_order(with_products, examples, device_of(self.model)):
            yield logits.cpu(), novelty.cpu()

    def outputs_of(self, inputs: Inputs) -> Outputs:
        """The outputs for one batch of the model's own inputs."""
        if isinstance(self.model, Classifier):
            logits, novelty = output_of(self.model.with_novelty, inputs)
        else:
            logits = logits_of(self.model, inputs)
            novelty = torch.full_like(logits[:, 0], torch.nan)
        rows = torch.tensor(list(self.classes), dtype=torch.int64, device=logits.device)
        return logits.index_select(1, rows).float(), novelty.float()

    def answers(
        self, outputs: Outputs, top: int = 1, probabilities: bool = False, index: pd.Index | None = None
    ) -> pd.DataFrame:
        if top < 1:
            raise ImmError(f"top must be at least 1, not {top}.")
        if not self.classes:
            raise ImmError("No class has enough examples to be served yet.")
        logits, novelty = outputs
        names, chances = np.array(list(self.classes.values()), object), logits.softmax(1, torch.float64).numpy()
        # Logits give the order, since the probabilities of unlikely classes all round to zero.
        best = logits.topk(min(top, len(names))).indices.numpy()
        columns: dict[str, Any] = {}
        for place, chosen in enumerate(best.T):
            suffix = f"_{place + 1}" if place else ""
            columns[f"prediction{suffix}"] = names[chosen]
            columns[f"probability{suffix}"] = chances[np.arange(len(chosen)), chosen]
        if self.has_novelty:
            scores = novelty.numpy().astype(np.float64)
            columns |= {"novelty": scores, "novel": scores > NOVEL_ABOVE}
        if probabilities:
            columns |= {f"probability of {name}": column for name, column in zip(names, chances.T, strict=True)}
        return pd.DataFrame(columns, index, copy=False)


def joined(parts: Iterable[Outputs]) -> Outputs:
    logits, novelty = map(torch.cat, zip(*parts, strict=True))
    return logits, novelty
