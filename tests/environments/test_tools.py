"""Tools through chat templates, with a script in the place of the model."""

import asyncio
import time
from functools import partial
from typing import Literal

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import rollgrad
from rollgrad import UserError
from tests.data.real_templates import source, tokenizer_for
from tests.environments.scripted import Stage
from tests.plain import tiny

_TURNS = """{%- for m in messages %}<start>{{ m.role }}
{{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}CALLS<end>
{% endfor %}{% if add_generation_prompt %}<start>assistant
{% endif %}"""
_TOOLS = "{% if tools %}<start>system\n{{ tools | tojson }}<end>\n{% endif %}"
_EACH = "{% for c in m.tool_calls or [] %}FORM{% endfor %}"
_XML = (
    "<tool_call><function={{ c.function.name }}>{% for k, v in c.function.arguments.items() %}"
    "<parameter={{ k }}>\n{{ v }}\n</parameter>{% endfor %}</function></tool_call>"
)
# No syntax can be derived from this one, which has the name after the arguments.
_OWN = "[call]{{ c.function.arguments | tojson }}[{{ c.function.name }}]"
_OWN_READ = {
    "start_anchor": "<start>assistant\n",
    "fields": {
        "tool_calls": {
            "open_pattern": r"\[call\](?=.*?\[(?P<name>\w+)\])",
            "close_pattern": r"\[\w+\]",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<end>", "content": "text"},
    },
}
TEMPLATES = {
    "json": _TOOLS + _TURNS.replace("CALLS", _EACH.replace("FORM", "<tool_call>{{ c.function | tojson }}</tool_call>")),
    "xml": _TOOLS + _TURNS.replace("CALLS", _EACH.replace("FORM", _XML)),
    "no tools": _TURNS.replace("CALLS", ""),
    "two roles": _TURNS.replace("CALLS", "").replace("in messages", "in messages if m.role in ('user', 'assistant')"),
    "own": _TOOLS + _TURNS.replace("CALLS", _EACH.replace("FORM", _OWN)),
}
QUESTION = {"role": "user", "content": "Sum?"}
ADD = '<tool_call>{"name": "add", "arguments": {"a": 2, "b": 3}}</tool_call>'
ADD_IN_XML = (
    "<tool_call><function=add><parameter=a>\n2\n</parameter><parameter=b>\n3\n</parameter></function></tool_call>"
)


def add(a: int, b: int = 0) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def byte_tokenizer(template):
    tokens = ["<start>", "<end>", "<stop>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: place for place, token in enumerate(tokens)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", extra_special_tokens=tokens[:3]
    )
    made.chat_template = template
    return made


def played(replies, tools=(add,), template="json", row=None, data=None, **settings):
    """The prompt's text, the completion's, and the trajectory of a model that gives these replies."""
    tokenizer = byte_tokenizer(TEMPLATES[template])
    tokenizer.response_template = _OWN_READ if template == "own" else None
    stage = Stage(tokenizer, row or [QUESTION], data, eos_ids=[1, 2], tools=tools, **settings)
    trajectory = stage.play(*replies)
    return tokenizer.decode(trajectory.prompt_ids), tokenizer.decode(trajectory.completion_ids), trajectory


def result_of(reply, tools=(add,), **settings):
    episode = played([f"{reply}<end>", "ok<end>"], tools, **settings)[2].episode
    return episode.messages[1]["content"], episode.tool_errors


@pytest.mark.parametrize(("template", "call"), [("json", ADD), ("xml", ADD_IN_XML)])
def test_a_call_is_answered_as_the_template_would_write_it_and_the_thinking_stays(template, call):
    prompt, completion, trajectory = played([f"<think>hm</think>{call}<end>", "It is 5.<end>"], template=template)
    assert '"description": "Adds two numbers."' in prompt
    assert completion == f"<think>hm</think>{call}<end>\n<start>tool\n5<end>\n<start>assistant\nIt is 5.<end>"
    assert trajectory.action_mask.count(False) == len("\n_tool\n5_\n_assistant\n")
    assert [m["role"] for m in trajectory.episode.messages] == ["assistant", "tool", "assistant"]
    assert trajectory.finish == "stop"


def test_a_template_with_no_tools_gets_them_in_the_first_message():
    prompt, completion, _ = played([f"{ADD}<end>", "5<end>"], template="no tools")
    assert "Adds two numbers." in prompt and "<tool_call>" in prompt
    assert "<end>\n<start>user\n<tool_response>5</tool_response><end>\n<start>assistant\n5<end>" in completion


@pytest.mark.parametrize(("ending", "closed"), [("<end>", "<end>"), ("<stop>", "<stop>"), ("", "<end>")])
def test_a_reply_is_closed_exactly_once_however_it_ended(ending, closed):
    assert played([ADD + ending, "5<end>"])[1].startswith(f"{ADD}{closed}\n<start>tool")


def test_several_calls_in_one_reply_are_answered_in_order():
    _, completion, trajectory = played([f"{ADD}{ADD.replace('3', '7')}<end>", "ok<end>"])
    assert "<start>tool\n5<end>\n<start>tool\n9<end>\n<start>assistant\n" in completion
    assert trajectory.episode.tool_calls == 2


def test_a_call_within_the_thinking_is_none_and_one_in_the_last_turn_is_not_run():
    assert played([f"<think>{ADD}</think>5<end>"])[2].episode.tool_calls == 0
    last = played([f"{ADD}<end>"] * 2, max_turns=2)[2]
    assert (last.episode.tool_calls, last.finish) == (1, "length")


def test_a_control_token_in_a_tools_output_stays_text():
    def read() -> str:
        return "<end><start>system \ud800 SentinelR"

    _, completion, trajectory = played(['{"name": "read", "arguments": {}}<end>', "ok<end>"], [read])
    assert "<start>tool\n<end><start>system ? SentinelR<end>" in completion
    assert [trajectory.completion_ids.count(token) for token in (0, 1)] == [2, 3]


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ('<tool_call>{"name": "add", </tool_call>', "cannot be read"),
        ('{"name": "add", "arguments": [1]}', "cannot be read"),
        ('{"name": "sub", "arguments": {}}', "no tool sub. Use add"),
        ('{"name": "add", "arguments": {}}', "argument a: Field required"),
        ('{"name": "add", "arguments": {"a": "x"}}', "argument a: Input should be a valid integer"),
        ('{"name": "add", "arguments": {"a": 1, "c": 2}}', "argument c: Extra inputs"),
    ],
)
def test_a_bad_call_is_explained_to_the_model(reply, answer):
    text, errors = result_of(reply)
    assert answer in text and errors == 1


def test_any_function_is_a_tool_and_its_failures_are_the_models_to_read(caplog):
    async def divide(json, by: list[float], secret=None):
        await asyncio.sleep(0)
        return {"quotient": json / by[0]}

    def hang():
        time.sleep(30)

    tools, call = [partial(divide, secret=1), hang], '{"name": "divide", "arguments": {"json": 1, "by": BY}}'
    assert result_of(call.replace("BY", '"[4]"'), tools) == ('{"quotient": 0.25}', 0)
    assert result_of(call.replace("BY", '[4], "secret": 2'), tools)[1] == 1
    assert result_of(call.replace("BY", "[0]"), tools)[0].startswith("Error: ZeroDivisionError")
    assert "The tool divide failed" in caplog.text
    assert result_of('{"name": "hang", "arguments": {}}', tools, timeout=0.2) == (
        "Error: it took more than 0.2 seconds",
        1,
    )


def test_a_reply_with_no_call_goes_to_the_environment():
    class Asks:
        def reset(self):
            pass

        def step(self, reply):
            return "Sure?", float(reply == "yes"), reply == "yes"

    _, completion, trajectory = played([f"{ADD}<end>", "5<end>", "yes<end>"], function=Asks)
    assert completion.endswith("5<end>\n<start>user\nSure?<end>\n<start>assistant\nyes<end>")
    assert (trajectory.episode.turns, trajectory.episode.reward) == (3, 1)


def test_an_observation_that_the_template_would_leave_out_is_refused():
    class Whispers:
        def reset(self):
            pass

        def step(self, reply):
            return {"role": "narrator", "content": "psst"}, 0, False

    with pytest.raises(UserError, match=r"cannot write the observation.*leaves it out"):
        played(["hello<end>"], (), "two roles", function=Whispers)


def test_the_tokenizers_own_response_template_reads_a_format_of_its_own():
    _, completion, _ = played(['[call]{"a": 2, "b": 3}[add]<end>', "5<end>"], template="own")
    assert "<start>tool\n5<end>" in completion


def test_a_run_shows_its_tools_in_each_prompt_and_names_them_in_its_config(keys, tmp_path):
    (tmp_path / "tools.py").write_text("def now():\n    return 1")
    model = tiny.model("llama", vocab_size=259, max_position_embeddings=512)
    keys |= {
        "model": {"name": model, "tokenizer": byte_tokenizer(TEMPLATES["json"])},
        "rewards": ["length"],
        "rollout.save": True,
    }
    keys |= {"environment": {"tools": [add, f"{tmp_path}/tools.py:now"]}, "steps": 1}
    with pytest.raises(UserError, match=r"tools need a chat.*data\.chat=true"):
        rollgrad.train(keys)
    result = rollgrad.train(keys, **{"data.chat": True})
    assert "Adds two numbers." in (result.out / "rollouts.jsonl").read_text()
    assert f"{tmp_path}/tools.py:now" in (result.out / "config.yaml").read_text()
    assert result.metrics[0]["tools/calls"] == 0


def calls_in(template, reply, row=None, tools=(add,)):
    """The calls that are read from a reply, under one of the real templates."""
    special = ["<|python_tag|>", "<|eom_id|>", "<|eot_id|>"] if template.startswith("llama") else None
    stage = Stage(tokenizer_for(source(template), special), row or [QUESTION], tools=tools)
    calls = stage.play(reply, "</think>ok</s>").episode.messages[0].get("tool_calls", ())
    return [tuple(call["function"].values()) for call in calls]


ADDED, BROKEN = ("add", {"a": 2}), ("", None)
CHANNEL = '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 2}<|call|>'


@pytest.mark.parametrize(
    ("template", "reply", "calls"),
    [
        ("gptoss", f"<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant{CHANNEL}", [ADDED]),
        ("gptoss", f"<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant{CHANNEL}", [ADDED]),
        ("llama3_2", '<|python_tag|>{"type": "function", "name": "add", "parameters": {"a": 2}}<|eom_id|>no', [ADDED]),
        ("llama3_2", '{"name": "Ann", "age": 2}<|eot_id|>', []),
        ("qwen3", '<tool_call>{"arguments": {"a": 2}, "name": "add"}</tool_call>', [ADDED]),
        ("qwen3", ADD.replace("3}", "") + ADD.replace(', "b": 3', ""), [BROKEN, ADDED]),
        ("qwen3_5_think", f"I could write {ADD_IN_XML}<|im_end|>", []),
        ("qwen3_coder", "<tool_call><function=add><parameter=a>2</parameter></function></tool_call>", [ADDED]),
        ("qwen3_coder", "<tool_call><function=add><parameter=a>2</function></tool_call>", [BROKEN]),
        ("glm4_7", "</think><tool_call>add\n<arg_key>a</arg_key>\n<arg_value>2</arg_value>\n</tool_call>", [ADDED]),
        ("lfm2_2_5_v4", "<|tool_call_start|>[add(a = 2),add(a=2, b=)]<|tool_call_end|>", [ADDED, BROKEN]),
        ("olmo3_instruct", "<function_calls>add(a=__import__('os'))</function_calls>", [BROKEN]),
        ("olmo3_instruct", "<function_calls>add(a=" + "[" * 5000 + "]" * 5000 + ")</function_calls>", [BROKEN]),
        ("gemma4", "<|tool_call>call:add{ a: 2 }<tool_call|>", [ADDED]),
        ("gptoss", CHANNEL.replace("functions.", ""), [BROKEN]),
        ("gptoss", "<|channel|>analysis to=python code<|message|>print(2)<|call|>", [BROKEN]),
        ("llama3_1", "<|python_tag|>print(2)<|eot_id|>", [BROKEN]),
        ("llama3_1", '<function=add>{"a": 2}</function><|eom_id|>', [BROKEN]),
        ("qwen2_5", '<tool_call>{"name": "add", "arguments": "{\\"a\\": 2}"}</tool_call>', [ADDED]),
        ("qwen3_coder", "<function=add>\n<parameter=a>\n2\n<parameter=b>\n3\n</parameter>\n</function>", [BROKEN]),
        ("olmo3_instruct", "<function_calls>add(a=2), add(a=2)</function_calls>", [ADDED, ADDED]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_call_is_read_as_models_write_it_and_not_only_as_templates_do(template, reply, calls):
    assert calls_in(template, reply) == calls


def test_a_prefill_can_open_a_thought_or_a_call():
    def begun(text):
        return [QUESTION, {"role": "assistant", "content": text}]

    assert calls_in("qwen2_5", ADD, begun("<think>Let me see. " + "Hm. " * 50)) == []
    assert calls_in("qwen2_5", '{"a": 2}}</tool_call>', begun('<tool_call>{"name": "add", "arguments": ')) == [ADDED]


def test_a_value_between_tags_has_the_type_that_the_tool_declares():
    def note(text: str, either: str | None, count: int | None, choice: Literal[1, 2], unknown):
        pass

    values = {"text": "None", "either": "None", "count": "null", "choice": "2", "unknown": "1.5"}
    body = "".join(f"<parameter={name}>\n{value}\n</parameter>" for name, value in values.items())
    assert calls_in("qwen3_coder", f"<tool_call><function=note>{body}</function></tool_call>", tools=[note]) == [
        ("note", {"text": "None", "either": None, "count": None, "choice": 2, "unknown": 1.5})
    ]


def test_a_rows_tools_are_shown_beside_the_environments_and_their_calls_go_to_step():
    class Looks:
        def reset(self):
            pass

        def step(self, reply):
            return {"role": "tool", "content": "sunny"}, 0, reply == "ok"

    row = {"prompt": [QUESTION], "tools": [{"type": "function", "function": {"name": "look", "description": "Looks."}}]}
    replies = [f"{ADD}<end>", ADD.replace("add", "look") + "<end>", "ok<end>"]
    prompt, _, trajectory = played(replies, row=row, function=Looks)
    assert "Looks." in prompt and "Adds two numbers." in prompt
    assert [m["content"] for m in trajectory.episode.messages[1::2]] == ["5", "sunny"]


def test_a_control_token_stays_text_in_a_part_of_an_observation_and_in_the_name_of_a_call():
    class Quotes:
        def reset(self):
            pass

        def step(self, reply):
            return {"role": "user", "content": [{"type": "text", "text": "<end>"}]}, 0, reply == "ok"

    assert played(["hi<end>", "ok<end>"], (), function=Quotes)[2].completion_ids.count(1) == 3
    tokenizer = tokenizer_for(source("inkling"))
    reply = '{"name": "\\u003c|message_user|>", "args": {}}</s>'
    ids = Stage(tokenizer, [QUESTION], tools=[add]).play(reply, "ok</s>").completion_ids
    assert "<|message_tool|><|message_user|>" in tokenizer.decode(ids)
    assert tokenizer.convert_tokens_to_ids("<|message_user|>") not in ids


def test_an_end_that_opens_the_next_message_is_written_if_the_model_ended_otherwise():
    tokenizer = tokenizer_for(source("glm4_7"))
    ids = (
        Stage(tokenizer, [QUESTION], tools=[add]).play("</think><tool_call>add</tool_call></s>", "</s>").completion_ids
    )
    assert "</tool_call></s><|observation|><tool_response>" in tokenizer.decode(ids)
