"""Joins an engine, the environment and the rewards: from prompts to rewarded trajectories."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

from rollgrad.config.schema import SamplingConfig
from rollgrad.data.detokenizer import Detokenizer
from rollgrad.engines import Request, SamplingParams
from rollgrad.engines.stop_strings import TokenTexts, decodes_piecewise
from rollgrad.environments.transcript import EpisodeLimits
from rollgrad.errors import UserError
from rollgrad.head.sampling import Sampler
from rollgrad.models import LanguageModel
from rollgrad.models.loading import stop_ids
from rollgrad.records import Metrics, Prompt, Trajectory, by_episode
from rollgrad.rewards import Rewards
from rollgrad.rollouts.client import EngineClient, Pending
from rollgrad.rollouts.episodes import EpisodeRunner, Pacing
from rollgrad.rollouts.rewarding import reward_fields


def sampler_of(settings: SamplingConfig) -> Sampler:
    return Sampler(settings.temperature, settings.top_k, settings.top_p, settings.min_p)


@dataclass(frozen=True)
class RolloutGenerator:
    """Samples and rewards groups of completions. All ranks make the same calls, and get the same trajectories."""

    client: EngineClient
    policy: LanguageModel
    tokenizer: Any
    rewards: Mapping[str | None, Rewards]  # by source
    episodes: EpisodeRunner | None
    settings: SamplingConfig

    def __post_init__(self) -> None:
        vocab_size = self.policy.profile.vocab_size
        if beyond := [stop for stop in self.settings.stop if isinstance(stop, int) and stop >= vocab_size]:
            raise UserError(f"sampling.stop: there is no token id {beyond[0]}. To stop at that text, put it in quotes.")

    @cached_property
    def _detokenize(self) -> Detokenizer:
        return Detokenizer(self.tokenizer)

    def _params(self, turn_ends: Collection[int | str]) -> SamplingParams:
        stops, vocab_size = [*self.settings.stop, *turn_ends], self.policy.profile.vocab_size
        ids = self._eos_ids | {stop for stop in stops if isinstance(stop, int) and stop < vocab_size}
        strings = tuple(stop for stop in stops if isinstance(stop, str))
        return SamplingParams(sampler_of(self.settings), ids, strings, self._detokenize.continuation, self._token_texts)

    @cached_property
    def _token_texts(self) -> TokenTexts | None:
        return TokenTexts(self._detokenize.continuation) if decodes_piecewise(self.tokenizer) else None

    @cached_property
    def _eos_ids(self) -> frozenset[int]:
        return stop_ids(self.policy.hf_model, self.tokenizer)

    @property
    def _context_length(self) -> int | None:
        return min(filter(None, (self.policy.context_length, self.client.engine.max_length)), default=None)

    @property
    def waited(self) -> float:
        """The seconds so far that sampling has waited for an environment, tools or an agent."""
        return self.episodes.waited if self.episodes else 0.0

    def start(
        self, prompts: Sequence[Prompt], group_size: int, seed: tuple[int, ...], first_group: int, version: int
    ) -> Pending:
        """Starts sampling a group for each prompt. The trajectories come in order, with no rewards yet."""
        groups, max_tokens = dict(enumerate(prompts, first_group)), self.settings.max_new_tokens
        turn_ends = dict.fromkeys(stop for prompt in prompts for stop in prompt.stops)
        params = self._params(turn_ends)
        text_of = partial(self._completion_text, params.stop_ids, [end for end in turn_ends if isinstance(end, str)])
        if self.episodes:
            engine, settings = self.client.engine, self.episodes.setup.settings
            limits = EpisodeLimits(max_tokens, self._context_length, self._eos_ids)
            lockstep = engine.needs_fixed_batches and settings.concurrency is None and settings.agent is None
            pacing = Pacing(lockstep, merges=not engine.caches_prefixes)
            turns = self.episodes.run(groups, group_size, limits, seed, version, text_of, pacing)
            pending = self.client.submit_turns(turns, params, version, lockstep=lockstep)
        else:
            requests = [
                Request(prompt.ids, group_size, max_tokens, (*seed, n), n, images=prompt.images)
                for n, prompt in groups.items()
            ]
            pending = self.client.submit(requests, params, version)
        return lambda: self._with_texts(pending(), groups, text_of)

    def reward(
        self, prompts: Sequence[Prompt], trajectories: Sequence[Trajectory], seed: tuple[int, ...], steps_done: int
    ) -> tuple[list[Trajectory], Metrics]:
        """The trajectories that `start` gave for these prompts, with their rewards, and the rewards' metrics."""
        episodes = by_episode(trajectories)
        repeated = [prompt for prompt in prompts for _ in range(len(episodes) // len(prompts))]
        mains, instances = [branches[0] for branches in episodes], self.episodes.instances if self.episodes else []
        fields, metrics = self.policy.sharding.mesh.on_rank_zero(
            lambda: reward_fields(self.rewards, repeated, mains, self._detokenize, seed, steps_done, instances)
        )
        scored = zip(episodes, repeated, fields, strict=True)
        return [t.with_fields(source=p.source, row=p.row, **own) for each, p, own in scored for t in each], metrics

    def _with_texts(
        self, trajectories: Sequence[Trajectory], groups: Mapping[int, Prompt], text_of: Callable[[Sequence[int]], str]
    ) -> list[Trajectory]:
        prompt_text = cache(self._detokenize.__call__)  # one text for all of a group

        def with_texts(t: Trajectory) -> Trajectory:
            content = t.episode.prompt if t.episode else groups[t.group].content
            if t.images:  # with one placeholder for an image, where the ids have hundreds
                content = t.images.text + prompt_text(t.prompt_ids[t.images.length :])
            prompt = content if isinstance(content, str) else prompt_text(t.prompt_ids)
            return t.with_fields(prompt=prompt, completion=text_of(t.ids_array.tolist()))

        return list(map(with_texts, trajectories))

    def _completion_text(self, stops: Collection[int], end_texts: Sequence[str], ids: Sequence[int]) -> str:
        """Only its stop id or end-of-turn marker is left out: a reward may look for other special tokens."""
        if ids and ids[-1] in stops:
            return self._detokenize.continuation(ids[:-1])
        text = self._detokenize.continuation(ids)
        return next((text.rstrip().removesuffix(end) for end in end_texts if text.rstrip().endswith(end)), text)
