"""SFT's rollouts, which are read from the data and not sampled."""

from collections.abc import Iterable
from typing import Any

from rollgrad.records import Prompt, Rollout, Trajectory
from rollgrad.rollouts.prompt_stream import Cursor, PromptStream, read_cursor


class DemonstrationCollector:
    """Stands in for the `Collector`. A step has `rows` demonstrations."""

    def __init__(self, stream: PromptStream, rows: int) -> None:
        self.stream, self._rows = stream, rows
        self._cursor: Cursor = {}

    def rollout(self, step: int, version: int) -> Rollout:
        draws, cursor = self.stream.draw(self._cursor, self._rows)
        rollout, self._cursor = Rollout(step, demonstrations(self.stream.prompts(draws))), cursor
        return rollout

    def state(self) -> tuple[dict[str, Any], list[Rollout]]:
        return {"position": self._cursor, "ahead": []}, []

    def restore(self, state: dict[str, Any], _: object) -> None:
        self._cursor = read_cursor(state["position"])


def demonstrations(prompts: Iterable[Prompt]) -> tuple[Trajectory, ...]:
    """Each prompt's demonstration is a group of its own."""
    return tuple(
        branch.with_fields(group=group, source=prompt.source, row=prompt.row)
        for group, prompt in enumerate(prompts)
        for branch in prompt.demonstration
    )
