"""A reward function with a timeout, which scores one completion at a time in worker processes."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from rollgrad.config.data import RewardConfig
from rollgrad.errors import UserCodeError
from rollgrad.event_loop import EventLoop
from rollgrad.rewards.arguments import RewardInput
from rollgrad.rewards.functions import RewardFunction, RewardOutput, RunState, call_together
from rollgrad.usercode.deadline import TimedOut
from rollgrad.usercode.seeding import seeded
from rollgrad.usercode.workers import Crashed, WorkerPool

log = logging.getLogger(__name__)

# So many crashes in a row stop the run. Both are guesses. One row of the data that always crashes must not.
MAX_CRASHES, MAX_CRASHED_GROUPS = 16, 3


class PooledReward:
    def __init__(self, function: RewardFunction, spec: RewardConfig, key: str) -> None:
        assert spec.timeout is not None
        self._function = function
        self._workers = WorkerPool(partial(_load_in_worker, spec, key), spec.workers, spec.timeout, key)
        self._calls, self._has_worked = 0, False
        self._crashes: list[tuple[int, int]] = []  # the call and the row of each, since the last answer
        self._warned: set[str] = set()

    def score(
        self, samples: Sequence[RewardInput], state: RunState, number: int
    ) -> tuple[RewardOutput, set[int], set[int]]:
        """The output for all samples, and the indices of those that timed out and of those that crashed."""
        # A seed for each sample, so that its draws do not depend on which worker takes it.
        states = [replace(state, seed=state.seed and (*state.seed, 1 + number, 1 + n)) for n in range(len(samples))]
        output, late, crashed = RewardOutput([None] * len(samples)), set[int](), dict[int, Crashed]()
        items, rows = list(zip(samples, states, strict=True)), [sample.prompt.row for sample in samples]
        with closing(self._workers.map(items, rows)) as results:
            for index, result in results:
                if isinstance(result, BaseException):
                    raise self._function.failure(result, samples[index]) from result
                if result is TimedOut:
                    late.add(index)
                elif isinstance(result, Crashed):
                    crashed[index] = result
                else:
                    self._has_worked, (output.values[index],) = True, result.values
                    output.metrics += result.metrics
                    for name, (value,) in result.extras.items():
                        output.extras.setdefault(name, [None] * len(samples))[index] = value
        self._check_crashes(samples, crashed)
        if late:
            self._warn("timeouts", "ran out of time", samples, sorted(late))
        if crashed:
            self._warn("crashes", f"died with {crashed[min(crashed)]}", samples, sorted(crashed))
        return output, late, set(crashed)

    def close(self) -> None:
        self._workers.close()

    def _check_crashes(self, samples: Sequence[RewardInput], crashed: dict[int, Crashed]) -> None:
        self._calls += 1
        for index, sample in enumerate(samples):
            self._crashes = [*self._crashes, (self._calls, sample.prompt.row)] if index in crashed else []
            count = len(self._crashes)
            if len(set(self._crashes)) >= MAX_CRASHED_GROUPS and (count >= MAX_CRASHES or not self._has_worked):
                self._crashes = []
                raise UserCodeError(
                    f"{self._function.where}: its process died on {count} completions in a row, last with "
                    f"{crashed[index]} on row {sample.prompt.row}:{sample.show()}"
                )

    def _warn(self, metric: str, what: str, samples: Sequence[RewardInput], indices: Sequence[int]) -> None:
        if metric not in self._warned:
            self._warned.add(metric)
            log.warning(
                f"The reward {self._function.name} {what} on {len(indices)} of {len(samples)} completions, first on "
                f"row {samples[indices[0]].prompt.row}. They are unscored; reward/{metric} counts them."
            )


def _load_in_worker(
    spec: RewardConfig, key: str
) -> Callable[[tuple[RewardInput, RunState]], RewardOutput | BaseException]:
    function, loop = RewardFunction(spec, key), EventLoop()

    def score(item: tuple[RewardInput, RunState]) -> RewardOutput | BaseException:
        sample, state = item
        with seeded(state.seed):
            (result,) = call_together([function], [sample], state, loop)
        return result if isinstance(result, BaseException) else function.checked(result, [sample])

    return score
