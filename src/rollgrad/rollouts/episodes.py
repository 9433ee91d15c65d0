"""Plays a batch of episodes turn by turn. It says what is to be sampled, and leaves the sampling to its caller."""

import copy
import logging
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import suppress
from typing import Any

from rollgrad.config.environment import EnvironmentConfig
from rollgrad.data.encoding import Encoder
from rollgrad.environments.environment import Environment
from rollgrad.environments.episode import Play, Rules
from rollgrad.environments.observations import Observations
from rollgrad.environments.tool_format import ToolFormat, choose_tool_format
from rollgrad.environments.tools import Tools
from rollgrad.errors import UserCodeError
from rollgrad.records import Completion, Prompt, Request, Trajectory
from rollgrad.usercode.calls import together
from rollgrad.usercode.event_loop import EventLoop

log = logging.getLogger(__name__)

Dialogue = Generator[list[Request], list[list[Completion]], list[Trajectory]]


class Dialogues:
    """It loads the user's code at once, so that a mistake in it shows before any model is loaded."""

    def __init__(self, settings: EnvironmentConfig) -> None:
        self.settings = settings
        self.environment = None if settings.function is None else Environment(settings)
        self.tools = Tools(settings.tools)
        self.tool_format: ToolFormat | None = None
        self._loop = EventLoop()
        self._warned = False

    def check_columns(self, columns: Collection[str]) -> None:
        if self.environment:
            self.environment.check_columns(columns)

    def use(self, tokenizer: Any) -> None:
        # Its own, since a fast tokenizer cannot change a setting while another thread is using it.
        self._tokenizer = copy.deepcopy(tokenizer)
        self.tool_format = choose_tool_format(tokenizer, self.tools.schemas) if self.settings.tools else None

    def rules(self, max_tokens: int, context_length: int | None, stop_ids: frozenset[int]) -> Rules:
        tools = self.tool_format
        encoder = Encoder(self._tokenizer, "environment: the prompt from `reset` for", tools.present if tools else None)
        observations = Observations(self._tokenizer, tools)
        parts = (self.settings, self.environment, self.tools, tools, encoder, observations)
        return Rules(*parts, max_tokens, context_length, stop_ids)

    def play(
        self,
        rules: Rules,
        groups: Sequence[tuple[int, Prompt]],
        size: int,
        seed: tuple[int, ...],
        version: int,
        text: Callable[[Sequence[int]], str],
    ) -> Dialogue:
        """Yields each turn's requests, and is sent their completions. `text` gives a reply without its stop id."""
        plays = [Play(rules, prompt, n, (*seed, n), member) for n, prompt in groups for member in range(size)]
        try:
            together((play.begin() for play in plays), self._loop)
            while going := [play for play in plays if play.finish is None]:
                # Members that have said the same so far share one request, and so one pass over their context.
                alike: dict[object, list[Play]] = {}
                for play in going:
                    alike.setdefault((play.group, play.prompt_ids, tuple(play.ids)), []).append(play)
                replies = yield [_request(members) for members in alike.values()]
                pairs = [pair for both in zip(alike.values(), replies, strict=True) for pair in zip(*both, strict=True)]
                together((play.take(reply, text(reply.ids)) for play, reply in pairs), self._loop)
                together((play.close() for play in going if play.finish), self._loop)
            together((play.close() for play in plays), self._loop)
        except BaseException:
            with suppress(UserCodeError):  # the first failure is the one to report
                together((play.close() for play in plays), self._loop)
            raise
        played = [play.trajectory(version) for play in plays]
        self._warn_of_timeouts(played)
        return played

    def close(self) -> None:
        self._loop.close()

    def _warn_of_timeouts(self, played: Sequence[Trajectory]) -> None:
        if (late := sum(bool(t.episode and t.episode.timed_out) for t in played)) and not self._warned:
            self._warned = True
            log.warning(
                f"The environment ran out of time in {late} of {len(played)} completions. They are unscored; "
                "environment/timeouts counts them."
            )


def _request(members: Sequence[Play]) -> Request:
    first = members[0]
    # From 1: a seed sequence does not tell trailing zeros from nothing.
    seed = (*first.seed, 1 + first.turns, 1 + first.member)
    return Request((*first.prompt_ids, *first.ids), len(members), seed, first.room)
