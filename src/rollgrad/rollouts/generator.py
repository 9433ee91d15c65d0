"""Joins an engine to the environment and the rewards: from prompts to scored groups of trajectories."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any

from rollgrad.config.schema import SamplingConfig
from rollgrad.data.detokenizer import Detokenizer
from rollgrad.engines.requests import Decoding
from rollgrad.errors import UserError
from rollgrad.hardware import timed
from rollgrad.models import LanguageModel
from rollgrad.models.loading import stop_ids
from rollgrad.records import Prompt, Request, Trajectory
from rollgrad.rewards import Rewards, Scores
from rollgrad.rollouts.client import Engine, sampler_of
from rollgrad.rollouts.episodes import Dialogues
from rollgrad.usercode.seeding import seeded

Metrics = dict[str, float | None]


@dataclass(frozen=True)
class GroupSampler:
    """All ranks call it alike, and get the same trajectories."""

    engine: Engine
    policy: LanguageModel
    tokenizer: Any
    rewards: Rewards
    dialogues: Dialogues | None
    settings: SamplingConfig

    def __post_init__(self) -> None:
        vocabulary = self.policy.profile.vocab_size
        if beyond := [stop for stop in self.settings.stop if isinstance(stop, int) and stop >= vocabulary]:
            raise UserError(f"sampling.stop: there is no token id {beyond[0]}. To stop at that text, put it in quotes.")

    @cached_property
    def text(self) -> Detokenizer:
        return Detokenizer(self.tokenizer)

    @cached_property
    def decoding(self) -> Decoding:
        stops = self.settings.stop
        ids = stop_ids(self.policy.core, self.tokenizer) | {stop for stop in stops if isinstance(stop, int)}
        strings = tuple(stop for stop in stops if isinstance(stop, str))
        return Decoding(sampler_of(self.settings), self.settings.max_new_tokens, ids, strings, self.text)

    def start(
        self, prompts: Sequence[Prompt], size: int, seed: tuple[int, ...], first_group: int, version: int
    ) -> Callable[[], list[Trajectory]]:
        """Starts on a group of `size` for each prompt. The result waits for them, in order and with no rewards yet."""
        groups, decoding = list(enumerate(prompts, first_group)), self.decoding
        if self.dialogues:
            rules = self.dialogues.rules(decoding.max_new_tokens, self.policy.context_length, decoding.stop_ids)
            dialogue = self.dialogues.play(rules, groups, size, seed, version, self._reply)
            played = self.engine.play(dialogue, decoding, version)
            return lambda: [self._with_texts(t, t.episode and t.episode.prompt) for t in played()]
        wait = self.engine.start([Request(prompt.ids, size, (*seed, n)) for n, prompt in groups], decoding, version)
        return lambda: [
            self._with_texts(
                Trajectory(group, prompt.ids, c.ids, None, c.finish, c.logprobs, c.support, policy_version=version),
                prompt.content,
            )
            for (group, prompt), completions in zip(groups, wait(), strict=True)
            for c in completions
        ]

    def reward(
        self, prompts: Sequence[Prompt], trajectories: Sequence[Trajectory], seed: tuple[int, ...]
    ) -> tuple[list[list[Trajectory]], Metrics]:
        """Those trajectories with their rewards, by group, and the rewards' own metrics."""
        size = len(trajectories) // len(prompts)
        repeated = [prompt for prompt in prompts for _ in range(size)]
        scores = self.policy.sharding.mesh.on_rank_zero(lambda: score(self.rewards, repeated, trajectories, seed))
        rewarded = [replace(t, reward=reward) for t, reward in zip(trajectories, scores.totals, strict=True)]
        return [rewarded[start : start + size] for start in range(0, len(rewarded), size)], scores.metrics

    def timed(self, seconds: dict[str, float], key: str) -> AbstractContextManager[None]:
        return timed(seconds, key, self.policy.device)

    def _with_texts(self, trajectory: Trajectory, prompt: object) -> Trajectory:
        shown = prompt if isinstance(prompt, str) else self.text(trajectory.prompt_ids)
        return replace(trajectory, prompt=shown, completion=self._reply(trajectory.completion_ids))

    def _reply(self, ids: Sequence[int]) -> str:
        """Only the token that ended it is left out: a reward may look for other special tokens."""
        return self.text(ids[:-1] if ids and ids[-1] in self.decoding.stop_ids else ids)


def score(
    rewards: Rewards, prompts: Sequence[Prompt], trajectories: Sequence[Trajectory], seed: tuple[int, ...]
) -> Scores:
    """With one prompt for each trajectory. An environment's own reward is added to the others."""
    texts, ids = [t.completion or "" for t in trajectories], [t.completion_ids for t in trajectories]
    episodes = [t.episode for t in trajectories if t.episode]
    if not episodes:
        with seeded(seed):
            return rewards.score(prompts, texts, ids)
    played = [place for place, episode in enumerate(episodes) if not episode.timed_out]
    with seeded(seed):
        scores = rewards.score(
            [replace(prompts[place], content=episodes[place].prompt) for place in played],
            [texts[place] for place in played],
            [ids[place] for place in played],
            [episodes[place] for place in played],
        )
    totals: list[float | None] = [None] * len(episodes)
    for place, total in zip(played, scores.totals, strict=True):
        own = episodes[place].reward
        # With nothing else to score it, an episode that was cut off before its reward must not escape the comparison.
        totals[place] = total if own is None and rewards else (total or 0.0) + (own or 0.0)
    given = [reward for place in played if (reward := episodes[place].reward) is not None]
    metrics = {"environment/reward/mean": fmean(given) if given else None}
    return Scores(tuple(totals), scores.metrics | metrics | {"environment/timeouts": len(episodes) - len(played)})
