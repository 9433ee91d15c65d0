"""Functions, methods and handlers as tools: their schemas, and their results as the model reads them."""

import inspect
import json
import logging
from asyncio import CancelledError
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, create_model

from rollgrad.data.chat_template import Schema
from rollgrad.data.messages import part_text
from rollgrad.errors import ToolArgumentError, UserError, first_line
from rollgrad.usercode.calls import Call, TimedOut
from rollgrad.usercode.loading import function_name, load_function

if TYPE_CHECKING:
    from rollgrad.environments.schema_tool import SchemaTool

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Any  # a mapping, if the model wrote it well


@dataclass(frozen=True)
class ToolResult:
    text: str
    failed: bool = False
    timed_out: bool = False


class Tools:
    def __init__(self, references: Sequence[Any]) -> None:
        self._tools: dict[str, _Tool | SchemaTool] = {}
        self._methods: set[str] = set()  # the tools that are called on each episode's own environment
        self._warned: set[str] = set()
        for index, reference in enumerate(references):
            key = f"environment.tools[{index}]"
            if isinstance(reference, dict):
                from rollgrad.environments import schema_tool  # nothing else needs jsonschema

                self._add(
                    schema_tool.SchemaTool(reference["schema"], load_function(reference["handler"], key), key), key
                )
            else:
                self._add(_Tool(load_function(reference, key), key), key)

    @property
    def schemas(self) -> list[Schema]:
        return [tool.schema for tool in self._tools.values()]

    def with_methods(self, methods: Mapping[str, Callable[..., Any]], key: str) -> "Tools":
        """These tools, and the methods of an environment's class, given bound to any of its instances."""
        joined = Tools(())
        joined._tools, joined._methods, joined._warned = dict(self._tools), set(methods), self._warned
        for name, method in methods.items():
            joined._add(_Tool(method, key, name), key)
            if not inspect.getdoc(method):
                log.warning(
                    "%s: the model is shown `%s` as a tool, with no description. Give it a docstring, or if it is no "
                    "tool, start its name with an underscore.",
                    *(key, name),
                )
        return joined

    async def run(self, call: ToolCall, how: Callable[[Callable[[], Any]], Call], instance: Any = None) -> ToolResult:
        """Runs one tool call. Any failure becomes the result's text, for the model to read and learn from."""
        if not call.name or not isinstance(call.arguments, dict):
            return ToolResult("Error: the tool call cannot be read.", failed=True)
        if (tool := self._tools.get(call.name)) is None:
            return ToolResult(f"Error: there is no tool {call.name}. Use {', '.join(self._tools)}.", failed=True)
        try:
            arguments = tool.checked(call.arguments)
        except ToolArgumentError as error:
            return ToolResult(f"Error: {error}.", failed=True)
        is_method, timed_out = call.name in self._methods, False
        made = how(partial(getattr(instance, call.name) if is_method else tool.function, **arguments))
        try:
            result = await made
            return ToolResult(_method_text(result) if is_method else _as_text(result))
        except TimedOut:
            problem_text, timed_out = f"it took more than {made.timeout:g} seconds", True
        except (Exception, SystemExit, CancelledError) as error:
            problem_text = f"{type(error).__name__}: {first_line(error)}"
        if tool.name not in self._warned:
            self._warned.add(tool.name)
            log.warning(
                "The tool %s failed on %.200r (%s). The model is told so, and tools/errors counts it.",
                *(tool.name, arguments, problem_text),
            )
        return ToolResult(f"Error: {problem_text}", failed=True, timed_out=timed_out)

    def _add(self, tool: "_Tool | SchemaTool", key: str) -> None:
        if self._tools.setdefault(tool.name, tool) is not tool:
            raise UserError(f"{key}: there are two tools called {tool.name}. Rename one.")


class _Tool:
    def __init__(self, function: Callable[..., Any], key: str, name: str | None = None) -> None:
        self.function, self.name = function, name or function_name(function)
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
            self.schema["function"]["name"] = self.name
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
        try:
            checked = self._arguments.model_validate(parsed)
        except ValidationError as error:
            problem = error.errors()[0]
            raise ToolArgumentError(f"argument {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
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


def _method_text(result: Any) -> str:
    """As in TRL, a list may be the parts of a message, and anything else is printed."""
    is_parts = isinstance(result, list) and all(isinstance(part, dict) and part_text(part) for part in result)
    return "".join(part["text"] for part in result) if is_parts and result else str(result)


def _as_text(result: Any) -> str:
    if isinstance(result, str):
        return result
    try:
        return json.dumps(result, ensure_ascii=False)
    except (TypeError, ValueError):
        return str(result)
