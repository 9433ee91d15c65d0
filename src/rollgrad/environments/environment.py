"""Wraps the user's environment: makes its instances, builds their arguments, and checks what they return."""

import copy
import inspect
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

from rollgrad.config.environment import EnvironmentConfig
from rollgrad.data.messages import RowError, checked_message, checked_prompt, message_text
from rollgrad.environments.keywords import keyword_sources, keywords, needs_prompt
from rollgrad.errors import UserCodeError, UserError, brief, first_line
from rollgrad.event_loop import WorkerThread
from rollgrad.records import MAX_REWARD, Message, Prompt
from rollgrad.usercode.loading import copied, function_name, load_function

_STANDARD_ARGUMENTS = ("prompt", "seed")
_TOOL_RESULT = re.compile(r"(str|int|float|bool|[dD]ict)\b")


@dataclass(frozen=True)
class StepResult:
    observation: str | list[Message]
    reward: float | None
    done: bool


@dataclass(frozen=True)
class Instance:
    object: Any
    thread: WorkerThread | None = None  # in which it was made


class Environment:
    """It has `reset`, and either `step` or, in TRL's form, public methods that are tools and maybe `get_reward`."""

    def __init__(self, settings: EnvironmentConfig) -> None:
        source: Any = settings.function
        is_instance = not isinstance(source, str | type) and (hasattr(source, "step") or hasattr(source, "reset"))
        if is_instance and settings.args:
            raise UserError("environment.args are for a class, and environment.function is an object. Remove them.")
        self._source: Any = source if is_instance else load_function(source, "environment.function")
        self._is_instance, self._args = is_instance, settings.args
        self.where = f"environment ({function_name(self._source)})"
        self.may_lack_step = not has_step(self._source)  # what a factory makes is not known until it is called
        self.idle: list[Instance] = []  # those that can be reset again
        if is_instance or inspect.isclass(self._source):
            self.checked_instance(self._source)
        try:
            if not is_instance:
                inspect.signature(self._source).bind(**self._args)
        except TypeError as error:
            raise UserError(f"{self.where} cannot be made: {error}. Set its arguments in environment.args.") from None

    @property
    def needs_prompt(self) -> bool:
        return hasattr(self._source, "reset") and needs_prompt(self._source.reset)

    def check_columns(self, columns: Collection[str]) -> None:
        """Checks that the data has what `reset` needs. A factory function's `reset` is not known until it is called."""
        if (reset := getattr(self._source, "reset", None)) is not None:
            unbound = not self._is_instance and inspect.isfunction(inspect.getattr_static(self._source, "reset"))
            known = [*_STANDARD_ARGUMENTS, *columns]
            keyword_sources(partial(reset, None) if unbound else reset, known, f"{self.where}: `reset`")

    def check_has_reward(self) -> None:
        """For a run with no other reward."""
        is_known = self._is_instance or inspect.isclass(self._source)
        if is_known and self.may_lack_step and not hasattr(self._source, "get_reward"):
            raise UserError(f"{self.where} has no method `get_reward`, and rewards is empty. Add either.")

    def make(self) -> Any:
        return copy.deepcopy(self._source) if self._is_instance else self._source(**copied(self._args))

    def checked_instance(self, instance: Any) -> Any:
        kind = instance if inspect.isclass(instance) else type(instance)
        plays = has_step(instance) or hasattr(instance, "get_reward") or tool_methods(kind)
        if missing := "reset" if not callable(getattr(instance, "reset", None)) else "" if plays else "step":
            raise UserError(
                f"{self.where} has no method `{missing}`. It needs reset(prompt) and step(reply), or in TRL's form "
                "`reset` and public methods that are tools."
            )
        return instance

    def reset_arguments(self, instance: Any, prompt: Prompt, content: Any, seed: int) -> dict[str, Any]:
        given = keywords(instance.reset, prompt.columns, seed, f"{self.where}: `reset`", {"prompt": content})
        if not (has_step(instance) or "seed" in (*inspect.signature(instance.reset).parameters, *prompt.columns)):
            given.pop("seed", None)  # TRL gives `**kwargs` only the row, and they may be passed on
        return given

    def checked_reset(self, returned: Any, prompt: Prompt) -> str | list[Message]:
        try:
            return checked_prompt(returned)
        except RowError as error:
            if not prompt.content:
                raise UserError(
                    f"{self.where}: the data has no prompt, and `reset` gave none. Return one from "
                    "`reset`, or set data.train, and data.prompt_column if its prompts are in another column."
                ) from None
            raise UserError(
                f"{self.where}, row {prompt.row}: after `reset`, {error} `reset` returns a prompt or None."
            ) from None

    def checked_step(self, returned: Any, row: int, *, chat: bool) -> StepResult:
        """What `step` returned, checked. In a chat the observation comes back as messages."""
        where = f"{self.where}, row {row}: `step`"
        if not isinstance(returned, tuple | list) or len(returned) != 3:
            as_tool = " If it is a tool, as in TRL, annotate it with `-> str`." * (not isinstance(returned, tuple))
            raise UserError(f"{where} returned {brief(returned)}. Return (observation, reward, done).{as_tool}")
        observation, reward, done = (x.item() if getattr(x, "ndim", None) == 0 else x for x in returned)
        if not (reward is None or _is_number(reward)) or not isinstance(done, int):
            raise UserError(
                f"{where} returned the reward {brief(reward)} and done={brief(done)}. Return (observation, reward, "
                f"done), with a finite number of at most {MAX_REWARD:g} in size or None, and then True or False."
            )
        reward = checked_reward(reward, where)
        if done:
            return StepResult("", reward, True)
        if isinstance(observation, str):
            return StepResult([{"role": "user", "content": observation}] if chat else observation, reward, False)
        messages = [observation] if isinstance(observation, Mapping) else observation
        if not (chat and isinstance(messages, list | tuple) and messages):
            wanted = "a string or messages" if chat else "a string, as the prompt is one"
            raise UserError(f"{where} returned the observation {brief(observation)} and goes on. Return {wanted}.")
        try:
            return StepResult([checked_message(message) for message in messages], reward, False)
        except RowError as error:
            raise UserError(f"{where}: {error}") from None

    def failure(self, error: BaseException, method: str, prompt: Prompt, reply: str | None) -> UserCodeError:
        if method == "__init__":
            fix = " Each completion gets a copy of the object: pass its class in its place." * self._is_instance
            return UserCodeError(
                f"{self.where} raised {type(error).__name__} while it was made ({first_line(error)}).{fix}"
            )
        shown = f"\n  prompt: {brief(prompt.content, 500)}" + (
            "" if reply is None else f"\n  reply: {brief(reply, 1000)}"
        )
        return UserCodeError(
            f"{self.where}: `{method}` raised {type(error).__name__} ({first_line(error)}) on row {prompt.row}:{shown}"
        )


def _is_number(value: Any) -> bool:
    """Whether it can be a reward. NaN is one, and stands for None."""
    return isinstance(value, Real) and not abs(float(value)) > MAX_REWARD


def checked_reward(returned: Any, where: str) -> float | None:
    reward = returned.item() if getattr(returned, "ndim", None) == 0 else returned
    if reward is not None and not _is_number(reward):
        raise UserError(
            f"{where} returned {brief(returned)}. Return a finite number of at most {MAX_REWARD:g} in size, or None."
        )
    return None if reward is None or math.isnan(reward) else float(reward)


def has_step(environment: Any) -> bool:
    """Whether a class or an instance has `step(reply)`. In TRL's form, a `step` that returns no tuple is a tool."""
    step = getattr(environment, "step", None)
    returns = getattr(step, "__annotations__", {}).get("return")
    return callable(step) and not _TOOL_RESULT.match(getattr(returns, "__name__", str(returns)))


def tool_methods(kind: type) -> list[str]:
    """Those of a class in TRL's form. TRL needs a docstring for each, so a `close` without one cleans up."""
    methods = dict(inspect.getmembers(kind, inspect.isfunction))
    public = [name for name in methods if not name.startswith("_") and name not in ("reset", "get_reward")]
    return [name for name in public if name != "close" or methods[name].__doc__]


def is_reusable(instance: Any) -> bool:
    """TRL resets its instances again and again, and never closes one, so they may hold a connection for good."""
    return not has_step(instance) and (not hasattr(instance, "close") or "close" in tool_methods(type(instance)))


def with_appended(prompt: str | list[Message], returned: Any) -> Any:
    """The prompt after a `reset` in TRL's form, whose text or parts go to the end of the last message."""
    is_parts = isinstance(returned, list) and all(isinstance(x, dict) and "role" not in x for x in returned)
    if not (isinstance(returned, str) or is_parts):
        return returned
    if isinstance(prompt, str):
        return prompt + message_text({"content": returned})
    contents = [prompt[-1].get("content", ""), returned]
    if not all(isinstance(content, str) for content in contents):
        contents = [[{"type": "text", "text": x}] * bool(x) if isinstance(x, str) else x for x in contents]
    return [*prompt[:-1], prompt[-1] | {"content": contents[0] + contents[1]}]
