"""Calls an episode's environment or agent, with the run's rules for timeouts, retries and failures."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

from rollgrad.config.environment import EnvironmentConfig
from rollgrad.errors import UserCodeError
from rollgrad.usercode.calls import Call
from rollgrad.usercode.deadline import TimedOut

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0  # seconds before a retry. It doubles each time


class Unscored(Exception):
    """Ends an episode whose call has failed or timed out, and lets the run go on."""


@dataclass
class Attempts:
    """The calls of one episode, and what has become of them."""

    settings: EnvironmentConfig
    retries: int = 0
    timed_out: bool = False
    failure: UserCodeError | None = None  # that the run has gone on after

    async def call(self, call: Call, describe: Callable[[BaseException], UserCodeError]) -> Any:
        """A call that has timed out is not made again, as it may still be running."""
        attempts = count()
        while True:
            try:
                return await replace(call, timeout=self.settings.timeout)
            except TimedOut:
                self.timed_out |= not call.cleans_up
                raise Unscored from None
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                await self.after_failure(error, next(attempts), describe(error), call.cleans_up)

    async def after_failure(
        self, error: BaseException, attempt: int, described: UserCodeError, cleans_up: bool = False
    ) -> None:
        """Returns when it is time for the next attempt, or raises if there is to be none."""
        if attempt < self.settings.retries:
            self.retries += 1
            pause = min(_FIRST_PAUSE * 2**attempt, _LONGEST_PAUSE)
            await Call(partial(asyncio.sleep, pause), None, cleans_up=cleans_up)
        elif self.settings.on_error == "stop":
            raise described from error
        else:
            if cleans_up:  # the episode's reward stands
                log.warning("%s", described)
            else:
                self.failure = described
            raise Unscored from None
