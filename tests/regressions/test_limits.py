"""An absurd number is refused at once with its limit, and large input takes linear time."""

import json
import signal
import sys

import pytest
from typer.testing import CliRunner

import rollgrad
from rollgrad import UserError
from rollgrad.cli.commands import app
from tests.plain.replaying import line, write_lines


@pytest.mark.parametrize(
    "changes",
    [
        {"rollout.group_size": 10**9},
        {"rollout.prompts": 10**9},
        {"update.epochs": 10**9},
        {"eval.samples": 10**9},
        {"steps": 10**18},
        {"rollout.max_staleness": 10**9},
        {"rollout.resample": 10**9},
        {"rollout.prompts": 10**4, "rollout.group_size": 10**4},
        {"rollout.prompts": 10**5, "rollout.max_staleness": 100},
        {"rollout.prompts": 1000, "update.minibatches": 1000, "update.epochs": 10**4},
        {"objective.clip_high": 1e308},
        {"objective.correction.high": 1e308},
        {"rollout.cache_gb": 1e308},
        {"sampling.temperature": 1e-300},
        {"sampling.temperature": 1e-38},
        {"checkpoint.every": 10**30},
    ],
    ids=str,
)
def test_an_absurd_number_is_refused_with_its_key_and_limit(keys, changes):
    with pytest.raises(UserError, match=f"{list(changes)[-1]}.* limit"):
        rollgrad.Trainer(keys, **changes)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"step": 10**9}, "`step` is 1,000,000,000.* limit is"), ({"reward": -1e308}, ".* at most 1e")],
)
def test_an_absurd_number_in_a_rollouts_file_is_refused_with_its_line(keys, tmp_path, change, message):
    path = write_lines(tmp_path / "r.jsonl", [line([7], 1.0), line([8], 0.0) | change])
    with pytest.raises(UserError, match=f"line 2: {message}"):
        rollgrad.Trainer(keys, rollout={"engine": "replay", "path": path})


def test_a_sweep_of_too_many_values_is_refused_before_they_are_parsed():
    done = CliRunner().invoke(app, ["sweep", "quickstart", f"seed=0,{','.join(map(str, range(19_999)))}"])
    assert "20,000 runs" in done.output


def calls(function):
    """How many functions it calls, with those written in C."""

    def count(frame, event, argument):
        nonlocal total
        total += 1

    total = 0
    sys.setprofile(count)
    try:
        function()
    finally:
        sys.setprofile(None)
    return total


@pytest.fixture
def hang_guard():
    """Fails a test after 30 s of CPU time."""
    before = signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail("It hangs."))
    signal.setitimer(signal.ITIMER_VIRTUAL, 30)
    yield
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, before)


def test_a_wide_csv_file_is_read_whole(keys, tmp_path, hang_guard):
    """It takes about a second, and minutes if each column is compared with all before it."""
    names = ["prompt", *(f"c{number}" for number in range(150_000))]
    (tmp_path / "wide.csv").write_text(",".join(names) + "\n" + ",".join(["a"] * len(names)) + "\n")

    def last(completions, c49999, **_):
        return [float(value == "a") for value in c49999]

    changes = {"data": {"eval": tmp_path / "wide.csv"}, "rewards": [last], "eval": {"samples": 1}}
    assert rollgrad.evaluate(keys, **changes)["reward/mean"] == 1


def test_columns_that_change_their_spelling_take_linear_work(keys):
    def start(width):
        rows = [{"prompt": "a"} | {f"{letter}{number}": 0 for number in range(width)} for letter in "cC"]
        return calls(lambda: rollgrad.Trainer(keys, data=rows).close())

    start(1)
    assert start(1000) < 2 * start(500)


def test_rows_that_each_bring_a_new_column_are_refused(keys, tmp_path):
    (tmp_path / "d.json").write_text(json.dumps([{"prompt": "a", f"c{number}": 0} for number in range(2000)]))
    with pytest.raises(UserError, match=r"row 1002: some rows lack more than 1,000"):
        rollgrad.Trainer(keys, data=tmp_path / "d.json")
