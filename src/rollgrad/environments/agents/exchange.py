"""What an agent asks of the policy and what it gets, whichever of OpenAI's APIs it speaks."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StrictInt, ValidationError

from rollgrad.config.data import check_template_kwargs
from rollgrad.data.chat_template import Schema
from rollgrad.data.messages import part_text
from rollgrad.data.template_options import complete_schema
from rollgrad.errors import brief
from rollgrad.records import Finish, Message

Count = Annotated[StrictInt, Field(ge=1)]
Content = str | list[Any] | None


class RequestError(Exception):
    """Refuses one request, and changes nothing. The agent gets it in OpenAI's form."""

    def __init__(self, message: str, code: str | None = None, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        self.body = {"error": {"message": message, "type": "invalid_request_error", "param": param, "code": code}}


def wrong_key() -> RequestError:
    message = "Incorrect API key. Use the api_key that the agent was called with, which ends with its episode."
    return RequestError(message, "invalid_api_key", status=401)


@dataclass(frozen=True)
class ChatRequest:
    messages: list[Message]  # each with a string as its content, and with objects as its calls' arguments
    tools: list[Schema]
    template_kwargs: Mapping[str, Any]
    parses_calls: bool
    max_tokens: int | None
    stop: tuple[str, ...] = ()
    n: int = 1
    ignored: Sequence[str] = ()  # the fields that it sets and that have no effect
    previous: str | None = None  # the id of an answer whose whole conversation comes before `messages`


@dataclass(frozen=True)
class Choice:
    message: Message  # in the form of a request's
    finish: Finish


@dataclass(frozen=True)
class Answer:
    id: str
    choices: list[Choice]
    prompt_tokens: int
    completion_tokens: int
    on_delivery: Callable[[], None]  # to be called if the agent is still waiting for it


class Body(BaseModel):
    """The fields that both APIs have. Unknown ones are let through, as clients add their own."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    stream: bool | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    functions: Any = None
    chat_template_kwargs: Annotated[dict[str, Any], AfterValidator(check_template_kwargs)] | None = None

    def request(self, messages: list[Message], max_tokens: int | None, **fields: Any) -> ChatRequest:
        if self.functions:
            raise RequestError("`functions` is the deprecated form. Send them as `tools`.", param="functions")
        tools = list(map(_checked_tool, self.tools or ()))
        extra = (self.model_extra or {}) | {"tool_choice": self.tool_choice}
        extra.setdefault(
            "response_format", extra["text"].get("format") if isinstance(extra.get("text"), dict) else None
        )
        ignored = [name for name, neutral in _IGNORED.items() if extra.get(name) not in (None, *neutral)]
        parses_calls = bool(tools) and self.tool_choice != "none"
        kwargs = self.chat_template_kwargs or {}
        return ChatRequest(messages, tools, kwargs, parses_calls, max_tokens, ignored=ignored, **fields)


B = TypeVar("B", bound=Body)

# Any of these would make the samples differ from the distribution that is trained. Each has the values that would not.
_IGNORED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("temperature", "top_p", "top_k", "min_p", "seed"), ()),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "logprobs", "continue_final_message"), (0,)),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "tool_choice": ("auto", "none"),
    "response_format": ({"type": "text"},),
}


@dataclass(frozen=True)
class Events:
    """A streamed response: server-sent events, each a name or None, and its data."""

    items: list[tuple[str | None, Any]]


def validated(kind: type[B], content: bytes) -> B:
    try:
        # Not pydantic's parser, which refuses the lone surrogates that a tool's output may hold.
        return kind.model_validate(json.loads(content))
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
        param = ".".join(map(str, problem["loc"])) or None
        raise RequestError(f"{param or 'The body'}: {reason}.", param=param) from None
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The body is not JSON: {error}.") from None


def text_of(content: Content, param: str) -> str:
    if not isinstance(content, list):
        return content or ""
    for part in content:
        if part_text(part) is None:
            kind = part.get("type") if isinstance(part, dict) else part
            raise RequestError(f"{param} has a part of type {brief(kind)}. An agent can send only text.", param=param)
    return "".join(part_text(part) or "" for part in content)


def tool_call(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    """One entry of a message's `tool_calls`."""
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments or "{}")
    return {"type": "function", "id": call_id, "function": {"name": name, "arguments": arguments}}


def arguments_text(call: dict[str, Any]) -> str:
    return json.dumps(call["function"]["arguments"], ensure_ascii=False)


def _checked_tool(tool: dict[str, Any]) -> Schema:
    schema = complete_schema(tool)
    function = schema["function"]
    has_fields = isinstance(function.get("name"), str) and isinstance(function["parameters"], dict)
    if tool.get("type", "function") != "function" or not has_fields:
        raise RequestError(f"tools: {brief(tool)} is not a function with a name and parameters.", param="tools")
    return schema
