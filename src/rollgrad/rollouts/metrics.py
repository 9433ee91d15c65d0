"""The metrics of a set of rewarded trajectories: in all, for each reward, and for each source."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, mean, pstdev

from rollgrad.metric_names import of_source
from rollgrad.records import ENVIRONMENT_REWARD, Metrics, Trajectory, by_episode, by_group, by_source, episode_length


def rollout_metrics(branches: Sequence[Trajectory]) -> Metrics:
    """An episode counts as one completion, however it branches."""
    metrics = _metrics(branches)
    for source, own in by_source(branches).items():
        metrics |= of_source(source, _metrics(own))
    return metrics


def reward_means(values: Iterable[Mapping[str, float | None] | None]) -> Metrics:
    """The mean of each reward over the completions that it scored, given each completion's `rewards`."""
    given: dict[str, list[float]] = {}
    for name, value in (pair for each in values for pair in (each or {}).items()):
        key = f"{name}/mean" if name == ENVIRONMENT_REWARD else f"reward/{name}/mean"
        given.setdefault(key, []).extend([] if value is None else [value])
    return {key: mean(numbers) if numbers else None for key, numbers in given.items()}


def _metrics(branches: Sequence[Trajectory]) -> Metrics:
    whole = by_episode(branches)
    trajectories, lengths = [each[0] for each in whole], list(map(episode_length, whole))
    rewards = [t.reward for t in trajectories if t.reward is not None]
    metrics: Metrics = {
        "reward/mean": fmean(rewards) if rewards else None,
        "reward/std": pstdev(rewards) if rewards else None,
        "reward/unscored": len(trajectories) - len(rewards),
        "reward/flat_groups": fmean([not varies(group) for group in by_group(trajectories)] or [0]),
        "completion/count": len(trajectories),
        "completion/mean_length": fmean(lengths or [0]),
        "completion/truncated": fmean([t.is_truncated for t in trajectories] or [0]),
    }
    metrics |= reward_means(t.rewards for t in trajectories)
    if episodes := [t.episode for t in trajectories if t.episode]:
        metrics["completion/mean_turns"] = fmean(episode.turns for episode in episodes)
        metrics["tools/calls"] = fmean(episode.tool_calls for episode in episodes)
        metrics["tools/errors"] = fmean(episode.tool_errors for episode in episodes)
    if len(branches) > len(whole) or episodes:
        metrics["completion/mean_branches"] = len(branches) / len(whole)
    return metrics


def varies(group: Sequence[Trajectory]) -> bool:
    return len({t.reward for t in group if t.reward is not None}) > 1
