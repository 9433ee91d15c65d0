"""Reads and checks every row of the data, before any model is loaded."""

import logging
import pickle
import re
import sys
import tempfile
import threading
import weakref
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Literal

from rollgrad.config.data import DataConfig, unnamed
from rollgrad.config.data_names import FileList
from rollgrad.data.columns import find_column, normalize_name
from rollgrad.data.demonstrations import Demonstration, missing_demonstration, split_demonstration
from rollgrad.data.file_formats import ANY_COLUMN, MAX_ROW
from rollgrad.data.gym import is_gym_task
from rollgrad.data.image_column import ImageReader
from rollgrad.data.messages import RowError
from rollgrad.data.prompt_format import PromptFormat
from rollgrad.data.sources import folder_of, open_source
from rollgrad.errors import UserError, brief
from rollgrad.records import Image, Message

logger = logging.getLogger(__name__)

_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
MAX_DEPTH = 64  # lists and objects within each other, in one cell; a guess
MAX_ABSENT = 1000  # columns that a row may lack. Each is filled in for each row, which would take quadratic time
IN_MEMORY = 32 * 2**20  # bytes of rows, beyond which they go to a temporary file


@dataclass(frozen=True)
class Rows:
    """Checked rows. `rows[i]` is a prompt and a value for each of `columns`: None where the row has none."""

    columns: tuple[str, ...]  # the names that rewards get
    _stored: "_DiskList | list[Any]" = field(repr=False)
    _origins: "_Origins" = field(repr=False)
    first_with_images: int | None = None  # the index of that row
    image_sizes: Mapping[str, tuple[int, int]] = field(default_factory=dict, repr=False)  # width and height, by digest
    has_demonstrations: bool = False

    def __len__(self) -> int:
        return len(self._stored)

    def __getitem__(self, index: int) -> tuple[str | list[Message], dict[str, Any]]:
        return self.with_images(index)[:2]

    def with_images(self, index: int) -> tuple[str | list[Message], dict[str, Any], tuple[Image, ...]]:
        """The row, and an image for each of its prompt's image parts."""
        prompt, values, images, _ = self._stored[range(len(self))[index]]
        return prompt, {name: values.get(name) for name in self.columns}, images

    def demonstration(self, index: int) -> Demonstration | None:
        return self._stored[index][3]

    def where(self, index: int) -> str:
        """Names a row for a message, as in `row 5 (b.jsonl line 2)`."""
        return self._origins.describe(index)


def read_rows(
    source: Any,
    data: DataConfig,
    key: str,
    takes_images: Callable[[], bool] = lambda: False,
    *,
    needs_prompts: bool = True,
    demonstrations: Literal["required", "optional"] | None = None,
) -> Rows:
    """The rows of files, a built-in task, a hub data set, a `datasets` object, or a list of dicts or of prompts.

    `key` is the configuration key that errors point at. `takes_images` says whether the model does, if a row has any.
    Without `needs_prompts`, data that has no prompt column gets empty prompts. `demonstrations` are for SFT.
    """
    origins = _Origins()
    prompt_format = PromptFormat(data, optional=not needs_prompts, for_sft=demonstrations is not None)
    with closing(ImageReader(lambda index: f"{key} {origins.describe(index)}", takes_images)) as reader:
        return _read_rows(source, data, key, origins, reader, prompt_format, demonstrations == "required")


def _read_rows(
    source: Any,
    data: DataConfig,
    key: str,
    origins: "_Origins",
    reader: ImageReader,
    prompt_format: PromptFormat,
    needs_demonstrations: bool,
) -> Rows:
    if data.options and not any(map(is_gym_task, (*unnamed(data.train), *unnamed(data.eval)))):
        raise UserError("data.options are for a task such as reasoning_gym:chain_sum. Remove them.")
    # A list is in memory already, and may hold objects that cannot be pickled.
    in_memory = isinstance(source, list | tuple) and not isinstance(source, FileList)
    stored: _DiskList | list[Any] = [] if in_memory else _DiskList()
    columns: dict[str, None] = {}
    column_names, fewest, folder = _ColumnNames(), sys.maxsize, cache(partial(folder_of, source))
    by_file: defaultdict[str, set[str]] = defaultdict(set)  # each file's columns
    needed = [*prompt_format.needed, *[ANY_COLUMN] * prompt_format.is_optional]
    replies: set[str] = set()  # up to two different demonstrations that end a chat
    has_demonstrations = False
    for index, (file, unit, number, row) in enumerate(open_source(source, key, needed, data)):
        origins.append(file, unit, number)
        try:
            if isinstance(row, str | list):
                row = {prompt_format.needed[0]: row}
            elif not isinstance(row, dict | Mapping):
                raise RowError(f"expected an object with the column {prompt_format.needed[0]}, got {brief(row)}.")
            _check_depth(row.values(), MAX_DEPTH)
            prompt, values = prompt_format.split(column_names.unify(row))
            prompt, images = reader.read(index, prompt, values, partial(folder, file))
            prompt, shown = split_demonstration(prompt, values, data) if prompt_format.for_sft else (prompt, None)
            if shown is None and needs_demonstrations:
                raise RowError(missing_demonstration(values, data))
            if shown and shown.trains_prompt and not needs_demonstrations and len(replies) < 2:
                replies.add(brief(shown.completion, 10_000))
            has_demonstrations |= shown is not None
            stored.append((prompt, values, images, shown))
            if not values.keys() <= by_file[file]:
                by_file[file].update(values)
                columns.update(dict.fromkeys(values))
            if len(columns) - (fewest := min(fewest, len(values))) > MAX_ABSENT:
                raise RowError(
                    f"some rows lack more than {MAX_ABSENT:,} of the columns that others have, which is the limit. "
                    "Put the keys that vary inside one column."
                )
        except RowError as error:
            raise UserError(f"{key} {origins.describe(index)}: {error}") from None
        if index == 0 and isinstance(prompt, str) and _MESSAGES_AS_TEXT.match(prompt):
            logger.warning(
                f"{key}: the prompts look like messages but are text, and stay so. Use JSON Lines for chats."
            )
        if index == 0 and (media := [name for name, value in values.items() if _holds_media(name, value)]):
            logger.warning(f"{key}: the model is not shown the column {media[0]}, as it gets only text and images.")
    reader.finish()
    for name, reason in reader.unseen.items():
        logger.warning(f"{key}: the model is not shown the column {name}, as {reason}.")
    if not len(stored):
        raise UserError(f"{key}: {source if isinstance(source, str) else 'the data'} has no rows.")
    if file := next((file for file, names in by_file.items() if len(names) < len(columns)), ""):
        absent = [name for name in columns if name not in by_file[file]]
        logger.warning(f"{key}: {file} lacks the columns {brief(absent)} of other files. Its rows get None there.")
    if needs_demonstrations and data.changed("completion_column") and not find_column(data.completion_column, columns):
        logger.warning(f"{key} has no column {data.completion_column}, so the replies in its chats are trained on.")
    if len(replies) == 1 and len(stored) > 1:
        logger.warning(
            f"{key}: every chat ends with the same reply, which counts as its demonstration. If it is a prefill, set "
            "final_assistant_message=continue for this set."
        )
    return Rows(tuple(columns), stored, origins, reader.first_row, reader.sizes, has_demonstrations)


class _Origins:
    """Each row's file and its place there. A row takes 8 bytes."""

    def __init__(self) -> None:
        self._numbers = array("q")
        self._files: list[tuple[str, str]] = []  # each with what its numbers count: `line` or `row`
        self._starts: list[int] = []  # the index of each file's first row

    def append(self, file: str, unit: str, number: int) -> None:
        if not self._files or self._files[-1] != (file, unit):
            self._files.append((file, unit))
            self._starts.append(len(self._numbers))
        self._numbers.append(number)

    def describe(self, index: int) -> str:
        (file, unit), number = self._files[bisect_right(self._starts, index) - 1], self._numbers[index]
        origin = f"{file} {unit} {number}".lstrip() + " before slicing" * (not file and unit == "row")
        return f"row {index + 1}" + f" ({origin})" * bool(file or number != index + 1)


class _ColumnNames:
    """Maps each spelling of a column's name to the first one seen."""

    def __init__(self) -> None:
        self._names: set[str] = set()

    def unify(self, row: Mapping[Any, Any]) -> dict[str, Any]:
        if self._names.issuperset(row):
            return dict(row)
        names = [str(name).strip() for name in row]
        # Only among those that the row lacks: `a` beside `A` in one row is another column.
        absent = {normalize_name(name): name for name in sorted(self._names.difference(names), reverse=True)}
        names = [name if name in self._names else absent.get(normalize_name(name), name) for name in names]
        if len(set(names)) < len(names):
            raise RowError(f"two of the columns {brief(list(row))} have the same name. Rename one.")
        self._names.update(names)
        return dict(zip(names, row.values(), strict=True))


def _holds_media(name: str, value: Any) -> bool:
    """By the names that TRL and verl read. A lone string may be anything."""
    is_empty = value is None or (isinstance(value, list) and not value)
    return name.removesuffix("s") in ("video", "audio") and not is_empty and not isinstance(value, str)


def _check_depth(values: Iterable[Any], levels: int) -> None:
    for value in values:
        if isinstance(value, (dict, list, tuple)):
            if not levels:
                raise RowError(f"it is nested more than {MAX_DEPTH} levels deep. Flatten it.")
            _check_depth(value.values() if isinstance(value, dict) else value, levels - 1)


class _DiskList:
    """An append-only list, pickled into an unnamed temporary file. Each item takes 8 bytes of memory."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115 (closed with this object)
        self._offsets = array("q", [0])
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def append(self, value: Any) -> None:
        """All values must be appended before the first is read."""
        packed = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        if len(packed) > MAX_ROW:
            raise RowError(f"it takes {len(packed):,} bytes, and the limit is {MAX_ROW:,}. Shorten or remove it.")
        try:
            self._file.write(packed)
        except OSError as error:
            raise RowError(f"cannot keep it in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR.") from None
        self._offsets.append(self._offsets[-1] + len(packed))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Any:
        start, end = self._offsets[index], self._offsets[index + 1]
        with self._lock:
            self._file.seek(start)
            return pickle.loads(self._file.read(end - start))
