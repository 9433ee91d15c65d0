"""The prompts of several sources, as one sequence."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import overload

from rollgrad.data.tokenization import Prompts
from rollgrad.records import Prompt


class Mixture(Sequence[Prompt]):
    """The sources' prompts end to end. Data that has no names is one part, under None."""

    def __init__(self, parts: Sequence[Prompts], *, shares_batches: bool) -> None:
        """If it `shares_batches`, every prompt gets the stops of all, as a sample must not depend on its batch."""
        stops = tuple(dict.fromkeys(stop for part in parts for stop in part.stops))
        self.parts: Mapping[str | None, Prompts] = {
            part.source: replace(part, stops=stops) if shares_batches else part for part in parts
        }

    def __len__(self) -> int:
        return sum(map(len, self.parts.values()))

    @overload
    def __getitem__(self, position: int) -> Prompt: ...
    @overload
    def __getitem__(self, position: slice) -> list[Prompt]: ...
    def __getitem__(self, position: int | slice) -> Prompt | list[Prompt]:
        if isinstance(position, slice):
            return [self[each] for each in range(len(self))[position]]
        position = range(len(self))[position]
        for part in self.parts.values():
            if position < len(part):
                break
            position -= len(part)
        return part[position]
