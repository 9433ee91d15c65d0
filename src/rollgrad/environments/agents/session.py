"""Answers the requests of one attempt at an episode: from messages to tokens, and from sampled tokens to a message."""

import hashlib
import json
from array import array
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from rollgrad.data.template_options import TemplateOptions
from rollgrad.data.thoughts import split_thinking
from rollgrad.environments.agents.conversation import Conversation, Node
from rollgrad.environments.agents.exchange import Answer, ChatRequest, Choice, RequestError, tool_call
from rollgrad.environments.call_syntax import UNREADABLE
from rollgrad.environments.observations import MARKER_TOKENS
from rollgrad.environments.setup import EpisodeSetup
from rollgrad.environments.tool_format import ToolFormat
from rollgrad.environments.transcript import Policy, Turn, own_part
from rollgrad.errors import UserError, brief, first_line
from rollgrad.records import Message, Prompt, Trajectory


class Session:
    def __init__(self, setup: EpisodeSetup, policy: Policy, prompt: Prompt, seed: tuple[int, ...]) -> None:
        self._setup, self._policy, self._seed = setup, policy, seed
        self._kwargs = setup.toolset.prompt_encoder.options(prompt.row - 1, prompt.columns).kwargs
        self.conversation = Conversation()
        self.delivered: list[Node] = []  # the replies that have reached the agent, in order
        self.is_at_limit = False  # whether its last request was refused for its length, or as one too many
        self.unreadable_calls = 0
        self._turns = 0
        self._asked: Counter[bytes] = Counter()  # how many replies each context has had
        self._by_id: dict[str, Node] = {}

    async def answer(self, request: ChatRequest) -> Answer:
        """Raises `RequestError` before it has changed anything."""
        messages, tool_format = self._messages(request), self._setup.tool_format(request.tools)
        kwargs = {**self._kwargs, **request.template_kwargs}
        options = TemplateOptions(kwargs, request.tools, not tool_format or tool_format.native)
        parent, asked = self.conversation.continued_by(messages, options)
        try:
            ids = self._continuation(parent, asked, options) if parent else None
            if ids is None:
                parent, asked, ids = None, messages, self._prompt(messages, options)
        except Exception as error:  # a template is a program, and can raise anything
            raise RequestError(
                f"The model's chat template refuses this: {first_line(error)}", param="messages"
            ) from None
        context = (*(parent.ids if parent else ()), *ids)
        max_tokens = self._room(request, len(context), len(parent.path[0].asked_ids) if parent else len(ids))

        # The seed follows from the context, so that requests which are made together may arrive in any order.
        digest = hashlib.sha256(array("q", context).tobytes()).digest()
        first, self._asked[digest] = self._asked[digest], self._asked[digest] + request.n
        seeds = [(*self._seed, int.from_bytes(digest[:8]), 1 + first + n) for n in range(request.n)]
        self._turns += request.n
        pending = [self._policy.sample(Turn(context, max_tokens, seed, stop_strings=request.stop)) for seed in seeds]
        before, nodes = self._setup.detokenize(context[-MARKER_TOKENS:]), []
        for seed, each in zip(seeds, pending, strict=True):
            reply = own_part(await each, parent.routed_tokens if parent else 0)
            text = _before_any(self._policy.text_of(reply.ids_array.tolist()), request.stop)
            message = self._message(reply, text, before, request, tool_format if request.parses_calls else None, seed)
            self.conversation.add(node := Node(parent, options, asked, ids, reply, text, message))
            nodes.append(node)
        self._by_id[name := _name(seeds[0], 24)] = nodes[0]
        choices = [Choice(node.message, node.reply.finish) for node in nodes]
        tokens = sum(node.reply.completion_length for node in nodes)
        return Answer(name, choices, len(context), tokens, partial(self.delivered.append, nodes[0]))

    def _messages(self, request: ChatRequest) -> list[Message]:
        """The whole conversation, with the roles and the names that templates read."""
        messages = request.messages
        if request.previous is not None:
            if request.previous not in self._by_id:
                raise RequestError(
                    f"This episode has no response {brief(request.previous)}.", param="previous_response_id"
                )
            earlier = self._by_id[request.previous].messages
            if messages[0]["role"] == "system":  # the instructions, which take the place of the earlier ones
                earlier, messages = [messages[0], *earlier[earlier[0]["role"] == "system" :]], messages[1:]
            messages = [*earlier, *messages]
        names: dict[str | None, str] = {}
        adapted = []
        for message in messages:
            names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
            if message["role"] == "tool":
                message = {"name": names.get(message.get("tool_call_id"), "tool")} | message
            elif message["role"] == "developer" and "developer" not in self._setup.template.source:
                message = message | {"role": "system"}
            adapted.append(message)
        return adapted

    def _continuation(self, parent: Node, asked: list[Message], options: TemplateOptions) -> list[int] | None:
        """The ids that follow the parent's reply. None if the template writes these messages only in a whole chat."""
        encoder = self._setup.observation_encoder
        ended = encoder.end_of_turn(parent.reply.ids_array.tolist(), self._policy.limits.eos_ids)
        try:
            return encoder.encode(self._readable(asked), ended, options.keywords)
        except UserError:
            return None

    def _prompt(self, messages: list[Message], options: TemplateOptions) -> list[int]:
        encode = self._setup.toolset.prompt_encoder.encode
        chat = options.with_instructions(self._readable(messages))
        if ids := self._setup.observation_encoder.encode_chat(
            chat, options.keywords, lambda text: encode({0: text})[0]
        ):
            return ids
        raise ValueError("it writes nothing for them")

    def _readable(self, messages: list[Message]) -> list[Message]:
        has_calls = any(message["role"] == "tool" or "tool_calls" in message for message in messages)
        return self._setup.any_tool_format.readable(messages) if has_calls else messages

    def _room(self, request: ChatRequest, context: int, prompt: int) -> int:
        """The most tokens that a reply may have."""
        limits, settings = self._policy.limits, self._setup.settings
        left, most = limits.max_tokens - (context - prompt), limits.context_length
        self.is_at_limit = True
        if most is not None and context >= most:
            message = f"This model's maximum context length is {most} tokens, and the messages have {context}."
            raise RequestError(f"{message} Shorten them.", "context_length_exceeded", "messages")
        if left < 1:
            raise RequestError(
                f"The maximum context length is {limits.max_tokens} tokens after a conversation's first request "
                f"(sampling.max_new_tokens), and the messages have {context - prompt}. Shorten them, or raise that.",
                "context_length_exceeded",
                "messages",
            )
        if self._turns + request.n > settings.max_turns:
            message = (
                f"An episode may have {settings.max_turns} replies. Return a reward, or raise environment.max_turns."
            )
            raise RequestError(message, "max_turns_exceeded")
        self.is_at_limit = False
        return min(filter(None, (left, most and most - context, settings.max_turn_tokens, request.max_tokens)))

    def _message(
        self,
        reply: Trajectory,
        text: str,
        before: str,
        request: ChatRequest,
        tool_format: ToolFormat | None,
        seed: tuple[int, ...],
    ) -> Message:
        """A reply as the agent gets it. A call that cannot be read stays text."""
        thinking, content = split_thinking(text, before)
        fields: dict[str, Any] = {"reasoning_content": thinking} if thinking else {}
        if tool_format and reply.finish == "stop":
            whole = _before_any(self._setup.detokenize.continuation(reply.ids_array.tolist()), request.stop)
            parsed = tool_format.parse(whole, before, request.tools)
            self.unreadable_calls += parsed.count(UNREADABLE)
            if calls := [call for call in parsed if call != UNREADABLE]:
                content = tool_format.before_calls(content, calls[0].name)
                fields["tool_calls"] = [
                    tool_call(_name((*seed, n), 9), call.name, json.dumps(call.arguments))
                    for n, call in enumerate(calls)
                ]
        return {"role": "assistant", "content": content, **fields}


def _before_any(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]


def _name(seed: tuple[int, ...], length: int) -> str:
    """An id that is the same in every run, as a template may show it to the model. Some insist on nine characters."""
    return hashlib.sha256(repr(seed).encode()).hexdigest()[:length]
