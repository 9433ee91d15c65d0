"""What a row passes to the chat template beside its messages: keyword arguments and tools."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollgrad.config.data import check_template_kwargs
from rollgrad.data.chat_template import Schema
from rollgrad.data.messages import RowError, without_nones
from rollgrad.errors import brief, first_line
from rollgrad.records import Message

_JSON_OBJECTS = re.compile(r'\s*(null\s*$|\{|\[\s*(\]|"?\{))')
_INSTRUCTIONS = (
    "You can call these tools:\n{tools}\nTo call one, write:\n"
    '<tool_call>{{"name": "the name of the tool", "arguments": {{"its argument": "the value"}}}}</tool_call>'
)


@dataclass(frozen=True)
class TemplateOptions:
    kwargs: Mapping[str, Any]
    tools: Sequence[Schema] = ()
    native: bool = True  # the template shows the tools; otherwise the first message does

    @property
    def keywords(self) -> dict[str, Any]:
        """For `apply_chat_template`."""
        return {**self.kwargs, "tools": list(self.tools) if self.native and self.tools else None}

    def with_instructions(self, messages: list[Message]) -> list[Message]:
        """The messages, with the tools described in them if the template does not show any."""
        if self.native or not self.tools:
            return messages
        text = _INSTRUCTIONS.format(tools="\n".join(json.dumps(function_of(schema)) for schema in self.tools))
        # In the first message, whatever its role: some templates refuse a system message.
        first, own = messages[0], messages[0].get("content", "")
        content = f"{text}\n\n{own}" if isinstance(own, str) else [{"type": "text", "text": f"{text}\n\n"}, *own]
        return [first | {"content": content}, *messages[1:]]


def function_of(schema: Schema) -> Schema:
    """A tool's name, description and parameters, whether or not they are wrapped in `function`."""
    return schema["function"] if isinstance(schema.get("function"), dict) else schema


def complete_schema(schema: Schema) -> Schema:
    """A tool's schema in OpenAI's form, with the optional parts that templates read without asking."""
    function = {name: value for name, value in function_of(schema).items() if value is not None and name != "type"}
    for alias in ("input_schema", "inputSchema"):  # Anthropic's and MCP's
        function |= {"parameters": function.pop(alias)} if alias in function else {}
    function.setdefault("description", "")
    if isinstance(parameters := function.setdefault("parameters", {"type": "object"}), dict):
        function["parameters"] = parameters | {"properties": parameters.get("properties", {})}
    return {"type": "function", "function": function}


def read_kwargs(cell: Any) -> dict[str, Any]:
    """The keyword arguments in a `chat_template_kwargs` cell."""
    kwargs = _decoded(cell, "chat_template_kwargs") or {}
    if not isinstance(kwargs, dict):
        raise RowError(f'chat_template_kwargs is {brief(cell)}. Write an object, such as {{"enable_thinking": false}}.')
    try:
        return check_template_kwargs(kwargs)
    except ValueError as error:
        raise RowError(f"chat_template_kwargs: {error}") from None


def read_tools(cell: Any) -> list[Schema] | None:
    """The schemas in a `tools` cell, or None if it holds something else."""
    tools = _decoded(cell, "tools") or []
    schemas = [_schema(tool) for tool in (tools if isinstance(tools, list | tuple) else [tools])]
    named = all(isinstance(schema, dict) and isinstance(function_of(schema).get("name"), str) for schema in schemas)
    return schemas if named else None


def _schema(tool: Any) -> Any:
    if callable(tool):
        from transformers.utils import get_json_schema

        try:
            return get_json_schema(tool)
        except Exception as error:
            raise RowError(f"tools: {first_line(error)}. Give the tool's JSON schema in its place.") from None
    schema = _decoded(tool, "tools") if isinstance(tool, str) else tool
    if isinstance(schema, dict) and isinstance(parameters := function_of(schema).get("parameters"), str):
        function_of(schema)["parameters"] = _decoded(parameters, "tools")  # as Parquet files often store them
    return schema


def _decoded(cell: Any, column: str) -> Any:
    """A copy of the cell. JSON text is exact, so it keeps its nulls."""
    if not isinstance(cell, str):
        cell = cell.tolist() if hasattr(cell, "tolist") else cell  # pandas holds a list as an array
        return None if cell != cell else without_nones(list(cell) if isinstance(cell, tuple) else cell)  # NaN is empty
    if not _JSON_OBJECTS.match(cell):
        return cell.strip()
    try:
        return json.loads(cell)
    except (ValueError, RecursionError) as error:
        raise RowError(f"{column} is not valid JSON ({first_line(error)}). Correct it, or rename the column.") from None
