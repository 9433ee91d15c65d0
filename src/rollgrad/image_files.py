"""Reads image files as people save them, within limits, and makes thumbnails."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from rollgrad.errors import UserError, first_line

# Guesses, above a camera's photos. docs/images.md states them.
MAX_IMAGE_BYTES = 48 * 2**20
MAX_IMAGE_PIXELS = 8192 * 8192
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # Pillow runs a program to read some others
NEEDS_PILLOW = "Images need Pillow. Install rollgrad's extra `images`: pip install pillow"

_THUMBNAIL = (384, 384)  # pixels, at most
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)  # EXIF's tag, and its values that swap width and height


class ImageError(ValueError):
    """An image that cannot be used. The message follows the image's name, as in `a.png` + `is empty.`"""


def read_image_file(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise ImageError("is not a file." if path.exists() else "does not exist.")
        _check_bytes(path.stat().st_size)
        return path.read_bytes()
    except OSError as error:
        raise ImageError(f"cannot be read: {error.strerror}.") from None


def file_within(folder: Path, name: str) -> Path:
    """The file that a log in `folder` names. A log may come from anyone, so it cannot name one outside."""
    try:
        path = Path(os.path.realpath(folder / name))
    except ValueError:
        raise ImageError("is not a path.") from None
    if not path.is_relative_to(os.path.realpath(folder)):
        raise ImageError(f"is outside {folder}. Put it in that folder or below, and give its path from there.")
    return path


def checked_size(content: bytes) -> tuple[int, int]:
    """The upright width and height. It decodes the whole file, as one that is cut short has a sound header."""
    with opened(content) as stored:
        size = stored.size
        stored.draft(None, (1, 1))  # a JPEG file then decodes at an eighth of its size
        stored.load()
        if stored.format == "TIFF":  # Pillow turns these as it loads them
            return stored.size
        return size[::-1] if stored.getexif().get(_ORIENTATION) in _SIDEWAYS else size


def upright_rgb(picture: Any) -> Any:
    """A copy as a viewer shows it: turned as its EXIF data say, in 8 bits, and on white where it is transparent."""
    from PIL import Image, ImageOps

    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith(("I", "F")):  # Pillow would clip them at 255
        values = np.nan_to_num(np.asarray(picture, np.float32))
        ranges = (65535,) if ";16" in picture.mode else (1, 255, 65535) if picture.mode == "F" else (255, 65535)
        white = next((top for top in ranges if values.max() <= top), values.max())
        picture = Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    picture = picture.convert("RGB")
    picture.info.clear()
    return picture


def is_upright_rgb(picture: Any) -> bool:
    return picture.mode == "RGB" and not picture.has_transparency_data and is_upright(picture)


def is_upright(picture: Any) -> bool:
    return picture.getexif().get(_ORIENTATION, 1) == 1


def png_bytes(picture: Any) -> bytes:
    picture.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def thumbnail(content: bytes) -> bytes:
    """A small JPEG file of an image file."""
    with opened(content) as stored:
        stored.draft(None, _THUMBNAIL)
        picture = upright_rgb(stored)
    picture.thumbnail(_THUMBNAIL)
    picture.save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()


def check_pixels(width: int, height: int) -> None:
    if width * height > MAX_IMAGE_PIXELS:
        raise ImageError(f"has {width:,} x {height:,} pixels, and the limit is {MAX_IMAGE_PIXELS:,}. Scale it down.")


def _check_bytes(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise ImageError(f"takes {size:,} bytes, and the limit is {MAX_IMAGE_BYTES:,}. Scale it down.")


@cache
def _installed_formats() -> list[str]:
    from PIL import Image

    Image.init()
    return [name for name in FORMATS if name in Image.OPEN]


@contextmanager
def opened(content: bytes) -> Iterator[Any]:
    """The file with its header read. Whatever goes wrong in the block is a fault of the file."""
    try:
        from PIL import Image, UnidentifiedImageError
    except ImportError:
        raise UserError(NEEDS_PILLOW) from None

    _check_bytes(len(content))
    try:
        with Image.open(io.BytesIO(content), formats=_installed_formats()) as stored:
            check_pixels(*stored.size)
            yield stored
    except (ImageError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise ImageError(f"is broken, or in none of the formats {', '.join(FORMATS)}. Replace it.") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ImageError(f"has more pixels than the limit of {MAX_IMAGE_PIXELS:,}. Scale it down.") from None
    except Exception as error:  # each of Pillow's decoders raises its own kinds
        raise ImageError(f"is broken ({first_line(error)}). Replace it.") from None
