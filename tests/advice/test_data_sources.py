"""Each cure that a message about a data source or its file names is followed, and works."""

import gzip
import json
import re
from pathlib import Path
from unittest import mock

import datasets
import pytest

from rollgrad import UserError
from rollgrad.data import gym, read_rows
from rollgrad.recipes import configure

ROW = '{"prompt": "a"}\n'
ROWS = datasets.Dataset.from_list([{"prompt": "a"}])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("parts").mkdir()
    ROWS.to_parquet("parts/0.parquet")
    Path("a.jsonl").write_text(ROW)
    Path("b.jsonl").write_text(ROW)


def read(source, key="train", **data):
    config = configure({"model": "m", "rewards": ["f"], "data": {key: source, **data}}, []).data
    return list(read_rows(getattr(config, key), config, f"data.{key}"))


def file(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


# A file's name and content, the advice, and what the cure changes: the name, the content or a key of `data`.
FILES = [
    ("d.txt", ROW, "Save it as .jsonl", {"name": "d.jsonl"}),
    ("d.jsonl.gz", ROW, "remove .gz from its name", {"name": "d.jsonl"}),
    ("d.jsonl.gz", gzip.compress(ROW.encode())[:-9], "Copy it again", {"content": gzip.compress(ROW.encode())}),
    ("d.csv", b"prompt\ncaf\xe9", "set data.encoding (cp1252", {"encoding": "cp1252"}),
    ("d.csv", b"prompt\ncaf\xe9", "Save it as UTF-8", {"content": "prompt\ncafé"}),
    ("d.csv", "question\na", "data.prompt_column", {"prompt_column": "question"}),
    ("d.csv", "question\na", "braces of data.prompt_template", {"prompt_template": "{question}"}),
    ("d.csv", "prompt,x,X\na,b,c", "Rename one", {"content": "prompt,x,y\na,b,c"}),
    ("d.csv", "prompt,x\na,b,c", "Put quotes around a cell", {"content": 'prompt,x\n"a,b",c'}),
    ("d.csv", "prompt,x\na", "Fill or remove it", {"content": "prompt,x\na,b"}),
    ("d.csv", 'prompt\n"a" b', 'each quote inside it as ""', {"content": 'prompt\n"""a"" b"'}),
    ("d.jsonl", ROW + ROW.strip() + ROW, "Write one object a line", {"content": ROW * 3}),
    ("d.jsonl", ROW + '"b"', "Write one {...} object", {"content": ROW * 2}),
    ("d.jsonl", '{"prompt": "a", "x": 1, "x ": 2}', "Rename one", {"content": '{"prompt": "a", "x": 1, "y": 2}'}),
    ("d.jsonl", ROW + ROW + "\0\n", "Save it as UTF-8 text", {"content": ROW}),
    ("d.jsonl", ROW.encode("utf-16")[:-1], "Save it as UTF-8", {"content": ROW}),
    ("d.jsonl", f'{{"prompt": "a", "x": {"[" * 200}{"]" * 200}}}', "Flatten it", {"content": ROW}),
    ("d.json", f'{{"a": [{ROW}], "b": [{ROW}]}}', "a file of its own", {"content": f'{{"a": [{ROW}]}}'}),
]


@pytest.mark.parametrize(("name", "content", "advice", "cure"), FILES, ids=[row[2] for row in FILES])
def test_the_cure_for_a_file_works(name, content, advice, cure):
    with pytest.raises(UserError, match=re.escape(advice)):
        read(file(name, content))
    data = {"name": name, "content": content} | cure
    assert read(file(data.pop("name"), data.pop("content")), **data)


@pytest.mark.parametrize(
    ("source", "advice", "cure"),
    [
        ("a.jsonl,b.jsonl", "as a list: [a.jsonl, b.jsonl]", ["a.jsonl", "b.jsonl"]),
        ("a.jsonl:test", "a.jsonl[:100]", "a.jsonl[:100]"),
        ("a.jsonl[:0.5]", "as in [:100]", "a.jsonl[:100]"),
        (["a.jsonl", "parts"], "parts/*.parquet", ["a.jsonl", "parts/*.parquet"]),
        (["example.json"], "write each as a row: {prompt: ...}", [{"prompt": "example.json"}]),
        ("review_opening", "Did you mean review_openings?", "review_openings"),
        (datasets.DatasetDict(train=ROWS), "Give one of them", ROWS),
        (ROWS.to_iterable_dataset(), "list(data_set.take(n))", list(ROWS.to_iterable_dataset().take(1))),
        ({"prompt": ["a"]}, "a list of rows", [{"prompt": "a"}]),
        (
            [{"prompt": "a", f"c{number}": 1} for number in range(1002)],
            "Put the keys that vary inside one column",
            [{"prompt": "a", "c": {f"c{number}": 1}} for number in range(1002)],
        ),
    ],
)
def test_the_cure_for_a_source_works(source, advice, cure):
    with pytest.raises(UserError, match=re.escape(advice)):
        read(source)
    assert read(cure)


@pytest.mark.parametrize(
    ("source", "advice", "cure"),
    [
        (["a.jsnl"], "write each as a row", [{"prompt": "a.jsnl"}]),
        (["a.jsonl", "[ab].jsonl"], "a.jsonl more than once", ["a.jsonl", "b.jsonl[:1]"]),
        (["parts/*", "?.jsonl"], "b.jsonl, which is in data.eval. Name only the training files", "a.jsonl"),
        ([json.dumps([{"role": "user", "content": "a"}])], "Use JSON Lines", [[{"role": "user", "content": "a"}]]),
    ],
)
def test_the_cure_for_a_warning_ends_it(source, advice, cure, caplog):
    read(source, eval="b.jsonl")
    assert advice in caplog.text
    caplog.clear()
    read(cure, eval="b.jsonl")
    assert not caplog.text


def test_the_cures_for_a_split_work(monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", lambda name, config, split: {"test": ROWS}[split])
    datasets.DatasetDict(train=ROWS, test=ROWS).save_to_disk("saved")
    for name, advice in {"me/set": "as in me/set:test", "saved": "name:split", "me/set:a:b:c": "me/set:split"}.items():
        with pytest.raises(UserError, match=advice):
            read(name, "eval")
        assert read(name.partition(":")[0] + ":test", "eval")


def test_the_cures_for_a_size_work(monkeypatch, tmp_path):
    monkeypatch.setattr("rollgrad.data.file_formats.MAX_JSON_FILE", 100)
    with pytest.raises(UserError, match="Use JSON Lines"):
        read(file("d.json.gz", gzip.compress(json.dumps([{"prompt": "a"}] * 50, indent=1).encode())))
    assert len(read(file("d.jsonl", ROW * 50))) == 50
    monkeypatch.setattr("rollgrad.data.rows.MAX_ROW", 500)
    with pytest.raises(UserError, match="Shorten or remove it"):
        read(file("e.csv", "prompt\n" + "a" * 500))
    assert read(file("e.csv", "prompt\n" + "a" * 100))
    monkeypatch.setattr("rollgrad.data.file_formats.MAX_FILE", 20)
    with pytest.raises(UserError, match="Split it into several files"):
        read("d.jsonl")
    monkeypatch.setattr("rollgrad.data.rows.IN_MEMORY", 1)
    monkeypatch.setattr("tempfile.tempdir", "missing")
    with pytest.raises(UserError, match="Set TMPDIR"):
        read(["a.jsonl", "b.jsonl"])
    monkeypatch.setattr("tempfile.tempdir", None)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert len(read(["a.jsonl", "b.jsonl"])) == 2


def test_the_cures_for_a_gym_task_work():
    pytest.importorskip("reasoning_gym")
    for name, options, advice in [
        ("chain_sum", {}, "is written reasoning_gym:NAME"),
        ("a.jsonl", {"size": 3}, "for a task such as reasoning_gym:chain_sum"),
        ("reasoning_gym:chain_sun", {}, "Did you mean chain_sum?"),
        ("reasoning_gym:chain_sum:dev", {}, "has the splits train and test"),
        ("reasoning_gym:chain_sum", {"size": 3, "min_terms": 0}, "Check data.options"),
        ("reasoning_gym:chain_sum", {"size": 3, "min_terms": 1, "max_terms": 1, "max_digits": 1}, "Widen it"),
        ("reasoning_gym:chain_sum", {"sise": 3}, "Did you mean size?"),
        ("reasoning_gym:chain_sum", {"size": 10**9}, "the limit is 10,000,000. Lower it"),
    ]:
        # In this process, as starting another takes seconds.
        with mock.patch.object(gym, "_reproducible_split", gym._split), pytest.raises(UserError) as error:
            read(name, options=options)
        assert advice in str(error.value)
    assert len(read("reasoning_gym:chain_sum:train[:2]", options={"size": 3})) == 2
