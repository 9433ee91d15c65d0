import asyncio
import math
import os
import re
import signal
import subprocess
import sys
import time
import traceback
from contextlib import closing
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from pydantic import ValidationError

from rollgrad.config.data import RewardConfig
from rollgrad.errors import UserCodeError, UserError
from rollgrad.records import Prompt
from rollgrad.rewards import Rewards
from rollgrad.usercode import workers

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
forks = pytest.mark.skipif(workers.START_METHOD != "fork", reason="gives a closure to a worker")
anywhere = pytest.mark.parametrize("timeout", [None, pytest.param(20, marks=forks)])


def load(*specs):
    return closing(Rewards([RewardConfig.model_validate(spec) for spec in specs]))


def ask(rewards, texts):
    prompts = [Prompt(row, f"Q{row}", (1,), {"answer": f"A{row}"}) for row in range(1, len(texts) + 1)]
    return rewards.score(prompts, texts, [(7, 2)] * len(texts))


def score(*specs, texts=("a", "b", "c")):
    with load(*specs) as rewards:
        return ask(rewards, texts)


def has_ended(pid):
    for _ in range(100):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


def test_a_function_gets_trl_arguments_and_cannot_change_the_data():
    seen = []

    def vandal(prompts, completions, completion_ids, tests, **_):
        for values in (prompts[0][0], completions[0][0], completion_ids[0], tests[0]):
            values.clear()
        assert prompts[1][0] and tests[1]
        return [0, 0]

    prompt = Prompt(1, [{"role": "user", "content": "Q"}], (1,), {"tests": [1]})
    with load(vandal, lambda **arguments: seen.append(arguments) or [0, 0]) as rewards:
        rewards.score([prompt] * 2, ["a</think>"] * 2, [[7, 2]] * 2)
    assert seen == [
        {
            "prompts": [[{"role": "user", "content": "Q"}]] * 2,
            "completions": [[{"role": "assistant", "content": "a</think>"}]] * 2,
            "completion_ids": [[7, 2]] * 2,
            "tests": [[1]] * 2,
        }
    ]


def test_a_function_without_kwargs_gets_only_what_it_names():
    def plain(completions, ground_truth, bonus, scale=2):
        return [scale * (text == truth) + bonus for text, truth in zip(completions, ground_truth, strict=True)]

    with load({"function": plain, "args": {"bonus": 1}}) as rewards:
        rewards.check_columns(["Ground Truth"])
        assert rewards.score([Prompt(1, "Q", (1,), {"Ground Truth": "a", "x": 0})], ["a"], [[1]]).totals == (3,)
        with pytest.raises(UserError, match=r"\(plain\) needs the argument ground_truth.*completion_ids, answer"):
            rewards.check_columns(["answer"])


def test_totals_are_weighted_sums_that_leave_out_none_and_nan():
    def given(values, **_):
        return values

    scores = score(
        {"function": partial(given, values=[1, None, math.nan]), "weight": 2},
        {"function": given, "args": {"values": [0.5, 1.5, None]}},
        {"function": given, "args": {"values": [None] * 3}, "name": "silent"},
    )
    assert scores.totals == (2.5, 1.5, None)
    assert scores.metrics == {
        "reward/given/mean": 1,
        "reward/given_2/mean": 1,
        "reward/silent/mean": None,
        "reward/timeouts": 0,
    }


@pytest.mark.parametrize(
    "values",
    [(True, False, 1), np.array([1, 0, 1]), torch.tensor([1.0, 0, 1]), [np.True_, np.float32(0), torch.ones(1)]],
)
def test_numbers_of_any_library_become_floats(values):
    totals = score(lambda **_: values).totals
    assert totals == (1, 0, 1) and {type(total) for total in totals} == {float}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1, 2], r"2 value\(s\): \[1, 2\].*each of the 3"),
        (1.0, "the float 1.0"),
        (None, "None"),
        ("abc", "the str 'abc'"),
        ([1, "1", 1], "the str '1' for row 2"),
        (np.ones((3, 2)), "the list"),
        ([1, 1, -math.inf], "-inf for row 3"),
        ([10**400, 1, 1], "inf for row 1"),
    ],
)
def test_a_wrong_return_names_the_function_and_what_came(values, message):
    def judge(**_):
        return values

    with pytest.raises(UserError, match=rf"rewards\[0\] \(judge\) returned {message}"):
        score(judge)


@anywhere
@pytest.mark.parametrize("is_async", [False, True])
def test_an_exception_shows_its_traceback_and_its_sample(timeout, is_async):
    def fragile(completions, **_):
        return [float(text) for text in completions]

    async def later(completions, **_):
        return fragile(completions)

    with load({"function": later if is_async else fragile, "timeout": timeout}) as rewards:
        with pytest.raises(UserCodeError, match=r"(?s)row 2:.*prompt: 'Q2'.*completion: 'b'.*answer: 'A2'") as caught:
            ask(rewards, ["1", "b", "3"])
        assert isinstance(caught.value.__cause__, ValueError)
        assert "in fragile" in "".join(traceback.format_exception(caught.value))
        assert ask(rewards, ["4", "5", "6"]).totals == (4, 5, 6)


def test_an_exception_of_the_whole_batch_blames_no_sample():
    with pytest.raises(UserCodeError, match="no one sample"):
        score(lambda completions: [1 / (len(completions) - 3)])


@anywhere
def test_a_function_that_exits_does_not_end_the_run_in_silence(timeout):
    with pytest.raises(UserCodeError, match="SystemExit"):
        score({"function": lambda **_: sys.exit(0), "timeout": timeout})


@pytest.mark.skipif(sys.platform == "win32", reason="no signal.alarm")
@anywhere
def test_signal_alarm_works(timeout):
    def alarmed(completions):
        previous = signal.signal(signal.SIGALRM, lambda *_: None)
        signal.alarm(5)
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)
        return [1] * len(completions)

    async def later(completions):
        return alarmed(completions)

    assert score(*({"function": function, "timeout": timeout} for function in (alarmed, later))).totals == (2, 2, 2)


@pytest.mark.parametrize("in_notebook", [False, True])
def test_async_rewards_run_together_on_one_loop_for_the_whole_run(in_notebook):
    barrier = asyncio.Barrier(2)

    async def meet(completions):
        await asyncio.wait_for(barrier.wait(), 5)
        return [1] * len(completions)

    def two_steps():
        with load(meet, meet) as rewards:
            return [ask(rewards, "a").totals for _ in range(2)]

    async def cell():
        return two_steps()

    assert (asyncio.run(cell()) if in_notebook else two_steps()) == [(2,), (2,)]


@forks
def test_a_hang_on_every_step_costs_only_its_own_sample(caplog):
    def hangs(completions):
        if completions == ["hang"]:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            re.match("(a+)+b", "a" * 100)  # holds the interpreter's lock
        return [torch.ones(100_000).mean()]

    torch.ones(100_000).mean()
    before = set(psutil.Process().children())
    with load({"function": hangs, "timeout": 0.5, "workers": 1}, "length") as rewards:
        for _ in range(3):
            scores = ask(rewards, ["a", "hang", "c"])
            assert scores.totals == (-1, None, -1)
            assert scores.metrics["reward/timeouts"] == 1
    assert set(psutil.Process().children()) <= before
    assert caplog.text.count("ran out of time") == 1


@forks
def test_a_timeout_also_stops_what_the_function_started(tmp_path):
    def starts(completions):
        child = subprocess.Popen(["sleep", "30"])
        (tmp_path / "pid").write_text(str(child.pid))
        return [child.wait()]

    assert score({"function": starts, "timeout": 0.7}, texts="a").totals == (None,)
    assert has_ended(int((tmp_path / "pid").read_text()))


@forks
def test_a_hung_worker_does_not_outlive_a_killed_trainer(tmp_path):
    def kills_the_trainer(completions):
        (tmp_path / "pid").write_text(str(os.getpid()))
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(30)

    if (trainer := os.fork()) == 0:
        try:
            score({"function": kills_the_trainer, "timeout": 30}, texts="a")
        finally:
            os._exit(1)
    os.waitpid(trainer, 0)
    assert has_ended(int((tmp_path / "pid").read_text()))


@forks
def test_workers_last_between_steps_and_share_the_samples():
    with load({"function": lambda **_: [os.getpid()], "timeout": 20, "workers": 2}) as rewards:
        first, second = (set(ask(rewards, "abcd").totals) for _ in range(2))
    assert first == second and len(first) == 2


@forks
def test_a_worker_that_dies_or_returns_nonsense_is_an_error():
    with pytest.raises(UserCodeError, match="exit code 3"):
        score({"function": lambda **_: os._exit(3), "timeout": 20})
    with pytest.raises(UserError, match="returned the float"):
        score({"function": lambda **_: 1.0, "timeout": 20})


def test_where_workers_are_not_forked_their_start_is_not_timed(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "START_METHOD", "spawn")
    (tmp_path / "mine.py").write_text("def one(completions):\n    return [1]\n")
    assert score({"function": f"{tmp_path}/mine.py:one", "timeout": 0.5, "workers": 1}).totals == (1, 1, 1)
    with pytest.raises(UserError, match="Put it in a file"):
        score({"function": lambda **_: [1], "timeout": 1})


@pytest.mark.parametrize(
    "spec",
    [
        {},
        {"function": "math", "model": "m"},
        {"function": "math", "label": 0},
        {"function": "math", "timeout": 0},
        {"function": "math", "workers": 2},
        {"model": "m", "timeout": 1},
    ],
)
def test_a_reward_that_makes_no_sense_is_refused(spec):
    with pytest.raises(ValidationError):
        RewardConfig(**spec)
