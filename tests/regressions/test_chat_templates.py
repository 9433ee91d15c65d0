"""The model reads the prompt that the user meant, stops where its turn ends, and has its own tool calls run."""

import json
import re
import sys
from datetime import datetime
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import rollgrad
from rollgrad.config.data import DataConfig
from rollgrad.data import encode_prompts, read_rows
from tests.data.real_templates import source, tokenizer_for
from tests.engines.vllm.stand_in import StandIn
from tests.plain import tiny

QUESTION = {"role": "user", "content": "2+2?"}


def speaker(tokenizer, *script):
    """A model that answers each token of the script with the next one, and any other token with the last."""
    size, ids = -(-len(tokenizer) // 8) * 8, [tokenizer.encode(text)[-1] for text in script or ["x"]]
    shape = {"vocab_size": size, "hidden_size": size, "num_hidden_layers": 1, "max_position_embeddings": 4096}
    model = tiny.model("llama", **shape, tie_word_embeddings=False, eos_token_id=tokenizer.eos_token_id, pad_token_id=0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        model.model.embed_tokens.weight.copy_(torch.eye(size))
        model.lm_head.weight[ids[-1]] = 3
        for token, following in pairwise(ids):
            model.lm_head.weight[following, token] = 6
    return model


def trainer(tokenizer, rows, script=(), data=None, **changes):
    keys = {
        "model": {"name": speaker(tokenizer, *script), "tokenizer": tokenizer, "dtype": "float32"},
        "data": {"train": rows, **(data or {})},
        "rewards": [tiny.vowels],
        "sampling": {"max_new_tokens": 300 if "environment" in changes else 12},
        "rollout": {"prompts": len(rows) if isinstance(rows, list) else 2, "group_size": 2},
    }
    return rollgrad.Trainer(keys, **changes)


def sampled(*arguments, **changes):
    with trainer(*arguments, **changes) as run:
        return run.collect().trajectories


def prompts(template, rows, **data):
    return sorted({t.prompt for t in sampled(tokenizer_for(source(template)), rows, data=data)})


def rendered(template, messages, **options):
    return tokenizer_for(source(template)).apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True, **options
    )


@pytest.fixture(params=["builtin", "vllm"])
def on_engine(request, tmp_path):
    def sample(tokenizer, rows, script, **changes):
        if request.param == "builtin":
            return sampled(tokenizer, rows, script, **changes)
        for part in (speaker(tokenizer, *script), tokenizer):
            part.save_pretrained(tmp_path)
        with StandIn(tmp_path) as server:
            engine = {"rollout.engine": "vllm", "rollout.vllm": {"urls": [server.url], "retries": 0}}
            return sampled(tokenizer, rows, script, **changes, **engine, **{"model.name": str(tmp_path)})

    return sample


class Game:
    """`reset` asks the question, and the second reply ends it."""

    def reset(self):
        self.turns = 0
        return "3+3?"

    def step(self, reply):
        self.turns += 1
        return "Sure?", 0, self.turns == 2


@pytest.mark.parametrize("template", ["qwen3", "llama3_1"])
def test_text_parts_make_the_same_prompt_as_a_string(template):
    rows = [[{"role": "user", "content": [{"type": "text", "text": "2+2?"}]}]]
    assert prompts(template, rows) == [rendered(template, [QUESTION])]


def test_a_string_reaches_a_template_that_reads_only_parts():
    assert "2+2?" in prompts("idefics3", [[QUESTION]])[0]


def test_an_answer_at_the_end_of_a_prompt_is_named_and_can_be_dropped(caplog):
    rows = [{"messages": [QUESTION, {"role": "assistant", "content": f"It makes {n}."}]} for n in (4, 5)]
    assert prompts("qwen2_5", rows, prompt_column="messages")[0].endswith("It makes 4.")
    assert "assistant's message 'It makes 4.'" in caplog.text
    dropped = prompts("qwen2_5", rows, prompt_column="messages", final_assistant_message="drop")
    assert dropped == [rendered("qwen2_5", [QUESTION])]


def test_thinking_can_be_turned_off():
    (prompt,) = prompts("qwen3", [[QUESTION]], chat_template_kwargs={"enable_thinking": False})
    assert prompt.endswith("assistant\n<think>\n\n</think>\n\n")


@pytest.mark.parametrize("stored", [json.dumps, lambda value: value], ids=["json", "structs"])
def test_a_rows_keywords_and_tools_reach_the_template_from_parquet(tmp_path, stored):
    def tool(name):
        parameters = {"type": "object", "properties": {f"{name}_of": {"type": "string"}}}
        return {"type": "function", "function": {"name": name, "parameters": parameters}}

    own = [([tool("age")], {"enable_thinking": False}), ([tool("size")], {"unused": 1})]
    rows = [{"prompt": [QUESTION], "tools": stored(tools), "chat_template_kwargs": stored(more)} for tools, more in own]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    expected = [rendered("qwen3", [QUESTION], tools=tools, **more) for tools, more in own]
    assert prompts("qwen3", str(tmp_path / "rows.parquet")) == expected


def test_a_rows_keywords_reach_the_prompt_from_reset_and_later_turns():
    rows = [{"prompt": [QUESTION], "chat_template_kwargs": {"enable_thinking": False}}]
    played = sampled(tokenizer_for(source("qwen3")), rows, ["</s>"], environment=Game)[0]
    assert "3+3?" in played.prompt and played.prompt.endswith("</think>\n\n")
    assert played.completion.endswith("Sure?<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")


def test_the_date_in_a_prompt_does_not_change_at_midnight(monkeypatch):
    with trainer(tokenizer_for(source("llama3_2")), [[QUESTION]]) as run:
        first = run.collect().trajectories[0].prompt
        later = SimpleNamespace(now=lambda: datetime(2099, 1, 2))
        monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", later)
        assert run.collect().trajectories[0].prompt == first


def on_day(monkeypatch, day):
    """Sets the clock of every module that can read it for a template."""
    clock = type("Clock", (datetime,), {"now": staticmethod(lambda: datetime(2099, 1, day, 12))})
    for name, module in list(sys.modules.items()):
        is_ours = name.startswith("rollgrad") or name == "transformers.utils.chat_template_utils"
        if is_ours and isinstance(own := vars(module).get("datetime"), type) and issubclass(own, datetime):
            monkeypatch.setattr(module, "datetime", clock)


def test_a_template_that_writes_the_date_resumes_on_the_next_day_with_the_same_prompts(monkeypatch, tmp_path):
    tokenizer, seen = tokenizer_for(source("llama3_2")), set()
    for part in (speaker(tokenizer), tokenizer):
        part.save_pretrained(tmp_path / "model")
    keys = tiny.run_keys(str(tmp_path / "model"), tmp_path / "run") | {"data": [[QUESTION]]}
    for day in (1, 2):
        on_day(monkeypatch, day)
        rollgrad.train(keys, steps=day, **{"rollout.save": True})
    for line in (tmp_path / "run/rollouts.jsonl").read_text().splitlines():
        seen.add((json.loads(line)["step"], "01 Jan 2099" in tokenizer.decode(json.loads(line)["prompt_ids"])))
    assert seen == {(1, True), (2, True)}


@pytest.mark.parametrize("special", [None, []], ids=["one token", "several tokens"])
def test_a_base_model_under_chatml_stops_at_the_end_of_its_turn(on_engine, special):
    tokenizer = tokenizer_for(source("qwen2_base"), special, ["Four", "<|im"] if special == [] else ["Four"])
    script = ["\n", "Four", *(["<|im", *"_end|>"] if special == [] else ["<|im_end|>"]), "x"]
    assert {(t.completion, t.finish) for t in on_engine(tokenizer, [[QUESTION]], script)} == {("Four", "stop")}
    assert on_engine(tokenizer, ["A plain text\n"], script)[0].completion.startswith("Four<|im_end|>x")


def test_a_completion_keeps_the_space_that_it_begins_with():
    core = Tokenizer(models.Unigram([(token, -1.0) for token in ("<unk>", "</s>", "▁a", "▁It", "▁is", "▁Paris")], 0))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer, seen = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>"), []

    def reward(prompts, completions, **_):
        seen.extend(prompt + completion for prompt, completion in zip(prompts, completions, strict=True))
        return [0] * len(prompts)

    sampled(tokenizer, ["It is"], ["is", "Paris", "</s>"], rewards=[reward])
    assert set(seen) == {"It is Paris"}


@pytest.mark.parametrize("returned", ["3+3?", [{"role": "user", "content": "3+3?"}]], ids=["string", "messages"])
def test_what_reset_returns_in_a_chat_keeps_the_template_and_the_system_prompt(returned):
    game = type("Asks", (), {"reset": lambda self: returned, "step": lambda self, reply: ("", 0, True)})
    played = sampled(tokenizer_for(source("qwen3")), ["2+2?"], ["</s>"], {"system_prompt": "Add."}, environment=game)
    chat = [{"role": "system", "content": "Add."}, {"role": "user", "content": "3+3?"}]
    assert played[0].prompt == rendered("qwen3", chat)


@pytest.mark.parametrize(
    ("template", "chat", "named"),
    [
        ("qwen3", [{"role": "human", "content": "Why?"}, QUESTION], "message 1, whose role is 'human': 'Why?'"),
        ("phi3", [QUESTION, {"role": "tool", "content": "2"}], "message 2, whose role is 'tool': '2'"),
        ("qwen3", [QUESTION, {"role": "assistant", "content": "<think>Hm.</think>4"}, QUESTION], "Hm."),
    ],
    ids=["an unknown role", "a text that is also elsewhere", "a part of a text"],
)
def test_a_message_that_the_template_leaves_out_is_named(template, chat, named, caplog):
    prompts(template, [[QUESTION], chat])
    assert "row 2: the chat template leaves out" in caplog.text and named in caplog.text


@pytest.mark.parametrize(
    ("template", "script", "answer"),
    [
        (
            "gptoss",
            ["t", "<|channel|>", "commentary to=functions.add json", "<|message|>", '{"a": 2, "b": 3}', "<|call|>"],
            '<|start|>functions.add to=assistant<|channel|>commentary<|message|>"5"<|end|><|start|>assistant',
        ),
        (
            "llama3_1",
            ["\n", '{"name": "add", "parameters": {"a": 2, "b": 3}}', "<|eom_id|>"],
            '<|start_header_id|>ipython<|end_header_id|>\n\n"5"<|eot_id|>',
        ),
    ],
    ids=["gptoss", "llama3_1"],
)
def test_a_familys_own_call_stops_the_model_and_runs_the_tool(on_engine, template, script, answer):
    def add(a: int, b: int):
        return a + b

    tokenizer = tokenizer_for(source(template), words=[text for text in script[1:] if "<|" not in text])
    played = on_engine(tokenizer, [[QUESTION]], [*script, "x"], environment={"tools": [add], "max_turns": 2})[0]
    assert played.completion.startswith("".join(script[1:]) + answer)


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def encoded(template, rows, **data):
    """The prompts' texts, without a model."""
    tokenizer, config = tokenizer_for(template), DataConfig(**data)
    found = encode_prompts(read_rows(rows, config, "data"), tokenizer, config, "data", max_prompt_tokens=None)
    return [tokenizer.decode(prompt.ids) for prompt in found]


CALL = [{"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}]


@pytest.mark.parametrize(
    ("template", "row", "warning"),
    [
        ("gemma3", [say("user", [{"type": "tool_result", "content": "sunny"}, "Well?"])], "other parts.*'sunny'"),
        ("qwen3_vl", [say("system", "Add."), say("user", [{"type": "text", "value": "2+2?"}])], "other parts.*'2"),
        ("llama3_1", [say("human", "2+2?")], "does not know the role 'human'. Rename it to 'user'"),
        ("qwen3", [say("user", rendered("qwen3", [QUESTION]))], "applied already"),
        ("qwen3", [QUESTION, say("assistant", "<think>\nWell,")], "the reply has two"),
        ("qwen3", {"prompt": [QUESTION], "chat_template_kwargs": {"enable_thinking": 0}}, "takes for true"),
        ("qwen3", {"prompt": [QUESTION], "images": [{"bytes": b"x"}]}, "not shown the column images"),
        ("qwen3", {"prompt": [QUESTION], "videos": [{"bytes": b"x"}]}, "not shown the column videos"),
        ("qwen3", {"prompt": [QUESTION], "tools": "[hammer, saw]"}, "which the model is not shown"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_prompt_that_is_not_as_it_was_meant_gets_a_warning(template, row, warning, caplog):
    encoded(source(template), [row])
    assert re.search(warning, caplog.text)


@pytest.mark.parametrize(
    ("template", "row"),
    [
        ("gemma3", [QUESTION, say("model", "4"), QUESTION]),
        ("gptoss", [QUESTION, say("assistant", "4", tool_calls=[]), QUESTION]),
        ("llama3_1", [QUESTION, say("assistant", "", tool_calls=CALL), say("tool", [{"file": "a.txt"}])]),
        ("qwen2_5", [QUESTION, say("assistant", "<think>\nWell,")]),
        ("qwen3", {"prompt": [QUESTION], "image": "python:3.12", "videos": []}),
        ("qwen3", {"prompt": [QUESTION], "tools": np.array([{"name": "add"}, {"name": "sub"}])}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_prompt_that_is_as_it_was_meant_gets_none(template, row, caplog):
    encoded(source(template), [row], final_assistant_message="continue")
    assert not caplog.text


def test_a_part_with_no_text_is_not_written_as_python():
    with pytest.raises(rollgrad.UserError, match=r"does not read the part \{'question'"):
        encoded(source("llama3_1"), [[say("system", "Add."), say("user", [{"question": "2+2?"}])]])


def test_a_template_that_needs_more_of_a_part_than_its_text_gets_it():
    template = "{% set part = messages[0].content[0] %}{{ part.language.upper() }}: {{ part.text }}"
    assert encoded(template, [[say("user", [{"type": "text", "text": "Hej", "language": "sv"}])]]) == ["SV: Hej"]


def test_a_column_of_text_parts_is_text_in_a_prompt_template_and_nan_is_empty():
    rows, data = [{"q": [{"type": "text", "text": "2+2?"}]}], {"prompt_template": "Q: {q}", "chat": False}
    assert encoded("", rows, **data) == ["Q: 2+2?"]
    with pytest.raises(rollgrad.UserError, match="q is empty"):
        encoded("", [{"q": float("nan")}], **data)


@pytest.mark.parametrize("answer", [say("gpt", "Four"), say("assistant", "", tool_calls=CALL)], ids=["gpt", "a call"])
def test_an_answer_in_another_form_is_named_and_can_be_dropped(answer, caplog):
    rows = [[say("user", question), answer] for question in ("2+2?", "1+3?")]
    encoded(source("qwen2_5"), rows)
    assert "final_assistant_message=drop" in caplog.text
    assert encoded(source("qwen2_5"), rows, final_assistant_message="drop")[0] == rendered("qwen2_5", [QUESTION])


def test_a_final_call_that_the_template_refuses_to_continue_names_the_key_that_drops_it():
    with pytest.raises(rollgrad.UserError, match="final_assistant_message=drop"):
        encoded(source("llama3_1"), [[QUESTION, say("assistant", None, tool_calls=CALL)]])


def test_a_base_model_stops_at_the_end_of_its_turn_after_a_prompt_that_is_rendered_already():
    tokenizer, prompt = tokenizer_for(source("qwen2_base"), words=["Four"]), rendered("qwen2_base", [QUESTION])
    assert sampled(tokenizer, [prompt], ["\n", "Four", "<|im_end|>", "x"])[0].completion == "Four"
