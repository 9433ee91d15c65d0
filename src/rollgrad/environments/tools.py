"""Plain functions as tools: their schemas, and their results as the model reads them."""

import inspect
import json
import logging
from asyncio import CancelledError
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, create_model

from rollgrad.errors import UserError, first_line
from rollgrad.usercode.calls import Call, TimedOut
from rollgrad.usercode.loading import function_name, load_function

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Any  # a mapping, if the model wrote it well


@dataclass(frozen=True)
class ToolResult:
    text: str
    failed: bool = False


class Tools:
    def __init__(self, references: Sequence[Any]) -> None:
        self._tools: dict[str, _Tool] = {}
        for index, reference in enumerate(references):
            key = f"environment.tools[{index}]"
            tool = _Tool(load_function(reference, key), key)
            if self._tools.setdefault(tool.name, tool) is not tool:
                raise UserError(f"{key}: there are two tools called {tool.name}. Rename one.")
        self.schemas = [tool.schema for tool in self._tools.values()]
        self._warned: set[str] = set()

    async def run(self, call: ToolCall, seed: tuple[int, ...], timeout: float | None) -> ToolResult:
        """Runs one tool call. Any failure becomes the result's text, for the model to read and learn from."""
        if not call.name or not isinstance(call.arguments, dict):
            return ToolResult("Error: the tool call cannot be read.", failed=True)
        if (tool := self._tools.get(call.name)) is None:
            return ToolResult(f"Error: there is no tool {call.name}. Use {', '.join(self._tools)}.", failed=True)
        try:
            arguments = tool.checked(call.arguments)
        except ValidationError as error:
            problem = error.errors()[0]
            return ToolResult(f"Error: argument {'.'.join(map(str, problem['loc']))}: {problem['msg']}.", failed=True)
        try:
            return ToolResult(_as_text(await Call(partial(tool.function, **arguments), seed, timeout)))
        except TimedOut:
            problem_text = f"it took more than {timeout:g} seconds"
        except (Exception, SystemExit, CancelledError) as error:
            problem_text = f"{type(error).__name__}: {first_line(error)}"
        if tool.name not in self._warned:
            self._warned.add(tool.name)
            log.warning(
                "The tool %s failed on %.200r (%s). The model is told so, and tools/errors counts it.",
                *(tool.name, arguments, problem_text),
            )
        return ToolResult(f"Error: {problem_text}", failed=True)


class _Tool:
    def __init__(self, function: Callable[..., Any], key: str) -> None:
        self.function, self.name = function, function_name(function)
        try:
            parameters = inspect.signature(function, eval_str=True).parameters.values()
            if any(p.kind is p.POSITIONAL_ONLY for p in parameters):
                raise TypeError("it is called with keywords")
            # The model may not set what a partial has bound.
            named = [
                p
                for p in parameters
                if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in getattr(function, "keywords", ())
            ]
            self._types = {p.name: Any if p.annotation is p.empty else p.annotation for p in named}
            self._arguments = _arguments_model(self.name, named, self._types)
            self.schema = self._describe()
        except Exception as error:
            raise UserError(
                f"{key}: {self.name} cannot be described to the model ({first_line(error)}). Give it named arguments "
                "of types that JSON has."
            ) from None

    def checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments, converted to the annotated types. Some templates' formats hold nothing but text."""
        parsed = dict(arguments)
        for name, value in arguments.items():
            if isinstance(value, str) and value[:1] in "[{" and self._types.get(name, str) not in (str, Any):
                with suppress(ValidationError):
                    parsed[name] = TypeAdapter(self._types[name]).validate_json(value)
        checked = self._arguments.model_validate(parsed)
        fields = self._arguments.model_fields
        return {fields[field].alias: getattr(checked, field) for field in checked.model_fields_set}

    def _describe(self) -> dict[str, Any]:
        from transformers.utils import get_json_schema

        # It writes schemas as models saw them in training, and needs a type and a docstring line for each argument.
        with suppress(Exception):
            return get_json_schema(self.function)
        parameters = self._arguments.model_json_schema()
        for part in (parameters, *parameters["properties"].values()):
            part.pop("title", None)
            part.pop("additionalProperties", None)
        for part in parameters["properties"].values():
            part.setdefault("description", "")  # templates print these two without asking
            part.setdefault("type", "any")
        description = inspect.getdoc(getattr(self.function, "func", self.function)) or ""
        return {
            "type": "function",
            "function": {"name": self.name, "description": description, "parameters": parameters},
        }


def _arguments_model(name: str, parameters: Sequence[inspect.Parameter], types: dict[str, Any]) -> Any:
    # By alias, since an argument may be called `json` or `_id`, and a field may not.
    fields: dict[str, Any] = {
        f"argument_{index}": (types[p.name], Field(... if p.default is p.empty else p.default, alias=p.name))
        for index, p in enumerate(parameters)
    }
    return create_model(name, __config__=ConfigDict(extra="forbid", coerce_numbers_to_str=True), **fields)


def _as_text(result: Any) -> str:
    if isinstance(result, str):
        return result
    try:
        return json.dumps(result, ensure_ascii=False)
    except (TypeError, ValueError):
        return str(result)
