"""The tokens of a conversation: how a reply is asked for, and how replies and observations make one trajectory."""

from array import array
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollgrad.records import PromptImages, RoutedExperts, Support, SupportBuilder, Trajectory


@dataclass(frozen=True)
class Turn:
    """Asks for one reply."""

    context: tuple[int, ...]
    max_tokens: int
    seed: tuple[int, ...]
    member: int = 0  # which of the seed's samples
    stop_strings: tuple[str, ...] = ()  # beside the run's
    images: PromptImages | None = None


@dataclass(frozen=True)
class EpisodeLimits:
    max_tokens: int  # of a whole completion, observations included
    context_length: int | None
    eos_ids: frozenset[int]  # they end a turn, whatever the chat template would write there


@dataclass(frozen=True)
class Policy:
    """The model, as an episode sees it."""

    sample: Callable[[Turn], Awaitable[Trajectory]]  # it asks at once, and not when it is awaited
    text_of: Callable[[Sequence[int]], str]  # a reply, without the marker that ends it
    limits: EpisodeLimits
    version: int


class Transcript:
    """All that follows a prompt. Sampled ids are kept as they are."""

    def __init__(self) -> None:
        self.ids: list[int] = []
        self._logprobs = array("d")  # NaN for a token that is not trained
        self._is_action = bytearray()
        self._supports: SupportBuilder | None = None  # once a reply has come with one
        self._routed: list[np.ndarray] = []  # the sampler's experts for the prompt and the tokens so far, in parts
        self._rewards: dict[int, float] = {}  # by token

    def add_observation(self, ids: Sequence[int]) -> None:
        self._append(ids, None, None)

    def add_reply(self, reply: Trajectory, *, trained: bool = True) -> None:
        """`reply` comes from `own_part`. One that is not `trained` is only context."""
        self._append(reply.ids_array.tolist(), *((reply.logprobs_array, reply.support) if trained else (None, None)))
        self._routed += [reply.routed_experts.ids] if reply.routed_experts else []

    def add_reward(self, reward: float) -> None:
        """For the last token."""
        self._rewards[len(self.ids) - 1] = reward

    @property
    def routed_tokens(self) -> int:
        return sum(map(len, self._routed))

    def trajectory(self, group: int, prompt_ids: tuple[int, ...], **fields: Any) -> Trajectory:
        rewards = np.zeros(len(self.ids))
        rewards[list(self._rewards)] = list(self._rewards.values())
        return Trajectory(
            group,
            prompt_ids,
            np.array(self.ids, np.int32),
            sampler_logprobs=np.array(self._logprobs),
            support=None if self._supports is None else self._supports.build(),
            action_mask=np.array(self._is_action, bool),
            routed_experts=RoutedExperts(np.concatenate(self._routed)) if self._routed else None,
            token_rewards=rewards if self._rewards else None,
            **fields,
        )

    def _append(self, ids: Sequence[int], logprobs: np.ndarray | None, support: Support | None) -> None:
        if support and self._supports is None:
            self._supports = SupportBuilder()
            self._supports.extend(Support.unrestricted(len(self.ids)))
        if self._supports is not None:
            self._supports.extend(support or Support.unrestricted(len(ids)))
        self.ids += ids
        self._logprobs.frombytes((np.full(len(ids), np.nan) if logprobs is None else logprobs).tobytes())
        self._is_action += bytes([logprobs is not None]) * len(ids)


def own_part(reply: Trajectory, routed_tokens: int) -> Trajectory:
    """The reply without its context. The first `routed_tokens` keep the experts under which they were sampled."""
    routed = reply.routed_experts and RoutedExperts(reply.routed_experts.ids[routed_tokens:].copy())
    return reply.with_fields(prompt_ids=(), routed_experts=routed)
