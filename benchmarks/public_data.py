"""Download the public data sets, and write the zips that `benchmarks.streams` reads into IMM_DATA_DIR.

    python -m benchmarks.public_data [NAME...]

Each has the sizes behind the figures in docs/results.md, but is another draw of examples, so expect differences of
about a point. `churn` is synthetic, and has no public source.
"""

import argparse
import io
import os
import tempfile
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import pandas as pd
from sklearn.datasets import fetch_openml
from torchvision.datasets import CIFAR100, GTSRB

BANKING = "https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/master/banking_data"


def openml(number):
    found = fetch_openml(data_id=number)
    return found.data.assign(label=found.target)


def cut(rows, train, val, test):
    return {"train": rows[:train], "val": rows[train : train + val], "test": rows[train + val : train + val + test]}


def per_class(rows, start, count):
    """The same rows of each class for every call, so that parts with other starts do not overlap."""
    shuffled = rows.sample(frac=1, random_state=0)
    return shuffled[shuffled.groupby("label").cumcount().between(start, start + count - 1)]


def images(dataset):
    def png(image):
        image.resize((32, 32)).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    return pd.DataFrame([(png(image), f"class-{label:02}") for image, label in dataset], columns=["image", "label"])


def banking77(folder):
    train, test = (
        pd.read_csv(f"{BANKING}/{part}.csv", header=0, names=["text", "label"]) for part in ("train", "test")
    )
    return {"train": per_class(train, 0, 70), "val": per_class(train, 70, 25), "test": test}


def cifar100(folder):
    train, test = (images(CIFAR100(folder, is_train, download=True)) for is_train in (True, False))
    return {"train": per_class(train, 0, 50), "val": per_class(train, 50, 20), "test": per_class(test, 0, 30)}


def gtsrb(folder):
    """The training images are frames of a few signs, so `val` comes from the test set too."""
    train, test = (images(GTSRB(folder, split, download=True)) for split in ("train", "test"))
    return {"train": per_class(train, 0, 80), "val": per_class(test, 0, 20), "test": per_class(test, 20, 40)}


SOURCES = {
    "letter": lambda folder: cut(openml(6), 16_000, 2000, 2000),
    "adult": lambda folder: cut(openml(1590).dropna(), 20_000, 4000, 6162),
    "electricity": lambda folder: {"train": openml(151).drop(columns=["date", "day"])},
    **{source.__name__: source for source in (banking77, cifar100, gtsrb)},
}


def write(parts, file):
    with ZipFile(file, "x", ZIP_DEFLATED) as archive:
        for part, rows in parts.items():
            if "image" not in rows:
                archive.writestr(f"{part}.csv", rows.to_csv(index=False))
                continue
            for number, image, label in rows.itertuples():
                archive.writestr(f"{part}/{label}/{number:06}.png", image)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", choices=list(SOURCES), help=", ".join(SOURCES))
    for name in parser.parse_args().names or SOURCES:
        if not (target := Path(os.environ["IMM_DATA_DIR"], f"{name}.zip")).exists():
            with tempfile.TemporaryDirectory() as downloads:
                write(SOURCES[name](downloads), target)
