"""Runs a batch of episodes, each at its own pace. It says what is to be sampled, and knows no engine."""

import logging
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from rollgrad.config.environment import AGENTS_AT_ONCE
from rollgrad.engines import Request
from rollgrad.environments.agents.agent import Agent
from rollgrad.environments.agents.episode import AgentEpisode
from rollgrad.environments.environment import has_step
from rollgrad.environments.episode import EnvironmentEpisode
from rollgrad.environments.setup import EpisodeSetup
from rollgrad.environments.transcript import EpisodeLimits, Policy, Turn
from rollgrad.event_loop import EventLoop
from rollgrad.records import Prompt, Trajectory
from rollgrad.usercode.deadline import Deadline
from rollgrad.usercode.processes import after_user_code, owning_subprocesses
from rollgrad.usercode.seeding import global_state
from rollgrad.usercode.tasks import AwaitableFuture, Tasks

log = logging.getLogger(__name__)

# Yields new requests, or none while it waits for earlier ones. It is sent the replies that have finished meanwhile, by
# the number of their request from 0, and returns the episodes' trajectories.
Turns = Generator[list[Request], Mapping[int, Sequence[Trajectory]], list[Trajectory]]

_BRIEF_SECONDS = 0.1  # a longer step of the engine holds up async calls, and the rest does not count as theirs


@dataclass(frozen=True)
class Pacing:
    lockstep: bool = False  # each turn waits for all calls, so that the batches do not depend on their timing
    merges: bool = False  # first replies to one prompt that are asked for together are one request


@dataclass(frozen=True)
class _Asked:
    episode: int  # its index
    group: int
    turn: Turn
    reply: AwaitableFuture[Trajectory]


class EpisodeRunner:
    def __init__(
        self, setup: EpisodeSetup, agent: Agent | None = None, reward_wish: Literal["named", "offered"] | None = None
    ) -> None:
        """Rewards get the environment's instances if they have `named` them, and are `offered` those in TRL's form."""
        self.setup, self.agent, self._reward_wish = setup, agent, reward_wish
        self.waited = 0.0  # seconds so far in which no sampling went on, because of the user's code
        self._loop = EventLoop()
        self._held: list[EnvironmentEpisode] = []  # of the last run, whose instances are for its rewards
        self._warned: set[str] = set()

    @property
    def may_hold_instances(self) -> bool:
        environment = self.setup.environment
        return self._reward_wish == "named" or bool(self._reward_wish and environment and environment.may_lack_step)

    @property
    def instances(self) -> list[Any]:
        """The environment of each episode of the last run, or an empty list if rewards do not get them."""
        return [episode.instance and episode.instance.object for episode in self._held]

    def run(
        self,
        prompts: Mapping[int, Prompt],
        group_size: int,
        limits: EpisodeLimits,
        seed: tuple[int, ...],
        version: int,
        reply_text: Callable[[Sequence[int]], str],
        pacing: Pacing = Pacing(),
    ) -> Turns:
        """A group of episodes for each prompt. `prompts` are by group id. An episode's main branch comes first."""
        asked: list[_Asked] = []
        tasks, episodes = Tasks(self._loop), list[EnvironmentEpisode | AgentEpisode]()

        def ask(episode: int, group: int, turn: Turn) -> AwaitableFuture[Trajectory]:
            asked.append(_Asked(episode, group, turn, AwaitableFuture()))
            return asked[-1].reply

        for group, prompt in prompts.items():
            for member in range(group_size):
                policy = Policy(partial(ask, len(episodes), group), reply_text, limits, version)
                place = self.setup, policy, prompt, group, (*seed, group), member
                episodes.append(AgentEpisode(self.agent, tasks, *place) if self.agent else EnvironmentEpisode(*place))
        while self._held:
            self._held.pop().release()

        played: dict[int, list[Trajectory]] = {}
        before, queue = self._global_random_state(), enumerate(episodes)
        with owning_subprocesses(), closing(tasks):
            at_once = self.setup.settings.concurrency or (AGENTS_AT_ONCE if self.agent else len(episodes))
            for _ in episodes[:at_once]:
                tasks.spawn(self._play(queue, played))
            yield from self._exchange(tasks, asked, pacing)
        held = [episode for episode in episodes if isinstance(episode, EnvironmentEpisode)]
        self._held = held if any(episode.instance for episode in held) else []
        self._warn_of_unscored(episodes)
        if self.agent:
            self._warn_of_requests(self.agent, [branches[0] for branches in played.values()])
        if before != self._global_random_state():
            self._warn(
                "random",
                "The environment or a tool draws from a global random generator, which is not seeded in the threads "
                "of environment.concurrency. A group's episodes may then face different problems, and the run is not "
                "repeatable. Draw from random.Random(seed), with the `seed` that `reset` gets.",
            )
        return [trajectory for index in range(len(episodes)) for trajectory in played[index]]

    def close(self) -> None:
        if self.agent:
            self.agent.close()
        if self.setup.environment:
            self.setup.environment.idle.clear()
        self._held = []
        self._loop.close()

    async def _play(
        self, queue: Iterator[tuple[int, EnvironmentEpisode | AgentEpisode]], played: dict[int, list[Trajectory]]
    ) -> None:
        """Plays episodes from the queue, which others share, one after another."""
        for index, episode in queue:
            played[index] = await episode.run()
            if isinstance(episode, EnvironmentEpisode):
                is_offered = self._reward_wish and episode.instance and not has_step(episode.instance.object)
                if not (is_offered or self._reward_wish == "named"):
                    episode.release()

    def _exchange(
        self, tasks: Tasks, asked: list[_Asked], pacing: Pacing
    ) -> Generator[list[Request], Mapping[int, Sequence[Trajectory]], None]:
        """Lets the episodes and the engine work by turns, until all episodes have ended."""
        sent: dict[int, list[_Asked]] = {}
        count = 0
        while tasks:
            waited = tasks.waited
            tasks.advance(wait=not sent)
            while pacing.lockstep and tasks.has_calls:
                tasks.advance(wait=True)
            self.waited += tasks.waited - waited
            after_user_code.get()(False)
            batches = _batches(asked, merges=pacing.merges or pacing.lockstep)
            sent |= enumerate(batches, count)
            count += len(batches)
            asked.clear()
            if sent:
                start = time.monotonic()
                finished = yield list(map(_request, batches))
                Deadline.discount(max(time.monotonic() - start - _BRIEF_SECONDS, 0))
                for number in sorted(finished):
                    for each, reply in zip(sent.pop(number), finished[number], strict=True):
                        each.reply.future.set_result(reply)

    def _global_random_state(self) -> object:
        """None where a change would say nothing about the environment's threads."""
        is_telling = self.setup.settings.uses_threads and threading.current_thread() is threading.main_thread()
        return global_state() if is_telling and not self.agent else None

    def _warn_of_unscored(self, episodes: Sequence[EnvironmentEpisode | AgentEpisode]) -> None:
        if late := sum(episode.attempts.timed_out for episode in episodes):
            self._warn(
                "timeouts",
                f"The {'agent' if self.agent else 'environment'} ran out of time in {late} of {len(episodes)} "
                "completions. They are unscored; environment/timeouts counts them.",
            )
        if failures := [episode.attempts.failure for episode in episodes if episode.attempts.failure]:
            self._warn(
                "failures",
                f"A call failed in {len(failures)} of {len(episodes)} episodes. They are unscored; "
                f"environment/failures counts them. The first: {failures[0]}",
            )

    def _warn_of_requests(self, agent: Agent, trajectories: Sequence[Trajectory]) -> None:
        episodes = [trajectory.episode for trajectory in trajectories if trajectory.episode]
        if all(episode.done and not episode.turns for episode in episodes):
            self._warn("unused", f"{agent.where} got no reply from the policy. Give its client base_url and api_key.")
        is_cut_off = any(not (episode.done or episode.is_broken_off) for episode in episodes)
        if is_cut_off and any((episode.reward or 0) < 0 for episode in episodes):
            self._warn(
                "cut off",
                f"{agent.where} raised at a limit before it could return a reward. That counts as 0, which is more "
                "than it gave to episodes that it finished. Catch the client's BadRequestError and "
                "LengthFinishReasonError, and return a reward.",
            )
        for name in agent.ignored:
            reason = "replies are sampled as the run's `sampling` keys say, which is what the gradient is exact for"
            self._warn(name, f"The agent's requests set `{name}`, which has no effect: {reason}.")

    def _warn(self, kind: str, text: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            log.warning("%s", text)


def _batches(asked: Sequence[_Asked], *, merges: bool) -> list[list[_Asked]]:
    """The turns of each request, in the episodes' order. With `merges`, a seed's successive samples are one."""
    batches: list[list[_Asked]] = []
    for each in sorted(asked, key=lambda each: each.episode):
        if merges and batches and each.turn == replace(last := batches[-1][-1].turn, member=last.member + 1):
            batches[-1].append(each)
        else:
            batches.append([each])
    return batches


def _request(batch: Sequence[_Asked]) -> Request:
    turn = batch[0].turn
    return Request(
        turn.context,
        len(batch),
        turn.max_tokens,
        turn.seed,
        batch[0].group,
        continues=True,
        images=turn.images,
        first_member=turn.member,
        stop_strings=turn.stop_strings,
    )
