"""Prompts, trajectories and rollouts."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from rollgrad.errors import UserError
from rollgrad.records.support import Support

Finish = Literal["stop", "length"]
Message = dict[str, Any]
Metrics = dict[str, float | None]

MAX_REWARD = 1e15  # in size; sums of the squares of rewards must fit in float32


@dataclass(frozen=True)
class Prompt:
    """One row of the data, ready to be sampled from."""

    row: int  # counted from 1, as messages name it
    content: str | list[Message]
    ids: tuple[int, ...]
    columns: Mapping[str, Any] = field(default_factory=dict)  # every other column of the row
    stops: tuple[int | str, ...] = ()  # the token ids or texts that end a turn in its chat template


@dataclass(frozen=True)
class Episode:
    """The conversation behind a multi-turn trajectory, in which an environment or tools took part."""

    prompt: str | list[Message]  # as the environment left it
    messages: list[Message]  # the replies and the observations
    turns: int
    reward: float | None  # the sum of those that the environment gave
    timed_out: bool
    tool_calls: int
    tool_errors: int
    done: bool = False  # the environment ended it, and not a limit


@dataclass(frozen=True)
class Trajectory:
    """A prompt, its completion and its reward: the one record of a sample, from the engine to the learner.

    Per-token fields run over `completion_ids`.
    """

    group: int  # shared by the completions of one prompt
    prompt_ids: tuple[int, ...]
    completion_ids: tuple[int, ...]  # with the token that ended it
    reward: float | None = None  # None: unscored
    finish: Finish = "stop"
    sampler_logprobs: tuple[float | None, ...] | None = None  # under the distribution that was sampled
    support: Support | None = None  # the ids that top-k, top-p and min-p kept, if the engine reported them
    action_mask: tuple[bool, ...] | None = None  # None: the policy chose every token
    policy_version: int | None = None  # how many steps the sampler's weights had been trained
    prompt: str | None = None  # the two texts are for people: nothing is tokenized again
    completion: str | None = None
    episode: Episode | None = None
    extra: Mapping[str, Any] | None = None  # what rewards logged about it with `log_extra`

    def __post_init__(self) -> None:
        if self.reward is not None:  # a loop of the user's own may set it to a tensor, or to NaN for unscored
            if abs(reward := float(self.reward)) > MAX_REWARD:
                raise UserError(
                    f"the reward is {'infinite' if math.isinf(reward) else reward}. Give a number of at most "
                    f"{MAX_REWARD:g} in size, or none for an unscored completion."
                )
            object.__setattr__(self, "reward", None if math.isnan(reward) else reward)

    @property
    def length(self) -> int:
        """The number of tokens in the prompt and the completion together."""
        return len(self.prompt_ids) + len(self.completion_ids)

    @property
    def actions(self) -> list[int]:
        """The indices in `completion_ids` of the tokens that the policy chose, which are those that can be trained."""
        if self.action_mask is None:
            return list(range(len(self.completion_ids)))
        return [index for index, chosen in enumerate(self.action_mask) if chosen]


@dataclass(frozen=True)
class Rollout:
    """The trajectories of one step."""

    step: int  # from 1
    trajectories: tuple[Trajectory, ...]
    metrics: Mapping[str, float | None] = field(default_factory=dict)  # from collecting it


def by_group(trajectories: Iterable[Trajectory]) -> list[list[Trajectory]]:
    """The trajectories of each group, in the order in which the groups first appear."""
    groups: dict[int, list[Trajectory]] = {}
    for trajectory in trajectories:
        groups.setdefault(trajectory.group, []).append(trajectory)
    return list(groups.values())
