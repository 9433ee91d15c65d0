"""OpenAI's Chat Completions API: its requests and its responses."""

import time
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from rollgrad.config.section import as_list
from rollgrad.environments.agents.exchange import (
    Answer,
    Body,
    ChatRequest,
    Choice,
    Content,
    Count,
    Events,
    arguments_text,
    text_of,
    tool_call,
)
from rollgrad.records import Message

_Stop = Annotated[str, Field(min_length=1, max_length=1000)]


class _Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] = ""


class _ToolCall(BaseModel):
    id: str = ""
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = None
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None

    def as_message(self, index: int) -> Message:
        calls = [tool_call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls or ()]
        optional = self.model_dump(include={"name", "tool_call_id", "reasoning_content"}) | {"tool_calls": calls}
        content = text_of(self.content, f"messages.{index}.content")
        return {"role": self.role, "content": content} | {name: value for name, value in optional.items() if value}


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatCompletions(Body):
    messages: Annotated[list[_Message], Field(min_length=1)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: Annotated[tuple[_Stop, ...], BeforeValidator(as_list), Field(max_length=16)] = ()
    n: Annotated[Count, Field(le=128)] | None = None
    stream_options: _StreamOptions | None = None

    def parse(self) -> ChatRequest:
        messages = [message.as_message(index) for index, message in enumerate(self.messages)]
        return self.request(messages, self.max_completion_tokens or self.max_tokens, stop=self.stop, n=self.n or 1)

    def respond(self, answer: Answer) -> dict[str, Any] | Events:
        head = {"id": f"chatcmpl-{answer.id}", "created": int(time.time()), "model": self.model or "policy"}
        usage = {"prompt_tokens": answer.prompt_tokens, "completion_tokens": answer.completion_tokens}
        usage["total_tokens"] = sum(usage.values())
        choices = [_choice(index, choice) for index, choice in enumerate(answer.choices)]
        if not self.stream:
            return head | {"object": "chat.completion", "choices": choices, "usage": usage}
        chunks: list[dict[str, Any]] = [{"choices": [delta]} for choice in choices for delta in _deltas(choice)]
        chunks += [{"choices": [], "usage": usage}] * bool(self.stream_options and self.stream_options.include_usage)
        return Events([*((None, head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks), (None, None)])


def _choice(index: int, choice: Choice) -> dict[str, Any]:
    message, finish = dict(choice.message), str(choice.finish)
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [c | {"function": c["function"] | {"arguments": arguments_text(c)}} for c in calls]
        message["content"], finish = message["content"] or None, "tool_calls"
    return {"index": index, "message": message, "logprobs": None, "finish_reason": finish}


def _deltas(choice: dict[str, Any]) -> list[dict[str, Any]]:
    message, index = choice["message"], choice["index"]
    deltas = [{"role": "assistant", "content": ""}]
    deltas += [{name: message[name]} for name in ("reasoning_content", "content") if message.get(name)]
    calls: list[Any] = [{"tool_calls": [call | {"index": n}]} for n, call in enumerate(message.get("tool_calls", ()))]
    chunks = [{"index": index, "delta": delta, "finish_reason": None} for delta in deltas + calls]
    return [*chunks, {"index": index, "delta": {}, "finish_reason": choice["finish_reason"]}]
