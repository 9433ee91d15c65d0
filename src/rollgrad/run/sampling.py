"""Joins an engine to the rewards: from prompts to scored groups of trajectories."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from rollgrad.config.schema import SamplingConfig
from rollgrad.engines.requests import Decoding, Request
from rollgrad.errors import UserError
from rollgrad.hardware import timed
from rollgrad.models import LanguageModel
from rollgrad.models.loading import stop_ids
from rollgrad.records import Prompt, Trajectory
from rollgrad.rewards import Rewards, Scores
from rollgrad.run.engines import Engine, sampler_of

Metrics = dict[str, float | None]


@dataclass(frozen=True)
class GroupSampler:
    """All ranks call it alike, and get the same trajectories."""

    engine: Engine
    policy: LanguageModel
    tokenizer: Any
    rewards: Rewards
    settings: SamplingConfig

    def __post_init__(self) -> None:
        vocabulary = self.policy.footprint.vocabulary
        if beyond := [stop for stop in self.settings.stop if isinstance(stop, int) and stop >= vocabulary]:
            raise UserError(f"sampling.stop: there is no token id {beyond[0]}. To stop at that text, put it in quotes.")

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
        groups = list(enumerate(prompts, first_group))
        wait = self.engine.start(
            [Request(prompt.ids, size, (*seed, n)) for n, prompt in groups], self.decoding, version
        )

        def trajectories() -> list[Trajectory]:
            return [
                Trajectory(
                    group,
                    prompt.ids,
                    c.ids,
                    finish=c.finish,
                    sampler_logprobs=c.logprobs,
                    support=c.support,
                    policy_version=version,
                    prompt=prompt.content if isinstance(prompt.content, str) else self.text(prompt.ids),
                    # Only the token that ended it is left out: a reward may look for other special tokens.
                    completion=self.text(c.ids[:-1] if c.ids[-1] in self.decoding.stop_ids else c.ids),
                )
                for (group, prompt), completions in zip(groups, wait(), strict=True)
                for c in completions
            ]

        return trajectories

    def reward(
        self, prompts: Sequence[Prompt], trajectories: Sequence[Trajectory], seed: tuple[int, ...]
    ) -> tuple[list[list[Trajectory]], Metrics]:
        """Those trajectories with their rewards, by group, and the rewards' own metrics."""
        size = len(trajectories) // len(prompts)

        def score() -> Scores:
            texts, ids = [t.completion or "" for t in trajectories], [t.completion_ids for t in trajectories]
            with _seeded(seed):
                return self.rewards.score([prompt for prompt in prompts for _ in range(size)], texts, ids)

        scores = self.policy.sharding.mesh.from_lead(score)
        rewarded = [replace(t, reward=reward) for t, reward in zip(trajectories, scores.totals, strict=True)]
        return [rewarded[start : start + size] for start in range(0, len(rewarded), size)], scores.metrics

    def timed(self, seconds: dict[str, float], key: str) -> AbstractContextManager[None]:
        return timed(seconds, key, self.policy.device)

    def text(self, ids: Sequence[int]) -> str:
        # A head may have more rows than the tokenizer has ids. Those are sampled and trained, and have no text.
        known = [token for token in ids if token <= self._last_id]
        return self.tokenizer.decode(known, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    @cached_property
    def _last_id(self) -> int:
        return max(self.tokenizer.get_vocab().values())


@contextmanager
def _seeded(seed: tuple[int, ...]) -> Iterator[None]:
    """Rewards that draw from the global generators then repeat with the seed, also after a resume."""
    number = int(np.random.SeedSequence(seed).generate_state(1)[0])
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        random.seed(number)
        np.random.seed(number)
        torch.default_generator.manual_seed(number)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
