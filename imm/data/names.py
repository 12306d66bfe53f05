"""The names of classes, columns, encoders and data sets. Free of torch, so that checking a study file is quick."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Literal

from imm.errors import ImmError

TORCHVISION_CLASSES = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
}
BUILT_IN = ("digits", *TORCHVISION_CLASSES)
DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
ColumnKind = Literal["number", "category", "date", "text", "ignore"]


def is_encoder(model: str) -> bool:
    """Whether a model's name is a Hugging Face repository or folder."""
    return "/" in model and ":" not in model and not model.startswith(("timm/", "torchvision/"))


def class_name(label: object) -> str:
    """One spelling for a label, whichever system wrote it: 1.0 is 1, and accents are composed."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", unicodedata.normalize("NFC", str(label).strip()))


def folded(name: object) -> str:
    """A name without its letter case, character width and spacing, for comparing."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split())


def natural_order(names: Iterable[str]) -> list[str]:
    """Sort as people do: 2 before 10, and letter case aside."""

    def key(name: str) -> tuple[list[str | int], str]:
        parts = re.split(r"(\d+)", name.casefold())
        return [int(part) if index % 2 else part for index, part in enumerate(parts)], name

    return sorted(set(names), key=key)


def column_places(columns: Iterable[object], wanted: Iterable[str], where: object) -> list[int]:
    """Find each wanted column, in any order and letter case."""
    places: dict[str, list[int]] = {}
    for place, column in enumerate(columns):
        places.setdefault(folded(column), []).append(place)
    found = []
    for name in wanted:
        if folded(name) not in places:
            raise ImmError(f"{where} has no column {name!r}.")
        if len(places[folded(name)]) > 1:
            raise ImmError(f"{where} has more than one column named {name!r}.")
        found += places[folded(name)]
    return found
