"""Inputs to predict on, prepared as the model's training data was."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from imm.data.examples import Examples, from_encoded, from_store
from imm.data.folders import File, is_note, tree_of
from imm.data.images.files import ImageFiles, for_images
from imm.data.images.listed import listed_images
from imm.data.images.pixels import IMAGE_COLUMN, ImagePreprocessing
from imm.data.kind import Preprocessing
from imm.data.names import natural_order
from imm.data.options import AS_USUAL
from imm.data.stores import Inputs
from imm.data.tables.files import is_table, read_frame
from imm.errors import ImmError

_PATH_COLUMNS = (IMAGE_COLUMN, "path", "file", "filename", "file_name", "filepath", "image_path", "label")


def read_inputs(path: Path, preprocessing: Preprocessing) -> tuple[list[str], Examples]:
    """Read an image, a folder or zip of images, or a table. Returns item names, and examples labelled 0."""
    if not path.exists():
        raise ImmError(f"{path} does not exist.")
    files: dict[str, File] = {path.name: path}
    if path.is_dir() or path.suffix.lower() == ".zip":
        files = {"/".join(parts): file for parts, file in tree_of(path).items() if not is_note(parts[-1])}
    if not files:
        raise ImmError(f"{path} holds no images.")
    names = natural_order(files)
    images = [files[name] for name in names]
    if len(names) == 1 and is_table(table := images[0]):
        listed = isinstance(preprocessing, ImagePreprocessing)
        if not preprocessing.signature:
            raise ImmError(f"{path} is a table, but the model takes {preprocessing.takes}.")
        frame = read_frame(table, _PATH_COLUMNS if listed else [column.name for column in preprocessing.signature])
        names = [f"row {row}" for row in frame.index]
        if not listed:
            return names, from_encoded(preprocessing.encode(frame, table), preprocessing)
        if not (images := listed_images(frame, table, {}, AS_USUAL) or []):
            raise ImmError(f"{path} is a table without paths of images, but the model takes images.")
    store = ImageFiles.hashed(images).store(torch.arange(len(images)), preprocessing, stream=True)
    return names, from_store(store, torch.zeros(len(images)))


def image_inputs(images: Sequence[Image.Image | bytes], preprocessing: Preprocessing) -> Tensor:
    """A batch of model inputs from PIL images, or from the bytes of image files."""
    prepare = for_images(preprocessing)
    return prepare.finish(prepare.encode(numbered(column_of(images, IMAGE_COLUMN)), "The input"))


def frame_inputs(frame: pd.DataFrame, preprocessing: Preprocessing, name: str = "The input") -> Inputs:
    """A batch of model inputs from the model's columns of a table. Other columns are not read."""
    inputs: Inputs = preprocessing.finish(preprocessing.encode(numbered(frame), name))
    return inputs


def numbered(frame: pd.DataFrame) -> pd.DataFrame:
    """Messages name a row by its number, since the frame's own index can hold a user's data."""
    return frame.set_axis(range(1, len(frame) + 1))


def column_of(items: Sequence[object], name: str) -> pd.DataFrame:
    """A frame of one column that holds the objects themselves, even those that pandas would take for arrays."""
    return pd.Series(dict(enumerate(items)), dtype=object).to_frame(name)
