"""Joins an engine to the rewards: from prompts to scored groups of trajectories."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from rollgrad.config.schema import SamplingConfig
from rollgrad.engines.builtin import BuiltinEngine
from rollgrad.engines.requests import Decoding, Request
from rollgrad.errors import UserError
from rollgrad.hardware import timed
from rollgrad.head.sampling import Sampler
from rollgrad.models.loading import stop_ids
from rollgrad.records import Prompt, Trajectory
from rollgrad.rewards import Rewards

Metrics = dict[str, float | None]


def sampler_of(settings: SamplingConfig) -> Sampler:
    return Sampler(settings.temperature, settings.top_k, settings.top_p, settings.min_p)


@dataclass(frozen=True)
class GroupSampler:
    engine: BuiltinEngine
    tokenizer: Any
    rewards: Rewards
    settings: SamplingConfig

    def __post_init__(self) -> None:
        vocabulary = self.engine.model.footprint.vocabulary
        if beyond := [stop for stop in self.settings.stop if isinstance(stop, int) and stop >= vocabulary]:
            raise UserError(f"sampling.stop: there is no token id {beyond[0]}. To stop at that text, put it in quotes.")

    @cached_property
    def decoding(self) -> Decoding:
        stops = self.settings.stop
        ids = stop_ids(self.engine.model.core, self.tokenizer) | {stop for stop in stops if isinstance(stop, int)}
        strings = tuple(stop for stop in stops if isinstance(stop, str))
        return Decoding(sampler_of(self.settings), self.settings.max_new_tokens, ids, strings, self.text)

    def sample(
        self, prompts: Sequence[Prompt], size: int, seed: tuple[int, ...], *, first_group: int = 0, version: int = 0
    ) -> tuple[list[list[Trajectory]], Metrics]:
        """A group of `size` for each prompt, with the rewards' own metrics and the time taken."""
        seconds: dict[str, float] = {}
        requests = [Request(prompt.ids, size, (*seed, group)) for group, prompt in enumerate(prompts, first_group)]
        with timed(seconds, "time/sample", self.engine.model.device):
            groups = self.engine.generate(requests, self.decoding)
        completions = [completion for group in groups for completion in group]
        # Only the token that ended it is left out: a reward may look for other special tokens.
        texts = [self.text(c.ids[:-1] if c.ids[-1] in self.decoding.stop_ids else c.ids) for c in completions]
        with timed(seconds, "time/reward", self.engine.model.device), _seeded((*seed, first_group)):
            owners = [prompt for prompt in prompts for _ in range(size)]
            scores = self.rewards.score(owners, texts, [completion.ids for completion in completions])

        shown = [p.content if isinstance(p.content, str) else self.text(p.ids) for p in prompts]
        flat = [
            Trajectory(
                first_group + place // size,
                prompts[place // size].ids,
                completion.ids,
                reward,
                completion.finish,
                completion.logprobs,
                completion.support,
                policy_version=version,
                prompt=shown[place // size],
                completion=text,
            )
            for place, (completion, text, reward) in enumerate(zip(completions, texts, scores.totals, strict=True))
        ]
        return [flat[start : start + size] for start in range(0, len(flat), size)], scores.metrics | seconds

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
