"""Each cure that a message about prompts, chat templates or tools names is followed, and works."""

import logging
import re
from functools import partial

import pytest

import rollgrad
from rollgrad import UserError
from tests.data.real_templates import source, tokenizer_for
from tests.plain import tiny

QWEN, DEEPSEEK, PHI = (tokenizer_for(source(name)) for name in ("qwen3", "deepseekv3_v5", "phi3"))
NO_TEMPLATE = tokenizer_for("")
FIRST_TOOL_ONLY = tokenizer_for("{{ tools[0] if tools }}{% for m in messages %}{{ m.content }}{% endfor %}")
TOOL = {"type": "function", "function": {"name": "look"}}
TEXT = {"type": "text", "text": "Why?"}


def say(role, content="Why?"):
    return {"role": role, "content": content}


def rows(*prompts, **columns):
    return {"data.train": [{"prompt": prompt, **columns} for prompt in prompts or [[say("user")]]]}


def game(prompt=None, observation="Go on."):
    kind = type("Game", (), {"reset": lambda self: prompt, "step": lambda self, reply: (observation, 0, False)})
    return {"environment": {"function": kind, "max_turns": 2}, "sampling.stop": list(range(len(QWEN)))}


def tools(*functions):
    return {"environment.tools": list(functions)}


def add(a: int):
    """Adds one.

    Args:
        a: The number.
    """


def takes_an_object(a: logging.Logger):
    pass


ANSWERED = rows([say("user"), say("assistant", "Because.")])
LONG = rows("Why?", "x" * 600)
KWARGS = "data.chat_template_kwargs"
CASES = [
    # What the message says; the keys that provoke it; the keys that follow its advice.
    ("names no column. Put one in single", {"data.prompt_template": "Q"}, {"data.prompt_template": "{prompt}"}),
    ("write {{x}}", {"data.prompt_template": "{prompt} {x}"}, {"data.prompt_template": "{prompt} {{x}}"}),
    ("is empty, and data.prompt_template", rows("") | {"data.prompt_template": "{prompt}"}, rows("Why?")),
    ("Use data.prompt_column, with no", rows() | {"data.prompt_template": "{prompt}"}, {"data.prompt_template": None}),
    ("Name one of them in data.prompt_column", {"data.train": [{"q": "Why?"}]}, {"data.prompt_column": "q"}),
    ("must be a string or a list of messages", rows(7), rows("7")),
    ("the prompt is empty. Fill", rows([say("user", [TEXT | {"text": ""}])]), rows([say("user", [TEXT])])),
    ("half of a character", rows([say("user", [TEXT | {"text": "a\ud800"}])]), rows([say("user", "a")])),
    ('Write {"role": "user"', rows(["Why?"]), rows()),
    ("Give it a string as its content", rows([say("user", 7)]), rows([say("user", "7")])),
    (
        "and images are supported. Remove it",
        rows([say("user", [{"type": "video"}, TEXT])]),
        rows([say("user", [TEXT])]),
    ),
    ("does not read a part of type 'note'", rows([say("user", [{"type": "note"}, TEXT])]), rows()),
    ("set data.final_assistant_message=drop", ANSWERED, {"data.final_assistant_message": "drop"}),
    ("set data.final_assistant_message=continue", ANSWERED, {"data.final_assistant_message": "continue"}),
    ("Add a question", rows([say("assistant")]) | {"data.final_assistant_message": "drop"}, ANSWERED),
    ("put it in the content of a user message", rows([say("human")]), rows()),
    ("Remove the quotes", rows() | {KWARGS: {"enable_thinking": "false"}}, {KWARGS: {"enable_thinking": False}}),
    ("has no effect. Remove it", rows() | {KWARGS: {"zeal": 1}}, {KWARGS: {}}),
    (
        "Did you mean thinking?",
        rows() | {"model.tokenizer": DEEPSEEK, KWARGS: {"enable_thinking": True}},
        {KWARGS: {"thinking": True}},
    ),
    ("tokenize is not a setting of the chat template", rows() | {KWARGS: {"tokenize": True}}, {KWARGS: {}}),
    ("row 1: chat_template_kwargs: padding is not", rows(chat_template_kwargs={"padding": 1}), rows()),
    ("Write an object", rows(chat_template_kwargs="off"), rows(chat_template_kwargs='{"enable_thinking": false}')),
    ("have no effect. Set data.chat=true", {KWARGS: {"enable_thinking": False}}, {"data.chat": True}),
    ("have no effect. Set data.chat=true", rows("Why?", tools=[TOOL]), {"data.chat": True}),
    ("not valid JSON", rows(tools='[{"name": "look"}'), rows(tools='[{"name": "look"}]')),
    ("or rename the column", rows(tools="[saw"), rows(kit="[saw")),
    ("Give JSON schemas, or rename", rows(tools=["saw"]), rows(tools=[TOOL])),
    ("Give the tool's JSON schema", rows(tools=[takes_an_object]), rows(tools=[TOOL])),
    (
        "Describe it in a user message",
        rows(tools=[TOOL, add]) | {"model.tokenizer": FIRST_TOOL_ONLY},
        rows([say("user", "You can also add.")], tools=[TOOL]),
    ),
    ("Use an instruct model", rows() | {"model.tokenizer": NO_TEMPLATE}, {"model.tokenizer": QWEN}),
    (
        "data.chat=false beside",
        {"model.tokenizer": NO_TEMPLATE, "data.prompt_template": "{prompt}"},
        {"data.chat": False},
    ),
    ("or set data.too_long=drop", LONG, {"data.too_long": "drop"}),
    ("Shorten either", rows("x" * 510), {"sampling.max_new_tokens": 1}),
    ("Shorten them, or lower that", rows("x" * 510) | {"data.too_long": "drop"}, {"sampling.max_new_tokens": 1}),
    ("with the prompt. Lower it", {"sampling.max_new_tokens": 512}, {"sampling.max_new_tokens": 4}),
    ("put it in quotes", {"sampling.stop": [2024]}, {"sampling.stop": ["2024"]}),
    ("Remove `system_prompt` or `chat: false`", {"data.system_prompt": "Hi", "data.chat": False}, {"data.chat": None}),
    ("Try cp1252", {"data.encoding": "ansi-x"}, {"data.encoding": "cp1252"}),
    ("Set model.tokenizer", {"model.tokenizer": None}, {"model.tokenizer": QWEN}),
    ("tools need a chat, and this is a string", tools(add) | {"model.tokenizer": PHI}, {"data.chat": True}),
    ("tools need a chat template", rows() | tools(add) | {"model.tokenizer": NO_TEMPLATE}, {"model.tokenizer": PHI}),
    ("two tools called add", rows() | tools(add, partial(add)) | {"model.tokenizer": PHI}, tools(add)),
    ("types that JSON has", rows() | tools(takes_an_object) | {"model.tokenizer": PHI}, tools(add)),
    ("Set `function` or `tools`", {"environment.max_turns": 2}, game()),
    ("Name it in `function`, or remove them", {"environment.args": {"size": 1}}, {"environment.args": {}}),
    ("`reset` made a prompt of 510 tokens", game("x" * 510), {"sampling.max_new_tokens": 1}),
    ("Return a string, which becomes", rows() | game(observation=say("narrator")), game()),
]


@pytest.fixture(scope="module")
def run():
    model = tiny.model("llama", vocab_size=len(QWEN) + 8, max_position_embeddings=512, num_hidden_layers=1)
    keys = {"model.name": model, "model.tokenizer": QWEN, "rewards": [tiny.vowels], **rows("Why?")}
    keys |= {"sampling.max_new_tokens": 4, "rollout.prompts": 1, "rollout.group_size": 2}

    def collect(changes):
        with rollgrad.Trainer(**keys | changes) as trainer:
            return trainer.collect()

    return collect


@pytest.mark.parametrize(("message", "mistake", "cure"), CASES, ids=[re.sub(r"\W+", " ", case[0]) for case in CASES])
def test_the_cure_works(run, caplog, message, mistake, cure):
    try:
        run(mistake)
        said = caplog.text
    except UserError as error:
        said = str(error)
    assert message in said
    caplog.clear()
    if "environment" in cure:
        mistake = {key: value for key, value in mistake.items() if not key.startswith("environment")}
    assert run(mistake | cure).trajectories
    assert [record.message for record in caplog.records if "dropped 1 of 2" not in record.message] == []
