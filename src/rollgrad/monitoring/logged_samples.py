"""A few completions of each step, token by token with their entropies, for samples.jsonl and the trackers."""

import json
import math
from typing import Any

import torch

from rollgrad.data.detokenizer import Detokenizer
from rollgrad.data.messages import message_text
from rollgrad.data.template_options import function_of
from rollgrad.learner.batch import Batch, OldPolicy
from rollgrad.objective.simko import SimKO
from rollgrad.records import Episode, Message, provenance
from rollgrad.storage.images import thumbnail_name


def logged_samples(
    batch: Batch, old: OldPolicy | None, count: int, detokenize: Detokenizer, quantile: float
) -> list[dict[str, Any]]:
    """The lines of samples.jsonl. A fork is a token whose entropy is above `quantile` of its completion."""
    lines, place = [], {id(trajectory): index for index, trajectory in enumerate(batch.rollout.trajectories)}
    for members in _most_informative_first(batch)[:count]:
        main, *others = sorted(members, key=lambda member: place[id(batch.trajectories[member])])
        trajectory, entropies, forks = batch.trajectories[main], {}, []
        if old is not None and batch.lengths[main]:
            actions, entropy, indices = trajectory.actions, old.entropy[batch.span(main)], batch.token_indices(members)
            is_fork = SimKO(entropy_quantile=quantile).forks(old.entropy[indices], batch.completions(members))
            entropies = {i: round(x, 3) for i, x in zip(actions, entropy.tolist(), strict=True) if math.isfinite(x)}
            forks = torch.tensor(actions)[is_fork[batch.offsets[main] - indices[0] :][: len(actions)]].tolist()
        line = {
            "step": batch.rollout.step,
            "group": trajectory.group,
            "prompt": trajectory.prompt or detokenize(trajectory.prompt_ids),
            "completion": trajectory.completion or detokenize(trajectory.completion_ids),
            "reward": trajectory.reward,
            "finish": trajectory.finish,
            **provenance(trajectory),
            "tokens": detokenize.token_texts(trajectory.completion_ids, trajectory.prompt_ids),
            "entropy": [entropies.get(index) for index in range(len(trajectory.completion_ids))],
            "forks": forks,
        }
        if trajectory.episode:
            line["conversation"] = _conversation(trajectory.episode)
        if branches := [episode for member in others if (episode := batch.trajectories[member].episode)]:
            line["branches"] = [_conversation(episode, with_prompt=True) for episode in branches]
        if trajectory.images:
            line["images"] = list(map(thumbnail_name, trajectory.images.images))
        lines.append(line | ({"extra": trajectory.extra} if trajectory.extra else {}))
    return lines


def _conversation(episode: Episode, *, with_prompt: bool = False) -> list[Message]:
    """Its messages with text as their content. A reply has the `reward` that it was given."""
    prompt = episode.prompt if with_prompt and not isinstance(episode.prompt, str) else []
    messages, rewards = [], iter(episode.turn_rewards)
    for message in (*prompt, *episode.messages):
        shown: Message = {"role": message["role"], "content": message_text(message)}
        shown |= {"name": str(message["name"])} if "name" in message else {}
        if calls := [function_of(call) for call in message.get("tool_calls") or () if isinstance(call, dict)]:
            arguments = (json.dumps(call.get("arguments"), ensure_ascii=False, default=str) for call in calls)
            shown["tool_calls"] = [
                {"name": c.get("name"), "arguments": x} for c, x in zip(calls, arguments, strict=True)
            ]
        if message["role"] == "assistant" and (reward := next(rewards, None)) is not None:
            shown["reward"] = reward
        messages.append(shown)
    return messages


def _most_informative_first(batch: Batch) -> list[list[int]]:
    """Each episode's members. Group by group, those whose rewards differ first; in one, best and worst by turns."""
    groups: dict[int, list[tuple[float, int]]] = {}
    for index, members in enumerate(batch.episodes):
        trajectory = batch.trajectories[members[0]]
        reward = -math.inf if trajectory.reward is None else trajectory.reward
        groups.setdefault(trajectory.group, []).append((-reward, index))
    order: list[int] = []
    for ranked in sorted(_by_turns(batch, groups), key=lambda ranked: ranked[0][0] == ranked[-1][0]):
        order += dict.fromkeys(index for pair in zip(ranked, ranked[::-1], strict=True) for _, index in pair)
    return [batch.episodes[index] for index in order]


def _by_turns(batch: Batch, groups: dict[int, list[tuple[float, int]]]) -> list[list[tuple[float, int]]]:
    """The groups, each ranked. In a mixture, each source comes first in its turn, or the log could show only one."""
    sources = {t.group: t.source for t in batch.trajectories}
    names = sorted(set(sources.values()), key=str)
    first = names[batch.rollout.step % len(names)] if names else None
    return [sorted(groups[group]) for group in sorted(groups, key=lambda group: sources[group] != first)]
