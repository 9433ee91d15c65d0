"""Evaluates the policy on each held-out set: pass@k and rewards of its samples, SFT's loss, and the KL to a teacher."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TextIO

from rollgrad.config import Config
from rollgrad.config.sources import Source
from rollgrad.data import Mixture
from rollgrad.learner.forward import ModelRunner
from rollgrad.learner.held_out import measure
from rollgrad.metric_names import of_source
from rollgrad.records import Trajectory, by_episode
from rollgrad.rollouts.demonstrations import demonstrations
from rollgrad.rollouts.evaluation import Evaluation, Tally, sample_lines, sampled_chunks
from rollgrad.rollouts.generator import RolloutGenerator
from rollgrad.storage.atomic import replacing

Means = tuple[int, Mapping[str, float]]  # a number of tokens, and the means over them

_FEWEST_AT_ONCE = 64  # sequences to measure in one pass. Beyond that, it is as many as a step has room for


@dataclass(frozen=True)
class Evaluator:
    """All ranks call it. A set's results do not depend on the other sets."""

    config: Config
    prompts: Mixture
    generator: RolloutGenerator | None  # None if no set is sampled from
    runner: Callable[[], ModelRunner]  # it sizes its batches when it is first called, once the engine is asleep

    def __call__(self, version: int, save: Path | None) -> Evaluation:
        """The metrics of all held-out prompts together, and then those of each named set. `save` is for the samples."""
        whole, all_means, by_set = Tally(self.config.eval), list[Means](), dict[str, object]()
        with ExitStack() as stack:
            file = None
            if save is not None and self.generator and self.generator.policy.sharding.mesh.is_rank_zero:
                save.parent.mkdir(parents=True, exist_ok=True)
                temporary = stack.enter_context(replacing(save))
                file = stack.enter_context(temporary.open("w", encoding="utf-8", newline="\n"))
            for source in self.config.held_out_sources:
                tally = Tally(self.config.eval)
                means = [*self._sample(source, version, (whole, tally), file), *self._demonstrate(source)]
                all_means += means
                if source.name is not None:
                    by_set |= of_source(source.name, _result(tally, means, len(self.prompts.parts[source.name])))
        return _result(whole, all_means, len(self.prompts)) | by_set

    def _sample(self, source: Source, version: int, tallies: Sequence[Tally], file: TextIO | None) -> Iterator[Means]:
        config, generator = self.config, self.generator
        if generator is None or source.name not in generator.rewards:
            return
        prompts, is_scored = self.prompts.parts[source.name], bool(source.rewards) or config.environment.plays
        for chunk in sampled_chunks(generator, prompts, config.eval.samples, config.seed, version):
            for tally in tallies:
                tally.add(chunk, is_scored=is_scored)
            if file:
                file.writelines(sample_lines(chunk, config.eval))
            if config.distills:
                generator.client.sleep()
                episodes, size = by_episode(chunk.trajectories), self._at_once(config.rollout.group_size)
                for start in range(0, len(episodes), size):
                    yield self._measure([branch for each in episodes[start : start + size] for branch in each])
        generator.client.sleep()

    def _demonstrate(self, source: Source) -> Iterator[Means]:
        prompts, size = self.prompts.parts[source.name], self._at_once(1)
        for start in range(0, len(prompts), size) if prompts.demonstrations else ():
            yield self._measure(demonstrations(prompts[start : start + size]))

    def _at_once(self, group_size: int) -> int:
        return max(self.config.rollout.prompts * group_size, _FEWEST_AT_ONCE)

    def _measure(self, trajectories: Sequence[Trajectory]) -> Means:
        return measure(self.runner(), self.config.objective, trajectories) if trajectories else (0, {})


def _result(tally: Tally, parts: Sequence[Means], prompts: int) -> Evaluation:
    tokens, means = [count for count, _ in parts if count], [each for count, each in parts if count]
    losses = {name: fmean([each[name] for each in means], tokens) for name in next(iter(means), ())}
    return losses | tally.result() | {"prompts": prompts}
