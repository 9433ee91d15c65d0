"""A slice of a source's rows, written as `datasets` writes it: `[:100]`, `[-10%:]`."""

import re
from dataclasses import dataclass
from typing import Self

from rollgrad.errors import UserError, brief

_ROWS = re.compile(r"\[(-?\d[\d_]{0,17})?:(-?\d[\d_]{0,17})?\]")
_PERCENT = re.compile(r"\[(?:(-?(?:100|\d\d?))%)?:(?:(-?(?:100|\d\d?))%)?\]")


@dataclass(frozen=True)
class RowSlice:
    start: int | None
    stop: int | None
    in_percent: bool

    @classmethod
    def parse(cls, text: str, key: str) -> Self:
        # `datasets` would read [10:50%] as [10%:50%].
        if not (found := _ROWS.fullmatch(text) or _PERCENT.fullmatch(text)):
            raise UserError(
                f"{key}: {brief(text)} is not a slice. Give both ends as rows or as whole percentages, as in [:100], "
                "[100:200] or [90%:]."
            )
        start, stop = (None if end is None else int(end.replace("_", "")) for end in found.groups())
        return cls(start, stop, "%" in text)

    @property
    def needs_count(self) -> bool:
        return self.in_percent or min(self.start or 0, self.stop or 0) < 0

    def of(self, count: int) -> range:
        """The indices that it takes from `count` rows."""
        ends = (round(x * count / 100) if self.in_percent and x is not None else x for x in (self.start, self.stop))
        return range(count)[slice(*ends)]
