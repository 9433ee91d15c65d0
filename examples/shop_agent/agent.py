"""A shop assistant, written with the `openai` client. Nothing in it knows of rollgrad."""

import json

from openai import OpenAI

_ITEM = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
TOOLS = [
    {"type": "function", "function": {"name": "price", "description": "What an item costs.", "parameters": _ITEM}},
    {"type": "function", "function": {"name": "stock", "description": "How many are left.", "parameters": _ITEM}},
]
_CALL = {"id": "example01", "type": "function", "function": {"name": "price", "arguments": '{"item": "soap"}'}}
EXAMPLE = [
    {"role": "system", "content": "You work in a shop. Look up each answer with a tool."},
    {"role": "user", "content": "How much is the soap?"},
    {"role": "assistant", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "example01", "content": "12"},
    {"role": "assistant", "content": "It is 12."},
]


def answer(client: OpenAI, question: str, database: dict[tuple[str, str], int]) -> str:
    """`database` has a number for each tool and item."""
    messages = [*EXAMPLE, {"role": "user", "content": question}]
    for _ in range(2):
        message = client.chat.completions.create(model="assistant", messages=messages, tools=TOOLS).choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            arguments = json.loads(call.function.arguments)
            item = arguments.get("item") if isinstance(arguments, dict) else None
            result = database.get((call.function.name, str(item)), "No such tool or item.")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
    return ""
