"""Reads a row's images in TRL's form: the column `images` or `image`, for the image parts of its messages."""

import base64
import io
import json
import os
import re
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from rollgrad.data.columns import find_column
from rollgrad.data.messages import IMAGE_PART, RowError, image_count, is_image_part, usual_role
from rollgrad.errors import UserError, brief, first_line
from rollgrad.image_files import (
    ImageError,
    check_pixels,
    checked_size,
    is_upright,
    png_bytes,
    read_image_file,
    upright_rgb,
)
from rollgrad.records import Image, Message

COLUMNS = ("images", "image")
_MARKER = "<image>"  # where an image goes in a text, in verl's and LLaVA's data
_SUFFIX = re.compile(r"\.(png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|p[bgp]m|hei[cf]|svg)(\?\S*)?$", re.IGNORECASE)
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_BASE64 = ("iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR")  # how PNG, JPEG, GIF and WebP files begin in it
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")
_UNWANTED = "If the model should not see the images, rename their column."
_IN_FLIGHT = 32  # files that wait to be decoded


class Undecoded(dict[str, Any]):
    """A cell in the form `{bytes, path}` that stands for a PIL image, so that rows can be kept without their pixels."""


class ImageReader:
    """Finds each row's images, and decodes each file once, in threads, to check it. Only its size is kept.

    `where` names a row by its index. Unless the model `takes_images`, their column is an ordinary one.
    """

    def __init__(self, where: Callable[[int], str], takes_images: Callable[[], bool]) -> None:
        self.sizes: dict[str, tuple[int, int]] = {}  # width and height, by digest. Complete after `finish`
        self.first_row: int | None = None  # the index of the first with an image
        self.unseen: dict[str, str] = {}  # the columns with images that the model is not shown, and why
        self._where, self._takes_images = where, cache(takes_images)
        self._with_images: set[str] = set()  # columns
        self._first_text: dict[str, tuple[int, str]] = {}  # by column: the first cell that is no image, and its row
        self._files: dict[Path, Image] = {}
        self._column_names: dict[tuple[str, ...], list[str]] = {}
        self._threads = ThreadPoolExecutor(min(16, os.cpu_count() or 1), "rollgrad-images")
        self._checks: deque[tuple[Future[tuple[int, int]], str, int, str]] = deque()

    def read(
        self, index: int, prompt: str | list[Message], values: dict[str, Any], folder: Callable[[], Path]
    ) -> tuple[str | list[Message], tuple[Image, ...]]:
        """The prompt with a bare part for each image, and the images in the order of those parts.

        PIL images in `values` are replaced by `Undecoded` ones.
        """
        parts = [] if isinstance(prompt, str) else [p for m in prompt for p in _parts(m) if is_image_part(p)]
        bare = sum(_inline(part) is None for part in parts)
        cells = self._cells(index, values, bool(bare), folder)
        if not cells and not parts:
            for name in (name for name, cell in values.items() if not index and _holds_pil(cell)):
                self.unseen.setdefault(name, "its name is not images")
            return prompt, ()
        if not isinstance(prompt, str):
            if cells and not bare:
                prompt, bare = _with_parts(prompt, len(cells)), len(cells)
            if bare != len(cells):
                raise RowError(
                    f"the prompt has {bare} image part(s), and the row has {len(cells)} image(s). Give one for each "
                    "part, in the column images."
                )
            listed = iter(cells)
            parts = [part for message in prompt for part in _parts(message) if is_image_part(part)]
            cells = [next(listed) if _inline(part) is None else _inline(part) for part in parts]
            prompt = [_with_bare_parts(message) for message in prompt]
        self.first_row = index if self.first_row is None else self.first_row
        return prompt, tuple(self._image(index, number, cell, folder) for number, cell in enumerate(cells, 1))

    def finish(self) -> None:
        self._wait(0)
        for name in self._with_images & self._first_text.keys():
            index, text = self._first_text[name]
            raise UserError(
                f"{self._where(index)}: the image {brief(text)} does not exist. Correct the path, or leave it empty."
            )

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _cells(self, index: int, values: dict[str, Any], is_wanted: bool, folder: Callable[[], Path]) -> list[Any]:
        if (names := tuple(values)) not in self._column_names:
            self._column_names[names] = [found for name in COLUMNS if (found := find_column(name, names))]
        for name in self._column_names[names]:
            cells = _listed(values[name])
            if cells and not is_wanted and not self._takes_images():
                if not isinstance(values[name], str):
                    self.unseen[name] = "it takes only text"
                continue
            if any(map(_is_pil, cells)):
                cells = [_undecoded(cell, number) for number, cell in enumerate(cells, 1)]
                values[name] = cells[0] if _is_pil(values[name]) else cells
            # A lone string may be anything, such as the name of a container's image.
            is_text = len(cells) == 1 and isinstance(values[name], str) and not is_wanted
            if cells and (not is_text or _names_an_image(cells[0], folder())):
                self._with_images.add(name)
                return cells
            if cells:
                self._first_text.setdefault(name, (index, cells[0]))
        return []

    def _image(self, index: int, number: int, cell: Any, folder: Callable[[], Path]) -> Image:
        name = f"image {number}"
        try:
            source = _source(cell)
            if isinstance(source, bytes):
                image = Image.of(content := source)
            else:
                path = _resolved(source, folder())
                name += f" ({path})"
                if path in self._files:
                    return self._files[path]
                image = self._files[path] = Image.of(content := _read(path, source), path)
        except ImageError as error:
            raise RowError(f"{name} {error}") from None
        if image.digest not in self.sizes:
            self.sizes[image.digest] = (0, 0)
            self._checks.append((self._threads.submit(checked_size, content), image.digest, index, name))
            self._wait(_IN_FLIGHT)
        return image

    def _wait(self, until: int) -> None:
        while len(self._checks) > until:
            size, digest, index, name = self._checks.popleft()
            try:
                self.sizes[digest] = size.result()
            except ImageError as error:
                raise UserError(f"{self._where(index)}: {name} {error}") from None


def with_images_placed(prompt: str | list[Message], count: int) -> str | list[Message]:
    """A prompt that an environment made, with a part for each of its row's images."""
    if isinstance(prompt, str):
        return prompt
    if any(is_image_part(part) and _inline(part) is not None for message in prompt for part in _parts(message)):
        raise RowError("the prompt holds an image of its own, and only those of the row can be shown. Remove it.")
    if (found := sum(map(image_count, prompt))) not in (0, count):
        raise RowError(f"the prompt has {found} image part(s), and the row has {count} image(s). Give one for each.")
    return _with_parts(prompt, count) if count and not found else prompt


def as_undecoded(row: dict[str, Any]) -> dict[str, Any]:
    """Marks the images of a row that `datasets` was told not to decode."""

    def marked(cell: Any) -> Any:
        return (
            list(map(marked, cell)) if isinstance(cell, list) else Undecoded(cell) if isinstance(cell, dict) else cell
        )

    return row | {found: marked(row[found]) for name in COLUMNS if (found := find_column(name, row))}


def with_pil_images(cell: Any) -> Any:
    """A cell as the user's code gets it. Pillow decodes an image when its pixels are first read."""
    if isinstance(cell, list) and any(isinstance(item, Undecoded) for item in cell):
        return list(map(with_pil_images, cell))
    if not isinstance(cell, Undecoded):
        return cell
    from PIL import Image, ImageOps

    source = _source(cell)
    picture = Image.open(io.BytesIO(source if isinstance(source, bytes) else Path(source).read_bytes()))
    return ImageOps.exif_transpose(picture) if "exif" in picture.info and not is_upright(picture) else picture


def _undecoded(cell: Any, number: int) -> Any:
    try:
        return Undecoded(bytes=_source(cell)) if _is_pil(cell) else cell
    except ImageError as error:
        raise RowError(f"image {number} {error}") from None


def _listed(cell: Any) -> list[Any]:
    if isinstance(cell, str):
        cell = cell.strip()
        if cell.startswith("["):  # a list in a CSV file, as JSON or as pandas writes it
            with suppress(ValueError, RecursionError):
                cell = json.loads(cell if '"' in cell else cell.replace("'", '"'))
    elif getattr(cell, "ndim", None) == 1:  # pandas holds a list as an array
        cell = cell.tolist()
    if cell is None or (isinstance(cell, str | float) and (cell == "" or cell != cell)):
        return []
    return list(cell) if isinstance(cell, list | tuple) else [cell]


def _names_an_image(cell: Any, folder: Path) -> bool:
    if not isinstance(cell, str):
        return True
    is_file = os.path.isfile(folder / cell)  # noqa: PTH113 (pathlib raises on a name that is too long)
    return is_file or cell.startswith(("data:image/", "http://", "https://", *_BASE64)) or bool(_SUFFIX.search(cell))


def _is_pil(cell: Any) -> bool:
    return hasattr(cell, "getexif") and hasattr(cell, "convert")


def _holds_pil(cell: Any) -> bool:
    return any(map(_is_pil, cell if isinstance(cell, list) else [cell]))


def _source(cell: Any) -> bytes | str:
    """A file's content, or its path."""
    if isinstance(cell, Mapping):
        cell = next((cell[key] for key in ("bytes", "path", "image", "url") if cell.get(key) is not None), cell)
    if isinstance(cell, bytes | bytearray):
        return bytes(cell)
    if _is_pil(cell):
        return _pil_content(cell)
    if not isinstance(cell, str | os.PathLike):
        raise ImageError(f"is {brief(cell)}. Give a file's path, a file's bytes or a PIL image.")
    text = os.fspath(cell).strip().removeprefix("file://")
    if text.startswith(("data:", *_BASE64)) and not _SUFFIX.search(text):
        try:
            return base64.b64decode(text.rpartition(";base64,")[2])
        except ValueError:
            raise ImageError("is not valid base64. Replace it.") from None
    if _URL.match(text):
        raise ImageError(
            f"is the URL {brief(text)}, and nothing is fetched. Download it, and give its path. {_UNWANTED}"
        )
    return text


def _pil_content(picture: Any) -> bytes:
    check_pixels(*picture.size)
    # One that is opened and not yet loaded is still its file, and would keep its pixels once it is.
    is_whole_file = getattr(picture, "tile", None) and picture.filename and not picture.tell()
    if is_whole_file and not picture.decoderconfig:
        return read_image_file(Path(picture.filename))
    try:
        return png_bytes(picture if picture.mode in _PNG_MODES and is_upright(picture) else upright_rgb(picture))
    except (OSError, ValueError, SystemError, AttributeError, AssertionError) as error:
        raise ImageError(f"is broken or closed ({first_line(error)}). Replace it.") from None


def _resolved(name: str, folder: Path) -> Path:
    path = folder / os.path.expanduser(name)  # noqa: PTH111 (pathlib raises on ~unknown)
    exists = os.path.exists(path)  # noqa: PTH110
    return path if exists else folder / os.path.expanduser(name.replace("\\", "/"))  # noqa: PTH111 (from Windows)


def _read(path: Path, name: str) -> bytes:
    if not os.path.exists(path):  # noqa: PTH110
        hint = "" if Path(name).is_absolute() else " A path in a data file is relative to that file."
        raise ImageError(f"does not exist. Correct the path, or remove the row.{hint} {_UNWANTED}")
    return read_image_file(path)


def _parts(message: Message) -> list[Any]:
    return message["content"] if isinstance(message.get("content"), list) else []


def _inline(part: dict[str, Any]) -> Any:
    """The image that a part holds itself, as transformers and OpenAI's API allow."""
    return next((part[key] for key in ("image", "path", "url", "image_url") if key in part), None)


def _with_bare_parts(message: Message) -> Message:
    parts = [dict(IMAGE_PART) if is_image_part(part) else part for part in _parts(message)]
    return message | {"content": parts} if parts else message


def _with_parts(messages: list[Message], count: int) -> list[Message]:
    """Puts image parts at the text's markers if it has one for each, and else at the start of the first question."""
    texts = [message["content"] for message in messages if isinstance(message.get("content"), str)]
    if sum(text.count(_MARKER) for text in texts) == count:
        return [_split_at_markers(message) for message in messages]
    first = next((number for number, message in enumerate(messages) if usual_role(message) == "user"), None)
    if first is None:
        raise RowError('the prompt has no user message to put its images in. Add one, or a {"type": "image"} part.')
    content = messages[first].get("content", "")
    own = [{"type": "text", "text": content}] if isinstance(content, str) else content
    asked = messages[first] | {"content": [IMAGE_PART] * count + own}
    return [*messages[:first], asked, *messages[first + 1 :]]


def _split_at_markers(message: Message) -> Message:
    if not isinstance(text := message.get("content"), str) or _MARKER not in text:
        return message
    pieces = filter(None, re.split(f"({_MARKER})", text))
    return message | {"content": [IMAGE_PART if x == _MARKER else {"type": "text", "text": x} for x in pieces]}
