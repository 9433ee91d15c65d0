"""The rollouts file: JSON Lines, with one trajectory on each line. docs/rollouts.md describes it."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field, StrictInt, ValidationError, WrapValidator

from rollgrad.errors import UserError, brief
from rollgrad.records import MAX_REWARD, Image, PromptImages, Rollout, RoutedExperts, Trajectory, provenance
from rollgrad.records.routing_json import RoutingJson, format_routing, parse_routing
from rollgrad.records.support_json import MAX_BITMAP_BYTES, format_support, largest_id, parse_support

_Id = Annotated[StrictInt, Field(ge=0, lt=8 * MAX_BITMAP_BYTES)]
_Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
_Reward = Annotated[float, Field(ge=-MAX_REWARD, le=MAX_REWARD)]


def _or_ignored(value: Any, validate: Any) -> Any:
    """For a key that version 1 ignored, and that another program may therefore use in its own way."""
    try:
        return validate(value)
    except ValidationError:
        return None


class _Images(BaseModel):
    files: Annotated[tuple[str, ...], Field(min_length=1)]
    text: str
    length: Annotated[StrictInt, Field(ge=1)] | None = None


class _Line(BaseModel):
    """The schema of one line. Unknown keys are ignored, as another program may add its own."""

    step: Annotated[int, Field(ge=1)]
    group: int | str
    prompt_ids: Annotated[tuple[_Id, ...], Field(min_length=1)]
    completion_ids: tuple[_Id, ...]
    reward: float | None
    finish: Literal["stop", "length"]
    sampler_logprobs: tuple[float | None, ...] | None = None
    support: tuple[tuple[_Id, ...] | str | None, ...] | None = None
    action_mask: tuple[bool, ...] | None = None
    policy_version: _Int64 | None = None
    prompt: Any = None
    completion: Any = None
    images: _Images | None = None
    routed_experts: RoutingJson | None = None
    token_rewards: tuple[_Reward, ...] | None = None
    episode_id: _Int64 | str | None = None
    source: Annotated[Annotated[str, Field(pattern=r"^[\w-]{1,64}$")] | None, WrapValidator(_or_ignored)] = None
    row: Annotated[_Int64 | None, WrapValidator(_or_ignored)] = None
    rewards: Annotated[dict[str, _Reward | None] | None, WrapValidator(_or_ignored)] = None
    reward_weights: Annotated[dict[str, _Reward] | None, WrapValidator(_or_ignored)] = None


@dataclass(frozen=True)
class LineSummary:
    step: int
    length: int  # of the prompt and the completion together
    largest_id: int  # in those and in the supports
    images: PromptImages | None
    prompt_ids: tuple[int, ...]
    episode: tuple[int, int, int] | None  # the step, group and id of a branch's episode
    reward: float | None


FindImage = Callable[[str], Image]  # from a line's name for its file. It raises ValueError


def format_rollout(rollout: Rollout, image_files: Mapping[Image, str] | None = None) -> Iterator[str]:
    """`image_files` has the path of each of its images, from the file's folder."""
    for trajectory in rollout.trajectories:
        reported = trajectory.logprobs_array
        logprobs = [] if reported is None else [x if math.isfinite(x) else None for x in reported.tolist()]
        line = {
            "step": rollout.step,
            "group": trajectory.group,
            "prompt": trajectory.prompt or "",
            "completion": trajectory.completion or "",
            "reward": trajectory.reward,
            "finish": trajectory.finish,
            "prompt_ids": trajectory.prompt_ids,
            "completion_ids": trajectory.ids_array.tolist(),
            "sampler_logprobs": logprobs or [None] * trajectory.completion_length,
        }
        line |= provenance(trajectory)
        if trajectory.reward_weights:
            line["reward_weights"] = trajectory.reward_weights
        if trajectory.policy_version is not None:
            line["policy_version"] = trajectory.policy_version
        if (mask := trajectory.mask_array) is not None:
            line["action_mask"] = mask.astype(int).tolist()
        if (rewards := trajectory.rewards_array) is not None:
            line["token_rewards"] = [reward or 0 for reward in rewards.tolist()]
        if trajectory.episode_id is not None:
            line["episode_id"] = trajectory.episode_id
        if shown := trajectory.images:
            files = [(image_files or {})[image] for image in shown.images]
            line["images"] = {"files": files, "text": shown.text, "length": shown.length}
        if trajectory.routed_experts is not None:
            line["routed_experts"] = format_routing(trajectory.routed_experts)
        text = json.dumps(line, allow_nan=False)
        if trajectory.support is not None:
            text = "".join([text[:-1], ', "support": [', *format_support(trajectory.support), "]}"])
        yield text


def check_line(
    fields: dict[str, Any], where: str, group_numbers: dict[str, int], find_image: FindImage | None = None
) -> LineSummary:
    """Refuses what `parse_line` would, without building the supports, which ids beyond the vocabulary make huge."""
    with _naming(where):
        line = _Line.model_validate(fields)
        trajectory = _without_support(line, group_numbers, find_image)
        largest = max(*line.prompt_ids, *line.completion_ids, largest_id(line.support or ()))
    episode = None if trajectory.episode_id is None else (line.step, trajectory.group, trajectory.episode_id)
    length, images = trajectory.length, trajectory.images
    return LineSummary(line.step, length, largest, images, line.prompt_ids, episode, trajectory.reward)


def parse_line(
    fields: dict[str, Any], where: str, group_numbers: dict[str, int], find_image: FindImage | None = None
) -> tuple[int, Trajectory]:
    """A line's step and trajectory. An id that is text gets its number from `group_numbers`, which grows."""
    with _naming(where):
        line = _Line.model_validate(fields)
        trajectory = _without_support(line, group_numbers, find_image)
        support = None if line.support is None else parse_support(line.support, line.completion_ids)
    return line.step, trajectory.with_fields(support=support)


@contextmanager
def _naming(where: str) -> Iterator[None]:
    """Turns a fault of a line into an error that says where it is."""
    try:
        yield
    except ValidationError as error:
        problem = error.errors()[0]
        found = "" if problem["type"] == "missing" else f", got {brief(problem['input'], 40)}"
        key = ".".join(map(str, problem["loc"][: 2 if problem["loc"][0] in ("images", "routed_experts") else 1]))
        reason = "input should be an object" if problem["type"] == "model_type" else problem["msg"].lower()
        message = f"`{key}`: {reason}{found}."
        raise UserError(f"{where}: {message} docs/rollouts.md gives the format.") from None
    except ValueError as error:
        raise UserError(f"{where}: {error}") from None


def _without_support(line: _Line, group_numbers: dict[str, int], find_image: FindImage | None) -> Trajectory:
    for name in ("sampler_logprobs", "support", "action_mask", "token_rewards"):
        if (values := getattr(line, name)) is not None and len(values) != len(line.completion_ids):
            raise ValueError(
                f"`{name}` has {len(values)} entries for {len(line.completion_ids)} tokens. Give one each."
            )
    if line.episode_id is not None and any(line.token_rewards or ()):
        raise ValueError("`token_rewards` need turns in one order, which branches lack. Remove them or `episode_id`.")

    def number(name: int | str) -> int:
        # Far below any number that a file would use, so that the two kinds of id cannot meet.
        return group_numbers.setdefault(name, len(group_numbers) - 2**52) if isinstance(name, str) else name

    return Trajectory(
        number(line.group),
        line.prompt_ids,
        np.array(line.completion_ids, np.int32),
        line.reward,
        line.finish,
        None if line.sampler_logprobs is None else np.array(line.sampler_logprobs, np.float64),
        None,
        None if line.action_mask is None else np.array(line.action_mask, bool),
        line.policy_version,
        line.prompt if isinstance(line.prompt, str) else None,
        line.completion if isinstance(line.completion, str) else None,
        images=_images(line, find_image),
        routed_experts=_routed_experts(line),
        token_rewards=None if line.token_rewards is None else np.array(line.token_rewards, np.float64),
        episode_id=None if line.episode_id is None else number(line.episode_id),
        source=line.source,
        row=line.row,
        rewards=line.rewards,
        reward_weights=line.reward_weights,
    )


def _images(line: _Line, find_image: FindImage | None) -> PromptImages | None:
    if line.images is None or find_image is None:
        return None
    if (length := line.images.length or len(line.prompt_ids)) > len(line.prompt_ids):
        raise ValueError(f"`images.length` is {length:,}, and the prompt has {len(line.prompt_ids):,} ids. Remove it.")
    return PromptImages(tuple(map(find_image, line.images.files)), line.images.text, length)


def _routed_experts(line: _Line) -> RoutedExperts | None:
    if line.routed_experts is None:
        return None
    prompt, actions = len(line.prompt_ids), line.action_mask or [True] * len(line.completion_ids)
    last_action = max((index for index, is_action in enumerate(actions) if is_action), default=-1)
    return parse_routing(line.routed_experts, prompt + last_action, prompt + len(line.completion_ids))
