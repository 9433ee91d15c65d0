"""Prompts, trajectories and rollouts."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, Self, TypeVar

import numpy as np

from rollgrad.errors import UserError
from rollgrad.records.images import PromptImages
from rollgrad.records.routing import RoutedExperts
from rollgrad.records.support import Support

Finish = Literal["stop", "length"]
Message = dict[str, Any]
Metrics = dict[str, float | None]

ENVIRONMENT_REWARD = "environment/reward"  # its name among a trajectory's `rewards`, which no function can have
MAX_REWARD = 1e15  # in size; sums of the squares of rewards must fit in float32

T = TypeVar("T")


class _Record:
    """A base class whose `__dict__` stays within reach when a subclass overrides it."""


_stored = vars(_Record)["__dict__"].__get__  # a record's fields as they are held, arrays included


class _PerToken(Generic[T]):
    """A field that reads as a tuple, and may be given as a NumPy array, in which NaN stands for None.

    The array stays until the field is first read. It is a tenth of the tuple's size, and ranks can share it.
    """

    def __init__(self, *, required: bool = False) -> None:
        self._required = required

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, record: object, values: T | np.ndarray) -> None:
        _stored(record)[self._name] = values

    def __get__(self, record: object, owner: type | None = None) -> T:
        if record is None and self._required:  # `dataclass` asks the class for the default
            raise AttributeError(self._name)
        values: Any = None if record is None else _stored(record)[self._name]
        if isinstance(values, np.ndarray):
            values = np.where(np.isnan(values), np.array(None), values) if values.dtype.kind == "f" else values
            values = _stored(record)[self._name] = tuple(values.tolist())
        return values


@dataclass(frozen=True)
class Prompt:
    """One row of the data, ready to be sampled from."""

    row: int  # counted from 1, as messages name it
    content: str | list[Message]
    ids: tuple[int, ...]
    columns: Mapping[str, Any] = field(default_factory=dict)  # every other column of the row
    stops: tuple[int | str, ...] = ()  # the token ids or texts that end a turn in its chat template
    images: PromptImages | None = None
    source: str | None = None  # its name, in a mixture or among held-out sets
    demonstration: tuple["Trajectory", ...] = ()  # for SFT. It has several branches if the template rewrites turns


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
    turn_rewards: list[float | None] = field(default_factory=list)  # what `step` gave for each reply
    failed: bool = False  # a call raised, and `environment.on_error` let the run go on
    retries: int = 0

    @property
    def is_broken_off(self) -> bool:
        """Whether the user's code ended it by failing. It then has no reward."""
        return self.timed_out or self.failed


@dataclass(frozen=True)
class Trajectory(_Record):
    """A prompt, its completion and its reward: the one record of a sample, from the engine to the learner.

    Per-token fields run over `completion_ids`. Reading one makes a Python object for each token, so code that visits
    a whole rollout uses the `*_array` properties and `with_fields` instead.
    """

    group: int  # shared by the completions of one prompt
    prompt_ids: tuple[int, ...]
    completion_ids: _PerToken[tuple[int, ...]] = _PerToken(required=True)  # with the token that ended it
    reward: float | None = None  # None: unscored
    finish: Finish = "stop"
    sampler_logprobs: _PerToken[tuple[float | None, ...] | None] = _PerToken()  # under the sampled distribution
    support: Support | None = None  # the ids that top-k, top-p and min-p kept, if the engine reported them
    action_mask: _PerToken[tuple[bool, ...] | None] = _PerToken()  # None: the policy chose every token
    policy_version: int | None = None  # how many steps the sampler's weights had been trained
    prompt: str | None = None  # the two texts are for people: nothing is tokenized again
    completion: str | None = None
    episode: Episode | None = None
    extra: Mapping[str, Any] | None = None  # what rewards logged about it with `log_extra`
    images: PromptImages | None = None  # of the prompt
    routed_experts: RoutedExperts | None = None  # the sampler's, under routing replay
    token_rewards: _PerToken[tuple[float, ...] | None] = _PerToken()  # the part of `reward` that was given at each
    episode_id: int | None = None  # shared, within a group, by the branches of one episode. None: it has no others
    source: str | None = None  # these two are its prompt's
    row: int | None = None
    rewards: Mapping[str, float | None] | None = field(default=None, hash=False)  # each one's value, before weighting
    reward_weights: Mapping[str, float] | None = field(default=None, hash=False)  # those that are not 1

    def __post_init__(self) -> None:
        if self.reward is not None:  # a loop of the user's own may set it to a tensor, or to NaN for unscored
            if abs(reward := float(self.reward)) > MAX_REWARD:
                raise UserError(
                    f"the reward is {'infinite' if math.isinf(reward) else reward}. Give a number of at most "
                    f"{MAX_REWARD:g} in size, or none for an unscored completion."
                )
            object.__setattr__(self, "reward", None if math.isnan(reward) else reward)

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        """So that `vars` shows the same tuples as the fields do."""
        for name in _stored(self):
            getattr(self, name)
        return _stored(self)

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle keeps the arrays."""
        return _stored(self)

    def with_fields(self, **changes: Any) -> Self:
        """`dataclasses.replace`, without turning arrays into tuples."""
        return type(self)(**_stored(self) | changes)

    @property
    def prompt_key(self) -> Hashable:
        """The same for trajectories that can share one pass over their prompt."""
        routing = self.routed_experts and self.routed_experts.digest(len(self.prompt_ids))
        return self.prompt_ids, self.images, routing

    @property
    def is_truncated(self) -> bool:
        """Whether a limit on its length or turns ended it."""
        return self.finish == "length" and not (self.episode and self.episode.is_broken_off)

    @property
    def ids_array(self) -> np.ndarray:
        """`completion_ids` as int32."""
        return np.asarray(_stored(self)["completion_ids"], np.int32)

    @property
    def logprobs_array(self) -> np.ndarray | None:
        """`sampler_logprobs` as float64, with NaN for None."""
        values = _stored(self)["sampler_logprobs"]
        return None if values is None else np.asarray(values, np.float64)

    @property
    def mask_array(self) -> np.ndarray | None:
        """`action_mask` as bool."""
        values = _stored(self)["action_mask"]
        return None if values is None else np.asarray(values, bool)

    @property
    def rewards_array(self) -> np.ndarray | None:
        """`token_rewards` as float64."""
        values = _stored(self)["token_rewards"]
        return None if values is None else np.asarray(values, np.float64)

    @property
    def actions_array(self) -> np.ndarray:
        """`actions` as int64."""
        mask = self.mask_array
        return np.arange(self.completion_length) if mask is None else np.flatnonzero(mask)

    @property
    def completion_length(self) -> int:
        return len(_stored(self)["completion_ids"])

    @property
    def length(self) -> int:
        """The number of tokens in the prompt and the completion together."""
        return len(self.prompt_ids) + self.completion_length

    @property
    def actions(self) -> list[int]:
        """The indices in `completion_ids` of the tokens that the policy chose, which are those that can be trained."""
        return self.actions_array.tolist()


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


def by_source(trajectories: Iterable[Trajectory]) -> dict[str, list[Trajectory]]:
    """The trajectories of each named source, by name. It is empty outside a mixture."""
    sources: dict[str, list[Trajectory]] = {}
    for trajectory in trajectories:
        if trajectory.source is not None:
            sources.setdefault(trajectory.source, []).append(trajectory)
    return dict(sorted(sources.items()))


def provenance(trajectory: Trajectory) -> dict[str, Any]:
    """The keys with which a saved sample says where its prompt and its reward came from."""
    known = {"source": trajectory.source, "row": trajectory.row, "rewards": trajectory.rewards or None}
    return {key: value for key, value in known.items() if value is not None}


def episode_indices(trajectories: Sequence[Trajectory], among: Iterable[int] | None = None) -> list[list[int]]:
    """The indices of each episode's branches, or of those `among` these, in the order of their first appearance."""
    episodes: dict[Hashable, list[int]] = {}
    for index in range(len(trajectories)) if among is None else among:
        t = trajectories[index]
        episodes.setdefault(index if t.episode_id is None else (t.group, t.episode_id), []).append(index)
    return list(episodes.values())


def by_episode(trajectories: Sequence[Trajectory]) -> list[list[Trajectory]]:
    """The branches of each episode. A completion with no others is an episode of one branch."""
    return [[trajectories[index] for index in indices] for indices in episode_indices(trajectories)]


def episode_length(branches: Sequence[Trajectory]) -> int:
    """In tokens. A branch counts from its first action on, as what comes before is another's, or a prompt."""
    if len(branches) == 1:
        return branches[0].completion_length
    return sum(t.completion_length - int(actions[0]) for t in branches if len(actions := t.actions_array))
