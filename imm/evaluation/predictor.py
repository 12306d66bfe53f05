"""A classifier that takes raw images, table rows or texts, and answers with class names."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import pandas as pd
import torch
from pandas.api.internals import create_dataframe_from_blocks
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
        logits, novelty = (one.numpy().astype(np.float64) for one in outputs)
        chances = np.exp(logits - logits.max(1, keepdims=True))
        chances /= chances.sum(1, keepdims=True)
        # Logits give the order, since the probabilities of unlikely classes all round to zero.
        best = logits.argmax(1)[:, None] if top == 1 else np.argsort(-logits, 1, stable=True)[:, :top]
        rows = np.arange(len(best))
        columns: dict[str, np.ndarray] = {}
        for place, chosen in enumerate(best.T):
            suffix = f"_{place + 1}" if place else ""
            columns |= {f"prediction{suffix}": self._names[chosen], f"probability{suffix}": chances[rows, chosen]}
        if self.has_novelty:
            columns |= {"novelty": novelty, "novel": novelty > NOVEL_ABOVE}
        if probabilities:
            columns |= {f"probability of {name}": column for name, column in zip(self._names, chances.T, strict=True)}
        return _frame_of(columns, pd.RangeIndex(len(best)) if index is None else index)

    @cached_property
    def _names(self) -> np.ndarray:
        return np.array(list(self.classes.values()), object)


def joined(parts: Iterable[Outputs]) -> Outputs:
    logits, novelty = map(torch.cat, zip(*parts, strict=True))
    return logits, novelty


def _frame_of(columns: Mapping[str, np.ndarray], index: pd.Index) -> pd.DataFrame:
    """pandas's own constructor inspects each column, which for one row costs a fifth as much as a ResNet-18."""
    by_type: dict[np.dtype, list[int]] = {}
    arrays = list(columns.values())
    for place, array in enumerate(arrays):
        by_type.setdefault(array.dtype, []).append(place)
    blocks = [(np.array([arrays[place] for place in places]), np.array(places)) for places in by_type.values()]
    frame: pd.DataFrame = create_dataframe_from_blocks(blocks, index, _header(tuple(columns)).view())
    return frame


@lru_cache(maxsize=16)
def _header(names: tuple[str, ...]) -> pd.Index:
    return pd.Index(names)
