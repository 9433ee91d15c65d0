"""Scores a batch of completions with every reward, and takes the weighted sum."""

import inspect
import logging
import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from rollgrad.config.data import RewardConfig
from rollgrad.errors import UserError
from rollgrad.event_loop import EventLoop
from rollgrad.records import Episode, Prompt
from rollgrad.rewards.classifier import Classifier
from rollgrad.rewards.functions import STANDARD_ARGUMENTS, RewardFunction, RewardInput
from rollgrad.usercode.calls import TimedOut
from rollgrad.usercode.workers import WorkerPool

log = logging.getLogger(__name__)

SEARCH_SECONDS = 10  # for finding the sample on which a function raised


@dataclass(frozen=True)
class Scores:
    totals: tuple[float | None, ...]  # for each completion; None: unscored
    metrics: dict[str, float | None]  # reward/<name>/mean, before weighting, and reward/timeouts


class Rewards:
    """The rewards of a run, loaded and ready to score."""

    def __init__(self, specs: Sequence[RewardConfig], *, key: str = "rewards", trust_remote_code: bool = False) -> None:
        keys = [f"{key}[{index}]" for index in range(len(specs))]
        self._functions = {n: RewardFunction(s, keys[n]) for n, s in enumerate(specs) if s.function is not None}
        self._classifiers: dict[int, Classifier] = {}
        self._workers: dict[int, WorkerPool] = {}
        self._loop = EventLoop()
        try:
            for n, spec in enumerate(specs):
                if spec.timeout is not None:
                    self._workers[n] = WorkerPool(
                        partial(_load_in_worker, spec, keys[n]), spec.workers, spec.timeout, keys[n]
                    )
            for n, spec in enumerate(specs):  # after the forks, which then hold no model
                if spec.model is not None:
                    self._classifiers[n] = Classifier(spec, keys[n], trust_remote_code)
        except BaseException:
            self.close()
            raise
        self._weights = [spec.weight for spec in specs]
        self._names = _unique((self._functions.get(n) or self._classifiers[n]).name for n in range(len(specs)))
        self._warned: set[int] = set()

    def check_columns(self, columns: Iterable[str]) -> None:
        """Refuses a function that needs an argument which is neither a standard one nor one of these columns."""
        columns = list(columns)
        for function in self._functions.values():
            function.check_columns(columns)
        if self._functions and (hidden := [name for name in columns if name in STANDARD_ARGUMENTS]):
            log.warning(f"Rewards do not get the column {hidden[0]}: an argument has that name. Rename the column.")

    def __len__(self) -> int:
        return len(self._names)

    def score(
        self,
        prompts: Sequence[Prompt],
        texts: Sequence[str],
        ids: Sequence[Sequence[int]],
        episodes: Sequence[Episode | None] = (),
    ) -> Scores:
        """Scores completions. Each argument has one entry for each of them, so prompts repeat."""
        samples = [
            RewardInput(*parts) for parts in zip(prompts, texts, ids, episodes or [None] * len(ids), strict=True)
        ]
        values = self._call_functions(samples)
        values |= {n: classifier.score(samples) for n, classifier in self._classifiers.items()}
        timed_out: set[int] = set()
        for n in self._workers:
            values[n], late = self._call_workers(n, samples)
            timed_out |= late
            if late and n not in self._warned:
                self._warned.add(n)
                log.warning(
                    f"The reward {self._names[n]} ran out of time on {len(late)} of {len(samples)} completions, "
                    f"first on row {samples[min(late)].prompt.row}. They are unscored; reward/timeouts counts them."
                )
        # The other rewards alone would rank a timed-out sample as if this one had called it wrong.
        totals = tuple(
            None if index in timed_out else self._total([values[n][index] for n in sorted(values)], sample)
            for index, sample in enumerate(samples)
        )
        metrics = {f"reward/{name}/mean": _mean(values[n]) for n, name in enumerate(self._names)}
        return Scores(totals, metrics | {"reward/timeouts": len(timed_out)})

    def close(self) -> None:
        """Ends the worker processes and the event loop."""
        for workers in self._workers.values():
            workers.close()
        self._loop.close()

    def _call_functions(self, samples: Sequence[RewardInput]) -> dict[int, list[float | None]]:
        functions = {n: function for n, function in self._functions.items() if n not in self._workers}
        if not samples:
            return {n: [] for n in functions}
        calls = []
        try:
            for function in functions.values():
                calls.append(function.call(samples))
            results = self._loop.gather(calls)
        except BaseException:
            for call in filter(inspect.iscoroutine, calls):
                call.close()
            raise
        values = {}
        for (n, function), result in zip(functions.items(), results, strict=True):
            if isinstance(result, BaseException):
                culprit = self._find_culprit(function, samples, result)
                raise function.failure(result, culprit or samples[0], alone=culprit is not None) from result
            values[n] = function.values(result, samples)
        return values

    def _call_workers(self, n: int, samples: Sequence[RewardInput]) -> tuple[list[float | None], set[int]]:
        """The values of a reward that has a timeout, and the indices of the samples that timed out."""
        values: list[float | None] = [None] * len(samples)
        timed_out: set[int] = set()
        with closing(self._workers[n].map(samples, [sample.prompt.row for sample in samples])) as results:
            for index, result in results:
                if isinstance(result, BaseException):
                    raise self._functions[n].failure(result, samples[index]) from result
                if result is TimedOut:
                    timed_out.add(index)
                else:
                    values[index] = result
        return values, timed_out

    def _find_culprit(
        self, function: RewardFunction, samples: Sequence[RewardInput], error: BaseException
    ) -> RewardInput | None:
        """The first sample that raises the same error when it is scored alone."""
        if len(samples) == 1:
            return samples[0]
        deadline = time.monotonic() + SEARCH_SECONDS
        for sample in samples:
            (again,) = self._loop.gather([function.call([sample])])
            if type(again) is type(error) and str(again) == str(error):
                return sample
            if time.monotonic() > deadline:
                break
        return None

    def _total(self, values: Sequence[float | None], sample: RewardInput) -> float | None:
        terms = [weight * value for weight, value in zip(self._weights, values, strict=True) if value is not None]
        if not math.isfinite(total := sum(terms)):
            raise UserError(f"rewards: the weighted sum for row {sample.prompt.row} is infinite. Scale them down.")
        return total if terms else None


def _load_in_worker(spec: RewardConfig, key: str) -> Callable[[RewardInput], float | BaseException | None]:
    function, loop = RewardFunction(spec, key), EventLoop()

    def score(sample: RewardInput) -> float | BaseException | None:
        (returned,) = loop.gather([function.call([sample])])
        return returned if isinstance(returned, BaseException) else function.values(returned, [sample])[0]

    return score


def _mean(values: Sequence[float | None]) -> float | None:
    scored = [value for value in values if value is not None]
    return statistics.mean(scored) if scored else None


def _unique(names: Iterable[str]) -> list[str]:
    unique: list[str] = []
    for name in names:
        candidates = [name, *(f"{name}_{n}" for n in range(2, len(unique) + 2))]
        unique.append(next(candidate for candidate in candidates if candidate not in unique))
    return unique
