"""The rollouts file: JSON Lines, with one trajectory on each line. docs/rollouts.md describes it."""

import base64
import json
import math
import zlib
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, Field, StrictInt, ValidationError

from rollgrad.errors import UserError, brief
from rollgrad.records import Rollout, Support, Trajectory
from rollgrad.records.support import WORD

_MAX_LISTED_IDS = 4096  # a larger support is written as a compressed bitmap
_MAX_BITMAP_BYTES = 2**21  # a vocabulary of 16 million

_Id = Annotated[StrictInt, Field(ge=0, lt=8 * _MAX_BITMAP_BYTES)]
_Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]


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


def format_rollout(rollout: Rollout) -> Iterator[str]:
    for trajectory in rollout.trajectories:
        logprobs = trajectory.sampler_logprobs or [None] * len(trajectory.completion_ids)
        line = {
            "step": rollout.step,
            "group": trajectory.group,
            "prompt": trajectory.prompt or "",
            "completion": trajectory.completion or "",
            "reward": trajectory.reward,
            "finish": trajectory.finish,
            "prompt_ids": trajectory.prompt_ids,
            "completion_ids": trajectory.completion_ids,
            "sampler_logprobs": [x if x is not None and math.isfinite(x) else None for x in logprobs],
        }
        if trajectory.policy_version is not None:
            line["policy_version"] = trajectory.policy_version
        if trajectory.action_mask is not None:
            line["action_mask"] = [int(chosen) for chosen in trajectory.action_mask]
        if trajectory.support is not None:
            line["support"] = [_format_set(trajectory.support, token) for token in range(len(trajectory.support))]
        yield json.dumps(line, allow_nan=False)


def parse_line(fields: dict[str, Any], where: str, group_numbers: dict[str, int]) -> tuple[int, Trajectory]:
    """A line's step and trajectory. A group id that is text gets its number from `group_numbers`, which grows."""
    try:
        line = _Line.model_validate(fields)
        group = line.group
        if isinstance(group, str):
            # Far below any number that a file would use, so that the two kinds of id cannot meet.
            group = group_numbers.setdefault(group, len(group_numbers) - 2**52)
        return line.step, _trajectory(line, group)
    except ValidationError as error:
        problem = error.errors()[0]
        found = "" if problem["type"] == "missing" else f", got {brief(problem['input'], 40)}"
        message = f"`{problem['loc'][0]}`: {problem['msg'].lower()}{found}."
        raise UserError(f"{where}: {message} docs/rollouts.md gives the format.") from None
    except ValueError as error:
        raise UserError(f"{where}: {error}") from None


def _trajectory(line: _Line, group: int) -> Trajectory:
    for name in ("sampler_logprobs", "support", "action_mask"):
        if (values := getattr(line, name)) is not None and len(values) != len(line.completion_ids):
            raise ValueError(
                f"`{name}` has {len(values)} entries for {len(line.completion_ids)} tokens. Give one each."
            )
    return Trajectory(
        group,
        line.prompt_ids,
        line.completion_ids,
        line.reward,
        line.finish,
        line.sampler_logprobs,
        None if line.support is None else _parse_support(line.support, line.completion_ids),
        line.action_mask,
        line.policy_version,
        line.prompt if isinstance(line.prompt, str) else None,
        line.completion if isinstance(line.completion, str) else None,
    )


def _format_set(support: Support, token: int) -> list[int] | str | None:
    ids = support.ids(token)
    if len(ids) <= _MAX_LISTED_IDS:
        return ids.tolist() or None
    bitmap = support.bitmap(slice(token, token + 1), int(ids[-1]) + 1, ids[:1])
    return base64.b64encode(zlib.compress(bitmap.numpy().tobytes())).decode()


def _parse_support(sets: Sequence[tuple[int, ...] | str | None], tokens: Sequence[int]) -> Support:
    """Each set gains its token. A bitmap stays one: as a list, 3 KB of the file could be 16 million ids."""
    parts = [Support.unrestricted(0)]
    for is_bitmap, run in groupby(zip(sets, tokens, strict=True), lambda pair: isinstance(pair[0], str)):
        if is_bitmap:
            parts += [_parse_bitmap(str(text), token) for text, token in run]
        else:
            parts.append(Support.from_ids([] if ids is None else [token, *map(int, ids)] for ids, token in run))
    return Support.concat(parts)


def _parse_bitmap(text: str, token: int) -> Support:
    try:
        decompressor = zlib.decompressobj()
        raw = decompressor.decompress(base64.b64decode(text, validate=True), _MAX_BITMAP_BYTES)
        if not (decompressor.eof and raw):
            raise ValueError
    except (ValueError, zlib.error):
        raise ValueError("an entry of `support` is text, but no compressed bitmap. Give a list of ids.") from None
    bitmap = bytearray(raw.ljust(8 * (max(8 * len(raw) - 1, token) // WORD + 1), b"\0"))
    bitmap[token // 8] |= 1 << token % 8
    return Support.from_bitmap(torch.frombuffer(bitmap, dtype=torch.int64)[None])
