"""A classifier that takes raw images or table rows and answers with class names."""

import base64
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import pandas as pd
import torch
from torch import Tensor, nn

from imm.data.preprocessing import Preprocessing, TablePreprocessing
from imm.data.unlabelled import frame_inputs, image_inputs
from imm.hardware import device_of
from imm.models.outputs import logits_of

IMAGE_COLUMN = "image"
IMAGES_AT_ONCE, ROWS_AT_ONCE = 32, 8192


@dataclass(frozen=True)
class Predictor:
    model: nn.Module
    """In evaluation mode."""
    preprocessing: Preprocessing
    classes: Mapping[int, str]
    """The name of each output that competes."""

    def predict(self, model_input: pd.DataFrame) -> pd.DataFrame:
        """Take a table's rows, or an `image` column of files' bytes, plain or in base64."""
        if isinstance(self.preprocessing, TablePreprocessing):
            batches: Iterable[Tensor] = frame_inputs(model_input, self.preprocessing).split(ROWS_AT_ONCE)
        else:
            images = [base64.b64decode(one) if isinstance(one, str) else one for one in model_input[IMAGE_COLUMN]]
            starts = range(0, len(images), IMAGES_AT_ONCE)
            batches = (image_inputs(images[start : start + IMAGES_AT_ONCE], self.preprocessing) for start in starts)
        with torch.no_grad():
            return self.name(logits_of(self.model, batch.to(device_of(self.model))) for batch in batches)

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
