"""The state of one multi-turn episode while it runs: its tokens, its messages and its environment instance."""

import copy
from array import array
from asyncio import CancelledError
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from rollgrad.config.data import DataConfig
from rollgrad.config.environment import EnvironmentConfig
from rollgrad.data.chat_template import ChatTemplate
from rollgrad.data.image_column import with_images_placed
from rollgrad.data.image_encoder import ImageEncoder, Size
from rollgrad.data.messages import RowError, message_text
from rollgrad.data.prompt_encoder import PromptEncoder
from rollgrad.data.prompt_format import with_question, with_system_prompt
from rollgrad.data.template_options import TemplateOptions, function_of
from rollgrad.data.tokenization import Detokenizer
from rollgrad.data.turn_format import TurnFormat
from rollgrad.environments.environment import Environment
from rollgrad.environments.observations import ObservationEncoder
from rollgrad.environments.tool_format import ToolFormat, call_message
from rollgrad.environments.tools import ToolCall, Tools
from rollgrad.errors import UserError
from rollgrad.records import Episode, Finish, Message, Prompt, RoutedExperts, Support, SupportBuilder, Trajectory
from rollgrad.usercode.calls import Call
from rollgrad.usercode.deadline import TimedOut
from rollgrad.usercode.loading import copied
from rollgrad.usercode.seeding import seed_number

Observation = tuple[str | list[Message], list[Message]]  # as the model reads it, and as the episode records it
_OPENING_TOKENS = 32  # at the end of a generation prompt: enough to hold the tag that opens a thought


class EpisodeSetup:
    """What all the episodes of a run share: the user's code, and the encoders for its text."""

    def __init__(
        self,
        settings: EnvironmentConfig,
        environment: Environment | None,
        tools: Tools,
        template: ChatTemplate,
        data: DataConfig,
        processor: Any | None = None,
        image_sizes: Mapping[str, Size] | None = None,
    ) -> None:
        self.settings, self.environment, self.tools, self.system_prompt = (
            settings,
            environment,
            tools,
            data.system_prompt,
        )
        # Its own tokenizer, since a fast one cannot change a setting while another thread is using it.
        template = ChatTemplate(copy.deepcopy(template.tokenizer), template.kwargs, template.started)
        self.turn_format, self.detokenize = TurnFormat(template), Detokenizer(template.tokenizer)
        self.tool_format = ToolFormat(template, self.turn_format, tools.schemas) if settings.tools else None
        self.shown_tools = TemplateOptions({}, tools.schemas, self.tool_format.native) if self.tool_format else None
        self.prompt_encoder = PromptEncoder(template, data, "environment: the prompt for", self.shown_tools)
        self.image_encoder: ImageEncoder | None = None
        if processor is not None:
            self.image_encoder = ImageEncoder(copy.deepcopy(processor), self.prompt_encoder, image_sizes or {})
        self.observation_encoder = ObservationEncoder(template, self.turn_format)


@dataclass(frozen=True)
class EpisodeLimits:
    max_tokens: int  # of a whole completion, observations included
    context_length: int | None
    eos_ids: frozenset[int]  # they end a turn, whatever the chat template would write there


class EpisodeState:
    """Await `reset`, then `step` with each sampled reply until `finish` is set, then `close`."""

    def __init__(
        self, setup: EpisodeSetup, limits: EpisodeLimits, prompt: Prompt, group: int, seed: tuple[int, ...], member: int
    ) -> None:
        """`seed` is the group's, so that its members start alike. `member` is this one's index in the group."""
        self.setup, self.limits, self.prompt = setup, limits, prompt
        self.group, self.seed, self.member = group, seed, member
        self.content, self.prompt_ids, self.images = (
            prompt.content,
            prompt.ids,
            prompt.images,
        )  # `reset` may change them
        self.finish: Finish | None = None
        self.ids: list[int] = []
        self._logprobs = array("d")  # NaN for an observation's tokens
        self._is_action = bytearray()
        self._supports: SupportBuilder | None = None  # once a reply has come with one
        self._routed: list[np.ndarray] = []  # the sampler's experts for the tokens so far, in parts
        self._messages: list[Message] = []
        self._rewards: list[float] = []
        self.turns = self._tool_calls = self._tool_errors = 0
        self._instance: Any = None  # of the user's environment
        self._timed_out = self._done = False

    @property
    def max_reply_tokens(self) -> int:
        left = self.limits.max_tokens - len(self.ids)
        return min(left, self.setup.settings.max_turn_tokens or left)

    async def reset(self) -> None:
        environment, limits, row = self.setup.environment, self.limits, self.prompt.row
        if environment is None:
            return
        with suppress(TimedOut):
            made = await self._call("__init__", environment.make, (*self.seed, 0, 1), None)
            self._instance, content = environment.checked_instance(made), copied(self.prompt.content)
            arguments = environment.reset_arguments(self._instance.reset, self.prompt, content, seed_number(self.seed))
            returned = await self._call("reset", partial(self._instance.reset, **arguments), self.seed, None)
            self.content = self._as_prompt(environment.checked_reset(content if returned is None else returned, row))
        if self.content != self.prompt.content:
            try:
                self._encode_prompt()
            except RowError as error:
                raise UserError(f"{environment.where}, row {row}: after `reset`, {error}") from None
            if limits.context_length and len(self.prompt_ids) + limits.max_tokens > limits.context_length:
                raise UserError(
                    f"{environment.where}, row {row}: `reset` made a prompt of {len(self.prompt_ids):,} tokens, "
                    f"and the model takes {limits.context_length:,} with sampling.max_new_tokens. Shorten either."
                )

    async def step(self, reply: Trajectory, text: str) -> None:
        """Appends a sampled reply, and the observation that answers it if there is room for another turn."""
        setup = self.setup
        calls = self._parse(reply) if reply.finish == "stop" else []
        self.turns += 1
        self._append(reply.ids_array.tolist(), reply.logprobs_array, reply.support)
        if reply.routed_experts is not None:
            # Earlier tokens keep the experts under which they were sampled. A copy, so that the rest is freed.
            self._routed.append(reply.routed_experts.ids[sum(map(len, self._routed)) :].copy())
        self._messages.append({"role": "assistant", "content": text})
        last = reply.finish == "length" or self.turns == setup.settings.max_turns
        if calls:
            self._messages[-1]["tool_calls"] = call_message(calls)
        if calls and not self._are_for_the_environment(calls):
            observation = None if last else await self._run_tools(calls)
        elif setup.environment is None:
            self.finish = reply.finish
            return
        else:
            observation = await self._step_environment(setup.environment, text, reply.finish)
        if self.finish is None and (last or observation is None or not self._observe(*observation)):
            self.finish = "length"

    async def close(self) -> None:
        instance, self._instance = self._instance, None
        if callable(getattr(instance, "close", None)):
            with suppress(TimedOut):
                await self._call("close", instance.close, self.seed, None)

    def trajectory(self, version: int) -> Trajectory:
        """The whole episode as one trajectory, with no text and no reward yet."""
        reward = sum(self._rewards) if self._rewards else None
        return Trajectory(
            self.group,
            self.prompt_ids,
            np.array(self.ids, np.int32),
            finish=self.finish or "length",
            sampler_logprobs=np.array(self._logprobs),
            support=None if self._supports is None else self._supports.build(),
            action_mask=np.array(self._is_action, bool),
            policy_version=version,
            images=self.images,
            routed_experts=RoutedExperts(np.concatenate(self._routed)) if self._routed else None,
            episode=Episode(
                self.content,
                self._messages,
                self.turns,
                reward,
                self._timed_out,
                self._tool_calls,
                self._tool_errors,
                self._done,
            ),
        )

    @cached_property
    def _options(self) -> TemplateOptions:
        if isinstance(self.content, str):
            return TemplateOptions({})
        return self.setup.prompt_encoder.options(self.prompt.row - 1, self.prompt.columns)

    def _as_prompt(self, returned: str | list[Message]) -> str | list[Message]:
        """What `reset` returned, as a chat if the row is one."""
        if not isinstance(returned, str):
            return with_system_prompt(returned, self.setup.system_prompt)
        return returned if isinstance(self.prompt.content, str) else with_question(self.prompt.content, returned)

    def _encode_prompt(self) -> None:
        """Encodes the prompt that `reset` made, which keeps the row's images."""
        index, columns, encoder = self.prompt.row - 1, self.prompt.columns, self.setup.image_encoder
        images = self.images.images if self.images else ()
        self.content = with_images_placed(self.content, len(images))
        if encoder and images:
            self.prompt_ids, self.images = encoder.encode(encoder.render(index, self.content, columns, images), images)
        else:
            self.prompt_ids = self.setup.prompt_encoder.ids(index, self.content, columns)

    def _parse(self, reply: Trajectory) -> list[ToolCall]:
        setup = self.setup
        if setup.tool_format is None or isinstance(self.content, str):
            return []
        text, before = setup.detokenize.continuation(reply.completion_ids), ""
        if not self.ids and self.content[-1]["role"] == "assistant":
            text = message_text(self.content[-1]) + text
        else:
            before = setup.detokenize((self.ids or self.prompt_ids)[-_OPENING_TOKENS:])
        return setup.tool_format.parse(text, before, self._options.tools)

    def _are_for_the_environment(self, calls: list[ToolCall]) -> bool:
        """A tool that only the row declares has no function, so its calls are left to `step`."""
        declared = {function_of(schema)["name"] for schema in self._options.tools}
        declared -= {schema["function"]["name"] for schema in self.setup.tools.schemas}
        return self.setup.environment is not None and any(call.name in declared for call in calls)

    def _end_of_turn(self) -> str | None:
        """The marker with which the model ended its reply, if it wrote one. A `sampling.stop` is not one."""
        stops, detokenize = self.setup.turn_format.stops, self.setup.detokenize
        if self.ids[-1] in self.limits.eos_ids or self.ids[-1] in stops:
            return detokenize(self.ids[-1:])
        text = detokenize(self.ids[-_OPENING_TOKENS:]).rstrip()
        return next((stop for stop in stops if isinstance(stop, str) and text.endswith(stop)), None)

    async def _step_environment(self, environment: Environment, text: str, finish: Finish) -> Observation | None:
        seed, chat = (*self.seed, 1 + self.member, self.turns), not isinstance(self.content, str)
        try:
            returned = await self._call("step", partial(self._instance.step, text), seed, text)
        except TimedOut:
            return None
        result = environment.checked_step(returned, self.prompt.row, chat=chat)
        self._rewards += [] if result.reward is None else [result.reward]
        if result.done:
            self.finish, self._done = finish, True
        observation = result.observation
        return observation, [{"role": "user", "content": observation}] if isinstance(observation, str) else observation

    async def _run_tools(self, calls: list[ToolCall]) -> Observation:
        setup, results = self.setup, []
        assert setup.tool_format is not None
        for number, call in enumerate(calls, 1):
            seed = (*self.seed, 1 + self.member, self.turns, number)
            result = await setup.tools.run(call, seed, setup.settings.timeout)
            results.append({"role": "tool", "name": call.name, "content": result.text})
            self._tool_calls += 1
            self._tool_errors += result.failed
        return setup.tool_format.observation(results), results

    def _observe(self, observation: str | list[Message], messages: list[Message]) -> bool:
        """Appends an observation, unless it leaves no room for a reply: nothing would then be learned from it."""
        ids = self.setup.observation_encoder.encode(observation, self._end_of_turn(), self._options.keywords)
        if len(self.ids) + len(ids) >= self.limits.max_tokens:
            return False
        self._append(ids, None, None)
        self._messages += messages
        return True

    def _append(self, ids: Sequence[int], logprobs: np.ndarray | None, support: Support | None) -> None:
        """Adds a reply or, with no log-probs, an observation."""
        if support and self._supports is None:
            self._supports = SupportBuilder()
            self._supports.extend(Support.unrestricted(len(self.ids)))
        if self._supports is not None:
            self._supports.extend(support or Support.unrestricted(len(ids)))
        self.ids += ids
        self._logprobs.frombytes((np.full(len(ids), np.nan) if logprobs is None else logprobs).tobytes())
        self._is_action += bytes([logprobs is not None]) * len(ids)

    async def _call(self, method: str, function: Any, seed: tuple[int, ...], reply: str | None) -> Any:
        assert self.setup.environment is not None
        try:
            return await Call(function, seed, self.setup.settings.timeout)
        except TimedOut:
            if method != "close":
                self._timed_out, self.finish = True, "length"
            raise
        except (Exception, SystemExit, CancelledError) as error:
            raise self.setup.environment.failure(error, method, self.prompt, reply) from error
