from datetime import datetime
from types import SimpleNamespace

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from rollgrad.config.data import DataConfig
from rollgrad.data import encode_prompts, read_rows
from rollgrad.data.chat_template import ChatTemplate
from rollgrad.data.prompt_format import with_question
from rollgrad.errors import UserError

TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'robot' %}{{ raise_exception('no robots') }}{% endif %}"
    "[{{ m.role }}{% if 'name' in m %} {{ m.name }}{% endif %}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
USER = {"role": "user", "content": "Q"}


def byte_tokenizer(adds="$A", template=TEMPLATE):
    vocabulary = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: n for n, token in enumerate(vocabulary)}, []))
    core.normalizer = normalizers.NFKC()
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single=adds, special_tokens=[("<s>", 0), ("</s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template)


def encode(source, tokenizer, limit=None, **data):
    config = DataConfig(**data)
    rows = read_rows(source, config, "data.train")
    return encode_prompts(rows, tokenizer, config, "data.train", max_prompt_tokens=limit)


def texts(source, tokenizer):
    return [tokenizer.decode(prompt.ids) for prompt in encode(source, tokenizer)]


def test_a_string_is_kept_a_chat_is_opened_and_a_begun_reply_is_continued():
    source = [" Q\n", [USER], [USER, {"role": "assistant", "content": "It is"}]]
    assert texts(source, byte_tokenizer()) == [" Q\n", "[user]Q</s>[assistant]", "[user]Q</s>[assistant]It is"]


@pytest.mark.parametrize("adds", ["<s> $A", "<s> $A </s>"])
@pytest.mark.parametrize("template", [TEMPLATE, "{{ bos_token }}" + TEMPLATE], ids=["plain", "with_bos"])
def test_each_prompt_has_exactly_one_bos(adds, template):
    assert texts(["Q", "<s>Q", [USER]], byte_tokenizer(adds, template)) == ["<s>Q", "<s>Q", "<s>[user]Q</s>[assistant]"]


def test_none_fields_from_arrow_change_nothing():
    records = [{"prompt": [USER]}, {"prompt": [{**USER, "name": "Ann"}]}]
    padded = [{"prompt": [{**USER, "name": None}]}, records[1]]
    tokenizer = byte_tokenizer()
    assert list(encode(datasets.Dataset.from_list(padded), tokenizer)) == list(encode(records, tokenizer))


def test_a_row_that_does_not_fit_is_named_or_dropped_and_counted(caplog):
    source = [{"prompt": "x" * (101 if row == 50 else 100), "n": row} for row in range(1, 301)]
    with pytest.raises(UserError, match=r"data.train row 50: the prompt has 101 tokens.*data.too_long=drop"):
        encode(source, byte_tokenizer(), 100)
    prompts = encode(source, byte_tokenizer(), 100, too_long="drop")
    assert len(prompts) == 299 and "dropped 1 of 300" in caplog.text
    assert [(prompt.row, prompt.columns["n"]) for prompt in prompts[48:50]] == [(49, 49), (51, 51)]
    with pytest.raises(UserError, match="every prompt"):
        encode(source, byte_tokenizer(), 99, too_long="drop")


TOKENIZERS = [byte_tokenizer("<s> $A", TEMPLATE.replace("{{ m.content }}", "{{ m.content }}" * n)) for n in (1, 5)]
TEXT = st.text("Qé😀ﷺ", min_size=1, max_size=20)


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(
    st.lists(TEXT | TEXT.map(lambda text: [{"role": "user", "content": text}]), max_size=8),
    st.integers(2, 200),
    st.sampled_from(TOKENIZERS),
)
def test_the_quick_length_check_keeps_what_tokenizing_everything_keeps(source, limit, tokenizer):
    fitting = [prompt for prompt in encode(["Q", *source], tokenizer) if len(prompt.ids) <= limit]
    assert list(encode(["Q", *source], tokenizer, limit, too_long="drop")) == fitting


def test_rows_that_surely_fit_are_not_rendered_at_the_start(monkeypatch):
    tokenizer, calls = byte_tokenizer(), []
    render = tokenizer.apply_chat_template
    monkeypatch.setattr(tokenizer, "apply_chat_template", lambda *a, **k: calls.append(a[0]) or render(*a, **k))
    assert len(encode("largest_number", tokenizer, 1000)) > 1000
    assert sum("largest" in str(chat) for chat in calls) == 1 and len(calls) < 20  # the others are trial chats


def test_rows_of_one_text_part_are_not_rendered_at_the_start_either(monkeypatch):
    tokenizer, calls = byte_tokenizer(), []
    render = tokenizer.apply_chat_template
    monkeypatch.setattr(tokenizer, "apply_chat_template", lambda *a, **k: calls.append(a[0]) or render(*a, **k))
    rows = [[{"role": "user", "content": [{"type": "text", "text": "Why?" * n}]}] for n in (1, 2, 3, 300)]
    assert len(encode(rows, tokenizer, 1000, too_long="drop")) == 3
    assert sum("Why?" in str(chat) for chat in calls) == 2


def test_a_chat_that_the_template_refuses_is_named_at_the_start():
    with pytest.raises(UserError, match=r"row 2: .*no robots"):
        encode([[USER], [{"role": "robot", "content": "Q"}]], byte_tokenizer())
    with pytest.raises(UserError, match="has no chat template"):
        encode([[USER]], byte_tokenizer(template=None))


def test_rows_with_other_template_options_are_not_taken_to_fit_because_an_earlier_one_did():
    tokenizer = byte_tokenizer(template="{{ preface }}" + TEMPLATE)
    source = [{"prompt": [USER], "chat_template_kwargs": {"preface": "x" * size}} for size in (1, 200)]
    assert [prompt.row for prompt in encode(source, tokenizer, 100, too_long="drop")] == [1]


@pytest.mark.parametrize("format", ["%d %b %Y", "%A, %B %-d at %H:%M", "100%% on %F%%d", "no codes", "%"])
@pytest.mark.parametrize("start", ["", "\n", "  {% if true %}\n{% endif %}"])
def test_a_template_reads_the_given_time_and_is_otherwise_unchanged(format, start, monkeypatch):
    started = datetime(2031, 3, 9, 14, 5)
    tokenizer = byte_tokenizer(template=start + "{% macro now() %}{{ strftime_now(f) }}{% endmacro %}<{{ now() }}>")
    rendered = ChatTemplate(tokenizer, {"f": format}, started).render([USER], {})
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: started))
    assert rendered == tokenizer.apply_chat_template([USER], tokenize=False, f=format)


def test_the_tool_use_variant_of_a_template_is_used_for_a_row_with_tools():
    tokenizer = byte_tokenizer(
        template={"default": "{{ strftime_now('%%') }}", "tool_use": "{{ tools[0].function.name }}"}
    )
    source = [{"prompt": [USER]}, {"prompt": [USER], "Tools": [{"name": "look"}]}]
    assert texts(source, tokenizer) == ["%", "look"]


def test_a_tools_column_that_the_prompt_template_uses_is_not_shown_twice(caplog):
    source, tokenizer = [{"q": "Q", "tools": '[{"name": "look"}]'}], byte_tokenizer()
    (prompt,) = encode(source, tokenizer, prompt_template="{tools} {q}")
    assert tokenizer.decode(prompt.ids).count("look") == 1 and not caplog.text


@pytest.mark.parametrize(
    ("endings", "warns"),
    [(["It is", "It is"], False), (["<think>"] * 2, False), (["It is 4."] * 2, True), (["Rome", "Oslo"], True)],
)
def test_a_prefill_is_told_from_an_answer(endings, warns, caplog):
    chats = [[USER | {"content": f"Q{n}"}, {"role": "assistant", "content": text}] for n, text in enumerate(endings)]
    encode(chats, byte_tokenizer())
    assert ("final_assistant_message" in caplog.text) == warns


def test_a_text_that_a_template_drops_from_a_later_row_is_named_once_when_the_row_is_used(caplog):
    tokenizer = byte_tokenizer(template=TEMPLATE.replace("m.content", "m.content.split('#')[0]"))
    list(encode([[USER], *[[USER | {"content": "Q # and more"}]] * 3], tokenizer))
    assert [record.message.partition(":")[0] for record in caplog.records] == ["data.train row 2"]


@pytest.mark.parametrize(
    ("roles", "after"), [("s", "s U"), ("s a", "s U a"), ("s u a u", "s u a U"), ("u a", "U a")], ids=str
)
def test_a_new_question_takes_the_place_of_the_last_one(roles, after):
    names = {"s": "system", "u": "user", "a": "assistant"}
    chat = with_question([{"role": names[letter], "content": letter} for letter in roles.split()], "U")
    assert [(m["role"], m["content"]) for m in chat] == [(names[letter.lower()], letter) for letter in after.split()]
