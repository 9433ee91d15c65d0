"""Wraps the user's environment: makes its instances, builds their arguments, and checks what they return."""

import copy
import inspect
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

from rollgrad.config.environment import EnvironmentConfig
from rollgrad.data.columns import find_column
from rollgrad.data.image_column import with_pil_images
from rollgrad.data.messages import RowError, checked_message, checked_prompt
from rollgrad.errors import UserCodeError, UserError, brief, first_line
from rollgrad.records import MAX_REWARD, Message, Prompt
from rollgrad.usercode.loading import copied, function_name, load_function

_STANDARD_ARGUMENTS = ("prompt", "seed")


@dataclass(frozen=True)
class StepResult:
    observation: str | list[Message]
    reward: float | None
    done: bool


class Environment:
    def __init__(self, settings: EnvironmentConfig) -> None:
        source: Any = settings.function
        is_instance = not isinstance(source, str | type) and hasattr(source, "step")
        if is_instance and settings.args:
            raise UserError("environment.args are for a class, and environment.function is an object. Remove them.")
        self._source: Any = source if is_instance else load_function(source, "environment.function")
        self._is_instance, self._args = is_instance, settings.args
        self.where = f"environment ({function_name(self._source)})"
        if is_instance or inspect.isclass(self._source):
            self.checked_instance(self._source)
        try:
            if not is_instance:
                inspect.signature(self._source).bind(**self._args)
        except TypeError as error:
            raise UserError(f"{self.where} cannot be made: {error}. Set its arguments in environment.args.") from None

    def check_columns(self, columns: Collection[str]) -> None:
        """Checks that the data has what `reset` needs. A factory function's `reset` is not known until it is called."""
        if (reset := getattr(self._source, "reset", None)) is not None:
            unbound = not self._is_instance and inspect.isfunction(inspect.getattr_static(self._source, "reset"))
            self._sources(partial(reset, None) if unbound else reset, columns)

    def make(self) -> Any:
        return copy.deepcopy(self._source) if self._is_instance else self._source(**copied(self._args))

    def checked_instance(self, instance: Any) -> Any:
        for method in ("reset", "step"):
            if not callable(getattr(instance, method, None)):
                raise UserError(f"{self.where} has no method `{method}`. It needs reset(prompt) and step(reply).")
        return instance

    def reset_arguments(self, reset: Callable[..., Any], prompt: Prompt, content: Any, seed: int) -> dict[str, Any]:
        given = {name: with_pil_images(copied(cell)) for name, cell in prompt.columns.items()} | {"prompt": content}
        given.setdefault("seed", seed)
        return {name: given[source] for name, source in self._sources(reset, prompt.columns).items()}

    def checked_reset(self, returned: Any, row: int) -> str | list[Message]:
        try:
            return checked_prompt(returned)
        except RowError as error:
            raise UserError(
                f"{self.where}, row {row}: after `reset`, {error} `reset` returns a prompt or None."
            ) from None

    def checked_step(self, returned: Any, row: int, *, chat: bool) -> StepResult:
        """What `step` returned, checked. In a chat the observation comes back as messages."""
        where = f"{self.where}, row {row}: `step`"
        if not isinstance(returned, tuple | list) or len(returned) != 3:
            raise UserError(f"{where} returned {brief(returned)}. Return (observation, reward, done).")
        observation, reward, done = (x.item() if getattr(x, "ndim", None) == 0 else x for x in returned)
        if not isinstance(reward, Real | None) or abs(float(reward or 0)) > MAX_REWARD or not isinstance(done, int):
            raise UserError(
                f"{where} returned the reward {brief(reward)} and done={brief(done)}. Return (observation, reward, "
                f"done), with a finite number of at most {MAX_REWARD:g} in size or None, and then True or False."
            )
        reward = None if reward is None or math.isnan(reward) else float(reward)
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
            return UserCodeError(f"{self.where} raised {type(error).__name__} while it was made.{fix}")
        shown = f"\n  prompt: {brief(prompt.content, 500)}" + (
            "" if reply is None else f"\n  reply: {brief(reply, 1000)}"
        )
        return UserCodeError(
            f"{self.where}: `{method}` raised {type(error).__name__} ({first_line(error)}) on row {prompt.row}:{shown}"
        )

    def _sources(self, reset: Callable[..., Any], columns: Collection[str]) -> dict[str, str]:
        """For each keyword that `reset` is called with, the name of what fills it."""
        parameters = inspect.signature(reset).parameters.values()
        known = [*_STANDARD_ARGUMENTS, *columns]
        sources = {name: name for name in known} if any(p.kind is p.VAR_KEYWORD for p in parameters) else {}
        for parameter in (p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)):
            if (source := find_column(parameter.name, known)) is not None:
                sources[parameter.name] = source
            elif parameter.default is parameter.empty:
                raise UserError(
                    f"{self.where}: `reset` needs the argument {parameter.name}, and the data has no such column. It "
                    f"is given {', '.join(known)}. Rename the argument or the column."
                )
        return sources
