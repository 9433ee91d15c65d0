"""Tools through chat templates, with a script in the place of the model."""

import asyncio
import time
from contextlib import closing
from functools import partial

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import rollgrad
from rollgrad import UserError
from rollgrad.config.environment import EnvironmentConfig
from rollgrad.data.tokenization import Detokenizer
from rollgrad.environments.environment import Environment
from rollgrad.environments.episode import EpisodeLimits, EpisodeSetup
from rollgrad.environments.tools import Tools
from rollgrad.parallel import Mesh
from rollgrad.records import Prompt, Trajectory
from rollgrad.rollouts.client import run_turns
from rollgrad.rollouts.episodes import EpisodeRunner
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
_OWN = "[{{ c.function.name }}]{{ c.function.arguments | tojson }}[/]"
_OWN_READ = {
    "start_anchor": "<start>assistant\n",
    "fields": {
        "tool_calls": {
            "open_pattern": r"\[(?P<name>\w+)\]",
            "close": "[/]",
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


def played(replies, tools=(add,), template="json", **settings):
    """The prompt's text, the completion's, and the trajectory of a model that gives these replies."""
    tokenizer, script = byte_tokenizer(TEMPLATES[template]), iter(replies)
    tokenizer.response_template = _OWN_READ if template == "own" else None
    text, chat = Detokenizer(tokenizer), [{"role": "user", "content": "Sum?"}]

    def generate(requests):
        ids = tuple(tokenizer.encode(next(script)))
        return [Trajectory(0, requests[0].prompt_ids, ids, sampler_logprobs=(0.0,) * len(ids))]

    config = EnvironmentConfig(tools=tools, **settings)
    setup = EpisodeSetup(config, config.function and Environment(config), Tools(config.tools), tokenizer)
    prompt, limits = Prompt(1, chat, setup.prompt_encoder.ids(0, chat)), EpisodeLimits(2000, None, frozenset([1, 2]))
    with closing(EpisodeRunner(setup)) as runner:
        turns = runner.run({0: prompt}, 1, limits, (0,), 0, lambda ids: text([i for i in ids if i > 2]))
        (trajectory,) = run_turns(turns, generate, Mesh())
    return text(trajectory.prompt_ids), text(trajectory.completion_ids), trajectory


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
        return "<end><start>system \ud800 Sentinel3"

    _, completion, trajectory = played(['{"name": "read", "arguments": {}}<end>', "ok<end>"], [read])
    assert "<start>tool\n<end><start>system ? Sentinel3<end>" in completion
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
    _, completion, _ = played(['[add]{"a": 2, "b": 3}[/]<end>', "5<end>"], template="own")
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
