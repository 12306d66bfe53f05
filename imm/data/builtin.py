"""The data sets known by name. torchvision downloads them, and knows their checksums and layout."""

import gzip
import logging
import math
import os
import struct
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from imm.data.images.files import ImageArrays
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

    data_dir = os.environ.get("IMM_DATA_DIR")
    roots = [Path(data_dir).expanduser(), download_dir] if data_dir else [download_dir]
    read = _read_cifar if name.startswith("cifar") else _read_mnist
    try:
        train, test = read(TORCHVISION_CLASSES[name], roots)
    except OSError as error:
        raise ImmError(f"Cannot read or unpack {name}: {error}") from error
    return Source(name, train, test=test)


def _labelled(pixels: Tensor, labels: Tensor, classes: Sequence[str]) -> Labelled:
    if len(pixels) != len(labels) or labels.max() >= len(classes):
        raise ImmError(f"The data set's {len(labels)} labels do not belong to its {len(pixels)} images.")
    rows = {name: torch.where(labels == label)[0] for label, name in enumerate(classes)}
    return Labelled(ImageArrays(pixels), {name: found for name, found in rows.items() if len(found)})


def _torchvision(name: str) -> Any:
    """Importing torchvision takes seconds, which reading an unpacked MNIST is spared."""
    from torchvision import datasets

    return getattr(datasets, name)


def _read_mnist(name: str, roots: list[Path]) -> list[Labelled]:
    folders = [root / name / "raw" for root in roots]

    def read(file: str) -> Tensor:
        unpacked = [folder / file for folder in folders if (folder / file).is_file()]
        for path in unpacked:
            if (array := _parse_idx(path.read_bytes())) is not None:
                return array
        dataset, packed = _torchvision(name), f"{file}.gz"
        urls = [mirror + packed for mirror in dataset.mirrors]
        data = gzip.decompress(_archive(packed, dict(dataset.resources)[packed], folders, urls, unpacked).read_bytes())
        with _replacing(folders[-1] / file) as partial:
            partial.write_bytes(data)
        return read(file)

    classes = _DIGITS if name == "MNIST" else _torchvision(name).classes
    return [
        _labelled(read(f"{part}-images-idx3-ubyte")[:, None], read(f"{part}-labels-idx1-ubyte"), classes)
        for part in ("train", "t10k")
    ]


def _parse_idx(data: bytes) -> Tensor | None:
    """An IDX file's array, or None for anything else, such as an error page or half a file."""
    if len(data) < 16 or data[:4] not in (b"\0\0\x08\x01", b"\0\0\x08\x03"):
        return None
    shape = struct.unpack_from(f">{data[3]}I", data, 4)
    values = np.frombuffer(data, np.uint8, offset=4 + 4 * len(shape))
    return torch.from_numpy(values.reshape(shape).copy()) if len(values) == math.prod(shape) else None


def _read_cifar(name: str, roots: list[Path]) -> list[Labelled]:
    dataset = _torchvision(name)
    files = [*dataset.train_list, *dataset.test_list, (dataset.meta["filename"], dataset.meta["md5"])]
    damaged = []
    for root in roots:
        folder = root / dataset.base_folder
        wrong = [folder / file for file, md5 in files if not _torchvision("utils").check_integrity(folder / file, md5)]
        if not wrong:
            break
        damaged += [path for path in wrong if path.exists()]
    else:
        archive = _archive(dataset.filename, dataset.tgz_md5, roots, [dataset.url], damaged)
        with tarfile.open(archive) as tar:
            for member in tar:
                if (file := Path(member.name).name) in dict(files) and (content := tar.extractfile(member)):
                    with _replacing(folder / file) as partial:
                        partial.write_bytes(content.read())
    parts = [dataset(root, train=train) for train in (True, False)]
    return [
        _labelled(torch.from_numpy(part.data).permute(0, 3, 1, 2), torch.tensor(part.targets), part.classes)
        for part in parts
    ]


def _archive(name: str, md5: str, folders: list[Path], urls: list[str], damaged: list[Path]) -> Path:
    """A sound copy of an archive, downloaded to the last folder if need be. Nothing unsound is kept."""
    present = [folder / name for folder in folders if (folder / name).exists()]
    if sound := next((path for path in present if _torchvision("utils").check_integrity(path, md5)), None):
        return sound
    refused = "".join(f"{path} is damaged or is not the data set's file. " for path in damaged + present)
    target, failures = folders[-1] / name, []
    for url in urls:
        try:
            with _replacing(target) as partial:
                _torchvision("utils").download_url(url, partial.parent, name, md5)
        except (OSError, HTTPException) as error:
            failures.append(f"{url}: {getattr(error, 'reason', error)}")
        except RuntimeError:  # the checksum is wrong
            failures.append(f"{url}: the server sent something else, such as an error page")
        else:
            if refused:
                _log.warning("%sA fresh download is used instead.", refused)
            return target
    raise ImmError(
        f"{refused}Could not download {name} ({'; '.join(failures)}). "
        "Try again, or set IMM_DATA_DIR to a torchvision folder that has the data."
    )


@contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    """A path to write to, which becomes the target only once it is whole."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        yield Path(scratch, target.name)
        Path(scratch, target.name).replace(target)
