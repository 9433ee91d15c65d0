"""Reads and checks every row of the data, before any model is loaded."""

import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rollgrad.config.data import DataConfig
from rollgrad.data.columns import find_column
from rollgrad.data.gym import is_gym_task
from rollgrad.data.limits import MAX_DEPTH
from rollgrad.data.prompt_format import PromptFormat, RowError
from rollgrad.data.sources import open_source
from rollgrad.data.spool import Spool
from rollgrad.errors import UserError, brief
from rollgrad.records import Message

logger = logging.getLogger(__name__)

_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


@dataclass(frozen=True)
class Rows:
    """Checked rows. `rows[i]` is a prompt and a value for each of `columns`: None where the row has none."""

    columns: tuple[str, ...]  # the names that rewards get
    _stored: Spool | list[Any] = field(repr=False)

    def __len__(self) -> int:
        return len(self._stored)

    def __getitem__(self, index: int) -> tuple[str | list[Message], dict[str, Any]]:
        prompt, values = self._stored[range(len(self))[index]]
        return prompt, {name: values.get(name) for name in self.columns}


def read_rows(source: Any, data: DataConfig, key: str) -> Rows:
    """The rows of a file, a built-in task, a hub data set, a `datasets` object, or a list of dicts or of prompts.

    `key` is the configuration key that errors point at.
    """
    prompt_format = PromptFormat(data)
    if data.options and not any(map(is_gym_task, (data.train, data.eval))):
        raise UserError("data.options are for a task such as reasoning_gym:chain_sum. Remove them.")
    # A list is in memory already, and may hold objects that cannot be written down.
    stored: Spool | list[Any] = [] if isinstance(source, list | tuple) else Spool()
    columns: dict[str, None] = {}
    spellings = _Spellings()
    for number, (line, row) in enumerate(open_source(source, key, prompt_format.needed, data), 1):
        try:
            if isinstance(row, str | list):
                row = {prompt_format.needed[0]: row}
            elif not isinstance(row, dict | Mapping):
                raise RowError(f"expected an object with the column {prompt_format.needed[0]}, got {brief(row)}.")
            _check_depth(row.values(), MAX_DEPTH)
            prompt, values = prompt_format.split(spellings.unify(row))
            stored.append((prompt, values))
        except RowError as error:
            place = f"row {number}" if line in (None, number) else f"row {number} (line {line})"
            raise UserError(f"{key} {place}: {error}") from None
        if not values.keys() <= columns.keys():
            columns.update(dict.fromkeys(values))
        if number == 1 and isinstance(prompt, str) and _MESSAGES_AS_TEXT.match(prompt):
            logger.warning(
                f"{key}: the prompts look like messages but are text, and stay so. Use JSON Lines for chats."
            )
    if not len(stored):
        raise UserError(f"{key}: {source if isinstance(source, str) else 'the data'} has no rows.")
    return Rows(tuple(columns), stored)


class _Spellings:
    """Gives a column one name, its first, however later rows spell it."""

    def __init__(self) -> None:
        self._names: set[str] = set()

    def unify(self, row: Mapping[Any, Any]) -> dict[str, Any]:
        if self._names.issuperset(row):
            return dict(row)
        names = [str(name).strip() for name in row]
        absent = sorted(self._names.difference(names))  # `a` beside `A` in one row is another column
        names = [name if name in self._names else find_column(name, absent) or name for name in names]
        if len(set(names)) < len(names):
            raise RowError(f"two of the columns {brief(list(row))} have the same name. Rename one.")
        self._names.update(names)
        return dict(zip(names, row.values(), strict=True))


def _check_depth(values: Iterable[Any], levels: int) -> None:
    for value in values:
        if isinstance(value, (dict, list, tuple)):
            if not levels:
                raise RowError(f"it is nested more than {MAX_DEPTH} levels deep. Flatten it.")
            _check_depth(value.values() if isinstance(value, dict) else value, levels - 1)
