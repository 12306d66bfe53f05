"""Inputs to predict on, prepared as the model's training data was."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from imm.data.cells import TABLE_SUFFIXES, column_places, numbers, read_frame
from imm.data.examples import Examples, from_store, from_tensors
from imm.data.images import ImageFiles, for_images, image_files, opened
from imm.data.names import natural_order
from imm.data.preprocessing import Preprocessing
from imm.data.tables import for_tables
from imm.errors import ImmError


def read_inputs(path: Path, preprocessing: Preprocessing) -> tuple[list[str], Examples]:
    """Read an image, a folder tree of images, or a table. Returns item names, and examples labelled 0."""
    if not path.exists():
        raise ImmError(f"{path} does not exist.")
    if path.is_file() and path.suffix.lower() in TABLE_SUFFIXES:
        frame = read_frame(path, for_tables(preprocessing, path).columns)
        inputs = frame_inputs(frame, preprocessing, str(path))
        return [f"row {row}" for row in frame.index], from_tensors(inputs, torch.zeros(len(frame)).long())
    paths = natural_order(image_files(path)) if path.is_dir() else [str(path)]
    names = [Path(file).relative_to(path if path.is_dir() else path.parent).as_posix() for file in paths]
    store = ImageFiles.hashed(paths).store(torch.arange(len(paths)), preprocessing, stream=True)
    return names, from_store(store, torch.zeros(len(paths)))


def image_inputs(images: Sequence[Image.Image | bytes], preprocessing: Preprocessing) -> Tensor:
    """A batch of model inputs from PIL images, or from the bytes of image files."""
    prepare = for_images(preprocessing)
    pixels = torch.empty(len(images), *prepare.shape, dtype=torch.uint8)
    for place, image in enumerate(images):
        with opened(image, f"Image {place + 1}") as source:
            pixels[place] = prepare.pixels(source)
    return prepare.normalise(pixels)


def frame_inputs(frame: pd.DataFrame, preprocessing: Preprocessing, name: str = "The input") -> Tensor:
    """A batch of model inputs from the model's columns of a table. Other columns are not read."""
    table = for_tables(preprocessing, name)
    return table.scale(numbers(frame.iloc[:, column_places(frame.columns, table.columns, name)], name))
