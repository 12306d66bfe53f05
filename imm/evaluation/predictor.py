"""A classifier that takes raw images, table rows or texts, and answers with class names."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import pandas as pd
import torch
from torch import Tensor, nn

from imm.data.examples import from_encoded
from imm.data.images.pixels import IMAGE_COLUMN as IMAGE_COLUMN
from imm.data.kind import Preprocessing
from imm.data.passes import in_order
from imm.data.unlabelled import numbered
from imm.hardware import device_of
from imm.models.outputs import logits_of


@dataclass(frozen=True)
class Predictor:
    model: nn.Module
    """In evaluation mode."""
    preprocessing: Preprocessing
    classes: Mapping[int, str]
    """The name of each output that competes."""

    def predict(self, model_input: pd.DataFrame) -> pd.DataFrame:
        """Take a table's rows, or an `image` column of files' bytes, plain or in base64. Answers keep their index."""
        return self.name(self.logits(model_input)).set_axis(model_input.index)

    @torch.no_grad()
    def logits(self, frame: pd.DataFrame) -> Iterator[Tensor]:
        """Every output of the model, for runs of the frame's rows in order."""
        frame, step = numbered(frame), self.preprocessing.rows_at_once
        for start in range(0, len(frame), step):
            encoded = self.preprocessing.encode(frame.iloc[start : start + step], "The input")
            examples = from_encoded(encoded, self.preprocessing)
            for logits, _ in in_order(partial(logits_of, self.model), examples, device_of(self.model)):
                yield logits

    def name(self, logits: Iterable[Tensor]) -> pd.DataFrame:
        """The likeliest class of each example in these batches, and its probability."""
        outputs, names = list(self.classes), list(self.classes.values())
        chances: list[float] = []
        chosen: list[int] = []
        for batch in logits:
            best = batch[:, outputs].float().softmax(1).max(1)
            chances += best.values.tolist()
            chosen += best.indices.tolist()
        return pd.DataFrame({"prediction": [names[index] for index in chosen], "probability": chances})
