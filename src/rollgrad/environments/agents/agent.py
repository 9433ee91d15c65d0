"""Wraps the user's agent: checks its arguments, and calls it beside the trainer, which must go on sampling."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from functools import cached_property, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from rollgrad.config.environment import EnvironmentConfig
from rollgrad.data import Rows
from rollgrad.environments.agents.conversation import Node
from rollgrad.environments.keywords import keyword_sources, keywords, needs_prompt
from rollgrad.errors import UserCodeError, UserError, brief, first_line
from rollgrad.event_loop import to_daemon_thread
from rollgrad.records import Prompt
from rollgrad.usercode.loading import copied, function_name, load_function
from rollgrad.usercode.processes import without_forks

if TYPE_CHECKING:
    from rollgrad.environments.agents.server import Endpoint

_CONNECTION = ("base_url", "api_key")
_WRONG_KEY_OR_URL = (401, 404)  # every episode would fail alike


class Agent:
    def __init__(self, settings: EnvironmentConfig) -> None:
        if not all(map(find_spec, ("starlette", "uvicorn"))):
            raise UserError(
                "environment.agent needs Starlette and uvicorn. Install them: pip install starlette uvicorn"
            )
        assert settings.agent is not None
        self._function, self._args = load_function(settings.agent, "environment.agent"), settings.args
        self.where = f"environment.agent ({function_name(self._function)})"
        if inspect.isclass(self._function):
            raise UserError(f"{self.where} is a class. Name a function, or an instance that can be called.")
        try:
            inspect.signature(self._function).bind_partial(**dict.fromkeys(_CONNECTION), **self._args)
        except TypeError as error:
            raise UserError(
                f"{self.where} cannot be called: {error}. It takes the keywords base_url and api_key, and any of "
                "environment.args."
            ) from None
        self.needs_prompt = needs_prompt(self._function) and "prompt" not in self._args
        self._stops_on_error = settings.on_error == "stop"
        self.ignored: dict[str, None] = {}  # the fields of its requests that have had no effect

    @cached_property
    def endpoint(self) -> "Endpoint":
        """It starts when it is first needed, and so only on the rank that runs the episodes."""
        from rollgrad.environments.agents.server import Endpoint  # its libraries are an extra

        return Endpoint()

    def check_rows(self, rows: Rows, key: str) -> None:
        if rows.first_with_images is not None:
            raise UserError(
                f"{key} {rows.where(rows.first_with_images)} has images, and an agent can send only text. Use "
                "environment.function for prompts with images."
            )
        if self.needs_prompt and not rows[0][0]:
            raise UserError(f"{self.where} needs the argument prompt, and there is no data. Set {key}, or remove it.")
        keyword_sources(self._function, [*_CONNECTION, "prompt", "seed", *self._args, *rows.columns], self.where)

    async def play(self, api_key: str, prompt: Prompt, seed: int) -> Any:
        """One episode. Neither kind of function runs in the caller's thread, so both may use a blocking client."""
        given = {"prompt": copied(prompt.content), **copied(self._args)}
        given |= {"base_url": self.endpoint.base_url, "api_key": api_key}
        call = partial(
            without_forks, self._function, **keywords(self._function, prompt.columns, seed, self.where, given)
        )
        result = call() if inspect.iscoroutinefunction(self._function) else await to_daemon_thread(call)
        if not inspect.isawaitable(result):
            return result
        return (await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(_outcome(result), self._loop)))()

    def failure(self, error: BaseException, prompt: Prompt, reply: Node | None) -> UserCodeError:
        shown = f"\n  prompt: {brief(prompt.content, 500)}" * bool(prompt.content)
        if reply:
            cut = " (truncated by max_tokens, environment.max_turn_tokens or sampling.max_new_tokens)"
            shown += f"\n  last reply{cut * (reply.reply.finish == 'length')}: {brief(reply.message['content'], 1000)}"
        cure = "\nIf a reply is at fault, catch that in the agent and return a low reward." * bool(reply)
        if self._stops_on_error and getattr(error, "status_code", None) not in _WRONG_KEY_OR_URL:
            cure += "\nTo leave such episodes unscored, set environment.on_error=unscored."
        problem = f"raised {type(error).__name__} ({first_line(error)}) on row {prompt.row}"
        return UserCodeError(f"{self.where} {problem}{':' if shown else '.'}{shown}{cure}")

    def close(self) -> None:
        if endpoint := vars(self).pop("endpoint", None):
            endpoint.close()
        if loop := vars(self).pop("_loop", None):
            loop.call_soon_threadsafe(loop.stop)

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One for all async agents, since a shared client or semaphore belongs to its first loop."""
        loop = asyncio.new_event_loop()

        def serve() -> None:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:  # which cancels the tasks that are left
                runner.get_loop().run_forever()

        threading.Thread(target=serve, name="rollgrad-async-agents", daemon=True).start()
        return loop


async def _outcome(awaitable: Awaitable[Any]) -> Callable[[], Any]:
    """Gives or raises its outcome when it is called. A task that raised SystemExit would end the loop."""
    try:
        result = await awaitable
    except SystemExit as error:
        return partial(_raise, error)
    return lambda: result


def _raise(error: BaseException) -> None:
    raise error
