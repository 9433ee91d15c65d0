"""A data source gives the rows that its name says, and never its own name as a prompt."""

import bz2
import gzip
import json
import lzma
import re
from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet
import pytest
import yaml
from typer.testing import CliRunner

import rollgrad
from rollgrad import UserError
from rollgrad.cli.commands import app

WORDS = ["ant", "bee", "cow", "dog", "eel", "fox", "gnu", "hen", "jay", "owl"]
ROWS = [{"prompt": word, "answer": word.upper()} for word in WORDS]
COMPRESS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda raw: pyarrow.compress(raw, "zstd", asbytes=True),
}


def write(name, rows):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if ".parquet" in name:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif ".csv" in name or ".tsv" in name:
        separator = "," if ".csv" in name else "\t"
        path.write_text("".join(separator.join(cells) + "\n" for cells in [rows[0], *(r.values() for r in rows)]))
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows) if ".jsonl" in name else json.dumps(rows))
    path.write_bytes(COMPRESS.get(path.suffix, bytes)(path.read_bytes()))
    return name


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    write("b.parquet", ROWS[4:])
    write("a.parquet", ROWS[:4])
    write("all.jsonl", ROWS)


@pytest.fixture
def read(keys):
    """The arguments that a reward gets for a source's rows, in their order."""

    def read(source, config=None):
        def spy(completions, **columns):
            seen.update(columns)
            return [0.0] * len(completions)

        seen = {}
        changes = {"rewards": [spy], "eval": {"samples": 1}, "sampling": {"max_new_tokens": 1}, "model": keys["model"]}
        rollgrad.evaluate(config or {"data": {"eval": source}}, **changes)
        return seen

    return read


@pytest.mark.parametrize("source", [["a.parquet", "b.parquet"], "*.parquet", "all.jsonl.gz", "folder:train[:10]"])
def test_training_sees_the_rows_of_a_list_a_glob_a_compressed_file_and_a_slice(keys, source):
    def spy(prompts, **_):
        seen.update(prompts)
        return list(range(len(prompts)))

    seen = set()
    write("all.jsonl.gz", ROWS)
    write("folder/train.jsonl", [*ROWS, {"prompt": "no", "answer": "NO"}])
    rollgrad.train(keys, data=source, rewards=[spy], rollout={"prompts": 11, "group_size": 2}, steps=1, progress=False)
    assert seen == set(WORDS)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (["b.parquet", "a.parquet"], WORDS[4:] + WORDS[:4]),
        ((Path("a.parquet"), "b.parquet"), WORDS),
        (["a.parquet"], WORDS[:4]),
        (Path("[ab].parquet"), WORDS),
        (["?.parquet", "all.jsonl[:1]"], [*WORDS, "ant"]),
        ("all.jsonl[2:4]", WORDS[2:4]),
        ("all.jsonl:train[-2:]", WORDS[-2:]),
        ("*.parquet[30%:60%]", WORDS[3:6]),
        ("review_openings:test[:1]", ["The restaurant was"]),
    ],
)
def test_files_are_read_in_a_stated_order(read, source, expected):
    assert read(source)["prompts"] == expected


def test_every_format_may_be_compressed_and_formats_may_be_mixed(read):
    names = [
        write(f"rows{kind}{way}", ROWS[:2])
        for kind in (".jsonl", ".json", ".csv", ".tsv", ".parquet")
        for way in COMPRESS
    ]
    Path("pandas.parquet.gzip").write_bytes(Path(write("plain.parquet", ROWS[:2])).read_bytes())
    assert read([*names, "pandas.parquet.gzip"])["answer"] == ["ANT", "BEE"] * 21


@pytest.mark.parametrize("part", ["[:3]", "[-3:]", "[25%:]", "[:-15%]", "[8:100]"])
def test_a_slice_takes_the_rows_that_datasets_takes(read, part):
    write("folder/test.jsonl", ROWS)
    datasets.DatasetDict(test=datasets.Dataset.from_list(ROWS)).save_to_disk("saved")
    expected = list(datasets.load_dataset("folder", split=f"test{part}")["prompt"])
    for name in ("folder:test", "saved:test", "all.jsonl"):
        assert read(name + part)["prompts"] == expected


@pytest.mark.parametrize(
    ("name", "asked"),
    [
        ("me/set:test[:5]", ("me/set", None, "test[:5]")),
        ("me/set:en:test[10%:20%]", ("me/set", "en", "test[10%:20%]")),
        ("me/set:test[:5]+dev", ("me/set", None, "test[:5]+dev")),
    ],
)
def test_a_slice_of_a_hub_data_set_reaches_datasets(read, monkeypatch, name, asked):
    hub = {asked: datasets.Dataset.from_list(ROWS)}
    monkeypatch.setattr(datasets, "load_dataset", lambda path, name, split: hub[path, name, split])
    assert read(name)["prompts"] == WORDS


def test_brackets_in_a_real_name_are_no_wildcard(read):
    write("v[1]/rows[1].jsonl", ROWS[:1])
    write("v[1]/rows1.jsonl", ROWS[1:2])
    write("v1/rows1.jsonl", ROWS[2:3])
    write("v[1]/deep/er/rows.jsonl", ROWS[3:4])
    assert read(["v[1]/rows[1].jsonl"])["prompts"] == ["ant"]
    assert read("v[1]/**/*")["prompts"] == ["dog", "bee", "ant"]


@pytest.mark.parametrize("source", ["[my a.csv, b.jsonl]", "'*[al].*[vl]'"])
def test_names_in_a_config_file_are_relative_to_it(read, source):
    write("my [project]/my a.csv", ROWS[:1])
    write("my [project]/b.jsonl", ROWS[1:2])
    Path("my [project]/run.yaml").write_text(f"data:\n  eval: {source}\n")
    assert read(None, "my [project]/run.yaml")["prompts"] == (["ant", "bee"] if "my" in source else ["ant"])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (["a.parquet", "c.parquet"], "there is no file .*c.parquet"),
        (["a.parquet", "b.parqet"], "there is no file .*b.parqet"),
        (["a.parquet", "b"], "there is no file .*/b"),
        (["c.parquet", "d d.parquet"], "there is no file .*c.parquet"),
        (["a.parquet", "c-*.parquet"], r"no file matches .*c-\*.parquet"),
        ("train-*", r"no file matches .*train-\*"),
        ("all.jsonl[10:50%]", "is not a slice"),
        ("all.jsonl[50:]", "has no rows"),
    ],
)
def test_a_name_that_finds_nothing_is_refused(read, source, message):
    with pytest.raises(UserError, match=message):
        read(source)


@pytest.mark.parametrize(
    "source", [["a.parquet", "why not", "so what"], ["a.parqet", "b.parqet"], ["me/set", "me/two"]]
)
def test_prompts_that_look_like_names_get_a_warning(read, source, caplog):
    assert read(source)["prompts"] == source
    assert f"{source[0]!r} looks like the name of a file" in caplog.text


def test_a_list_of_a_folders_splits_gets_a_warning(read, tmp_path, monkeypatch, caplog):
    (tmp_path / "sums").mkdir()
    monkeypatch.chdir(tmp_path)
    read(["sums:train", "sums:test"])
    assert "'sums:train' looks like the name" in caplog.text


def test_ordinary_prompts_stay_prompts(read, caplog):
    for source in (["read a.parquet", "why", "hello."], ["1/2", "3.5", "2*3"]):
        assert read(source)["prompts"] == source
    assert "looks like" not in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("z.jsonl", '\n{"prompt": "a"}\n{"prompt": ""}', "row 6 ({} line 3): the prompt is empty"),
        ("z.jsonl", '{"prompt": "a"}\n{', "{} line 2 is not valid JSON"),
        ("z.json", '["a", 7]', "row 6 ({} row 2): expected an object"),
        ("z.csv", "question\na\n", "{}: there is no column prompt"),
    ],
)
def test_an_error_names_the_file_and_its_line(read, name, text, message):
    Path(name).write_text(text)
    with pytest.raises(UserError, match=re.escape(message.format(Path(name).absolute()))):
        read(["a.parquet", name])


def test_a_file_that_lacks_a_column_or_has_no_rows_is_named(read, caplog):
    Path("empty.jsonl").touch()
    source = [
        write("c.csv", [{"Prompt": "ant", "Answer": "ANT"}]),
        "empty.jsonl",
        write("d.jsonl", [{"prompt": "bee"}]),
    ]
    assert read(source)["answer"] == ["ANT", None]
    assert "d.jsonl lacks the columns ['answer']" in caplog.text
    assert "empty.jsonl has no rows" in caplog.text


@pytest.mark.parametrize("name", [*(f"rows.jsonl{way}" for way in COMPRESS), "rows.parquet.gz", "rows.csv.gz"])
def test_a_truncated_file_is_refused(read, name):
    path = Path(write(name, ROWS))
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(UserError, match=f"{name} is cut short"):
        read(name)


def test_parquet_in_verls_form_gives_plain_values(read):
    row = {
        "data_source": "letters",
        "prompt": [{"role": "user", "content": "why"}],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": ["7", "seven"]},
        "extra_info": {"split": "train", "index": 0},
    }
    seen = read([write("verl.parquet", [row])])
    assert json.dumps([seen[name.replace("prompt", "prompts")][0] for name in row]) == json.dumps(list(row.values()))


@pytest.mark.parametrize("value", ["[a.parquet, b.parquet]", "*.parquet", "all.jsonl[:50%]"])
def test_a_run_from_the_command_line_resumes_from_its_saved_config_in_another_folder(keys, value, monkeypatch):
    Path("run.yaml").write_text(yaml.safe_dump(keys | {"data": None, "rewards": ["tests.plain.tiny:vowels"]}))
    done = CliRunner().invoke(app, ["train", "run.yaml", f"data.train={value}", "steps=1"])
    assert done.exit_code == 0, done.output
    monkeypatch.chdir(keys["out"])
    assert len(rollgrad.train("config.yaml", steps=2, progress=False).metrics) == 2


def test_a_glob_that_has_gained_a_file_is_another_experiment(keys):
    rollgrad.train(keys, data="*.parquet", steps=1, progress=False)
    write("c.parquet", ROWS)
    with pytest.raises(UserError, match=r"data\.train is not what the run"):
        rollgrad.train(keys, data="*.parquet", progress=False)
