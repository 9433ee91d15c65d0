"""OpenAI's Responses API, which its Agents SDK speaks by default: text and function tools."""

import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from rollgrad.environments.agents.exchange import (
    Answer,
    Body,
    ChatRequest,
    Content,
    Count,
    Events,
    RequestError,
    arguments_text,
    text_of,
    tool_call,
)
from rollgrad.records import Message

Item = dict[str, Any]  # of a response's output


class _InputItem(BaseModel):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Content = None
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: Content = None


def _from_text(value: Any) -> Any:
    return [{"content": value}] if isinstance(value, str) else value


class Responses(Body):
    input: Annotated[list[_InputItem], BeforeValidator(_from_text), Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    previous_response_id: str | None = None
    conversation: Any = None

    def parse(self) -> ChatRequest:
        if self.conversation is not None:
            raise RequestError("No conversation is stored. Send it, or previous_response_id.", param="conversation")
        messages: list[Message] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for index, item in enumerate(self.input):
            if item.type == "message":
                messages.append({"role": item.role, "content": text_of(item.content, f"input.{index}.content")})
            elif item.type == "function_call_output":
                content = text_of(item.output, f"input.{index}.output")
                messages.append({"role": "tool", "content": content, "tool_call_id": item.call_id})
            elif item.type == "function_call":  # it belongs to the reply before it
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": ""})
                messages[-1].setdefault("tool_calls", []).append(tool_call(item.call_id, item.name, item.arguments))
        if not messages:
            raise RequestError("input has no message.", param="input")
        previous = self.previous_response_id and self.previous_response_id.removeprefix("resp_")
        return self.request(messages, self.max_output_tokens, previous=previous)

    def respond(self, answer: Answer) -> dict[str, Any] | Events:
        is_cut = answer.choices[0].finish == "length"
        response = {
            "id": f"resp_{answer.id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model or "policy",
            # The Agents SDK raises on an incomplete response, and the episode would lose its reward.
            "status": "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": list(_output(answer.id, answer.choices[0].message)),
            "parallel_tool_calls": True,
            "tool_choice": self.tool_choice or "auto",
            "tools": self.tools or [],
            "usage": {
                "input_tokens": answer.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": answer.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": answer.prompt_tokens + answer.completion_tokens,
            },
        }
        if not self.stream:
            return response
        named = ((f"response.{name}", data) for name, data in _events(response))
        return Events([(name, {"type": name, "sequence_number": n} | data) for n, (name, data) in enumerate(named)])


def _output(answer_id: str, message: Message) -> Iterator[Item]:
    calls = message.get("tool_calls", ())
    if thinking := message.get("reasoning_content"):
        content: list[Any] = [{"type": "reasoning_text", "text": thinking}]
        yield {"type": "reasoning", "id": f"rs_{answer_id}", "summary": [], "content": content}
    if message["content"] or not calls:
        content = [{"type": "output_text", "text": message["content"], "annotations": []}]
        yield {
            "type": "message",
            "id": f"msg_{answer_id}",
            "role": "assistant",
            "status": "completed",
            "content": content,
        }
    for call in calls:
        ids = {"id": f"fc_{call['id']}", "call_id": call["id"], "status": "completed"}
        yield {"type": "function_call", "name": call["function"]["name"], "arguments": arguments_text(call), **ids}


def _events(response: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "created", {"response": response | {"status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(response["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        empty: Item = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
        yield "output_item.added", {"output_index": index, "item": item | empty}
        if item["type"] == "function_call":
            yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
            yield "function_call_arguments.done", place | {"name": item["name"], "arguments": item["arguments"]}
        elif item["type"] == "message":
            (part,), place = item["content"], place | {"content_index": 0}
            yield "content_part.added", place | {"part": part | {"text": ""}}
            yield "output_text.delta", place | {"delta": part["text"], "logprobs": []}
            yield "output_text.done", place | {"text": part["text"], "logprobs": []}
            yield "content_part.done", place | {"part": part}
        yield "output_item.done", {"output_index": index, "item": item}
    yield "completed", {"response": response}
