"""Opening an image, wherever it is, so that any fault in it is named."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec

from PIL import Image, UnidentifiedImageError

from imm.data.folders import File, open_file
from imm.errors import ImmError

MAX_PIXELS = 80_000_000
SUFFIXES = tuple(
    f".{end}"
    for end in [
        "jpg",
        "jpeg",
        "jpe",
        "jfif",
        "png",
        "bmp",
        "gif",
        "tif",
        "tiff",
        "webp",
        "ppm",
        "pgm",
        "pbm",
        "pnm",
        "avif",
        "heic",
        "heif",
    ]
)
# Other image formats are left out because Pillow hands some of them, such as EPS, to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")

ImageFile = File | bytes | Image.Image


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


@contextmanager
def opened(item: ImageFile, name: str = "") -> Iterator[Image.Image]:
    """Open a file or its bytes. Any failure to decode the image inside the block names it."""
    name = name or (str(item) if isinstance(item, File) else "An image")
    if not isinstance(item, ImageFile):
        raise ImmError(f"{name} is missing, or is not an image.")
    try:
        if isinstance(item, Image.Image):
            yield item
        else:
            file = io.BytesIO(item) if isinstance(item, bytes) else open_file(item)
            with file, Image.open(file, formats=_formats()) as image:
                yield image
    except UnidentifiedImageError as error:
        raise ImmError(f"{name} is damaged or is not an image ({', '.join(_formats())}).") from error
    except Image.DecompressionBombError as error:
        raise ImmError(f"{name} is over the limit of {MAX_PIXELS:,} pixels.") from error
    except Exception as error:  # Pillow's decoders raise many kinds
        raise ImmError(f"{name} cannot be read: {error}.") from error


@cache
def _formats() -> tuple[str, ...]:
    if not find_spec("pillow_heif"):
        return _FORMATS
    from pillow_heif import register_heif_opener

    register_heif_opener()
    return (*_FORMATS, "HEIF")
