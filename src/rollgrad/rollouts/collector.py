"""Collects each step's rollout from the training prompts, starting up to `max_staleness` steps before it is needed."""

import json
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from statistics import fmean, pstdev
from typing import Any

import numpy as np

from rollgrad.config.schema import RolloutConfig
from rollgrad.errors import RankZeroError, UserCodeError, UserError
from rollgrad.hardware import timed
from rollgrad.records import Episode, Metrics, Prompt, Rollout, Trajectory, by_episode, by_group, episode_length
from rollgrad.records.rollouts_file import parse_line
from rollgrad.rollouts.client import Pending
from rollgrad.rollouts.generator import RolloutGenerator
from rollgrad.rollouts.rewarding import combine_metrics

_TRAINING = 1  # which of the seed's streams


@dataclass(frozen=True)
class _InFlight:
    """A rollout whose sampling has been started."""

    step: int
    position: int  # of its first prompt
    wait: Pending


class Collector:
    def __init__(
        self, generator: RolloutGenerator, prompts: Sequence[Prompt], settings: RolloutConfig, seed: int
    ) -> None:
        self.generator, self.prompts, self.settings, self.seed = generator, prompts, settings, seed
        self._position = 0  # in the endless stream of shuffled prompts
        self._in_flight: deque[_InFlight] = deque()

    def rollout(self, step: int, version: int) -> Rollout:
        """The rollout of a step. Under `resample`, groups with equal rewards are replaced by those of new prompts."""
        wanted, metrics, device = self.settings.prompts, dict[str, float](), self.generator.policy.device
        with self._timed_sampling(metrics):
            # The weights have been trained for step - 1 steps, so the last of these will be `max_staleness` behind.
            for later in range(step + len(self._in_flight), step + self.settings.max_staleness + 1):
                self._in_flight.append(self._start(later, self._position, wanted, 0, version))
                self._position += wanted

        drawn: list[Trajectory] = []
        kept: list[list[Trajectory]] = []
        rounds: list[tuple[int, Metrics]] = []  # how many groups each drew, and its rewards' metrics
        groups_drawn = 0
        while len(kept) < wanted and len(rounds) <= self.settings.resample:
            count, started = wanted - len(kept), self._in_flight[0]
            with self._timed_sampling(metrics):
                if rounds:
                    started = self._start(step, self._position + groups_drawn - wanted, count, groups_drawn, version)
                sampled = started.wait()
            with timed(metrics, "time/reward", device):
                seed = (self.seed, _TRAINING, step, groups_drawn)
                prompts = self._prompts(started.position, count)
                rewarded, reward_metrics = self.generator.reward(prompts, sampled, seed, step - 1)
            # For metrics: a dropped group is not held.
            drawn += [t.with_fields(support=None, routed_experts=None) for t in rewarded]
            kept += [group for group in by_group(rewarded) if not self.settings.resample or _varies(group)]
            rounds.append((count, reward_metrics))
            groups_drawn += count
        # Advance only now, so that a step whose reward raised is retried with the same prompts.
        self._position += groups_drawn - wanted
        self._in_flight.popleft()

        metrics["rollout/staleness"] = step - 1 - min(t.policy_version or 0 for t in drawn)
        combined = combine_metrics(rounds) | metrics
        if self.settings.resample:
            # Of all that was drawn: the kept groups alone would hide how often the model is always right or wrong.
            combined |= rollout_metrics(drawn) | {
                "rollout/groups_drawn": groups_drawn,
                "rollout/groups_kept": len(kept),
            }
        return Rollout(step, tuple(t for group in kept for t in group), combined)

    def state(self) -> tuple[dict[str, Any], list[Rollout]]:
        """What a checkpoint needs: JSON, and the rollouts in flight, as the weights that they came from are gone."""
        position, ahead, rollouts = self._position, [], []
        for index, started in enumerate(list(self._in_flight)):
            try:
                trajectories = started.wait()
            except (UserError, UserCodeError, RankZeroError):  # these prompts are sampled again after the resume
                position = started.position
                break
            self._in_flight[index] = replace(started, wait=trajectories.copy)  # so that it is not sent or decoded again
            ahead.append({"step": started.step, "position": started.position})
            rollouts.append(Rollout(started.step, tuple(trajectories)))
        return {"position": position, "ahead": ahead}, rollouts

    def restore(self, state: dict[str, Any], read_rollout: Callable[[int], list[Trajectory]]) -> None:
        self._position = state["position"]
        for started in state["ahead"]:
            trajectories = _from_json(started) if "lines" in started else read_rollout(started["step"])
            self._in_flight.append(_InFlight(started["step"], started["position"], trajectories.copy))

    @contextmanager
    def _timed_sampling(self, metrics: dict[str, float]) -> Iterator[None]:
        """Of this time, that in which the episodes waited for the user's code goes to `time/wait`."""
        waited, before = self.generator.waited, metrics.get("time/sample", 0.0)
        with timed(metrics, "time/sample", self.generator.policy.device):
            yield
        if self.generator.episodes:  # in the background, a wait may have begun earlier
            waited = min(self.generator.waited - waited, metrics["time/sample"] - before)
            metrics["time/sample"] -= waited
            metrics["time/wait"] = metrics.get("time/wait", 0.0) + waited

    def _start(self, step: int, position: int, count: int, first_group: int, version: int) -> _InFlight:
        prompts, seed = self._prompts(position, count), (self.seed, _TRAINING, step)
        return _InFlight(
            step, position, self.generator.start(prompts, self.settings.group_size, seed, first_group, version)
        )

    def _prompts(self, position: int, count: int) -> list[Prompt]:
        return [self.prompts[index] for index in prompt_order(len(self.prompts), self.seed, position, count)]


def _from_json(started: dict[str, Any]) -> list[Trajectory]:
    """A rollout in flight as checkpoints of formats 1 and 2 hold it."""
    trajectories = [parse_line(json.loads(line), "The checkpoint", {})[1] for line in started["lines"]]
    for index, episode in enumerate(started.get("episodes", ())):
        trajectories[index] = trajectories[index].with_fields(episode=Episode(**json.loads(episode)))
    return trajectories


def prompt_order(count: int, seed: int, start: int, n: int) -> list[int]:
    """Positions `start` to `start + n` of an endless stream in which each epoch is a new shuffle of `range(count)`."""
    if count < 1:
        raise ValueError("There is no order of 0 prompts.")
    return [int(_shuffle(count, seed, position // count)[position % count]) for position in range(start, start + n)]


@lru_cache(maxsize=2)
def _shuffle(count: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy keeps a bit generator's stream the same between releases, but not `permutation`'s: a resume needs that.
    return np.random.PCG64([epoch, seed]).random_raw(count).argsort(kind="stable")


def rollout_metrics(branches: Sequence[Trajectory]) -> Metrics:
    """An episode counts as one completion, however it branches."""
    whole = by_episode(branches)
    trajectories, lengths = [each[0] for each in whole], list(map(episode_length, whole))
    rewards = [t.reward for t in trajectories if t.reward is not None]
    metrics: Metrics = {
        "reward/mean": fmean(rewards) if rewards else None,
        "reward/std": pstdev(rewards) if rewards else None,
        "reward/unscored": len(trajectories) - len(rewards),
        "reward/flat_groups": fmean([not _varies(group) for group in by_group(trajectories)] or [0]),
        "completion/count": len(trajectories),
        "completion/mean_length": fmean(lengths or [0]),
        "completion/truncated": fmean([t.is_truncated for t in trajectories] or [0]),
    }
    if episodes := [t.episode for t in trajectories if t.episode]:
        metrics["completion/mean_turns"] = fmean(episode.turns for episode in episodes)
        metrics["tools/calls"] = fmean(episode.tool_calls for episode in episodes)
        metrics["tools/errors"] = fmean(episode.tool_errors for episode in episodes)
    if len(branches) > len(whole) or episodes:
        metrics["completion/mean_branches"] = len(branches) / len(whole)
    return metrics


def _varies(group: Sequence[Trajectory]) -> bool:
    return len({t.reward for t in group if t.reward is not None}) > 1
