"""Scores a batch of completions with every reward, and takes the weighted sum."""

import logging
import statistics
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from rollgrad.config.data import RewardConfig
from rollgrad.data import Rows
from rollgrad.errors import UserError, brief
from rollgrad.event_loop import EventLoop
from rollgrad.records import MAX_REWARD, Episode, Metrics, Prompt
from rollgrad.rewards.arguments import ENVIRONMENTS, STANDARD_ARGUMENTS, RewardInput
from rollgrad.rewards.builtin import overlong_penalty
from rollgrad.rewards.classifier import Classifier
from rollgrad.rewards.functions import RewardFunction, RewardOutput, RunState, call_together
from rollgrad.rewards.pooled import PooledReward
from rollgrad.usercode.processes import owning_subprocesses
from rollgrad.usercode.seeding import Seed, seeded

log = logging.getLogger(__name__)

SEARCH_SECONDS = 10  # for finding the sample on which a function raised


@dataclass(frozen=True)
class Scores:
    totals: tuple[float | None, ...]  # for each completion; None: unscored
    metrics: dict[str, float | None]  # reward/<name>/mean before weighting, counts of failures, and what was logged
    extras: tuple[dict[str, Any], ...] = ()  # for each completion, its values from `log_extra`
    failed: frozenset[int] = frozenset()  # the completions on which a reward timed out or crashed, or a judge failed
    values: tuple[dict[str, float | None], ...] = ()  # for each completion, each reward's value before weighting
    weights: dict[str, float] = field(default_factory=dict)  # those that are not 1


class Rewards:
    """The rewards of a run, loaded and ready to score."""

    def __init__(
        self,
        specs: Sequence[RewardConfig],
        *,
        key: str = "rewards",
        trust_remote_code: bool = False,
        max_steps: int = 0,
        max_new_tokens: int | None = None,
    ) -> None:
        specs = [_with_run_defaults(spec, max_new_tokens) for spec in specs]
        keys = [f"{key}[{index}]" for index in range(len(specs))]
        self._functions = {n: RewardFunction(s, keys[n]) for n, s in enumerate(specs) if s.function is not None}
        self._classifiers: dict[int, Classifier] = {}
        self._pooled: dict[int, PooledReward] = {}
        self._loop, self.max_steps, self._warned_of_judge = EventLoop(), max_steps, False
        try:
            for n, spec in enumerate(specs):
                if spec.timeout is not None:
                    self._pooled[n] = PooledReward(self._functions[n], spec, keys[n])
            for n, spec in enumerate(specs):  # after the forks, which then hold no model
                if spec.model is not None:
                    self._classifiers[n] = Classifier(spec, keys[n], trust_remote_code)
        except BaseException:
            self.close()
            raise
        self._weights = [spec.weight for spec in specs]
        self._names = _unique((self._functions.get(n) or self._classifiers[n]).name for n in range(len(specs)))
        self.reads_contexts = any(function.arguments.reads_contexts for function in self._functions.values())

    def check_columns(self, columns: Iterable[str]) -> None:
        """Refuses a function that needs an argument which is neither a standard one nor one of these columns."""
        columns = list(columns)
        for function in self._functions.values():
            function.arguments.check_columns(columns)
        passed_on = {path for function in self._functions.values() for path in function.arguments.paths.values()}
        if self._functions and (
            hidden := [name for name in columns if name in STANDARD_ARGUMENTS and name not in passed_on]
        ):
            log.warning(
                f"Rewards do not get the column {hidden[0]}: an argument has that name. Rename the column, or pass it "
                f"on as in columns: {{other_name: {hidden[0]}}}."
            )

    def check_rows(self, rows: Rows, key: str, *, has_environments: bool = False) -> None:
        """Checks the columns, and the fields inside them that `columns` points at. `key` names the data."""
        columns = [*rows.columns, *[ENVIRONMENTS] * has_environments]
        for n, function in self._functions.items():
            is_asked = has_environments and function.arguments.names_environments and ENVIRONMENTS not in rows.columns
            if is_asked and n in self._pooled:
                raise UserError(
                    f"{function.where} takes `environments`, which cannot go to a worker. Remove `timeout`."
                )
            function.arguments.check_rows(rows, key, columns)
        self.check_columns(columns)

    @property
    def wish_for_environments(self) -> Literal["named", "offered"] | None:
        """Whether a function names the argument `environments`, or else could find it in its `**kwargs`."""
        arguments = [function.arguments for n, function in self._functions.items() if n not in self._pooled]
        if any(each.names_environments for each in arguments):
            return "named"
        return "offered" if any(each.takes_any for each in arguments) else None

    def __len__(self) -> int:
        return len(self._names)

    def score(
        self,
        prompts: Sequence[Prompt],
        texts: Sequence[str],
        ids: Sequence[Sequence[int]],
        episodes: Sequence[Episode | None] = (),
        *,
        contexts: Sequence[str] = (),
        seed: Seed | None = None,
        global_step: int | None = None,
        environments: Sequence[Any] = (),
        groups: Sequence[int] = (),
    ) -> Scores:
        """Scores completions. Each sequence has one entry for each of them, so prompts repeat."""
        unknown = [None] * len(ids)
        parts = zip(
            prompts, texts, ids, episodes or unknown, contexts or [""] * len(ids), groups or unknown, strict=True
        )
        samples, state = [RewardInput(*each) for each in parts], RunState(seed, global_step, self.max_steps)
        with seeded(seed), owning_subprocesses():
            given = list(map(_with_environment, samples, environments)) if environments else samples
            outputs = self._call_functions(given, state)
        outputs |= {n: RewardOutput(classifier.score(samples)) for n, classifier in self._classifiers.items()}
        timed_out, crashed = set[int](), set[int]()
        for n, pooled in self._pooled.items():
            outputs[n], late, died = pooled.score(samples, state, n)
            timed_out, crashed = timed_out | late, crashed | died
        judged = [outputs[n] for n, function in self._functions.items() if function.is_judge]
        unjudged = self._unjudged(judged)
        ordered, failed = [outputs[n] for n in sorted(outputs)], frozenset(timed_out | crashed | unjudged)
        # The other rewards alone would rank a failed sample as if this one had called it wrong.
        totals = tuple(
            None if index in failed else self._total([output.values[index] for output in ordered], sample)
            for index, sample in enumerate(samples)
        )
        metrics = {f"reward/{name}/mean": _mean(outputs[n].values) for n, name in enumerate(self._names)}
        metrics |= {"reward/timeouts": len(timed_out)} | ({"reward/crashes": len(crashed)} if self._pooled else {})
        metrics |= {"reward/judge_failures": len(unjudged)} if judged else {}
        values = tuple({name: outputs[n].values[i] for n, name in enumerate(self._names)} for i in range(len(samples)))
        weights = {name: weight for name, weight in zip(self._names, self._weights, strict=True) if weight != 1}
        extras = self._extras(ordered, len(samples))
        return Scores(totals, metrics | _logged_metrics(ordered), extras, failed, values, weights)

    def close(self) -> None:
        """Ends the worker processes and the event loop."""
        for pooled in self._pooled.values():
            pooled.close()
        self._loop.close()

    def _call_functions(self, samples: Sequence[RewardInput], state: RunState) -> dict[int, RewardOutput]:
        functions = {n: function for n, function in self._functions.items() if n not in self._pooled}
        if not samples:
            return {n: RewardOutput([]) for n in functions}
        outputs, results = {}, call_together(list(functions.values()), samples, state, self._loop)
        for (n, function), result in zip(functions.items(), results, strict=True):
            if isinstance(result, BaseException):
                culprit = None if function.is_judge else self._find_culprit(function, samples, state, result)
                raise function.failure(result, culprit or samples[0], alone=culprit is not None) from result
            outputs[n] = function.checked(result, samples)
        return outputs

    def _find_culprit(
        self, function: RewardFunction, samples: Sequence[RewardInput], state: RunState, error: BaseException
    ) -> RewardInput | None:
        """The first sample that raises the same error when it is scored alone."""
        if len(samples) == 1:
            return samples[0]
        deadline = time.monotonic() + SEARCH_SECONDS
        for sample in samples:
            (again,) = call_together([function], [sample], state, self._loop)
            if type(again) is type(error) and str(again) == str(error):
                return sample
            if time.monotonic() > deadline:
                break
        return None

    def _unjudged(self, outputs: Sequence[RewardOutput]) -> set[int]:
        """The completions for which a judge gave no score."""
        replies = {i: x.extras["judge"][i] for x in outputs for i, value in enumerate(x.values) if value is None}
        if replies and not self._warned_of_judge:
            self._warned_of_judge = True
            log.warning(
                f"The judge gave no readable score for {len(replies)} of {len(outputs[0].values)} completions. They "
                "are unscored; reward/judge_failures counts them. The first ends in: "
                f"{brief(replies[min(replies)][-300:], 400)}"
            )
        return set(replies)

    def _total(self, values: Sequence[float | None], sample: RewardInput) -> float | None:
        terms = [weight * value for weight, value in zip(self._weights, values, strict=True) if value is not None]
        if not abs(total := sum(terms)) <= MAX_REWARD:
            raise UserError(
                f"rewards: the weighted sum for row {sample.prompt.row} is {total:g}, and the limit is {MAX_REWARD:g} "
                "in size. Scale them down."
            )
        return total if terms else None

    def _extras(self, outputs: Sequence[RewardOutput], count: int) -> tuple[dict[str, Any], ...]:
        columns: dict[str, list[Any]] = {}
        for reward, output in zip(self._names, outputs, strict=True):
            for name, values in output.extras.items():
                columns[f"{reward}/{name}" if name in columns else name] = values
        return tuple({name: values[index] for name, values in columns.items()} for index in range(count))


def _with_run_defaults(spec: RewardConfig, max_new_tokens: int | None) -> RewardConfig:
    if max_new_tokens is None or not (spec.function is overlong_penalty or spec.function == "overlong_penalty"):
        return spec
    return spec.model_copy(update={"args": {"max_length": max_new_tokens} | spec.args})


def _with_environment(sample: RewardInput, environment: Any) -> RewardInput:
    """It reaches functions as a column would, and a real column of that name stays."""
    return replace(sample, prompt=replace(sample.prompt, columns={ENVIRONMENTS: environment, **sample.prompt.columns}))


def _logged_metrics(outputs: Iterable[RewardOutput]) -> Metrics:
    """As in TRL, the mean of all values that were logged under each name."""
    logged: dict[str, list[float]] = {}
    for name, value in (pair for output in outputs for pair in output.metrics):
        logged.setdefault(name, []).append(value)
    return {name: _mean(values) for name, values in sorted(logged.items())}


def _mean(values: Sequence[float | None]) -> float | None:
    scored = [value for value in values if value is not None]
    return statistics.mean(scored) if scored else None


def _unique(names: Iterable[str]) -> list[str]:
    unique: list[str] = []
    for name in names:
        candidates = [name, *(f"{name}_{n}" for n in range(2, len(unique) + 2))]
        unique.append(next(candidate for candidate in candidates if candidate not in unique))
    return unique
