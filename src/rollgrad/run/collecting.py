"""One step's rollout from the training prompts, and the metrics that describe any rollout."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev

from rollgrad.config.schema import RolloutConfig
from rollgrad.records import Prompt, Rollout, Trajectory
from rollgrad.run.sampling import GroupSampler, Metrics
from rollgrad.tasks import prompt_order

_TRAINING = 1  # which of the seed's streams


@dataclass
class Collector:
    sampler: GroupSampler
    prompts: Sequence[Prompt]
    settings: RolloutConfig
    seed: int
    position: int = 0  # in the endless stream of shuffled prompts

    def rollout(self, step: int, version: int) -> Rollout:
        """Under `resample`, groups with no signal are dropped and further rounds draw new prompts for their places."""
        wanted, size = self.settings.prompts, self.settings.group_size
        drawn: list[list[Trajectory]] = []
        kept: list[list[Trajectory]] = []
        rounds: list[tuple[int, Metrics]] = []
        while len(kept) < wanted and len(rounds) <= self.settings.resample:
            order = prompt_order(len(self.prompts), self.seed, self.position + len(drawn), wanted - len(kept))
            prompts, seed = [self.prompts[index] for index in order], (self.seed, _TRAINING, step)
            groups, metrics = self.sampler.sample(prompts, size, seed, first_group=len(drawn), version=version)
            drawn += groups
            kept += [group for group in groups if not self.settings.resample or _varies(group)]
            rounds.append((len(groups), metrics))
        # Only now, so that a step that a reward broke off is repeated with the same prompts.
        self.position += len(drawn)

        # Of all that was drawn: the kept groups alone would hide how often the model is always right or wrong.
        metrics = describe([t for group in drawn for t in group]) | _combine(rounds)
        if self.settings.resample:
            metrics |= {"rollout/groups_drawn": len(drawn), "rollout/groups_kept": len(kept)}
        return Rollout(step, tuple(t for group in kept for t in group), metrics)


def describe(trajectories: Sequence[Trajectory]) -> Metrics:
    groups: dict[int, list[Trajectory]] = {}
    for trajectory in trajectories:
        groups.setdefault(trajectory.group, []).append(trajectory)
    rewards = [t.reward for t in trajectories if t.reward is not None]
    lengths = [len(t.completion_ids) for t in trajectories]
    return {
        "reward/mean": fmean(rewards) if rewards else None,
        "reward/std": pstdev(rewards) if rewards else None,
        "reward/unscored": len(trajectories) - len(rewards),
        "reward/flat_groups": fmean([not _varies(group) for group in groups.values()] or [0]),
        "completion/count": len(trajectories),
        "completion/mean_length": fmean(lengths or [0]),
        "completion/truncated": fmean([t.finish == "length" for t in trajectories] or [0]),
    }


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
