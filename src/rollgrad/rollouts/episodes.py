"""Runs a batch of multi-turn episodes, turn by turn. It says what is to be sampled, and knows no engine."""

import logging
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress

from rollgrad.engines import Request
from rollgrad.environments.episode import EpisodeLimits, EpisodeSetup, EpisodeState
from rollgrad.errors import UserCodeError
from rollgrad.event_loop import EventLoop
from rollgrad.records import Prompt, Trajectory
from rollgrad.usercode.calls import run_all

log = logging.getLogger(__name__)

# Yields each turn's requests, is sent their replies, and returns the finished episodes.
Turns = Generator[list[Request], list[Trajectory], list[Trajectory]]


class EpisodeRunner:
    def __init__(self, setup: EpisodeSetup) -> None:
        self.setup = setup
        self._loop = EventLoop()
        self._warned = False

    def run(
        self,
        prompts: Mapping[int, Prompt],
        group_size: int,
        limits: EpisodeLimits,
        seed: tuple[int, ...],
        version: int,
        reply_text: Callable[[Sequence[int]], str],
    ) -> Turns:
        """A group of episodes for each prompt. `prompts` are by group id."""
        episodes = [
            EpisodeState(self.setup, limits, prompt, group, (*seed, group), member)
            for group, prompt in prompts.items()
            for member in range(group_size)
        ]
        try:
            run_all((episode.reset() for episode in episodes), self._loop)
            while running := [episode for episode in episodes if episode.finish is None]:
                # Episodes with the same tokens so far share one request, and so one prefill.
                by_context: dict[tuple[int, int, tuple[int, ...]], list[EpisodeState]] = {}
                for episode in running:
                    key = episode.group, len(episode.prompt_ids), (*episode.prompt_ids, *episode.ids)
                    by_context.setdefault(key, []).append(episode)
                replies = yield [_request(members, context) for (*_, context), members in by_context.items()]
                pairs = zip((episode for members in by_context.values() for episode in members), replies, strict=True)
                run_all((episode.step(reply, reply_text(reply.completion_ids)) for episode, reply in pairs), self._loop)
                run_all((episode.close() for episode in running if episode.finish), self._loop)
            run_all((episode.close() for episode in episodes), self._loop)
        except BaseException:
            with suppress(UserCodeError):  # the first failure is the one to report
                run_all((episode.close() for episode in episodes), self._loop)
            raise
        trajectories = [episode.trajectory(version) for episode in episodes]
        self._warn_of_timeouts(trajectories)
        return trajectories

    def close(self) -> None:
        self._loop.close()

    def _warn_of_timeouts(self, trajectories: Sequence[Trajectory]) -> None:
        if (late := sum(bool(t.episode and t.episode.timed_out) for t in trajectories)) and not self._warned:
            self._warned = True
            log.warning(
                f"The environment ran out of time in {late} of {len(trajectories)} completions. They are unscored; "
                "environment/timeouts counts them."
            )


def _request(members: Sequence[EpisodeState], context: tuple[int, ...]) -> Request:
    first = members[0]
    # Offset by 1, as numpy's SeedSequence ignores trailing zeros.
    seed = (*first.seed, 1 + first.turns, 1 + first.member)
    return Request(
        context, len(members), first.max_reply_tokens, seed, first.group, continues=True, images=first.images
    )
