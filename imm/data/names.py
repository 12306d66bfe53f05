"""The names of classes and built-in data sets. Free of torch, so that checking a study file is quick."""

import re
import unicodedata
from collections.abc import Iterable

TORCHVISION_CLASSES = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
}
BUILT_IN = ("digits", *TORCHVISION_CLASSES)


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
