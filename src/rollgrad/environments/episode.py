"""One completion while it is played: its ids, its messages and its environment."""

from asyncio import CancelledError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rollgrad.config.environment import EnvironmentConfig
from rollgrad.data.encoding import Encoder
from rollgrad.environments.environment import Environment
from rollgrad.environments.observations import Observations
from rollgrad.environments.tool_format import ToolCall, ToolFormat, call_message
from rollgrad.environments.tools import Tools
from rollgrad.errors import UserError
from rollgrad.records import Completion, Episode, Finish, Message, Prompt, Support, Trajectory
from rollgrad.usercode.calls import Call, TimedOut
from rollgrad.usercode.loading import copied
from rollgrad.usercode.seeding import seed_number


@dataclass(frozen=True)
class Rules:
    """What all the episodes of a sampler share."""

    settings: EnvironmentConfig
    environment: Environment | None
    tools: Tools
    tool_format: ToolFormat | None
    encoder: Encoder
    observations: Observations
    max_tokens: int  # of a whole completion
    context_length: int | None
    stop_ids: frozenset[int]


@dataclass
class Play:
    rules: Rules
    prompt: Prompt
    group: int
    seed: tuple[int, ...]  # the group's, so that its members start alike
    member: int
    finish: Finish | None = None
    ids: list[int] = field(default_factory=list)
    turns: int = 0

    def __post_init__(self) -> None:
        self.content, self.prompt_ids = self.prompt.content, self.prompt.ids
        self._world: Any = None
        self._parts: list[Completion | int] = []  # the replies, and between them the lengths of the observations
        self._messages: list[Message] = []
        self._rewards: list[float] = []
        self._tool_calls = self._tool_errors = 0
        self._timed_out = False

    @property
    def room(self) -> int:
        """For the next reply."""
        left = self.rules.max_tokens - len(self.ids)
        return min(left, self.rules.settings.max_turn_tokens or left)

    async def begin(self) -> None:
        rules, row = self.rules, self.prompt.row
        if rules.environment is None:
            return
        self._world, content = rules.environment.make(), copied(self.prompt.content)
        arguments = rules.environment.reset_arguments(self._world.reset, self.prompt, content, seed_number(self.seed))
        with suppress(TimedOut):
            returned = await self._call("reset", partial(self._world.reset, **arguments), self.seed, None)
            self.content = rules.environment.prompt(content if returned is None else returned, row)
        if self.content != self.prompt.content:
            self.prompt_ids = rules.encoder.ids(row - 1, self.content)
            if rules.context_length and len(self.prompt_ids) + rules.max_tokens > rules.context_length:
                raise UserError(
                    f"{rules.environment.where}, row {row}: `reset` made a prompt of {len(self.prompt_ids):,} tokens, "
                    f"and the model takes {rules.context_length:,} with sampling.max_new_tokens. Shorten either."
                )

    async def take(self, reply: Completion, text: str) -> None:
        """Adds a reply, and the answer to it if there is room for one more."""
        rules = self.rules
        self.turns += 1
        self.ids += reply.ids
        self._parts.append(reply)
        self._messages.append({"role": "assistant", "content": text})
        last = reply.finish == "length" or self.turns == rules.settings.max_turns
        calls = rules.tool_format.calls(text) if rules.tool_format and reply.finish == "stop" else []
        if calls:
            self._messages[-1]["tool_calls"] = call_message(calls)
            answer = None if last else await self._run_tools(calls)
        elif rules.environment is None:
            self.finish = reply.finish
            return
        else:
            answer = await self._step(rules.environment, text, reply.finish)
        if self.finish is None and (last or answer is None or not self._observe(*answer)):
            self.finish = "length"

    async def close(self) -> None:
        world, self._world = self._world, None
        if callable(getattr(world, "close", None)):
            with suppress(TimedOut):
                await self._call("close", world.close, self.seed, None)

    def trajectory(self, version: int) -> Trajectory:
        """With no texts, and no reward yet."""
        replies = [part for part in self._parts if isinstance(part, Completion)]
        logprobs = [x for p in self._parts for x in (p.logprobs if isinstance(p, Completion) else [None] * p)]
        support = None
        if any(reply.support for reply in replies):
            sizes = [len(part.ids) if isinstance(part, Completion) else part for part in self._parts]
            pairs = zip(self._parts, sizes, strict=True)
            support = Support.concat([getattr(part, "support", None) or Support.unrestricted(n) for part, n in pairs])
        episode = Episode(
            self.content,
            self._messages,
            self.turns,
            sum(self._rewards) if self._rewards else None,
            self._timed_out,
            self._tool_calls,
            self._tool_errors,
        )
        return Trajectory(
            self.group,
            self.prompt_ids,
            tuple(self.ids),
            finish=self.finish or "length",
            sampler_logprobs=tuple(logprobs),
            support=support,
            action_mask=tuple(logprob is not None for logprob in logprobs),
            policy_version=version,
            episode=episode,
        )

    async def _step(self, environment: Environment, text: str, finish: Finish) -> tuple[Any, list[Message]] | None:
        seed, chat = (*self.seed, 1 + self.member, self.turns), not isinstance(self.content, str)
        try:
            returned = await self._call("step", partial(self._world.step, text), seed, text)
        except TimedOut:
            return None
        step = environment.step(returned, self.prompt.row, chat=chat)
        self._rewards += [] if step.reward is None else [step.reward]
        if step.done:
            self.finish = finish
        observation = step.observation
        return observation, [{"role": "user", "content": observation}] if isinstance(observation, str) else observation

    async def _run_tools(self, calls: list[ToolCall]) -> tuple[Any, list[Message]]:
        rules, results = self.rules, []
        assert rules.tool_format is not None
        for place, wanted in enumerate(calls):
            seed = (*self.seed, 1 + self.member, self.turns, 1 + place)
            result = await rules.tools.run(wanted, seed, rules.settings.timeout)
            results.append({"role": "tool", "name": wanted.name, "content": result.text})
            self._tool_calls += 1
            self._tool_errors += result.failed
        return rules.tool_format.observation(results), results

    def _observe(self, observation: str | list[Message], messages: list[Message]) -> bool:
        """False if it leaves no room for a reply. It is then left out, as nothing would be learned from it."""
        ids = self.rules.observations.encode(observation, self.ids[-1], self.rules.stop_ids)
        if len(self.ids) + len(ids) >= self.rules.max_tokens:
            return False
        self.ids += ids
        self._parts.append(len(ids))
        self._messages += messages
        return True

    async def _call(self, method: str, function: Any, seed: tuple[int, ...], reply: str | None) -> Any:
        assert self.rules.environment is not None
        try:
            return await Call(function, seed, self.rules.settings.timeout)
        except TimedOut:
            if method != "close":
                self._timed_out, self.finish = True, "length"
            raise
        except (Exception, SystemExit, CancelledError) as error:
            raise self.rules.environment.failure(error, method, self.prompt, reply) from error
