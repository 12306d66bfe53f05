"""How raw images and table rows become model inputs. It is stored with the model."""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from imm.errors import ImmError

MAX_PIXELS = 80_000_000
MAX_DEVIATIONS = 1e9


@dataclass(frozen=True)
class Preprocessing:
    """No preprocessing: inputs reach the model as they are. The other kinds extend it."""

    kind: ClassVar[str] = "none"

    def to_json(self) -> dict[str, Any]:
        fields = {key: list(value) if isinstance(value, tuple) else value for key, value in asdict(self).items()}
        return {"kind": self.kind, **fields}


@dataclass(frozen=True)
class ImagePreprocessing(Preprocessing):
    """Resize to cover `size / crop`, cut out the centre, scale to [0, 1] and normalise each channel."""

    kind: ClassVar[str] = "image"
    size: tuple[int, int]
    channels: int = 3
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    crop: float = 1.0
    interpolation: str = "bilinear"

    def __post_init__(self) -> None:
        if not (
            self.channels in (1, 3)
            and {len(self.mean), len(self.std)} <= {1, self.channels}
            and min(*self.size, *self.std, self.crop) > 0
            and self.interpolation.upper() in Image.Resampling.__members__
        ):
            raise ImmError(f"Images cannot be prepared with {self}.")

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.channels, *self.size)

    def pixels(self, image: Image.Image) -> Tensor:
        """Decode an image to uint8 [C, H, W]."""
        if image.width * image.height > MAX_PIXELS:
            raise ImmError(f"{image.width} x {image.height} is over the limit of {MAX_PIXELS:,} pixels")
        image = _opaque_8_bit(ImageOps.exif_transpose(image)).convert("L" if self.channels == 1 else "RGB")
        resampling = Image.Resampling[self.interpolation.upper()]
        image = image.resize(self.size[::-1], resampling, self._centre(image))
        return torch.from_numpy(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).copy())

    def normalise(self, pixels: Tensor) -> Tensor:
        """Turn uint8 [..., C, H, W] into model inputs."""
        inputs = pixels.float().div_(255)
        if any(self.mean) or set(self.std) != {1}:
            inputs.sub_(inputs.new_tensor(self.mean).view(-1, 1, 1))
            inputs.div_(inputs.new_tensor(self.std).view(-1, 1, 1))
        return inputs

    def _centre(self, image: Image.Image) -> tuple[float, float, float, float]:
        """The region that torchvision's Resize and CenterCrop keep; resizing only that bounds the memory."""
        height, width = self.size
        scale = max(
            max(width, int(width / self.crop)) / image.width,
            max(height, int(height / self.crop)) / image.height,
        )
        across, down = (int(side * scale + 1e-6) for side in image.size)
        left, top = round((across - width) / 2), round((down - height) / 2)
        return (
            left * image.width / across,
            top * image.height / down,
            (left + width) * image.width / across,
            (top + height) * image.height / down,
        )


@dataclass(frozen=True)
class TablePreprocessing(Preprocessing):
    """Pick the named columns and standardise each."""

    kind: ClassVar[str] = "table"
    columns: tuple[str, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def fit(cls, columns: tuple[str, ...], values: NDArray[np.float64]) -> "TablePreprocessing":
        # Rounding gives a constant column a tiny deviation, so its range decides whether it is scaled.
        std = np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), 1.0)
        return cls(columns, tuple(values.mean(axis=0).tolist()), tuple(std.tolist()))

    def scale(self, values: NDArray[np.float64]) -> Tensor:
        scaled = (values - self.mean) / self.std
        # Squares of a fill value such as 1e36 would overflow every statistic that it entered.
        if len(wild := np.argwhere(np.abs(scaled) > MAX_DEVIATIONS)):
            row, place = wild[0]
            raise ImmError(
                f"Column {self.columns[place]!r} holds {values[row, place]:g}, which is over {MAX_DEVIATIONS:g} "
                "deviations from its mean. Does it stand for a missing value?"
            )
        return torch.from_numpy(scaled).float().contiguous()


def preprocessing_from_json(stored: dict[str, Any]) -> Preprocessing:
    kinds = {kind.kind: kind for kind in (Preprocessing, ImagePreprocessing, TablePreprocessing)}
    fields: dict[str, Any] = {key: tuple(value) if isinstance(value, list) else value for key, value in stored.items()}
    try:
        return kinds[fields.pop("kind")](**fields)
    except (KeyError, TypeError) as error:
        raise ImmError(f"The stored preprocessing is not one that this version knows: {error}") from error


def _opaque_8_bit(image: Image.Image) -> Image.Image:
    """Do what Pillow's `convert` would get wrong: it clips deep images and shows what alpha hides."""
    if image.mode.startswith("I;16"):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ImmError("32-bit pixels have no fixed range; save the image with 8 or 16 bits")
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
