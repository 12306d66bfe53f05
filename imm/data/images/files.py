"""Images in files and in memory, as items that are decoded only when needed."""

import hashlib
import math
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.utils.data import get_worker_info

from imm.data.folders import File, open_file
from imm.data.images.opening import ImageFile, opened
from imm.data.images.pixels import ImagePreprocessing
from imm.data.kind import Preprocessing, expect
from imm.data.labelled import Items, Labelled, first_words, group_by_class
from imm.data.options import Options
from imm.data.stores import Decoded, InputPool, InputReader, TensorReader, sha256, worker_count

MAX_FITTED_SIDE = 128


def labelled_images(images: Sequence[ImageFile], names: Sequence[str]) -> Labelled:
    """In order of content, so that renaming files changes neither the splits nor the digests."""
    files = ImageFiles.hashed(images)
    digests = files.digests.numpy()
    order = sorted(range(len(names)), key=lambda row: (digests[row].tobytes(), names[row]))
    return group_by_class(files.select(torch.tensor(order)), [names[row] for row in order])


def fit_images(own: ImagePreprocessing, options: Options) -> ImagePreprocessing:
    """What suits the images themselves, changed by what the model and the user ask for."""
    fitted = options.images or (replace(own, mean=(0.5,), std=(0.25,)) if options.centred else own)
    if options.channels == 1 < fitted.channels:
        fitted = replace(fitted, channels=1, mean=(statistics.fmean(fitted.mean),), std=(statistics.fmean(fitted.std),))
    elif options.channels == 3:
        fitted = replace(fitted, channels=3)
    changes: dict[str, Any] = dict(options.scaling(fitted.channels))
    if options.image_size is not None:
        changes["size"] = (options.image_size, options.image_size)
    return replace(fitted, **changes)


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
    return expect(preprocessing, ImagePreprocessing, "The data is images")


@dataclass(frozen=True)
class ImageFiles(Items):
    """Image files, with the SHA-256 of each as uint8 [N, 32]."""

    images: Sequence[ImageFile]
    digests: Tensor

    @classmethod
    def hashed(cls, images: Sequence[ImageFile]) -> "ImageFiles":
        digests = bytearray().join(_in_threads(_digest, images))
        return cls(images, torch.frombuffer(digests, dtype=torch.uint8).view(-1, 32))

    def select(self, rows: Tensor) -> "ImageFiles":
        return ImageFiles([self.images[row] for row in rows.tolist()], self.digests[rows])

    def hashes(self) -> NDArray[np.uint64]:
        return first_words(self.digests)

    def fit(self, rows: Tensor, options: Options) -> Preprocessing:
        sizes = []
        for row in spread(rows):
            with opened(self.images[row]) as image:  # reads the header only
                sizes.append(image.size)
        return fit_images(fit_size(sizes), options)

    def row_bytes(self, preprocessing: Preprocessing) -> int:
        return math.prod(for_images(preprocessing).shape)

    def store(self, rows: Tensor, preprocessing: Preprocessing, stream: bool) -> InputPool:
        files = self.select(rows)
        reader = _ImageReader(files.images, files.digests, for_images(preprocessing))
        return Decoded(reader, preprocessing, stream=stream)


@dataclass(frozen=True)
class ImageArrays(Items):
    """Images of one size in memory, as uint8 [N, C, H, W]."""

    pixels: Tensor

    def hashes(self) -> NDArray[np.uint64]:
        return np.array([int(sha256(image)[:16], 16) for image in self.pixels], np.uint64)

    def fit(self, rows: Tensor, options: Options) -> Preprocessing:
        _, channels, height, width = self.pixels.shape
        return fit_images(ImagePreprocessing((height, width), channels), options)

    def row_bytes(self, preprocessing: Preprocessing) -> int:
        return 0 if self._ready(preprocessing) else math.prod(for_images(preprocessing).shape)

    def store(self, rows: Tensor, preprocessing: Preprocessing, stream: bool) -> InputPool:
        pixels = self.pixels.index_select(0, rows)
        if self._ready(preprocessing):
            return Decoded(TensorReader(pixels), preprocessing)
        reader: InputReader = _ImageReader(pixels, pixels, for_images(preprocessing))
        return Decoded(reader, preprocessing, stream=stream)

    def _ready(self, preprocessing: Preprocessing) -> bool:
        images = for_images(preprocessing)
        return images.shape == self.pixels.shape[1:] and images.crop == 1


@dataclass(frozen=True)
class _ImageReader:
    images: Sequence[ImageFile] | Tensor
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

    def _decode(self, item: ImageFile | Tensor) -> Tensor:
        if isinstance(item, Tensor):
            return self.preprocessing.pixels(Image.fromarray(item.permute(1, 2, 0).squeeze(2).numpy()))
        with opened(item) as image:
            return self.preprocessing.pixels(image)


def _digest(item: ImageFile) -> bytes:
    if isinstance(item, bytes):
        return hashlib.sha256(item).digest()
    if not isinstance(item, File):
        with opened(item) as image:
            return hashlib.sha256(f"{image.mode} {image.size} {image.getpalette()}".encode() + image.tobytes()).digest()
    digest = hashlib.sha256()
    with open_file(item) as file:
        while block := file.read(2**16):
            digest.update(block)
    return digest.digest()


def _in_threads[T](function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """Map in order. A thread takes a run of items, as one small file is less work than handing it over."""
    runs = [items[start : start + 64] for start in range(0, len(items), 64)]
    with ThreadPoolExecutor(1 if get_worker_info() else worker_count()) as pool:
        return [result for run in pool.map(lambda run: list(map(function, run)), runs) for result in run]
