"""A seeded sample of the data that an outside checkpoint is measured on."""

from pathlib import Path

import torch
from torch import Tensor

from imm.data.datasets import read_dataset
from imm.data.examples import Examples, from_store
from imm.data.names import column_places
from imm.data.options import DEFAULTS
from imm.data.preprocessing import Preprocessing
from imm.data.tables.files import read_frame
from imm.data.unlabelled import read_inputs
from imm.errors import ImmError
from imm.factories import is_reference


def draw_texts(path: Path, column: str, most: int) -> list[str]:
    frame = read_frame(path, [column])
    cells = frame.iloc[:, column_places(frame.columns, [column], path)[0]].dropna().astype(str)
    if not (texts := [text for text in cells if text.strip()]):
        raise ImmError(f"The column '{column}' of {path} has no text.")
    return [texts[row] for row in _draw(len(texts), most).tolist()]


def draw_examples(source: str, preprocessing: Preprocessing | None, most: int) -> Examples:
    """From a Dataset of the model's inputs, or from images that `preprocessing` prepares."""
    unknown = ImmError(
        "It is unknown how this model's inputs were prepared. Give FILE.py:FACTORY for a Dataset of input tensors."
    )
    if is_reference(source) and not Path(source).exists():
        train = read_dataset(source).train
        rows = torch.cat(list(train.rows.values()))
        rows = rows[_draw(len(rows), most)]
        if train.items.fit(rows, DEFAULTS) == Preprocessing():
            preprocessing = Preprocessing()
        if preprocessing is None:
            raise unknown
        return from_store(train.items.store(rows, preprocessing, stream=True), torch.zeros(len(rows)))
    if preprocessing is None:
        raise unknown
    examples = read_inputs(Path(source), preprocessing)[1]
    return examples.select(_draw(len(examples), most))


def _draw(count: int, most: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))[:most]
