"""How an image becomes a model's input."""

import base64
import re
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageOps
from torch import Tensor

from imm.data.images.opening import MAX_PIXELS, opened
from imm.data.kind import Preprocessing, ServedColumn
from imm.data.names import column_places
from imm.errors import ImmError
from imm.hardware import constant

IMAGE_COLUMN = "image"
# MLflow passes on some requests' base64 as bytes. No image file starts with this many of its letters.
_BASE64 = re.compile(rb"[A-Za-z0-9+/]{20}")


@dataclass(frozen=True)
class ImagePreprocessing(Preprocessing):
    """Resize to cover `size / crop`, cut out the centre, scale to [0, 1] and normalise each channel."""

    kind: ClassVar[str] = "image"
    takes: ClassVar[str] = "images"
    rows_at_once: ClassVar[int] = 32
    requirements: ClassVar[tuple[str, ...]] = ("pillow", "pillow-heif")
    size: tuple[int, int]
    channels: int = 3
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    crop: float = 1.0
    interpolation: str = "bilinear"
    crop_mode: str = "center"
    """As in timm: `squash` ignores the image's proportions, and `border` pads it with the mean colour."""

    def __post_init__(self) -> None:
        if not (
            self.channels in (1, 3)
            and {len(self.mean), len(self.std)} <= {1, self.channels}
            and min(*self.size, *self.std, self.crop) > 0
            and self.interpolation.upper() in Image.Resampling.__members__
            and self.crop_mode in ("center", "squash", "border")
        ):
            raise ImmError(f"Images cannot be prepared with {self}.")

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.channels, *self.size)

    @property
    def signature(self) -> tuple[ServedColumn, ...]:
        return (ServedColumn(IMAGE_COLUMN, "image"),)

    def to_json(self) -> dict[str, Any]:
        stored = super().to_json()
        if self.crop_mode == "center":  # the digests of stored examples cover this JSON
            del stored["crop_mode"]
        return stored

    def encode(self, frame: pd.DataFrame, where: object) -> Tensor:
        """Take PIL images, `Path`s, or files' bytes, plain or in base64. A request's text is never a path."""
        (place,) = column_places(labels := frame.columns.tolist(), [IMAGE_COLUMN], where)
        pixels = np.empty((len(frame), *self.shape), np.uint8)
        for index, (row, item) in enumerate(frame[labels[place]].items()):
            is_text = isinstance(item, str) or (isinstance(item, bytes) and _BASE64.match(item))
            with opened(_from_base64(item, row) if is_text else item, f"Image {row}") as image:
                pixels[index] = self._array(image)
        return torch.from_numpy(pixels)

    def pixels(self, image: Image.Image) -> Tensor:
        """Decode an image to uint8 [C, H, W]."""
        return torch.from_numpy(self._array(image).copy())

    def _array(self, image: Image.Image) -> np.ndarray:
        if image.width * image.height > MAX_PIXELS:
            raise ImmError(f"{image.width} x {image.height} is over the limit of {MAX_PIXELS:,} pixels")
        image.load()
        if image.getexif():  # both steps would copy an image that they leave as it is
            image = ImageOps.exif_transpose(image)
        image, mode = _opaque_8_bit(image), "L" if self.channels == 1 else "RGB"
        image = image if image.mode == mode else image.convert(mode)
        resampling = Image.Resampling[self.interpolation.upper()]
        if self.crop_mode == "border":
            image = self._bordered(image, resampling)
        else:
            image = image.resize(self.size[::-1], resampling, self._centre(image))
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)

    def finish(self, encoded: Tensor) -> Tensor:
        """Turn uint8 [..., C, H, W] into model inputs."""
        inputs = encoded.float().div_(255)
        if any(self.mean) or set(self.std) != {1}:
            mean, std = (constant(tuple(one), inputs.device, inputs.dtype) for one in (self.mean, self.std))
            inputs.sub_(mean.view(-1, 1, 1)).div_(std.view(-1, 1, 1))
        return inputs

    @property
    def _uncropped(self) -> tuple[int, int]:
        """The width and height before the centre is cut out."""
        height, width = (max(side, int(side / self.crop)) for side in self.size)
        return width, height

    def _bordered(self, image: Image.Image, resampling: Image.Resampling) -> Image.Image:
        scale = min(outer / side for outer, side in zip(self._uncropped, image.size, strict=True))
        across, down = (max(1, round(side * scale)) for side in image.size)
        colour = tuple(round(255 * mean) for mean in np.broadcast_to(self.mean, self.channels))
        canvas = Image.new(image.mode, self.size[::-1], colour)
        left, top = (
            (outer - side) // 2 if side < outer else -round((side - outer) / 2)
            for outer, side in zip(canvas.size, (across, down), strict=True)
        )
        canvas.paste(image.resize((across, down), resampling), (left, top))
        return canvas

    def _centre(self, image: Image.Image) -> tuple[float, float, float, float]:
        """The region that torchvision's Resize and CenterCrop keep; resizing only that bounds the memory."""
        height, width = self.size
        across, down = self._uncropped
        if self.crop_mode == "center":
            scale = max(across / image.width, down / image.height)
            across, down = (int(side * scale + 1e-6) for side in image.size)
        left, top = round((across - width) / 2), round((down - height) / 2)
        return (
            left * image.width / across,
            top * image.height / down,
            (left + width) * image.width / across,
            (top + height) * image.height / down,
        )


def _from_base64(text: str | bytes, row: object) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError as error:
        raise ImmError(f"Image {row} is text, but not a file in base64.") from error


def _opaque_8_bit(image: Image.Image) -> Image.Image:
    """Do what Pillow's `convert` would get wrong: it clips deep images and shows what alpha hides."""
    if image.mode.startswith("I;16"):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ImmError("32-bit pixels have no fixed range; save the image with 8 or 16 bits")
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
