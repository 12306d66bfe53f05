"""Examples that a program already holds: a DataFrame, an array of features, texts, PIL images or paths."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image
from torch import Tensor

from imm.data.batches import LabelledBatch
from imm.data.images.files import labelled_images
from imm.data.images.opening import is_image
from imm.data.images.pixels import IMAGE_COLUMN
from imm.data.kind import Preprocessing
from imm.data.labelled import Source, group_by_class
from imm.data.options import AS_USUAL, Options, ReadOptions
from imm.data.rows import TableRows
from imm.data.tables.files import class_names
from imm.data.tasks import Task
from imm.data.unlabelled import column_of, numbered
from imm.errors import ImmError

_WHERE = "The input"
_ENCODED = Options(validation=0.15, plain_tables=False)


class Prepared(NamedTuple):
    task: Task
    """Training and validation examples. Its test part is empty."""
    preprocessing: Preprocessing
    notes: list[str]


def read_examples(inputs: Any, labels: Any, options: Options = _ENCODED, reading: ReadOptions = AS_USUAL) -> Prepared:
    """One batch as a task, under `options.preprocessing` grown by it, or else under one fitted to it.

    `options.validation` is the share held out. `reading.classes` are the classes so far, whose spelling wins.
    """
    frame = numbered(as_frame(inputs, options.preprocessing))
    labels = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels, object)
    if labels.shape not in ((len(frame),), (len(frame), 1)) or not len(frame):
        raise ImmError(f"Expected one label for each of one or more examples, not {labels.size} for {len(frame)}.")
    names = class_names(pd.Series(labels.ravel(), frame.index), reading.classes, _WHERE)
    if frame.shape[1] == 1 and isinstance(frame.iloc[0, 0], Image.Image | Path | bytes):
        labelled = labelled_images(frame.iloc[:, 0].tolist(), names)
    else:
        if frame.attrs.get("texts") and not options.preprocessing:
            reading = replace(reading, columns={frame.columns[0]: "text"})
        labelled = group_by_class(TableRows(frame, reading, _WHERE), names)
    cut = LabelledBatch(Source(_WHERE, labelled), reading.classes).cut(options.validation, options.seed)
    preprocessing = cut.preprocessing(options)
    task = cut.task("batch", preprocessing, options.max_memory_mb)
    return Prepared(task, preprocessing, cut.notes(preprocessing, options.preprocessing))


def as_frame(inputs: Any, preprocessing: Preprocessing | None = None) -> pd.DataFrame:
    """Any of those forms as the frame that a `Predictor` takes. A Series or a DataFrame keeps its index."""
    takes_images = preprocessing is None or preprocessing.kind == "image"
    if isinstance(inputs, pd.DataFrame):
        if not (takes_images and inputs.shape[1] == 1 and inputs.size and is_image(str(inputs.iloc[0, 0]))):
            return inputs.rename(columns=str)
        inputs = inputs.iloc[:, 0]
    if isinstance(inputs, str | bytes | Path | Image.Image):
        raise ImmError("Expected a list of examples, not a single one.")
    names = list(preprocessing.describe()) if preprocessing else []
    items: Any = inputs.detach().cpu().numpy() if isinstance(inputs, Tensor) else inputs
    items = items if isinstance(items, np.ndarray) else list(items)
    first = next(iter(items), None)
    if isinstance(first, dict):
        return pd.DataFrame(items).rename(columns=str)
    if isinstance(first, list | tuple | np.ndarray):
        if np.ndim(first) != 1:
            raise ImmError("An array of examples needs a row for each. Give images as PIL images or paths.")
        if names and len(names) != len(first):
            raise ImmError(f"The model takes {len(names)} columns, not {len(first)}.")
        return pd.DataFrame(items, columns=names or [f"x{place}" for place in range(len(first))]).infer_objects()
    if takes_images and all(isinstance(item, str) and is_image(item) for item in items):
        items = [Path(item) for item in items]
    is_text = isinstance(next(iter(items), ""), str)
    if not is_text and not isinstance(first, str | Image.Image | Path | bytes):
        raise ImmError("Expected a DataFrame, an array with a row for each example, texts, PIL images or paths.")
    served = preprocessing.signature if preprocessing else ()
    frame = column_of(items, IMAGE_COLUMN if not is_text else served[0].name if served else "text")
    frame.attrs["texts"] = is_text
    return frame.set_axis(inputs.index) if isinstance(inputs, pd.Series) else frame
