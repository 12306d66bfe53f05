"""The data sets known by name. torchvision supplies their addresses, checksums and layout."""

import gzip
import hashlib
import logging
import math
import os
import shutil
import struct
import tarfile
import tempfile
import urllib.request
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from imm.data.images import ImageArrays
from imm.data.labelled import Labelled, Source
from imm.data.names import TORCHVISION_CLASSES
from imm.errors import ImmError

_DIGITS = tuple("0123456789")
_log = logging.getLogger(__name__)


def read_built_in(name: str, download_dir: Path) -> Source:
    """Read a data set from IMM_DATA_DIR, which is never written to, or else from `download_dir`."""
    if name == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        pixels = torch.from_numpy(digits.images * (255 / 16)).round().to(torch.uint8)
        return Source(name, _labelled(pixels[:, None], torch.from_numpy(digits.target), _DIGITS))

    from torchvision import datasets

    data_dir = os.environ.get("IMM_DATA_DIR")
    roots = [Path(data_dir).expanduser(), download_dir] if data_dir else [download_dir]
    read = _read_cifar if name.startswith("cifar") else _read_mnist
    train, test = read(getattr(datasets, TORCHVISION_CLASSES[name]), roots)
    return Source(name, train, test=test)


def _labelled(pixels: Tensor, labels: Tensor, classes: Sequence[str]) -> Labelled:
    if len(pixels) != len(labels) or labels.max() >= len(classes):
        raise ImmError(f"The data set's {len(labels)} labels do not belong to its {len(pixels)} images.")
    rows = {name: torch.where(labels == label)[0] for label, name in enumerate(classes)}
    return Labelled(ImageArrays(pixels), {name: found for name, found in rows.items() if len(found)})


def _read_mnist(dataset: Any, roots: list[Path]) -> list[Labelled]:
    folders = [root / dataset.__name__ / "raw" for root in roots]

    def read(archive: str, md5: str) -> Tensor:
        unpacked = [path for folder in folders if (path := folder / archive.removesuffix(".gz")).is_file()]
        for path in unpacked:
            if (array := _parse_idx(path.read_bytes())) is not None:
                return array
        found = _archive(archive, md5, folders, [mirror + archive for mirror in dataset.mirrors], unpacked)
        array = _parse_idx(gzip.decompress(found.read_bytes()))
        assert array is not None  # its checksum matched
        return array

    arrays = [read(*resource) for resource in dataset.resources]
    classes = _DIGITS if dataset.__name__ == "MNIST" else dataset.classes
    return [_labelled(images[:, None], labels, classes) for images, labels in (arrays[:2], arrays[2:])]


def _parse_idx(data: bytes) -> Tensor | None:
    """An IDX file's array, or None for anything else, such as an error page or half a file."""
    if len(data) < 16 or data[:4] not in (b"\0\0\x08\x01", b"\0\0\x08\x03"):
        return None
    shape = struct.unpack_from(f">{data[3]}I", data, 4)
    values = np.frombuffer(data, np.uint8, offset=4 + 4 * len(shape))
    return torch.from_numpy(values.reshape(shape).copy()) if len(values) == math.prod(shape) else None


def _read_cifar(dataset: Any, roots: list[Path]) -> list[Labelled]:
    files = [*dataset.train_list, *dataset.test_list, (dataset.meta["filename"], dataset.meta["md5"])]
    damaged = []
    for root in roots:
        folder = root / dataset.base_folder
        wrong = [folder / name for name, md5 in files if not _matches(folder / name, md5)]
        if not wrong:
            break
        damaged += [path for path in wrong if path.exists()]
    else:
        archive = _archive(dataset.filename, dataset.tgz_md5, roots, [dataset.url], damaged)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as scratch, tarfile.open(archive) as tar:
            tar.extractall(scratch, filter="data")
            for name, _ in files:
                Path(scratch, dataset.base_folder, name).replace(folder / name)
    parts = [dataset(root, train=train) for train in (True, False)]
    return [
        _labelled(torch.from_numpy(part.data).permute(0, 3, 1, 2), torch.tensor(part.targets), part.classes)
        for part in parts
    ]


def _archive(name: str, md5: str, folders: list[Path], urls: list[str], damaged: list[Path]) -> Path:
    """A sound copy of an archive, downloaded to the last folder if need be. Nothing unsound is kept."""
    present = [folder / name for folder in folders if (folder / name).exists()]
    if sound := next((path for path in present if _matches(path, md5)), None):
        return sound
    refused = "".join(f"{path} is damaged or is not the data set's file. " for path in damaged + present)
    target, failures = folders[-1] / name, []
    for url in urls:
        try:
            _download(url, md5, target)
        except (OSError, HTTPException) as error:
            failures.append(f"{url}: {getattr(error, 'reason', error)}")
        else:
            if refused:
                _log.warning("%sA fresh download is used instead.", refused)
            return target
    raise ImmError(
        f"{refused}Could not download {name} ({'; '.join(failures)}). "
        "Try again, or set IMM_DATA_DIR to a torchvision folder that has the data."
    )


def _download(url: str, md5: str, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        partial = Path(scratch, target.name)
        with urllib.request.urlopen(url, timeout=30) as response, partial.open("wb") as file:
            shutil.copyfileobj(response, file)
        if not _matches(partial, md5):
            raise OSError("the server sent something else, such as an error page")
        partial.replace(target)


def _matches(path: Path, md5: str) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest() == md5
