"""Data sets cut into batches that arrive one after another.

A stream is named DATA/ARRIVAL. With `new`, each batch brings only new classes. With `same`, each has all of them. With
`mixed`, half of the classes come first, the rest join over time, and a known class misses three batches in ten.
Each data set is a zip in IMM_DATA_DIR, whose parts `train`, `val` and `test` are CSV files or hold class folders.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pandas as pd

STREAMS = {
    "letter/new": 13,
    "letter/same": 10,
    "letter/mixed": 10,
    "adult/same": 10,
    "churn/same": 5,
    "banking77/new": 7,
    "banking77/mixed": 7,
    "gtsrb/new": 5,
    "gtsrb/same": 5,
    "gtsrb/mixed": 5,
    "cifar100/new": 5,
    "cifar100/same": 5,
}
"""The number of batches in each."""


@dataclass(frozen=True)
class Part:
    """Rows of a table, or the bytes of PNG files in a column `image`, with their labels."""

    inputs: pd.DataFrame
    labels: np.ndarray

    def __getitem__(self, rows):
        return Part(self.inputs[rows], self.labels[rows])

    def save(self, path):
        """Write it as a user would drop it into an inbox: PATH.csv, or class folders under PATH."""
        if list(self.inputs) != ["image"]:
            self.inputs.assign(label=self.labels).to_csv(f"{path}.csv", index=False)
            return
        for number, (image, label) in enumerate(zip(self.inputs["image"], self.labels, strict=True)):
            Path(path, label).mkdir(parents=True, exist_ok=True)
            Path(path, label, f"{number:06}.png").write_bytes(image)


def read_part(data, part):
    with ZipFile(Path(os.environ["IMM_DATA_DIR"], f"{data}.zip")) as archive:
        if f"{part}.csv" in archive.namelist():
            table = pd.read_csv(archive.open(f"{part}.csv"), dtype={"label": str})
            return Part(table.drop(columns="label"), table["label"].to_numpy(str))
        names = sorted(name for name in archive.namelist() if name.startswith(f"{part}/") and name.endswith(".png"))
        images = pd.DataFrame({"image": [archive.read(name) for name in names]})
        return Part(images, np.array([name.split("/")[1] for name in names]))


def batches_of(stream, seed=0, count=None):
    """The training part in order of arrival. The seed decides when each class comes."""
    (data, arrival), count = stream.split("/"), count or STREAMS[stream]
    train = read_part(data, "train")
    if arrival == "same" and "image" not in train.inputs and (train.labels[1:] != train.labels[:-1]).mean() > 0.1:
        # A table that is not sorted by class is in order of time.
        when = np.arange(len(train.labels)) * count // len(train.labels)
    else:
        random, when = np.random.default_rng(seed), np.zeros(len(train.labels), int)
        order = random.permutation(np.unique(train.labels))
        for rank, label in enumerate(order):
            rows = np.flatnonzero(train.labels == label)
            when[rows] = np.resize(_turns(arrival, rank, len(order), count, random), len(rows))
    return [train[when == number] for number in np.unique(when)]


def _turns(arrival, rank, classes, count, random):
    """The batches over which one class is dealt."""
    if arrival == "same":
        return np.arange(count)
    if arrival == "new":
        return [rank * count // classes]
    late = classes - classes // 2
    joins = max(0, 1 + (rank - classes // 2) * (count - 1) // late)
    later = np.arange(joins + 1, count)
    return [joins, *later[random.random(len(later)) > 0.3]]
