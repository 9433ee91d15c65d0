"""What a reward is asked to score."""

from collections.abc import Sequence
from dataclasses import dataclass

from rollgrad.errors import brief
from rollgrad.records import Episode, Message, Prompt


@dataclass(frozen=True)
class Sample:
    prompt: Prompt
    text: str
    ids: Sequence[int]
    episode: Episode | None = None

    @property
    def messages(self) -> list[Message]:
        """The completion as a chat."""
        return self.episode.messages if self.episode else [{"role": "assistant", "content": self.text}]

    def show(self) -> str:
        """Indented lines for an error message."""
        shown = [("prompt", self.prompt.content, 500), ("completion", self.text, 1000)]
        shown += [(name, value, 200) for name, value in list(self.prompt.columns.items())[:8]]
        return "".join(f"\n  {name}: {brief(value, limit)}" for name, value, limit in shown)
