"""From rows to the tokens that SFT trains, with each family's real chat template."""

from itertools import groupby

import pytest

from rollgrad import UserError
from rollgrad.config.data import DataConfig
from rollgrad.data import encode_prompts, read_rows
from tests.data import real_templates
from tests.plain import tiny

USER, REPLY = ({"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Ada."})
CHAT = [USER, REPLY, {"role": "user", "content": "Why her?"}, {"role": "assistant", "content": "Because."}]
CALL = {
    "role": "assistant",
    "tool_calls": [{"type": "function", "function": {"name": "look", "arguments": {"q": "x"}}}],
}


def encoded(rows, tokenizer, context=None, **data):
    data = DataConfig(**data)
    rows = read_rows(rows, data, "data.train", demonstrations="required")
    return encode_prompts(rows, tokenizer, data, "data.train", max_prompt_tokens=None, context_length=context)


def turns(prompt, tokenizer):
    """For each run of trained tokens: the ids before it, and its text."""
    found = []
    for t in prompt.demonstration:
        seen = list(t.prompt_ids)
        pairs = zip(t.action_mask or [True] * t.completion_length, t.completion_ids, strict=True)
        for is_trained, run in groupby(pairs, lambda pair: pair[0]):
            ids = [token for _, token in run]
            found += [(tuple(seen), tokenizer.decode(ids))] * is_trained
            seen += ids
    return found


def real(name):
    return real_templates.tokenizer_for(real_templates.source(name))


@pytest.mark.parametrize("name", real_templates.NAMES)
def test_each_reply_is_trained_after_its_rl_prompt_and_up_to_where_sampling_stops(name):
    tokenizer, data = real(name), DataConfig()
    (prompt,) = encoded([{"messages": CHAT}], tokenizer)
    asked = read_rows([CHAT[:1], CHAT[:3]], data, "data.train")
    prompts = encode_prompts(asked, tokenizer, data, "data.train", max_prompt_tokens=None)
    stops = tuple(stop if isinstance(stop, str) else tokenizer.decode(stop) for stop in prompt.stops) or ("</s>",)
    for (context, text), rl, said in zip(turns(prompt, tokenizer), prompts, ("Ada.", "Because."), strict=True):
        assert context == rl.ids
        assert text.count(said) == 1 and "Who?" not in text and "Why her?" not in text
        assert text.endswith(stops) and sum(map(text.count, stops)) == 1, text
    assert prompt.ids == prompts[1].ids


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill", "qwen3_5_think"])
def test_a_thought_is_trained_though_the_template_drops_it_from_later_turns(name, caplog):
    tokenizer = real(name)
    chat = [
        m | {"content": f"<think>\nHm.\n</think>\n\n{m['content']}"} if m is not USER and n % 2 else m
        for n, m in enumerate(CHAT)
    ]
    (prompt,) = encoded([{"messages": chat}], tokenizer)
    assert len(prompt.demonstration) == 2 and {t.episode_id for t in prompt.demonstration} == {0}
    for context, text in turns(prompt, tokenizer):
        last_turn = (tokenizer.decode(context) + text).rpartition("?")[2]
        assert "Hm." in text and (last_turn.count("<think>"), last_turn.count("</think>")) == (1, 1)
    assert not [message for message in caplog.messages if "not trained on" in message]


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"prompt": "Who?", "messages": CHAT}, ["Ada.", "Because."]),
        ({"conversations": [{"from": "human", "value": "Who?"}, {"from": "gpt", "value": "Ada."}]}, ["Ada."]),
        ({"messages": [USER, REPLY | {"weight": 0}, *CHAT[2:]]}, ["Because."]),
        ({"messages": [*CHAT[:3], CHAT[3] | {"weight": 0}]}, ["Ada."]),
        ({"prompt": [USER], "completion": [REPLY | {"weight": 0}, *CHAT[2:]]}, ["Because."]),
    ],
    ids=["prompt_beside_messages", "sharegpt", "first_weight_0", "last_weight_0", "weight_0_in_a_completion"],
)
def test_chats_as_data_sets_store_them(row, said):
    (prompt,) = encoded([row], tokenizer := real("qwen2_5"))
    assert [text for _, text in turns(prompt, tokenizer)] == [f"{text}<|im_end|>" for text in said]


def test_a_completion_column_that_is_not_there_is_warned_of(caplog):
    encoded([{"messages": CHAT, "answer": "4"}], real("qwen2_5"), completion_column="anser")
    assert "has no column anser" in caplog.text


def test_a_tool_call_is_trained_and_its_result_is_not():
    tokenizer = real("qwen2_5")
    (prompt,) = encoded([{"messages": [USER, CALL, {"role": "tool", "content": "found it"}, REPLY]}], tokenizer)
    (_, call), (_, reply) = turns(prompt, tokenizer)
    assert '"look"' in call and call.endswith("</tool_call><|im_end|>") and reply == "Ada.<|im_end|>"
    assert len(prompt.demonstration) == 1
    with pytest.raises(UserError, match="does not write the call to 'look'"):
        encoded([{"messages": [USER, CALL | {"content": "So."}]}], tiny.tokenizer())


@pytest.mark.parametrize(
    ("row", "data", "trained"),
    [
        ({"prompt": "Who?", "completion": " Ada"}, {}, [" Ada</s>"]),
        ({"prompt": "Who?", "completion": " Ada</s>"}, {}, [" Ada</s>"]),
        ({"prompt": "Who?", "Answer": 42}, {"completion_column": "answer", "chat": True}, ["42<|im_end|>"]),
        ({"prompt": CHAT[:3], "completion": CHAT[3:]}, {}, ["Because.<|im_end|>"]),
        ({"prompt": [USER, REPLY | {"content": "It is"}], "completion": " Ada"}, {}, [" Ada<|im_end|>"]),
        ({"prompt": [*CHAT, USER], "completion": None}, {}, ["Ada.<|im_end|>", "Because.<|im_end|>"]),
        ({"prompt": CHAT[:2]}, {"final_assistant_message": "drop"}, ["Ada.<|im_end|>"]),
        ({"messages": [REPLY, *CHAT[2:]]}, {}, ["Because.<|im_end|>"]),
    ],
)
def test_each_form_of_row_trains_its_demonstration_alone(row, data, trained):
    tokenizer = real("qwen2_5")
    assert [text for _, text in turns(encoded([row], tokenizer, **data)[0], tokenizer)] == trained


def test_a_completion_is_not_merged_into_the_prompts_last_token():
    tokenizer = tiny.tokenizer()
    (t,) = encoded([{"prompt": "a", "completion": "b"}], tokenizer)[0].demonstration
    assert tokenizer.convert_ids_to_tokens([*t.prompt_ids, *t.completion_ids]) == ["<s>", "a", "b", "</s>"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "response": "b"}, r"no demonstration.*'response'.*data\.completion_column"),
        ({"prompt": "a", "completion": " "}, "completion is empty"),
        ({"prompt": "a", "completion": {"text": "b"}}, "must be a string or a list of messages"),
        ({"prompt": "a", "completion": [REPLY]}, "Set data.chat=true"),
        ({"prompt": [USER], "completion": [USER]}, "no message of the assistant"),
        ({"prompt": [USER, {"role": "gpt", "content": "b"}]}, "Rename it to 'assistant'"),
        ({"prompt": [USER, REPLY | {"content": ""}]}, "of the assistant is empty"),
    ],
)
def test_a_row_with_nothing_to_train_is_refused_by_its_number(row, message):
    with pytest.raises(UserError, match=f"row 2: .*{message}"):
        encoded([{"prompt": "a", "completion": "b"}, row], tiny.tokenizer())


def test_a_demonstration_beyond_the_context_is_refused_or_dropped_and_never_cut():
    rows = [{"prompt": "a", "completion": "c" * length} for length in (1, 97, 98, 2)]
    with pytest.raises(UserError, match="row 3: the prompt and its demonstration have 101 tokens"):
        encoded(rows, tiny.tokenizer(), 100)
    assert [prompt.row for prompt in encoded(rows, tiny.tokenizer(), 100, too_long="drop")] == [1, 2, 4]
