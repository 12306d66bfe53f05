"""Images from files and arrays, and folders of class folders."""

import hashlib
import io
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from PIL import Image, UnidentifiedImageError
from torch import Tensor
from torch.utils.data import get_worker_info

from imm.data.folders import is_visible, refuse, visible_files
from imm.data.labelled import Labelled, Source, group_by_class
from imm.data.names import class_name
from imm.data.preprocessing import MAX_PIXELS, ImagePreprocessing, Preprocessing
from imm.data.stores import Decoded, InputPool, Reader, TensorReader, sha256, worker_count
from imm.errors import ImmError

MAX_FITTED_SIDE = 128
_PARTS = {
    "train": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
}
# Other image formats are left out because Pillow hands some of them, such as EPS, to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")

T = TypeVar("T")


def read_folder(folder: Path, *, skip_empty: bool = False) -> Source:
    """Read class folders, or `train`, `test` and `val` folders of them. Files are hashed but not decoded."""
    children = _folders(folder)
    if not any(child.name.lower() == "train" and any(map(Path.is_dir, _visible(child))) for child in children):
        return Source(str(folder), _read_classes(folder, skip_empty))
    parts: dict[str, Labelled] = {}
    for child in children:
        part = _PARTS.get(child.name.lower())
        if part is None or part in parts:
            raise ImmError(f"{child} is beside a train folder, where only one test and one val folder belong.")
        parts[part] = _read_classes(child, skip_empty)
    return Source(str(folder), **parts)


def image_files(folder: Path) -> list[str]:
    """Every visible file. Any that is no image is named when it is decoded."""
    if not (files := visible_files(folder)):
        raise ImmError(f"{folder} holds no images.")
    return files


@contextmanager
def opened(item: str | bytes | Image.Image, name: str) -> Iterator[Image.Image]:
    """Open a path or a file's bytes. Any failure to decode the image inside the block names it."""
    try:
        if isinstance(item, Image.Image):
            yield item
        else:
            with Image.open(io.BytesIO(item) if isinstance(item, bytes) else item, formats=_FORMATS) as image:
                yield image
    except UnidentifiedImageError as error:
        raise ImmError(f"{name} is damaged or is not an image ({', '.join(_FORMATS)}).") from error
    except Image.DecompressionBombError as error:
        raise ImmError(f"{name} is over the limit of {MAX_PIXELS:,} pixels.") from error
    except Exception as error:  # Pillow's decoders raise many kinds
        raise ImmError(f"{name} cannot be read: {error}.") from error


def fit_size(sizes: Sequence[tuple[int, int]]) -> ImagePreprocessing:
    """Small images of one (width, height) keep it; others become squares of the median shorter side."""
    if len(set(sizes)) == 1 and max(sizes[0]) <= MAX_FITTED_SIDE:
        return ImagePreprocessing(sizes[0][::-1])
    side = min(statistics.median_low(map(min, sizes)), MAX_FITTED_SIDE)
    return ImagePreprocessing((side, side))


def spread(rows: Tensor) -> list[int]:
    """About a hundred of the rows, evenly spaced."""
    return rows[:: max(1, len(rows) // 100)].tolist()


def for_images(preprocessing: Preprocessing) -> ImagePreprocessing:
    if not isinstance(preprocessing, ImagePreprocessing):
        wanted = "table rows" if preprocessing.kind == "table" else "the tensors of its own Dataset"
        raise ImmError(f"The data is images, but the model takes {wanted}.")
    return preprocessing


@dataclass(frozen=True)
class ImageFiles:
    """Image files, with the SHA-256 of each as uint8 [N, 32]."""

    paths: Sequence[str]
    digests: Tensor

    @classmethod
    def hashed(cls, paths: Sequence[str]) -> "ImageFiles":
        digests = bytearray().join(_in_threads(_file_digest, paths))
        return cls(paths, torch.frombuffer(digests, dtype=torch.uint8).view(-1, 32))

    def select(self, rows: Tensor) -> "ImageFiles":
        return ImageFiles([self.paths[row] for row in rows.tolist()], self.digests[rows])

    def fit(self, rows: Tensor) -> Preprocessing:
        sizes = []
        for row in spread(rows):
            with opened(self.paths[row], self.paths[row]) as image:  # reads the header only
                sizes.append(image.size)
        return fit_size(sizes)

    def row_bytes(self, preprocessing: Preprocessing) -> int:
        return math.prod(for_images(preprocessing).shape)

    def store(self, rows: Tensor, preprocessing: Preprocessing, stream: bool) -> InputPool:
        files = self.select(rows)
        reader = _ImageReader(files.paths, files.digests, for_images(preprocessing))
        return Decoded(reader, preprocessing, stream=stream)


@dataclass(frozen=True)
class ImageArrays:
    """Images of one size in memory, as uint8 [N, C, H, W]."""

    pixels: Tensor

    def fit(self, rows: Tensor) -> Preprocessing:
        _, channels, height, width = self.pixels.shape
        return ImagePreprocessing((height, width), channels)

    def row_bytes(self, preprocessing: Preprocessing) -> int:
        return 0 if self._ready(preprocessing) else math.prod(for_images(preprocessing).shape)

    def store(self, rows: Tensor, preprocessing: Preprocessing, stream: bool) -> InputPool:
        pixels = self.pixels.index_select(0, rows)
        if self._ready(preprocessing):
            return Decoded(TensorReader(pixels), preprocessing)
        reader: Reader = _ImageReader(pixels, pixels, for_images(preprocessing))
        return Decoded(reader, preprocessing, stream=stream)

    def _ready(self, preprocessing: Preprocessing) -> bool:
        images = for_images(preprocessing)
        return images.shape == self.pixels.shape[1:] and images.crop == 1


@dataclass(frozen=True)
class _ImageReader:
    images: Sequence[str] | Tensor
    content: Tensor
    preprocessing: ImagePreprocessing

    @property
    def shape(self) -> tuple[int, ...]:
        return self.preprocessing.shape

    def __len__(self) -> int:
        return len(self.images)

    def content_digest(self) -> str:
        return sha256(self.content)

    def read(self, rows: Tensor) -> Tensor:
        pixels = torch.empty(len(rows), *self.shape, dtype=torch.uint8)
        places, wanted = pixels.numpy(), rows.tolist()

        def decode(place: int) -> None:
            places[place] = self._decode(self.images[wanted[place]]).numpy()

        _in_threads(decode, range(len(rows)))
        return pixels

    def _decode(self, item: str | Tensor) -> Tensor:
        if isinstance(item, Tensor):
            return self.preprocessing.pixels(Image.fromarray(item.permute(1, 2, 0).squeeze(2).numpy()))
        with opened(item, item) as image:
            return self.preprocessing.pixels(image)


def _read_classes(folder: Path, skip_empty: bool) -> Labelled:
    list_files = visible_files if skip_empty else image_files
    if not (found := [(class_name(child.name), path) for child in _folders(folder) for path in list_files(child)]):
        raise ImmError(f"{folder} holds no images.")
    files = ImageFiles.hashed([path for _, path in found])
    # In order of content, so that renaming files changes neither the splits nor the digests.
    digests = files.digests.numpy()
    order = sorted(range(len(found)), key=lambda row: (digests[row].tobytes(), found[row][0]))
    return group_by_class(files.select(torch.tensor(order)), [found[row][0] for row in order])


def _folders(folder: Path) -> list[Path]:
    """The subfolders. Notes may lie beside them, but an image there would be left out unseen."""
    children = _visible(folder)
    for child in children:
        if Image.registered_extensions().get(child.suffix.lower()) in _FORMATS and not child.is_dir():
            raise ImmError(f"{child} is in no class folder. Put each image in a folder named for its class.")
    if not (folders := [child for child in children if child.is_dir()]):
        raise ImmError(f"{folder} holds no class folders.")
    return folders


def _visible(folder: Path) -> list[Path]:
    try:
        return sorted(child for child in folder.iterdir() if is_visible(child.name))
    except OSError as error:
        refuse(error)


def _file_digest(path: str) -> bytes:
    digest = hashlib.sha256()
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path costs more than a small file's hash)
            while block := file.read(2**16):
                digest.update(block)
    except OSError as error:
        refuse(error)
    return digest.digest()


def _in_threads(function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """Map in order. A thread takes a run of items, as one small file is less work than handing it over."""
    runs = [items[start : start + 64] for start in range(0, len(items), 64)]
    with ThreadPoolExecutor(1 if get_worker_info() else worker_count()) as pool:
        return [result for run in pool.map(lambda run: list(map(function, run)), runs) for result in run]
