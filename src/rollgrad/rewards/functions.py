"""Wraps a reward function: calls it, and checks what it returns and logs."""

import inspect
import json
import logging
import math
from collections.abc import Awaitable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from decimal import Decimal
from numbers import Real
from typing import Any

from transformers import TrainerState

from rollgrad.config.data import RewardConfig
from rollgrad.errors import UserCodeError, UserError, brief, did_you_mean, first_line
from rollgrad.event_loop import EventLoop
from rollgrad.metric_names import logged_name
from rollgrad.records import MAX_REWARD
from rollgrad.rewards.arguments import Arguments, RewardInput
from rollgrad.rewards.builtin import BUILTIN_REWARDS
from rollgrad.rewards.llm_judge import judge
from rollgrad.usercode.calls import supervised
from rollgrad.usercode.loading import function_name, load_function
from rollgrad.usercode.processes import without_forks
from rollgrad.usercode.seeding import Seed

log = logging.getLogger(__name__)

_NOT_A_LIST = (TypeError, AttributeError)  # from code that takes another object for a list


@dataclass(frozen=True)
class RunState:
    """Where the run is when rewards are called. Outside a run, `seed` and `global_step` are None."""

    seed: Seed | None
    global_step: int | None
    max_steps: int


@dataclass
class RewardOutput:
    """What one call gave. Its methods are the function's `log_metric` and `log_extra`."""

    values: Any = None  # as returned; after `RewardFunction.checked`, a number or None for each sample
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=dict)

    def log_metric(self, name: str, value: Any) -> None:
        if value is not None and math.isfinite(number := float(value)):
            self.metrics.append((logged_name(str(name)), number))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        text = json.dumps(list(values), skipkeys=True, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))
        self.extras.setdefault(str(column), []).extend(json.loads(text, parse_constant=str))


class RewardFunction:
    def __init__(self, spec: RewardConfig, key: str) -> None:
        assert spec.function is not None
        if isinstance(spec.function, str) and ":" not in spec.function:
            if spec.function not in BUILTIN_REWARDS:
                raise UserError(
                    f"{key}: there is no built-in reward {spec.function}. "
                    f"{did_you_mean(spec.function, BUILTIN_REWARDS)} "
                    "For your own, write file.py:function; for a reward model, {model: ...}."
                )
            self.function = BUILTIN_REWARDS[spec.function]
        else:
            self.function = load_function(spec.function, key)
        self.name = spec.name or function_name(self.function)
        self.where = f"{key} ({self.name})"
        self._builtin = any(self.function is builtin for builtin in BUILTIN_REWARDS.values())
        self.is_judge = self.function is judge
        if self.is_judge and spec.timeout is not None:
            raise UserError(f"{self.where} needs no worker processes. Move its `timeout` into `args`.")
        self.arguments = Arguments(self.function, spec, self.where, builtin=self._builtin)
        # Whether its `**kwargs` can take the trainer's arguments, which are not lists. None: not known yet.
        self.takes_trainer_arguments: bool | None = None if self.arguments.takes_any else True
        self._warned_of_extras = False
        if self._builtin:
            self._try_builtin(spec.args)

    def _try_builtin(self, options: dict[str, Any]) -> None:
        """Finds a bad option or a missing library now, and imports that library before a timeout is counting."""
        try:
            if self.is_judge:  # with nothing to send
                with closing(EventLoop()) as loop:
                    loop.run(self.function(prompts=[], completions=[], **options))
            else:
                self.function(completions=["1"], completion_ids=[[1]], answer=["1"], words=["1"], gym=[None], **options)
        except UserError as error:
            raise UserError(f"{self.where}: {error}") from None

    def start(self, samples: Sequence[RewardInput], state: RunState, number: int, *, unasked: bool) -> Any:
        """A `RewardOutput` or the exception that was raised, or an awaitable of one. `number` picks a random stream."""
        output = RewardOutput()
        from_trainer = {
            "trainer_state": TrainerState(global_step=state.global_step or 0, max_steps=state.max_steps),
            "log_metric": output.log_metric,
            "log_extra": output.log_extra,
        }
        arguments = self.arguments.build(samples, from_trainer, unasked=unasked and state.global_step is not None)
        try:
            output.values = without_forks(self.function, **arguments)
        except (Exception, SystemExit) as error:
            return error
        seed = state.seed and (*state.seed, 0, 1 + number)
        return _awaited(output, seed) if inspect.isawaitable(output.values) else output

    def checked(self, output: RewardOutput, samples: Sequence[RewardInput]) -> RewardOutput:
        """`output`, with one finite number or None for each sample."""
        returned = output.values
        values = returned.tolist() if hasattr(returned, "tolist") else returned
        expected = f"a list with one number or None for each of the {len(samples)} completion(s)"
        if not isinstance(values, list | tuple):
            came = "None" if returned is None else f"the {type(returned).__name__} {brief(returned)}"
            raise UserError(f"{self.where} returned {came}. Return {expected}.")
        if len(values) != len(samples):
            raise UserError(f"{self.where} returned {len(values)} value(s): {brief(values)}. Return {expected}.")
        extras = {name: column for name, column in output.extras.items() if len(column) == len(samples)}
        if (uneven := output.extras.keys() - extras.keys()) and not self._warned_of_extras:
            self._warned_of_extras = True
            log.warning(
                f"{self.where}: the column {brief(min(uneven))} is not logged. Give log_extra one value for each "
                "completion."
            )
        numbers = [self._number(value, sample) for value, sample in zip(values, samples, strict=True)]
        return RewardOutput(numbers, output.metrics, extras)

    def _number(self, value: Any, sample: RewardInput) -> float | None:
        if hasattr(value, "item") and math.prod(getattr(value, "shape", [0])) == 1:
            value = value.item()
        if value is None:
            return None
        if not isinstance(value, Real | Decimal):
            raise UserError(
                f"{self.where} returned the {type(value).__name__} {brief(value)} for row {sample.prompt.row}. "
                "Return a number or None for each completion."
            )
        try:
            number = float(value)
        except OverflowError:
            number = math.inf
        if abs(number) > MAX_REWARD:
            raise UserError(
                f"{self.where} returned {number} for row {sample.prompt.row}. Return a finite number of at most "
                f"{MAX_REWARD:g} in size, or None to leave the completion unscored.{sample.show()}"
            )
        return None if math.isnan(number) else number

    def failure(self, error: BaseException, sample: RewardInput, *, alone: bool = True) -> Exception:
        """The error to raise from `error`. `alone` says whether this sample is known to be the cause."""
        if self.is_judge and isinstance(error, UserError):
            return UserError(f"{self.where}: {error}")
        if self._builtin and isinstance(error, UserError):
            return UserError(f"{self.where}, row {sample.prompt.row}: {error}")
        where = (
            "on a completion of" if alone else "on a batch in which no one sample was found at fault. It begins with"
        )
        return UserCodeError(
            f"{self.where} raised {type(error).__name__} ({first_line(error)}) {where} "
            f"row {sample.prompt.row}:{sample.show()}"
        )


def call_together(
    functions: Sequence[RewardFunction], samples: Sequence[RewardInput], state: RunState, loop: EventLoop
) -> list[RewardOutput | BaseException]:
    """Each function's unchecked output, or its exception. Async functions overlap."""
    calls = []
    try:
        for number, function in enumerate(functions):
            calls.append(function.start(samples, state, number, unasked=function.takes_trainer_arguments is not False))
        results = loop.gather(calls)
    except BaseException:
        for call in filter(inspect.iscoroutine, calls):
            call.close()
        raise
    for number, function in enumerate(functions):
        if function.takes_trainer_arguments is None and isinstance(results[number], RewardOutput):
            function.takes_trainer_arguments = True
        elif function.takes_trainer_arguments is None and isinstance(error := results[number], _NOT_A_LIST):
            # A function may treat each of its `**columns` as a list, or pass them on to one that has no `**`.
            (again,) = loop.gather([function.start(samples, state, number, unasked=False)])
            if isinstance(again, RewardOutput):
                results[number], function.takes_trainer_arguments = again, False
                log.warning(
                    f"{function.where} fails with trainer_state, log_metric and log_extra in its ** argument "
                    f"({first_line(error)}), so it is called without them."
                )
    return results


async def _awaited(output: RewardOutput, seed: Seed | None) -> RewardOutput:
    awaitable: Awaitable[Any] = output.values
    output.values = await supervised(awaitable, seed)
    return output
