"""The front of an exported graph: the numeric part of each kind's preprocessing, on inputs that any client can make."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor, nn

from imm.data.images.pixels import IMAGE_COLUMN, ImagePreprocessing
from imm.data.names import column_places
from imm.data.stores import Inputs
from imm.data.tables.plain import TablePreprocessing, numbers
from imm.data.unlabelled import column_of

WHERE = "The input"


class Intake(nn.Module):
    """Its `forward` turns the graph's named inputs into the model's."""

    def read(self, frame: pd.DataFrame) -> dict[str, Tensor]:
        """The graph's inputs, made as `describe` tells a client to make them."""
        raise NotImplementedError

    def made_up(self, count: int, random: np.random.Generator) -> pd.DataFrame:
        """Raw examples to trace and check the graph with. The user's own are not kept, so none can be used."""
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        raise NotImplementedError


class OwnTensors(Intake):
    """For a model that was trained on the tensors of its own `Dataset`."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = tuple(shape)

    def forward(self, inputs: Tensor) -> Inputs:
        return inputs

    def describe(self) -> dict[str, Any]:
        return {"inputs": {"shape": self.shape}}


class Pixels(Intake):
    def __init__(self, preprocessing: ImagePreprocessing) -> None:
        super().__init__()
        self.preprocessing = preprocessing

    def forward(self, pixels: Tensor) -> Inputs:
        return self.preprocessing.finish(pixels)

    def read(self, frame: pd.DataFrame) -> dict[str, Tensor]:
        return {"pixels": self.preprocessing.encode(frame, WHERE)}

    def made_up(self, count: int, random: np.random.Generator) -> pd.DataFrame:
        return column_of(
            [Image.fromarray(one) for one in random.integers(0, 256, (count, 8, 8, 3), np.uint8)], IMAGE_COLUMN
        )

    def describe(self) -> dict[str, Any]:
        names = ("channels", "size", "crop", "crop_mode", "interpolation", "mean")
        return {"pixels": {name: getattr(self.preprocessing, name) for name in names}}


class PlainRows(Intake):
    mean: Tensor
    std: Tensor

    def __init__(self, preprocessing: TablePreprocessing) -> None:
        super().__init__()
        self.columns = list(preprocessing.columns)
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(getattr(preprocessing, name), dtype=torch.float64))

    def forward(self, numbers: Tensor) -> Inputs:
        return ((numbers - self.mean) / self.std).float()

    def read(self, frame: pd.DataFrame) -> dict[str, Tensor]:
        cells = frame.iloc[:, column_places(frame.columns, self.columns, WHERE)]
        return {"numbers": torch.from_numpy(numbers(cells, WHERE))}

    def made_up(self, count: int, random: np.random.Generator) -> pd.DataFrame:
        values = random.normal(self.mean.numpy(), self.std.numpy(), (count, len(self.columns)))
        return pd.DataFrame(values, columns=self.columns)

    def describe(self) -> dict[str, Any]:
        return {"numbers": [{"name": name, "type": "number"} for name in self.columns]}
