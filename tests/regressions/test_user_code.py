"""Rewards, environments and tools that fork, crash, hang or draw random numbers."""

import asyncio
import ctypes
import faulthandler
import os
import random
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest
import torch

import rollgrad
from rollgrad.errors import UserCodeError
from rollgrad.usercode.loading import load_function

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
    pytest.mark.skipif(sys.platform != "linux", reason="forks"),
]
HANG = 20  # seconds; code that a timeout fails to end gives up after this, with a reward


def collected(keys, steps=1, **changes):
    with rollgrad.Trainer(keys, **changes) as trainer:
        return [trainer.collect() for _ in range(steps)][-1]


def checksum(completions):
    return [sum(map(ord, text)) for text in completions]


def segfault():
    faulthandler.disable()
    ctypes.CDLL(None).prctl(4, 0)  # PR_SET_DUMPABLE: no core file
    ctypes.string_at(0)


def draw():
    return random.random() + np.random.rand() + torch.rand(1).item()


class OneTurn:
    def reset(self):
        pass

    def step(self, reply):
        return "", 1, True


def test_a_reward_that_forks_answers_for_its_own_sample(keys):
    def forks(completions):
        os.fork()
        return checksum(completions)

    trajectories = collected(keys, 2, rewards=[{"function": forks, "timeout": 60, "workers": 2}]).trajectories
    assert [t.reward for t in trajectories] == checksum([t.completion for t in trajectories])


@pytest.mark.parametrize("caller", ["reward", "async reward", "environment"])
@pytest.mark.parametrize(("leave", "status"), [(lambda: None, 0), (lambda: sys.exit(3), 3), (lambda: 1 / 0, 1)])
def test_a_fork_in_the_trainer_ends_where_it_leaves_the_users_function(keys, caller, leave, status):
    def child_status():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if (child := os.fork()) else leave()

    async def later(completions):
        await asyncio.sleep(0)
        return [child_status()] * len(completions)

    class Forks(OneTurn):
        def step(self, reply):
            return "", child_status(), True

    source = {
        "reward": {"rewards": [lambda completions: [child_status()] * len(completions)]},
        "async reward": {"rewards": [later]},
        "environment": {"rewards": [], "environment": Forks},
    }[caller]
    trainer = os.getpid()
    try:
        rollout = collected(keys, **source, rollout={"prompts": 1, "group_size": 2})
    finally:
        if os.getpid() != trainer:
            os._exit(99)
    assert {t.reward for t in rollout.trajectories} == {status}


@pytest.mark.parametrize("leaves_a_child", [False, True])
def test_a_crash_leaves_its_sample_unscored_and_counted(keys, caplog, leaves_a_child):
    def crashes(prompts):
        if prompts == ["why"]:
            if leaves_a_child and not os.fork():
                time.sleep(HANG)
            segfault()
        return [1]

    rewards = [{"function": crashes, "timeout": HANG / 2, "workers": 2}, "length"]
    rollout = collected(keys, rewards=rewards, rollout={"prompts": 5, "group_size": 2})
    assert [t.reward is None for t in rollout.trajectories] == [t.prompt == "why" for t in rollout.trajectories]
    assert (rollout.metrics["reward/crashes"], rollout.metrics["reward/timeouts"]) == (2, 0)
    assert "Segmentation fault" in caplog.text


def test_many_crashes_in_a_row_stop_the_run(keys, tmp_path):
    def breaks(completions):
        return segfault() if (tmp_path / "broken").exists() else [1]

    with rollgrad.Trainer(keys, rewards=[{"function": breaks, "timeout": 60}]) as trainer:
        trainer.collect()
        (tmp_path / "broken").touch()
        assert trainer.collect().metrics["reward/crashes"] == 12
        with pytest.raises(UserCodeError, match=r"died on 16 completions in a row.*Segmentation fault"):
            trainer.collect()


def test_a_reward_that_times_out_leaves_the_sample_unscored_whatever_the_environment_gave(keys):
    class Quarter(OneTurn):
        def step(self, reply):
            return "", 0.25, True

    def hangs(prompts):
        time.sleep(HANG * (prompts == ["why"]))
        return [1]

    rewards, sizes = [{"function": hangs, "timeout": 1}], {"prompts": 5, "group_size": 2}
    trajectories = collected(keys, rewards=rewards, environment=Quarter, rollout=sizes).trajectories
    assert [t.reward for t in trajectories] == [None if t.prompt == "why" else 1.25 for t in trajectories]


@pytest.mark.parametrize("nothing", [None, float("nan")])
def test_an_episode_that_ends_with_no_reward_is_unscored_and_one_that_is_cut_off_gets_zero(keys, nothing):
    class Judges:
        def reset(self, prompt):
            self.result = {"why": (nothing, True), "a cat": (nothing, False)}.get(prompt, (-1, True))

        def step(self, reply):
            return "b", *self.result

    environment = {"function": Judges, "max_turns": 2}
    for t in collected(keys, rewards=[], environment=environment, **{"rollout.prompts": 5}).trajectories:
        assert t.reward == {"why": None, "a cat": 0}.get(t.prompt, -1)


class DrawsAfterAwaiting(OneTurn):
    async def reset(self):
        self.problem = draw()
        await asyncio.sleep(int.from_bytes(os.urandom(1)) / 50_000)
        self.problem += draw()

    def step(self, reply):
        return "", self.problem, True


class DrawsInTasks(DrawsAfterAwaiting):
    async def reset(self):
        parts = [DrawsAfterAwaiting() for _ in range(3)]
        await asyncio.gather(*(part.reset() for part in parts))
        assert len({part.problem for part in parts}) == 3
        self.problem = sum(n * part.problem for n, part in enumerate(parts, 1))


class DrawsWhenMade(DrawsAfterAwaiting):
    def __init__(self):
        self.problem = draw()

    def reset(self):
        assert draw() != self.problem


@pytest.mark.parametrize("timeout", [None, 60])
@pytest.mark.parametrize("environment", [DrawsAfterAwaiting, DrawsInTasks, DrawsWhenMade])
def test_a_group_faces_one_problem_wherever_it_is_drawn(keys, environment, timeout):
    changes = {"rewards": [], "environment": {"function": environment, "timeout": timeout}}
    first, again = ([(t.group, t.reward) for t in collected(keys, **changes).trajectories] for _ in range(2))
    assert first == again
    assert len(set(first)) == len({reward for _, reward in first}) == 3


async def draws_in_tasks(completions):
    parts = [DrawsAfterAwaiting() for _ in completions]
    await asyncio.gather(*(part.reset() for part in parts))
    return [part.problem for part in parts]


@pytest.mark.parametrize("in_workers", [True, False])
def test_a_rewards_draws_follow_from_the_seed(keys, in_workers):
    def rewards_with(workers, steps=1):
        reward = {"function": lambda completions: [draw()], "timeout": 60, "workers": workers}
        rollout = collected(keys, steps, rewards=[reward if in_workers else draws_in_tasks])
        return [t.reward for t in rollout.trajectories]

    first = rewards_with(1)
    assert first == rewards_with(3)
    assert len({*first, *rewards_with(1, steps=2)}) == 24


def test_numpys_draws_do_not_depend_on_where_a_call_awaits(keys):
    def drawn(awaits):
        async def reward(completions):
            values = []
            for index in range(len(completions)):
                values.append(np.random.randn() if index % 5 else np.random.rand())  # randn caches every other number
                for _ in range(awaits):
                    await asyncio.sleep(0)
            return values

        return [t.reward for t in collected(keys, rewards=[reward]).trajectories]

    assert drawn(0) == drawn(2)


def retry_for_ever():
    end = time.monotonic() + HANG
    while time.monotonic() < end:
        try:
            while time.monotonic() < end:
                try:  # noqa: SIM105
                    time.sleep(1)
                except:  # noqa: E722
                    pass
        except:  # noqa: E722
            continue


async def blocks():
    await asyncio.sleep(0)
    time.sleep(HANG)


async def blocks_in_a_task():
    await asyncio.gather(blocks(), asyncio.sleep(0))


async def retries_async():
    end = time.monotonic() + HANG
    while time.monotonic() < end:
        try:
            await asyncio.sleep(1)
        except:  # noqa: E722
            await asyncio.sleep(0.01)


def catches_once():
    with suppress(BaseException):
        time.sleep(HANG)


@pytest.mark.parametrize("hang", [blocks, blocks_in_a_task, retries_async, retry_for_ever, catches_once])
def test_a_step_that_hangs_in_any_way_costs_only_its_own_episode(keys, hang):
    lock, late = threading.Lock(), []

    class Hangs:
        def reset(self, prompt):
            self.hangs = prompt == "why"

        def step(self, reply):
            if self.hangs and not asyncio.iscoroutinefunction(hang):
                with lock:
                    hang()
                    late.append(hang is not catches_once)
            return self.later()

        async def later(self):
            await (hang() if self.hangs and asyncio.iscoroutinefunction(hang) else asyncio.sleep(0.01))
            await asyncio.sleep(0.01)
            return "", 1, True

    environment, sizes = {"function": Hangs, "timeout": 0.4}, {"prompts": 5, "group_size": 2}
    tracer, start = sys.gettrace(), time.monotonic()
    rollout = collected(keys, rewards=[], environment=environment, rollout=sizes)
    assert [t.reward for t in rollout.trajectories] == [None if t.prompt == "why" else 1 for t in rollout.trajectories]
    assert rollout.metrics["environment/timeouts"] == 2 and time.monotonic() - start < HANG
    assert not any(late) and not lock.locked()
    assert sys.gettrace() is tracer and signal.getitimer(signal.ITIMER_REAL) == (0, 0)


def test_a_constructor_that_hangs_costs_only_its_own_episode(keys):
    class Hangs(OneTurn):
        made = 0

        def __init__(self):
            Hangs.made += 1
            time.sleep(HANG * (Hangs.made == 2))

    rollout = collected(keys, rewards=[], environment={"function": Hangs, "timeout": 0.4})
    assert [t.reward for t in rollout.trajectories] == [1, None, *[1] * 10]


@pytest.mark.parametrize("timeout", [None, 60])
def test_a_rewards_subprocesses_end_when_the_trainer_is_killed(keys, tmp_path, timeout):
    def starts(completions):
        sleep = ["/bin/sleep", str(2 * HANG)]
        options = [{}, {"start_new_session": True}, *[{"start_new_session": True, "env": {}}] * bool(timeout)]
        started = [subprocess.Popen(sleep, **each).pid for each in options]
        started.append(server())
        started.append(int(subprocess.check_output(f"setsid {' '.join(sleep)} >&- & echo $!", shell=True)))
        if not (fork := os.fork()):
            time.sleep(2 * HANG)
            os._exit(0)
        (tmp_path / "pids").write_text(" ".join(map(str, [*started, fork, os.getpid()])))
        os.kill(os.getppid() if timeout else os.getpid(), signal.SIGKILL)
        time.sleep(2 * HANG)

    at_import = f"import subprocess\npid = subprocess.Popen(['/bin/sleep', '{2 * HANG}']).pid\nserver = lambda: pid"
    (tmp_path / "sandbox.py").write_text(at_import)
    if not (trainer := os.fork()):
        try:
            server = load_function(f"{tmp_path}/sandbox.py:server", "")
            collected(keys, rewards=[{"function": starts} | ({"timeout": timeout, "workers": 1} if timeout else {})])
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(trainer, 0)[1]) == -signal.SIGKILL

    def is_running(pid):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    running, end = [int(pid) for pid in (tmp_path / "pids").read_text().split()], time.monotonic() + HANG
    while (running := list(filter(is_running, running))) and time.monotonic() < end:
        time.sleep(0.05)
    assert not running
