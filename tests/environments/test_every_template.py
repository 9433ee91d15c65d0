"""Every chat template that TRL ships, against what the template itself renders and the table in the docs."""

import json
import os
import re
from datetime import datetime
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest

from rollgrad import UserError
from rollgrad.config.data import DataConfig
from rollgrad.data import encode_prompts, read_rows
from rollgrad.data.chat_template import ChatTemplate
from tests.data.real_templates import NAMES, source, tokenizer_for
from tests.environments.scripted import Stage

STARTED = datetime(2031, 3, 9, 14, 5)
HARD = {
    "query": ' it\'s "so" or, b=(1)\n\\n {x}: é </think>',
    "code": "007",
    "limit": -2,
    "ratio": 0.5,
    "exact": False,
    "filters": {"tags": ["a, b", "it's"], "deep": {"on": True, "n": [1, None]}},
    "loose": [1, "2"],
}
FALLBACK = '<tool_call>{"name": "search", "arguments": ARGUMENTS}</tool_call>'


def search(
    query: str,
    code: str = "",
    limit: int = 1,
    ratio: float = 1,
    exact: bool = True,
    filters: dict | None = None,
    loose=0,
):
    return f"found {len(query)}"


def ping() -> str:
    """Checks the line."""
    return "pong"


class Asks:
    def reset(self):
        self.turns = 0

    def step(self, reply):
        self.turns += 1
        return [{"role": "user", "content": [{"type": "text", "text": f"Again {self.turns}?"}]}], 0, self.turns == 3


def say(role, text, **fields):
    return {"role": role, "content": text, **fields}


def parts(message):
    return message | {"content": [{"type": "text", "text": message["content"]}]}


QUESTION = say("user", "What is 2+2?")


class Family:
    """A template, and what transformers renders with it when it is given the forms that it reads."""

    def __init__(self, name):
        self.name, self.tokenizer = name, tokenizer_for(source(name))
        self.tokenizer.add_tokens(["<|eom_id|>"] * name.startswith("llama3"), special_tokens=True)
        self.needs_parts = self.arguments_as_text = False
        self.needs_parts = QUESTION["content"] not in self.own([QUESTION])
        self.arguments_as_text = "sunny" not in self.own([QUESTION, self.calls(("search", {"query": "sunny"}))])

    def own(self, messages, **options):
        """Empty if the template refuses."""
        options = options if "continue_final_message" in options else {"add_generation_prompt": True} | options
        try:
            messages = [parts(message) for message in messages] if self.needs_parts else messages
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception:
            return ""

    def ours(self, *rows, **data):
        config = DataConfig(**data)
        template = ChatTemplate(self.tokenizer, config.chat_template_kwargs, STARTED)
        rows = read_rows(list(rows), config, "data")
        prompts = encode_prompts(rows, self.tokenizer, config, "data", max_prompt_tokens=None, template=template)
        return [self.tokenizer.decode(prompt.ids) for prompt in prompts]

    def calls(self, *calls, **fields):
        dump = json.dumps if self.arguments_as_text else dict
        functions = [{"name": name, "arguments": dump(arguments)} for name, arguments in calls]
        listed = [{"type": "function", "id": f"call0000{n}", "function": f} for n, f in enumerate(functions, 1)]
        return say("assistant", "", tool_calls=listed, **fields)

    def continuation(self, *messages, **options):
        """What the template writes after the generation prompt for these messages. A model must stop early in it."""
        opened, whole = (
            text.rpartition(QUESTION["content"])[2]
            for text in (self.own([QUESTION], **options), self.own([QUESTION, *messages], **options))
        )
        shared = os.path.commonprefix([opened, whole])  # noqa: RUF071 (they are not paths)
        return whole[len(re.sub(r"<[^<>]*$", "", shared)) :]


@cache
def documented():
    """The cells of the table in the docs, for each template."""
    lines = (Path(__file__).parents[2] / "docs/chat-templates.md").read_text("utf-8").partition("## Templates")[2]
    rows = [[cell.strip().replace("\\|", "|") for cell in line[2:-2].split(" | ")] for line in lines.splitlines()]
    return {name: row[1:] for row in rows if len(row) == 4 for name in re.findall(r"`(\w+)`", row[0])}


@pytest.fixture(autouse=True)
def frozen_clock(monkeypatch):
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: STARTED))


def check_prompts(family, caplog):
    system, prefill = say("system", "Be brief."), say("assistant", "I make it")
    history = [QUESTION, say("assistant", "Four."), say("user", "Sure?")]
    assert family.ours("Plain") == ["Plain"]
    assert family.ours(QUESTION["content"], chat=True) == [family.own([QUESTION])]
    for chat in ([QUESTION], history, [system, QUESTION], [QUESTION, prefill]):
        expected = family.own(chat, **({"continue_final_message": True} if chat[-1] is prefill else {}))
        caplog.clear()
        if not expected:
            assert chat[0] is system
            with pytest.raises(UserError, match=r"row 1: the model's chat template refuses these messages: \w+"):
                family.ours(chat)
            continue
        rendered = family.ours(chat, [parts(message) for message in chat], final_assistant_message="continue")
        assert rendered == [expected] * 2
        assert [m["content"] for m in chat if m["content"] not in expected] == re.findall(r": '(.*)'\. If", caplog.text)
    (text,) = family.ours([say("user", [{"type": "text", "text": "First."}, {"type": "text", "text": "Second."}])])
    assert re.search(r"First\..*Second\.", text, re.DOTALL) and not re.search("['\"]text['\"]", text)

    # A finished call in the prompt, with its arguments as OpenAI's API has them, is shown or is named.
    call = {"type": "function", "id": "call00001", "function": {"name": "lookup", "arguments": '{"city": "Oslo"}'}}
    chat = [QUESTION, {"role": "assistant", "tool_calls": [call]}, say("tool", "sunny", tool_call_id="call00001")]
    caplog.clear()
    called = family.calls(("lookup", {"city": "Oslo"}))
    forms = [chat[1] | {"tool_calls": called["tool_calls"]}, called, called | {"content": None}]
    renderings = [family.own([QUESTION, form, chat[2]]) for form in forms]
    if expected := max(renderings, key=lambda text: ("Oslo" in text, bool(text))):
        assert family.ours(chat) == [expected]
        assert ("Oslo" in expected) != ("the tool calls of message 2" in caplog.text)
        assert ("sunny" in expected) != ("the text of message 3" in caplog.text)


def check_thinking(family, caplog):
    """Returns the keywords that turn thinking on, and the table's cell."""
    for key in ("enable_thinking", "thinking"):
        on, off = (family.own([QUESTION], **{key: value}) for value in (True, False))
        rows = [{"prompt": [QUESTION]}, {"prompt": [QUESTION], "chat_template_kwargs": {key: True}}]
        caplog.clear()
        assert family.ours(*rows, chat_template_kwargs={key: False}) == [off, on]
        if on != off:
            assert not caplog.text
            return {key: True}, f"`{key}`, {'on' if family.own([QUESTION]) == on else 'off'} by default"
        assert f"does not read '{key}'" in caplog.text or key == "thinking"  # some have a variable of that name
    reply = family.continuation(say("assistant", "Four.", reasoning_content="Hmm."), add_generation_prompt=False)
    opened = family.own([QUESTION]).rstrip().endswith("<think>")
    return {}, "always on" if opened else "left to the model" if "Hmm." in reply else "not in the template"


def check_a_rows_tools(family, schemas, caplog):
    caplog.clear()
    rows = [{"prompt": [QUESTION], "tools": tools} for tools in (schemas, json.dumps(schemas), None)]
    listed, as_json, without = family.ours(*rows)
    assert without == family.own([QUESTION]) and "search" in listed and "Checks the line." in listed
    if "search" in (expected := family.own([QUESTION], tools=schemas)):
        assert as_json == expected and not caplog.text
    else:
        assert "does not show tools" in caplog.text


def check_turns(family, thinking):
    stage = Stage(family.tokenizer, [QUESTION], {"chat_template_kwargs": thinking}, STARTED, function=Asks)
    reply, decode = say("assistant", "Four."), family.tokenizer.decode
    written = family.continuation(reply, say("user", "Again 1?"), **thinking)
    if family.name.startswith("gptoss"):  # the model's own ending is kept, where the template rewrites an earlier turn
        written = written.replace("<|end|>", "<|return|>", 1)
    played = stage.play(written, written, written)
    assert all("Four." in m["content"] and "Again" not in m["content"] for m in played.episode.messages[::2])
    assert decode(played.completion_ids).startswith(written + written.replace("Again 1", "Again 2"))
    assert (played.episode.turns, played.finish) == (3, "stop")


def check_calls(family, stage, thinking):
    """Returns the table's cell."""
    options = thinking | {"tools": stage.setup.toolset.tools.schemas}
    end, decode = "</think>Done.</s>", family.tokenizer.decode

    def answered(*calls, **fields):
        results = [
            say("tool", "pong" if name == "ping" else search(**arguments), name=name, tool_call_id=f"call0000{number}")
            for number, (name, arguments) in enumerate(calls, 1)
        ]
        return family.continuation(family.calls(*calls, **fields), *results, **options)

    def made(reply):
        played = stage.play(reply, end)
        calls = [tuple(call["function"].values()) for call in played.episode.messages[0].get("tool_calls", ())]
        return calls, played

    opened = family.own([QUESTION], **options).rstrip().endswith("<think>")
    if "sunny" not in (simple := answered(("search", {"query": "sunny"}))):
        reply = FALLBACK.replace("ARGUMENTS", json.dumps(HARD))
        calls, played = made("Hm.</think>" * opened + reply + "</s>")
        assert calls == [("search", HARD)] and "<tool_call>" in decode(played.prompt_ids)
        assert f"<tool_response>{search(**HARD)}</tool_response>" in decode(played.completion_ids)
        assert made("<think>" * (not opened) + reply + end)[0] == []
        return "fallback"

    one = [("search", HARD)]
    for calls, fields in [(one, {}), (one, {"reasoning_content": "Hmm."}), ([("ping", {}), *one, ("ping", {})], {})]:
        written = answered(*calls, **fields)
        if len(calls) > 1 and "007" not in written:
            continue  # the template writes one call in a turn
        found, played = made(written)
        assert found == calls and played.episode.tool_errors == 0
        assert decode(played.completion_ids) == written + end
        assert (
            "pong" not in played.episode.messages[0]["content"] and "found" not in played.episode.messages[0]["content"]
        )

    call = made(simple)[1].episode.messages[0]["content"]
    thought = answered(("ping", {}), reasoning_content="Hmm.")
    quoted = re.sub(r"(?s)^.*(</think>|<\|end_message\|>)(?=.*sunny)", "", call)
    if "Hmm." in thought:
        assert made(thought.replace("Hmm.", f"Maybe {quoted}"))[0] == [("ping", {})]
    assert made("<think>" * (not opened) + f"Maybe {quoted}{end}")[0] == []
    broken = made(call[: call.index("sunny") + 3] + "</s>")[1].episode
    assert (broken.tool_errors, broken.messages[1]["content"]) == (1, "Error: the tool call cannot be read.")
    assert made(family.continuation(say("assistant", "Four (4)."), add_generation_prompt=False, **options))[0] == []

    if "search" in (shown := family.own([QUESTION], **options)):
        assert decode(stage.prompt.ids) == shown
        return "own format"
    assert made("Hm.</think>" * opened + FALLBACK.replace("ARGUMENTS", json.dumps(HARD)) + "</s>")[0] == one
    return "own format, or fallback"


@pytest.mark.parametrize("name", NAMES)
def test_a_template_does_what_it_renders_and_what_the_docs_say(name, caplog):
    family = Family(name)
    check_prompts(family, caplog)
    thinking, thinks = check_thinking(family, caplog)
    stage = Stage(family.tokenizer, [QUESTION], {"chat_template_kwargs": thinking}, STARTED, tools=[search, ping])
    check_a_rows_tools(family, stage.setup.toolset.tools.schemas, caplog)
    check_turns(family, thinking)
    calls = check_calls(family, stage, thinking)
    stops = [
        f"`{family.tokenizer.decode(stop)}`" for stop in stage.prompt.stops if stop != family.tokenizer.eos_token_id
    ]
    row = documented().get(name) or documented()[name.removesuffix("_training")]
    assert [thinks, calls, " ".join(stops) or "none"] == row


def test_the_docs_list_no_template_that_was_not_tried():
    assert documented().keys() <= set(NAMES)
