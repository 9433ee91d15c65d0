import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollgrad.errors import UserError
from rollgrad.sweep import run_sweep
from rollgrad.sweep.plan import Choice, folder_name, plan, split_values


def names(*overrides):
    return [one.name for one in plan("quickstart", overrides)[1]]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1e-5, 2e-5", ["1e-5", "2e-5"]),
        ("[1,4]", ["[1,4]"]),
        ("[1],[1,4]", ["[1]", "[1,4]"]),
        ("null,{},{a: 1, b: [2, 3]}", ["null", "{}", "{a: 1, b: [2, 3]}"]),
        ("'a,b',\"c,d\"", ["'a,b'", '"c,d"']),
        ("don't,won't", ["don't", "won't"]),
        ("'it''s, so',''", ["'it''s, so'", "''"]),
        (r'"a\",b","c\\",d', [r'"a\",b"', r'"c\\"', "d"]),
        ("[']', ','],[x]", ["[']', ',']", "[x]"]),
    ],
)
def test_only_commas_outside_brackets_and_quotes_split(text, values):
    assert split_values(text) == values


def test_names_hold_the_swept_keys_whatever_their_order_or_spelling():
    expected = [f"objective.simko={simko}+update.lr={lr}" for simko in ("null", "{}") for lr in ("1e-05", "0.001")]
    assert names("objective.simko=null,{}", "update.lr=1e-5,1e-3", "steps=3") == expected
    assert set(names("update.lr=0.001,0.00001,1", "objective.simko={ },~")) > set(expected)
    assert names("seed=0,1", "update.epochs=1,2")[0] == "update.epochs=1+seed=0"


def test_names_of_paths_keep_their_ends():
    first, second = names(f"model.name=/{'long/' * 30}SmolLM2,007")
    assert re.fullmatch(r"model\.name=[a-z-]+SmolLM2~\w{8}", first)
    assert second.startswith("model.name=007~")


def test_values_may_be_lists_of_files_globs_and_slices(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = plan("quickstart", ["data.train=[a.csv,b.csv],*.csv,me/set:train[:10%],a.csv[:5]"])[1]
    expected = [[f"{tmp_path}/a.csv", f"{tmp_path}/b.csv"], f"{tmp_path}/*.csv", "me/set:train[:10%]"]
    assert [run.config.data.train for run in runs] == [*expected, f"{tmp_path}/a.csv[:5]"]
    assert len({run.name for run in runs}) == 4


ODD = ["a", "A", "a.", "a ", "a/b", "a-b", "../..", "1", 1, 1.5, "null", None, "{}", {}, [], "", "é", "x" * 300, "-"]


@settings(max_examples=20)
@given(st.lists(st.text() | st.sampled_from(ODD), max_size=6), st.integers(1, 6))
def test_names_are_safe_and_differ_even_without_case(values, keys):
    values = list({repr(value): value for value in [*ODD, "x" * 301, *values]}.values())
    fixed = [Choice(f"a.key.{number}", "y" * 50, {}) for number in range(keys)]
    made = [folder_name([*fixed[1:3], Choice("a.key.2b", value, {}), *fixed[3:]]) for value in values]
    assert len({name.lower() for name in made}) == len(values)
    assert all(re.fullmatch(r"\w[\w.=+~{}-]{0,149}(?<!\.)", name, re.ASCII) for name in made)


def test_a_secret_stays_out_of_names():
    made = names("rewards=[{function: f, args: {token: hunter2}}],[{function: f, args: {token: hunter3}}]")
    assert len(set(made)) == 2
    assert "hunter" not in "".join(made)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["sead=0,1"], "Did you mean seed?"),
        (["seed=0,1", "stpes=3"], "Did you mean steps?"),
        (["seed"], "is not an override"),
        (["=0,1"], "is not an override"),
        (["eval.k=[1],[1,4"], "not valid YAML"),
        (["seed=0,1,"], "empty value"),
        (["update.lr=1e-5,0.00001"], "twice"),
        (["seed=0,1", "seed=2"], "seed comes twice"),
        (["objective.simko=true,{}"], "two values of objective.simko mean the same"),
        (["out=a,b"], "one folder"),
        (["steps=0,-1"], "No combination can run"),
        ([f"{key}={','.join(map(str, range(1, 200)))}" for key in ("seed", "steps")], "39,601 runs"),
    ],
)
def test_a_mistake_in_the_whole_sweep_is_refused_before_anything_is_written(overrides, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=re.escape(message)):
        run_sweep("quickstart", overrides)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("out", "message"), [(".", "holds a single run"), ("run.json", "cannot make the folder")])
def test_an_out_that_is_something_else_is_refused(tmp_path, out, message):
    (tmp_path / "run.json").touch()
    with pytest.raises(UserError, match=message):
        run_sweep("quickstart", ["seed=0,1", f"out={tmp_path / out}"])


def test_torchrun_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserError, match="cannot run under torchrun"):
        run_sweep("quickstart", ["seed=0,1"])


def test_a_mistake_is_reported_without_loading_torch():
    program = (
        "import sys, atexit, rollgrad.sweep as s; atexit.register(lambda: print('torch' in sys.modules));"
        "s.run_sweep('quickstart', ['x=1,2'])"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "False\n"
