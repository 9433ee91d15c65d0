"""Each step's rollout from the training prompts, started up to `max_staleness` steps before it is trained on."""

import json
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, pstdev
from typing import Any

from rollgrad.config.schema import RolloutConfig
from rollgrad.data import prompt_order
from rollgrad.errors import RankZeroError, UserCodeError, UserError
from rollgrad.records import Episode, Prompt, Rollout, Trajectory
from rollgrad.records.rollouts_file import format_rollout, parse_line
from rollgrad.rollouts.generator import GroupSampler, Metrics

_TRAINING = 1  # which of the seed's streams


@dataclass(frozen=True)
class _Started:
    step: int
    position: int  # of its first prompt
    wait: Callable[[], list[Trajectory]]  # with no rewards yet


class Collector:
    def __init__(self, sampler: GroupSampler, prompts: Sequence[Prompt], settings: RolloutConfig, seed: int) -> None:
        self.sampler, self.prompts, self.settings, self.seed = sampler, prompts, settings, seed
        self._position = 0  # in the endless stream of shuffled prompts
        self._ahead: deque[_Started] = deque()

    def rollout(self, step: int, version: int) -> Rollout:
        """Under `resample`, groups with no signal are dropped and further rounds draw new prompts for their places."""
        wanted, metrics = self.settings.prompts, dict[str, float]()
        with self.sampler.timed(metrics, "time/sample"):
            # The weights have had step - 1 updates, so the furthest of these will be `max_staleness` updates behind.
            for later in range(step + len(self._ahead), step + self.settings.max_staleness + 1):
                self._ahead.append(self._start(later, self._position, wanted, 0, version))
                self._position += wanted

        drawn: list[list[Trajectory]] = []
        kept: list[list[Trajectory]] = []
        rounds: list[tuple[int, Metrics]] = []
        while len(kept) < wanted and len(rounds) <= self.settings.resample:
            count, started = wanted - len(kept), self._ahead[0]
            with self.sampler.timed(metrics, "time/sample"):
                if drawn:
                    started = self._start(step, self._position + len(drawn) - wanted, count, len(drawn), version)
                sampled = started.wait()
            with self.sampler.timed(metrics, "time/reward"):
                seed = (self.seed, _TRAINING, step, len(drawn))
                groups, rewards = self.sampler.reward(self._prompts(started.position, count), sampled, seed)
            drawn += groups
            kept += [group for group in groups if not self.settings.resample or _varies(group)]
            rounds.append((len(groups), rewards))
        # Only now, so that a step that a reward broke off is repeated with the same prompts.
        self._position += len(drawn) - wanted
        self._ahead.popleft()

        every = [trajectory for group in drawn for trajectory in group]
        metrics["rollout/staleness"] = step - 1 - min(t.policy_version or 0 for t in every)
        described = _combine(rounds) | metrics
        if self.settings.resample:
            # Of all that was drawn: the kept groups alone would hide how often the model is always right or wrong.
            described |= describe(every) | {"rollout/groups_drawn": len(drawn), "rollout/groups_kept": len(kept)}
        return Rollout(step, tuple(t for group in kept for t in group), described)

    def state(self) -> dict[str, Any]:
        """With the rollouts that were started ahead, since the weights that they came from are gone."""
        ahead: list[dict[str, Any]] = []
        for started in self._ahead:
            try:
                trajectories = tuple(started.wait())
            except (UserError, UserCodeError, RankZeroError):  # these prompts are sampled again after the resume
                return {"position": started.position, "ahead": ahead}
            lines = list(format_rollout(Rollout(started.step, trajectories)))
            episodes = [json.dumps(vars(t.episode), default=str) for t in trajectories if t.episode]
            ahead.append({"step": started.step, "position": started.position, "lines": lines, "episodes": episodes})
        return {"position": self._position, "ahead": ahead}

    def restore(self, state: dict[str, Any]) -> None:
        self._position = state["position"]
        for started in state["ahead"]:
            trajectories = [parse_line(json.loads(line), "The checkpoint", {})[1] for line in started["lines"]]
            for place, episode in enumerate(started.get("episodes", ())):
                trajectories[place] = replace(trajectories[place], episode=Episode(**json.loads(episode)))
            self._ahead.append(_Started(started["step"], started["position"], trajectories.copy))

    def _start(self, step: int, position: int, count: int, first_group: int, version: int) -> _Started:
        prompts, seed = self._prompts(position, count), (self.seed, _TRAINING, step)
        return _Started(
            step, position, self.sampler.start(prompts, self.settings.group_size, seed, first_group, version)
        )

    def _prompts(self, position: int, count: int) -> list[Prompt]:
        return [self.prompts[index] for index in prompt_order(len(self.prompts), self.seed, position, count)]


def describe(trajectories: Sequence[Trajectory]) -> Metrics:
    groups: dict[int, list[Trajectory]] = {}
    for trajectory in trajectories:
        groups.setdefault(trajectory.group, []).append(trajectory)
    rewards = [t.reward for t in trajectories if t.reward is not None]
    lengths = [len(t.completion_ids) for t in trajectories]
    metrics: Metrics = {
        "reward/mean": fmean(rewards) if rewards else None,
        "reward/std": pstdev(rewards) if rewards else None,
        "reward/unscored": len(trajectories) - len(rewards),
        "reward/flat_groups": fmean([not _varies(group) for group in groups.values()] or [0]),
        "completion/count": len(trajectories),
        "completion/mean_length": fmean(lengths or [0]),
        "completion/truncated": fmean([t.finish == "length" for t in trajectories] or [0]),
    }
    if episodes := [t.episode for t in trajectories if t.episode]:
        metrics["completion/mean_turns"] = fmean(episode.turns for episode in episodes)
        metrics["tools/calls"] = fmean(episode.tool_calls for episode in episodes)
        metrics["tools/errors"] = fmean(episode.tool_errors for episode in episodes)
    return metrics


def _varies(group: Sequence[Trajectory]) -> bool:
    return len({t.reward for t in group if t.reward is not None}) > 1


def _combine(rounds: Sequence[tuple[int, Metrics]]) -> Metrics:
    """Means are weighted by each round's groups; times and counts add up."""
    combined: Metrics = {}
    for name in rounds[0][1]:
        known = [(value, groups) for groups, metrics in rounds if (value := metrics[name]) is not None]
        values, weights = [value for value, _ in known], [groups for _, groups in known]
        combined[name] = None if not known else fmean(values, weights) if name.endswith("/mean") else sum(values)
    return combined
