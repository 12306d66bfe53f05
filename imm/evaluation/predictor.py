"""A classifier that takes raw images, table rows or texts, and answers with class names."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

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
from imm.models.classifier import NEVER, Classifier
from imm.models.outputs import Inputs, logits_of, output_of

Outputs = tuple[Tensor, Tensor]
"""Logits, and each input's novelty, which is NaN for a model that has no measure of it."""


@dataclass(frozen=True)
class Predictor:
    model: nn.Module
    """In evaluation mode."""
    preprocessing: Preprocessing
    classes: Mapping[int, str]
    """The name of each output that competes."""

    def predict(self, model_input: pd.DataFrame, top: int = 1, probabilities: bool = False) -> pd.DataFrame:
        """Take a table's rows, or an `image` column of files' bytes, plain or in base64. Answers keep their index.

        `top` adds the next likeliest classes, and `probabilities` a column for every class.
        """
        return self.answers([self.outputs(model_input)], top, probabilities).set_axis(model_input.index)

    def outputs(self, frame: pd.DataFrame) -> Outputs:
        frame, step = numbered(frame), self.preprocessing.rows_at_once
        parts = [(torch.empty(0, max(self.classes) + 1), torch.empty(0))] if frame.empty else []
        for start in range(0, len(frame), step):
            encoded = self.preprocessing.encode(frame.iloc[start : start + step], "The input")
            parts += self.run(from_encoded(encoded, self.preprocessing))
        logits, novelty = map(torch.cat, zip(*parts, strict=True))
        return logits, novelty

    def run(self, examples: Examples) -> Iterator[Outputs]:
        """The outputs for runs of prepared examples, in order."""
        for (logits, novelty), _ in in_order(self._call, examples, device_of(self.model)):
            yield logits.float().cpu(), novelty.float().cpu()

    def answers(self, outputs: Iterable[Outputs], top: int = 1, probabilities: bool = False) -> pd.DataFrame:
        if top < 1:
            raise ImmError(f"top must be at least 1, not {top}.")
        logits, novelty = map(torch.cat, zip(*outputs, strict=True))
        logits, names = logits[:, list(self.classes)], np.array([*self.classes.values(), None], object)
        # A class that is not served has no place in any answer.
        chances = logits.softmax(1).double().masked_fill(is_unserved := logits <= NEVER, -1)
        best = chances.topk(min(top, len(self.classes)))
        chosen, columns = names[best.indices.masked_fill(best.values < 0, -1).numpy()], {}
        for place, likelihood in enumerate(best.values.clamp_min(0).T.numpy()):
            suffix = f"_{place + 1}" if place else ""
            columns |= {f"prediction{suffix}": chosen[:, place], f"probability{suffix}": likelihood}
        if isinstance(self.model, Classifier) and self.model.novelty is not None:
            columns["novelty"] = novelty.double().numpy()
        for row in (~is_unserved.all(0)).nonzero().flatten().tolist() if probabilities else ():
            columns[f"probability of {names[row]}"] = chances[:, row].numpy()
        return pd.DataFrame(columns)

    @torch.no_grad()
    @fast_products()
    def _call(self, inputs: Inputs) -> Outputs:
        if isinstance(self.model, Classifier):
            outputs: Outputs = output_of(self.model.with_novelty, inputs)
            return outputs
        logits = logits_of(self.model, inputs)
        return logits, torch.full_like(logits[:, 0], torch.nan)
