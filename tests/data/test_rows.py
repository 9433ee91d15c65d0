import json
import re
import tracemalloc

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from rollgrad.config.data import DataConfig
from rollgrad.data import read_rows
from rollgrad.errors import UserError

RECORDS = [{"prompt": "Café, or tea?", "answer": "007"}, {"prompt": 'Say "a;b"\nagain', "answer": "1.50"}]
EXPECTED = [(record["prompt"], {"answer": record["answer"]}) for record in RECORDS]
CSV = 'prompt,answer\n"Café, or tea?",007\n"Say ""a;b""\nagain",1.50\n'
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)
USER = {"role": "user", "content": "Q"}


def read(source, key="data.train", **data):
    return list(read_rows(source, DataConfig(**data), key))


def separated(separator):
    return CSV.replace("prompt,", f"prompt{separator}").replace('",', f'"{separator}')


@pytest.fixture
def write(tmp_path):
    def write(name, text, encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return str(tmp_path / name)

    return write


FILES = {
    "clean.csv": CSV,
    "upper.CSV": CSV,
    "bom.csv": "\ufeff" + CSV,
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "semicolons.csv": separated(";"),
    "pipes.csv": separated("|"),
    "tabs.csv": separated("\t"),
    "tabs.tsv": separated("\t"),
    "spaced.csv": separated(", "),
    "hint.csv": "sep=;\n" + separated(";"),
    "title.csv": 'My "prompts", 2026\n\n' + CSV,
    "title_like_a_header.csv": "Prompt,\n" + CSV,
    "blank_rows.csv": "\n,\n" + CSV.replace("007\n", "007\n\n , \n") + ",\n",
    "header_case.csv": CSV.replace("prompt,answer", " Prompt,ANSWER "),
    "repeated_header.csv": CSV.replace("007\n", "007\nprompt,answer\n"),
    "trailing_separators.csv": CSV.replace("answer", "answer,").replace("007", "007,"),
    "index_column.csv": ',prompt,answer\n0,"Café, or tea?",007\n1,"Say ""a;b""\nagain",1.50\n',
    "clean.jsonl": JSONL,
    "key_case.jsonl": JSONL.replace('"prompt"', '"Prompt "').replace('"answer": "1', '"Answer": "1'),
    "array.jsonl": json.dumps(RECORDS),
    "indented.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "array.json": json.dumps(RECORDS, indent=2),
    "lines.json": JSONL,
    "trailing_comma.json": json.dumps(RECORDS, indent=2).replace("}\n]", "},\n]"),
    "joined_arrays.json": "".join(f"[{json.dumps(record)},]" for record in RECORDS),
    "no_break_spaces.json": json.dumps(RECORDS).replace("}, {", "},\xa0{"),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
}


@pytest.mark.parametrize("name", FILES)
def test_each_way_of_saving_gives_the_same_rows(write, name):
    assert read(write(name, FILES[name])) == EXPECTED


def test_what_is_forgiven_between_json_rows_is_kept_inside_their_text(write):
    prompt = 'a "[1,]"\xa0\\'
    assert read(write("d.json", f"[{json.dumps(prompt, ensure_ascii=False)},]")) == [(prompt, {})]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_that_shows_its_encoding_ignores_data_encoding(write, encoding):
    assert read(write("d.csv", CSV, encoding), encoding="cp1252") == EXPECTED


def test_an_old_encoding_is_named_and_can_be_set(write):
    path = write("d.csv", CSV, "cp1252")
    with pytest.raises(UserError, match=r"line 2 is not utf-8.*data\.encoding"):
        read(path)
    assert read(path, encoding="cp1252") == EXPECTED


def test_parquet_lists_and_data_sets_give_the_same_rows(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "d.parquet")
    data_set = datasets.Dataset.from_list(RECORDS)
    datasets.DatasetDict(test=data_set).save_to_disk(tmp_path / "saved")
    for source in (tmp_path / "d.parquet", RECORDS, data_set, data_set.with_format("numpy"), f"{tmp_path}/saved:test"):
        assert read(source) == EXPECTED
    assert read(["a", [USER]]) == [("a", {}), ([USER], {})]


@pytest.mark.parametrize(
    ("name", "config", "split"),
    [("me/set", None, "train"), ("me/set:dev", None, "dev"), ("me/set:en:dev", "en", "dev")],
)
def test_a_hub_name_carries_config_and_split(monkeypatch, name, config, split):
    hub = {("me/set", config, split): datasets.Dataset.from_list(RECORDS)}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, config, split: hub[name, config, split])
    assert read(name) == EXPECTED
    with pytest.raises(UserError, match="cannot load the data set me/other"):
        read("me/other")


def test_evaluation_never_falls_back_on_the_training_split():
    with pytest.raises(UserError, match="name the split"):
        read("me/set", "data.eval")


def test_a_column_that_some_rows_lack_is_none_there():
    rows = read_rows([{"prompt": "a"}, {"prompt": "b", "x": 1, "X": 2}], DataConfig(), "data.train")
    assert rows.columns == ("x", "X")
    assert list(rows) == [("a", {"x": None, "X": None}), ("b", {"x": 1, "X": 2})]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("d.csv", "question,answer\na,b\n", r"no column prompt; the columns are \['question', 'answer'\]"),
        ("d.csv", "Sheet 1;\n;\nquestion;answer\na;b\n", r"the columns are \['question', 'answer'\]"),
        ("d.csv", "prompt,Prompt\na,b\n", "two columns called prompt"),
        ("d.csv", 'prompt,answer\n"a\nb",c\nd, e,f\n', r"line 4 has 3 cell\(s\) and the header has 2"),
        ("d.csv", "prompt,answer\na,b\nTotal: 1 row\n", r"line 3 has 1 cell"),
        ("d.csv", 'prompt,answer\n"a,b\nc,d\n', "line 2 has a quote that is not closed"),
        ("d.csv", "prompt,answer\na,b\n,c\n", r"row 2 \(line 3\): the prompt is empty"),
        ("d.csv", "prompt,answer\n", "has no rows"),
        ("d.csv", "", "has no rows"),
        ("d.jsonl", "\n", "has no rows"),
        ("d.jsonl", '{"prompt": "a"}\n{"question": "b"}', "row 2: there is no column prompt"),
        ("d.jsonl", r'{"prompt": "\ud83d"}', "half of a character"),
        ("d.jsonl", '{"prompt": "a", "x": ' + "[" * 70 + "]" * 70 + "}", "nested more than 64 levels"),
        ("d.json", '[{"prompt": "a"},\n{"prompt": "b"}', "line 2 is not valid JSON"),
        ("d.json", "[1]", "row 1: expected an object"),
        ("d.json", '{"train": [{"prompt": "a"}], "test": [{"prompt": "b"}]}', "several lists of rows"),
        ("d.parquet", "text", "as Parquet"),
        ("d.xlsx", "text", "Save it as .jsonl"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(write, name, text, message):
    with pytest.raises(UserError, match=f"^data.train.*{message}"):
        read(write(name, text))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("folder/missing.jsonl", "there is no file"),
        ("largest_numbr", "Did you mean largest_number"),
        (3, "expected a file"),
        ([], "has no rows"),
        (["a", " \n"], "row 2: the prompt is empty"),
        ([{"prompt": []}], "the prompt is empty"),
        ([[{"role": "user", "content": ""}]], "the prompt is empty"),
        ([{"prompt": 7}], "must be a string or a list of messages"),
        ([[{"from": "function_call", "value": "Q"}]], "is not a message"),
        ([[{"role": "user", "text": "Q"}]], "has no text"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(RECORDS)), "has the splits train"),
        (datasets.Dataset.from_list(RECORDS).to_iterable_dataset(), "streamed"),
    ],
)
def test_a_bad_source_is_refused_with_the_cause(source, message):
    with pytest.raises(UserError, match=f"^data.train.*{message}"):
        read(source)


def test_a_file_or_row_over_its_limit_is_refused(write, monkeypatch):
    monkeypatch.setattr("rollgrad.data.rows.MAX_ROW", 20)
    with pytest.raises(UserError, match=r"row 1: .*the limit is 20"):
        read(write("d.jsonl", JSONL))
    monkeypatch.setattr("rollgrad.data.file_formats.MAX_FILE", 20)
    with pytest.raises(UserError, match="over the limit of 20 bytes"):
        read(write("d.jsonl", JSONL))


def test_messages_written_into_a_cell_get_a_warning(write, caplog):
    read(write("d.tsv", f"prompt\n{json.dumps([USER])}\n"))
    assert "look like messages" in caplog.text


def test_a_template_and_a_system_prompt_make_a_chat():
    system = {"role": "system", "content": "Be brief."}
    row = {"Question": "Q", "answer": "4"}
    assert read([row], prompt_template="{question}", system_prompt="Be brief.") == [([system, USER], row)]
    assert read([row], prompt_template="{question}") == [([USER], row)]
    assert read([row], prompt_template="Q: {question}\nA:", chat=False) == [("Q: Q\nA:", row)]
    assert read([row], prompt_column="question", chat=True) == [([USER], {"answer": "4"})]
    assert read([[system, USER]], system_prompt="Another.") == [([system, USER], {})]


def test_a_template_finds_a_column_with_a_space_as_a_reward_does(write):
    ((prompt, _),) = read(write("d.csv", "Word Problem\nQ\n"), prompt_template="{word_problem}", chat=False)
    assert prompt == "Q"


def test_a_template_leaves_other_braces_alone():
    template = r'{q} \boxed{} \boxed{answer} \boxed{{}} {{answer}} {"a": 1}'
    ((prompt, _),) = read([{"q": "{answer}", "answer": "4"}], prompt_template=template, chat=False)
    assert prompt == r'{answer} \boxed{} \boxed{answer} \boxed{} {answer} {"a": 1}'


@pytest.mark.parametrize(
    ("template", "message"), [("{{q}}", "names no column"), ("{z}", "names the column z"), ("{e}", "e is empty")]
)
def test_a_template_that_cannot_be_filled_is_refused(template, message):
    with pytest.raises(UserError, match=message):
        read([{"q": "Q", "e": None}], prompt_template=template)


def test_rows_of_a_file_are_not_held_in_memory(write, monkeypatch):
    monkeypatch.setattr("rollgrad.data.rows.IN_MEMORY", 1000)
    path = write("d.jsonl", "".join(json.dumps({"prompt": f"{n}" + "x" * 2000}) + "\n" for n in range(2000)))
    tracemalloc.start()
    rows = read_rows(path, DataConfig(), "data.train")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 500_000
    assert rows[-1][0].startswith("1999x")


@pytest.mark.parametrize(
    ("name", "key", "warns"),
    [
        ("largest_number[:2]", "data.eval", True),
        ("word_sentences", "data.eval.words", True),
        ("largest_number:train[:2]", "data.eval", False),
        ("largest_number:test", "data.eval", False),
        ("largest_number[:2]", "data.train", False),
    ],
)
def test_evaluating_on_a_tasks_training_rows_by_default_is_warned_of(name, key, warns, caplog):
    assert read(name, key)
    assert ("is the task's training rows" in caplog.text) == warns


def test_largest_number_has_a_balanced_held_out_split():
    def questions(name):
        found = []
        for (user, assistant), columns in read(name):
            shown = re.fullmatch(r"Which is the largest number: (\d\d), (\d\d), (\d\d), (\d\d)\?", user["content"])
            assert assistant == {"role": "assistant", "content": "The answer is"}
            assert len(set(shown.groups())) == 4 and columns == {"answer": max(shown.groups())}
            found.append(shown.groups())
        return found

    train, test = questions("largest_number"), questions("largest_number:test")
    assert not set(map(frozenset, train)) & set(map(frozenset, test))
    assert sorted(numbers.index(max(numbers)) for numbers in test) == sorted([0, 1, 2, 3] * 16)
