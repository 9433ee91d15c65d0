"""Collects each step's rollout from the training prompts, starting up to `max_staleness` steps before it is needed."""

import json
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from rollgrad.config.schema import RolloutConfig
from rollgrad.errors import RankZeroError, UserCodeError, UserError
from rollgrad.hardware import timed
from rollgrad.records import Episode, Metrics, Rollout, Trajectory, by_episode, by_group
from rollgrad.records.rollouts_file import parse_line
from rollgrad.rollouts.client import Pending
from rollgrad.rollouts.generator import RolloutGenerator
from rollgrad.rollouts.metrics import reward_means, rollout_metrics, varies
from rollgrad.rollouts.prompt_stream import Cursor, Draw, PromptStream, read_cursor
from rollgrad.rollouts.rewarding import combine_metrics

_TRAINING = 1  # which of the seed's streams


@dataclass(frozen=True)
class _InFlight:
    """A rollout whose sampling has been started."""

    step: int
    cursor: Cursor  # before its prompts
    draws: Sequence[Draw]
    wait: Pending


class Collector:
    def __init__(self, generator: RolloutGenerator, stream: PromptStream, settings: RolloutConfig, seed: int) -> None:
        self.generator, self.stream, self.settings, self.seed = generator, stream, settings, seed
        self._cursor: Cursor = {}
        self._in_flight: deque[_InFlight] = deque()

    def rollout(self, step: int, version: int) -> Rollout:
        """The rollout of a step. Under `resample`, groups with equal rewards are replaced by those of new prompts."""
        wanted, metrics, device = self.settings.prompts, dict[str, float](), self.generator.policy.device
        with self._timed_sampling(metrics):
            # The weights have been trained for step - 1 steps, so the last of these will be `max_staleness` behind.
            for later in range(step + len(self._in_flight), step + self.settings.max_staleness + 1):
                started, self._cursor = self._start(later, self._cursor, wanted, 0, version)
                self._in_flight.append(started)

        drawn: list[Trajectory] = []
        kept: list[list[Trajectory]] = []
        rounds: list[tuple[int, Metrics]] = []  # how many groups each drew, and its rewards' metrics
        groups_drawn, cursor, draws = 0, self._cursor, list[Draw]()
        while len(kept) < wanted and len(rounds) <= self.settings.resample:
            count, started = wanted - len(kept), self._in_flight[0]
            with self._timed_sampling(metrics):
                if rounds:
                    started, cursor = self._start(step, cursor, count, groups_drawn, version)
                sampled = started.wait()
            with timed(metrics, "time/reward", device):
                seed = (self.seed, _TRAINING, step, groups_drawn)
                prompts = self.stream.prompts(started.draws)
                rewarded, reward_metrics = self.generator.reward(prompts, sampled, seed, step - 1)
            # For metrics: a dropped group is not held.
            drawn += [t.with_fields(support=None, routed_experts=None) for t in rewarded]
            kept += [group for group in by_group(rewarded) if not self.settings.resample or varies(group)]
            rounds.append((count, reward_metrics))
            groups_drawn += count
            draws += started.draws
        # Advance only now, so that a step whose reward raised is retried with the same prompts.
        self._cursor = cursor
        self._in_flight.popleft()
        self.generator.client.sleep()

        mains = [branches[0] for branches in by_episode(drawn)]
        if (curriculum := self.stream.curriculum) is not None:
            for draw, group in zip(draws, by_group(mains), strict=True):
                curriculum.observe(draw, group)
            metrics["rollout/held_back"] = len(curriculum)
        metrics["rollout/staleness"] = step - 1 - min(t.policy_version or 0 for t in drawn)
        combined = combine_metrics(rounds) | reward_means(t.rewards for t in mains) | metrics
        if self.settings.resample:
            # Of all that was drawn: the kept groups alone would hide how often the model is always right or wrong.
            combined |= rollout_metrics(drawn) | {
                "rollout/groups_drawn": groups_drawn,
                "rollout/groups_kept": len(kept),
            }
        return Rollout(step, tuple(t for group in kept for t in group), combined)

    def state(self) -> tuple[dict[str, Any], list[Rollout]]:
        """What a checkpoint needs: JSON, and the rollouts in flight, as the weights that they came from are gone."""
        cursor, ahead, rollouts = self._cursor, [], []
        for index, started in enumerate(list(self._in_flight)):
            try:
                trajectories = started.wait()
            except (UserError, UserCodeError, RankZeroError):  # these prompts are sampled again after the resume
                cursor = started.cursor
                break
            self._in_flight[index] = replace(started, wait=trajectories.copy)  # so that it is not sent or decoded again
            ahead.append({"step": started.step, "position": started.cursor, "draws": started.draws})
            rollouts.append(Rollout(started.step, tuple(trajectories)))
        curriculum = {} if self.stream.curriculum is None else {"curriculum": self.stream.curriculum.state()}
        return {"position": cursor, "ahead": ahead, **curriculum}, rollouts

    def restore(self, state: dict[str, Any], read_rollout: Callable[[int], list[Trajectory]]) -> None:
        self._cursor = read_cursor(state["position"])
        if self.stream.curriculum is not None and state.get("curriculum"):
            self.stream.curriculum.restore(state["curriculum"])
        for started in state["ahead"]:
            trajectories = _from_json(started) if "lines" in started else read_rollout(started["step"])
            cursor = read_cursor(started["position"])
            draws = started.get("draws") or self.stream.draw(cursor, self.settings.prompts)[0]
            pairs = [(source, index) for source, index in draws]
            self._in_flight.append(_InFlight(started["step"], cursor, pairs, trajectories.copy))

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

    def _start(self, step: int, cursor: Cursor, count: int, first_group: int, version: int) -> tuple[_InFlight, Cursor]:
        """Also returns the cursor after its prompts."""
        (draws, after), seed = self.stream.draw(cursor, count), (self.seed, _TRAINING, step)
        wait = self.generator.start(self.stream.prompts(draws), self.settings.group_size, seed, first_group, version)
        return _InFlight(step, cursor, draws, wait), after


def _from_json(started: dict[str, Any]) -> list[Trajectory]:
    """A rollout in flight as checkpoints of formats 1 and 2 hold it."""
    trajectories = [parse_line(json.loads(line), "The checkpoint", {})[1] for line in started["lines"]]
    for index, episode in enumerate(started.get("episodes", ())):
        trajectories[index] = trajectories[index].with_fields(episode=Episode(**json.loads(episode)))
    return trajectories
