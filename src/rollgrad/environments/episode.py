"""One multi-turn episode with an environment or tools, from its reset to its trajectory."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from rollgrad.data.image_column import with_images_placed
from rollgrad.data.messages import RowError, message_text
from rollgrad.data.prompt_format import with_question, with_system_prompt
from rollgrad.data.template_options import TemplateOptions, function_of
from rollgrad.environments.attempts import Attempts, Unscored
from rollgrad.environments.environment import (
    Environment,
    Instance,
    checked_reward,
    has_step,
    is_reusable,
    with_appended,
)
from rollgrad.environments.observations import MARKER_TOKENS
from rollgrad.environments.setup import EpisodeSetup
from rollgrad.environments.tool_format import call_message
from rollgrad.environments.tools import ToolCall
from rollgrad.environments.transcript import Policy, Transcript, Turn, own_part
from rollgrad.errors import UserCodeError, UserError
from rollgrad.event_loop import WorkerThread
from rollgrad.records import Episode, Finish, Message, Prompt, Trajectory
from rollgrad.usercode.calls import Call
from rollgrad.usercode.loading import copied
from rollgrad.usercode.seeding import seed_number
from rollgrad.usercode.tasks import Aborted

Observation = tuple[str | list[Message], list[Message]]  # as the model reads it, and as the episode records it


class EnvironmentEpisode:
    def __init__(
        self, setup: EpisodeSetup, policy: Policy, prompt: Prompt, group: int, seed: tuple[int, ...], member: int
    ) -> None:
        """`seed` is the group's, so that its members start alike. `member` is this one's index in the group."""
        self.setup, self.policy, self.prompt = setup, policy, prompt
        self.group, self.seed, self.member = group, seed, member
        # `reset` may change these.
        self.content, self.prompt_ids, self.images = prompt.content, prompt.ids, prompt.images
        self.finish: Finish | None = None
        self.attempts = Attempts(setup.settings)
        self.instance: Instance | None = None  # of the user's environment
        self._thread = WorkerThread() if setup.settings.uses_threads else None
        self._toolset, self._transcript = setup.toolset, Transcript()
        self._messages: list[Message] = []
        self._turn_rewards: list[float | None] = []
        self._final_reward: float | None = None
        self._tool_calls = self._tool_errors = 0
        self._done = self._is_unsound = False

    async def run(self) -> list[Trajectory]:
        """Plays it to its end. The trajectory has no text and no reward yet."""
        environment = self.setup.environment
        try:
            if environment:
                await self._reset(environment)
            while self.finish is None:
                await self._step(await self.policy.sample(self._turn()))
            if environment and self.instance and not self._has_step and hasattr(self.instance.object, "get_reward"):
                returned = await self._call("get_reward", self.instance.object.get_reward, self._turn_seed(0, 1))
                where = f"{environment.where}, row {self.prompt.row}: `get_reward`"
                self._final_reward, self._done = checked_reward(returned, where), True
        except Unscored:
            self.finish, self._is_unsound = "length", True
        except (Exception, Aborted):
            self._is_unsound = True
            with suppress(UserCodeError):  # the first failure is the one to report
                await self._close()
            raise
        await self._close()
        return [self._trajectory()]

    def release(self) -> None:
        """Lets a later episode have its instance, if that can be reset again."""
        instance, self.instance, self._thread = self.instance, None, None
        if self.setup.environment and instance and is_reusable(instance.object) and not self._is_unsound:
            self.setup.environment.idle.append(instance)

    @property
    def _turns(self) -> int:
        return len(self._turn_rewards)

    @property
    def _has_step(self) -> bool:
        return self.instance is not None and has_step(self.instance.object)

    def _turn_seed(self, *more: int) -> tuple[int, ...]:
        return *self.seed, 1 + self.member, self._turns, *more

    def _turn(self) -> Turn:
        ids = self._transcript.ids
        left = self.policy.limits.max_tokens - len(ids)
        # The first replies are the samples of one seed, so that they can be one request. Offset by 1, as numpy's
        # SeedSequence ignores trailing zeros.
        first = 0 if not self._turns else self.member
        seed = (*self.seed, 1 + self._turns, 1 + first)
        max_tokens = min(left, self.setup.settings.max_turn_tokens or left)
        return Turn((*self.prompt_ids, *ids), max_tokens, seed, self.member - first, images=self.images)

    async def _reset(self, environment: Environment) -> None:
        limits, row = self.policy.limits, self.prompt.row
        if environment.idle:
            instance = environment.idle.pop()
        else:
            made = await self._call("__init__", environment.make, (*self.seed, 0, 1))
            instance = Instance(environment.checked_instance(made), self._thread)
        self.instance, self._thread, reset = instance, instance.thread, instance.object.reset
        if not self._has_step:
            self._toolset = self.setup.with_methods(instance.object)
        if isinstance(self.content, str) and (self._toolset.format or not self.content):
            self.content = self._starting_prompt(self.content)
        content = copied(self.content)
        arguments = environment.reset_arguments(instance.object, self.prompt, content, seed_number(self.seed))
        returned = await self._call("reset", partial(reset, **arguments), self.seed)
        if not self._has_step:
            returned = with_appended(content, returned)
        self.content = self._as_prompt(
            environment.checked_reset(content if returned is None else returned, self.prompt)
        )
        if self.content != self.prompt.content or self._toolset is not self.setup.toolset:
            try:
                self._encode_prompt()
            except RowError as error:
                raise UserError(f"{environment.where}, row {row}: after `reset`, {error}") from None
            if limits.context_length and len(self.prompt_ids) + limits.max_tokens > limits.context_length:
                raise UserError(
                    f"{environment.where}, row {row}: `reset` made a prompt of {len(self.prompt_ids):,} tokens, "
                    f"and the model takes {limits.context_length:,} with sampling.max_new_tokens. Shorten either."
                )

    def _starting_prompt(self, text: str) -> str | list[Message]:
        """Tools need a chat. With no prompt in the data, it is one as in TRL, or as the `data` section says."""
        data = self.setup.data
        wants_chat = data.system_prompt is not None or not self._has_step if data.chat is None else data.chat
        return [{"role": "user", "content": text}] if wants_chat or self._toolset.format else text

    async def _step(self, reply: Trajectory) -> None:
        """Appends a sampled reply, and the observation that answers it if there is room for another turn."""
        text = self.policy.text_of(reply.ids_array.tolist())
        calls = self._parse(reply) if reply.finish == "stop" else []
        self._transcript.add_reply(own_part(reply, self._transcript.routed_tokens))
        self._turn_rewards.append(None)
        self._messages.append({"role": "assistant", "content": text})
        last = reply.finish == "length" or self._turns == self.setup.settings.max_turns
        if calls:
            self._messages[-1]["tool_calls"] = call_message(calls)
        if calls and not self._are_for_the_environment(calls):
            observation = None if last else await self._run_tools(calls)
        elif self._has_step:
            observation = await self._step_environment(text, reply.finish)
        else:
            self.finish = reply.finish
            return
        if self.finish is None and (last or observation is None or not self._observe(*observation)):
            self.finish = "length"

    async def _close(self) -> None:
        if self.instance and not is_reusable(made := self.instance.object) and callable(getattr(made, "close", None)):
            with suppress(Unscored):
                await self._call("close", made.close, self.seed)

    def _trajectory(self) -> Trajectory:
        rewards = [reward for reward in (*self._turn_rewards, self._final_reward) if reward is not None]
        episode = Episode(
            self.content,
            self._messages,
            self._turns,
            sum(rewards) if rewards else None,
            self.attempts.timed_out,
            self._tool_calls,
            self._tool_errors,
            self._done,
            self._turn_rewards,
            self.attempts.failure is not None,
            self.attempts.retries,
        )
        fields = {"finish": self.finish, "policy_version": self.policy.version, "images": self.images}
        return self._transcript.trajectory(self.group, self.prompt_ids, episode=episode, **fields)

    @cached_property
    def _options(self) -> TemplateOptions:
        if isinstance(self.content, str):
            return TemplateOptions({})
        return self._toolset.prompt_encoder.options(self.prompt.row - 1, self.prompt.columns)

    def _as_prompt(self, returned: str | list[Message]) -> str | list[Message]:
        """What `reset` returned, as a chat if the row is one."""
        if isinstance(returned, str) and not isinstance(self.content, str):
            returned = with_question(self.content, returned)
        return returned if isinstance(returned, str) else with_system_prompt(returned, self.setup.data.system_prompt)

    def _encode_prompt(self) -> None:
        """Encodes the prompt that `reset` made, which keeps the row's images."""
        index, columns, encoder = self.prompt.row - 1, self.prompt.columns, self._toolset.image_encoder
        images = self.images.images if self.images else ()
        self.content = with_images_placed(self.content, len(images))
        if encoder and images:
            self.prompt_ids, self.images = encoder.encode(encoder.render(index, self.content, columns, images), images)
        else:
            self.prompt_ids = self._toolset.prompt_encoder.ids(index, self.content, columns)

    def _parse(self, reply: Trajectory) -> list[ToolCall]:
        tool_format, detokenize, ids = self._toolset.format, self.setup.detokenize, self._transcript.ids
        if tool_format is None or isinstance(self.content, str):
            return []
        text, before = detokenize.continuation(reply.ids_array.tolist()), ""
        if not ids and self.content[-1]["role"] == "assistant":
            text = message_text(self.content[-1]) + text
        else:
            before = detokenize((ids or self.prompt_ids)[-MARKER_TOKENS:])
        return tool_format.parse(text, before, self._options.tools)

    def _are_for_the_environment(self, calls: list[ToolCall]) -> bool:
        """A tool that only the row declares has no function, so its calls are left to `step`."""
        declared = {function_of(schema)["name"] for schema in self._options.tools}
        declared -= {schema["function"]["name"] for schema in self._toolset.tools.schemas}
        return self._has_step and any(call.name in declared for call in calls)

    async def _step_environment(self, text: str, finish: Finish) -> Observation:
        assert self.setup.environment and self.instance
        returned = await self._call("step", partial(self.instance.object.step, text), self._turn_seed(), text)
        result = self.setup.environment.checked_step(returned, self.prompt.row, chat=not isinstance(self.content, str))
        if result.reward is not None:
            self._turn_rewards[-1] = result.reward
            self._transcript.add_reward(result.reward)
        if result.done:
            self.finish, self._done = finish, True
        observation = result.observation
        return observation, [{"role": "user", "content": observation}] if isinstance(observation, str) else observation

    async def _run_tools(self, calls: list[ToolCall]) -> Observation:
        toolset, results = self._toolset, []
        assert toolset.format is not None
        for number, call in enumerate(calls, 1):
            how = partial(Call, seed=self._turn_seed(number), timeout=self.setup.settings.timeout, thread=self._thread)
            result = await toolset.tools.run(call, how, self.instance and self.instance.object)
            results.append({"role": "tool", "name": call.name, "content": result.text})
            self._tool_calls += 1
            self._tool_errors += result.failed
            self._is_unsound |= result.timed_out
        return toolset.format.observation(results), results

    def _observe(self, observation: str | list[Message], messages: list[Message]) -> bool:
        """Appends an observation, unless it leaves no room for a reply: nothing would then be learned from it."""
        encoder, limits, so_far = self.setup.observation_encoder, self.policy.limits, self._transcript.ids
        ids = encoder.encode(observation, encoder.end_of_turn(so_far, limits.eos_ids), self._options.keywords)
        if len(so_far) + len(ids) >= limits.max_tokens:
            return False
        self._transcript.add_observation(ids)
        self._messages += messages
        return True

    async def _call(self, method: str, function: Any, seed: tuple[int, ...], reply: str | None = None) -> Any:
        assert self.setup.environment is not None
        call = Call(function, seed, thread=self._thread, cleans_up=method == "close")
        failure = partial(
            self.setup.environment.failure,
            method=method,
            prompt=replace(self.prompt, content=self.content),
            reply=reply,
        )
        return await self.attempts.call(call, failure)
