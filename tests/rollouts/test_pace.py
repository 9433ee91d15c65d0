"""Episodes at their own pace: concurrency, threads, retries, and what stays repeatable."""

import asyncio
import os
import random
import threading
import time
from collections import Counter
from itertools import count

import pytest
import torch

import rollgrad
from rollgrad.errors import UserCodeError
from rollgrad.rollouts.collector import rollout_metrics
from tests.plain import tiny
from tests.plain.replaying import flat
from tests.rollouts.test_episodes import TOKENIZER, TURNS, Count, collected, server

__all__ = ["server"]
PATIENCE = 60  # seconds, which only a failing test waits


def jitter():
    return os.urandom(1)[0] / 255 * 0.02


class Jitters(Count):
    def reset(self, seed):
        time.sleep(jitter())
        self.turns, self.random = 0, random.Random(seed)

    def step(self, reply):
        time.sleep(jitter())
        return self.random.choice("cdefg"), *super().step(reply)[1:]


class AsyncJitters(Jitters):
    async def reset(self, seed):
        await asyncio.to_thread(super().reset, seed)

    async def step(self, reply):
        return await asyncio.to_thread(super().step, reply)


@pytest.mark.parametrize("engine", ["builtin", "hybrid", "vllm", "vllm, overlapped"])
@pytest.mark.parametrize("kind", ["async", "sync"])
def test_an_episode_that_waits_holds_up_no_other(keys, server, engine, kind):
    class Sync(Count):
        def reset(self):
            self.turns, self.is_first = 0, next(numbers) == 0

        def step(self, reply):
            if self.is_first:  # until all the others have played all their turns
                assert all(ended.acquire(timeout=PATIENCE) for _ in range(11 * (not self.turns)))
            return super().step(reply)

        def close(self):
            ended.release()

    class Async(Sync):
        async def step(self, reply):
            return await asyncio.to_thread(super().step, reply) if self.is_first else super().step(reply)

    numbers, ended = count(), threading.Semaphore(0)
    changes = server | {"rollout.max_staleness": int("overlapped" in engine)} if "vllm" in engine else {}
    changes |= {"model": tiny.model("qwen3_5"), "tokenizer": TOKENIZER} if engine == "hybrid" else {}
    environment = {
        "function": Sync if kind == "sync" else Async,
        "concurrency": None if (kind, engine != "hybrid") == ("async", True) else 12,
    }
    assert max(t.episode.turns for t in collected(keys, environment, **changes).trajectories) == 3


@pytest.mark.parametrize("concurrency", [1, 5])
def test_concurrency_bounds_the_episodes_under_way_in_evaluation_too(keys, concurrency):
    class Counted(Jitters):
        def __init__(self):
            under_way.append(self)
            self.thread = threading.current_thread()
            peaks.append(len(under_way))

        def step(self, reply):
            assert threading.current_thread() is self.thread and (self.thread is threading.main_thread()) == (
                concurrency == 1
            )
            return super().step(reply)

        def close(self):
            under_way.remove(self)

    under_way, peaks = [], []
    environment, held_out = {"function": Counted, "concurrency": concurrency}, {"data.eval": ["why", "no"]}
    with rollgrad.Trainer(keys | TURNS, environment=environment, **held_out) as trainer:
        for work, episodes in ((trainer.collect, 12), (trainer.evaluate, 16)):
            peaks.clear()
            work()
            assert (max(peaks), len(peaks), under_way) == (concurrency, episodes, [])


def test_the_samples_depend_neither_on_the_order_of_returns_nor_on_the_concurrency(keys):
    expected = collected(keys, Jitters, **{"sampling.top_p": 0.9}).trajectories
    for function, concurrency in [(Jitters, 1), (Jitters, 5), (Jitters, 64), (AsyncJitters, None), (AsyncJitters, 3)]:
        environment = {"function": function, "concurrency": concurrency}
        assert collected(keys, environment, **{"sampling.top_p": 0.9}).trajectories == expected
    assert len({t.completion_ids for t in expected}) == 12


@pytest.mark.parametrize(
    ("family", "dtype"), [("llama", "float32"), ("llama", "bfloat16"), ("mixtral", "float32"), ("gpt2", "float32")]
)
def test_by_default_a_run_whose_calls_return_in_any_order_resumes_bit_for_bit(keys, tmp_path, family, dtype):
    model = {"name": tiny.save(tmp_path / "model", tiny.model(family)), "dtype": dtype}
    keys |= TURNS | {"model": model, "environment": AsyncJitters, "objective.correction": {}}  # it reads the last bits
    whole = rollgrad.train(keys, out=tmp_path / "whole", progress=False)
    rollgrad.train(keys, steps=1, progress=False)
    assert torch.equal(flat(rollgrad.train(keys, progress=False).model), flat(whole.model))


def test_a_draw_from_a_global_generator_in_a_thread_is_pointed_out_and_the_advice_ends_that(keys, caplog):
    class Draws(Count):
        def reset(self, prompt):
            self.turns = 0
            return prompt + random.choice("cdefg")

    collected(keys, {"function": Jitters, "concurrency": 4})
    collected(keys, {"function": AsyncJitters, "concurrency": 4})
    collected(keys, Draws)
    assert "global random generator" not in caplog.text
    collected(keys, {"function": Draws, "concurrency": 4})
    assert "Draw from random.Random(seed)" in caplog.text


def flaky(method, failures):
    """For the prompt "why", each episode's method fails that many times in a row."""

    class Flaky(Count):
        def reset(self, prompt):
            self.failures = getattr(self, "failures", failures * (prompt == "why"))
            self.fail("reset")
            super().reset()

        def step(self, reply):
            self.fail("step")
            return super().step(reply)

        def close(self):
            self.fail("close")

        def fail(self, name):
            if name == method and self.failures:
                self.failures -= 1
                raise ConnectionError("The sandbox is down.")

    return Flaky


@pytest.mark.parametrize("concurrency", [None, 4])
@pytest.mark.parametrize("method", ["reset", "step", "close"])
def test_a_failed_call_is_retried_and_then_stops_the_run_or_is_left_unscored(keys, method, concurrency, caplog):
    def played(failures, **settings):
        environment = {"function": flaky(method, failures), "concurrency": concurrency, **settings}
        return collected(keys, environment, **{"rollout.prompts": 5, "rollout.group_size": 2})

    sound, retried = played(0), played(2, retries=2)
    assert [(t.completion_ids, t.reward) for t in retried.trajectories] == [
        (t.completion_ids, t.reward) for t in sound.trajectories
    ]
    assert (retried.metrics["environment/retries"], retried.metrics["environment/failures"]) == (4, 0)
    with pytest.raises(UserCodeError, match=f"`{method}` raised ConnectionError"):
        played(2, retries=1)
    left = played(2, retries=1, on_error="unscored")
    expected = [None if t.prompt == "why" and method != "close" else t.reward for t in sound.trajectories]
    assert [t.reward for t in left.trajectories] == expected
    assert (
        rollout_metrics(left.trajectories)["completion/truncated"]
        <= rollout_metrics(sound.trajectories)["completion/truncated"]
    )
    assert left.metrics["environment/failures"] == expected.count(None) and "The sandbox is down" in caplog.text


@pytest.mark.parametrize("kind", ["async", "threads", "vllm"])
def test_a_failure_ends_the_calls_under_way_closes_every_environment_and_leaves_the_engine_usable(keys, server, kind):
    class Sync(Count):
        def reset(self):
            self.turns, self.number = 0, next(numbers)
            events["reset"] += 1

        def step(self, reply):
            if self.number == 3:
                raise KeyError("down")
            released.wait(PATIENCE * (self.number < 3))
            return super().step(reply)

        def close(self):
            events["closed"] += 1

    class Async(Sync):
        async def step(self, reply):
            await asyncio.sleep(PATIENCE * (self.number < 3))
            return super().step(reply)

    numbers, events, released, start = count(), Counter(), threading.Event(), time.monotonic()
    environment = {"function": Sync, "concurrency": 12} if kind == "threads" else Async
    with rollgrad.Trainer(keys | TURNS, environment=environment, **server if kind == "vllm" else {}) as trainer:
        with pytest.raises(UserCodeError, match="KeyError"):
            trainer.collect()
        assert events == {"reset": 12, "closed": 12} and time.monotonic() - start < PATIENCE
        released.set()
        assert len(trainer.collect().trajectories) == 12


def test_a_call_that_hangs_in_a_thread_costs_only_its_own_episode_and_is_closed(keys):
    class Hangs(Count):
        def reset(self, prompt):
            self.turns, self.hangs = 0, prompt == "why"

        def step(self, reply):
            released.wait(PATIENCE * self.hangs)
            return super().step(reply)

        def close(self):
            closed.append(self)

    released, closed = threading.Event(), []
    rollout = collected(keys, {"function": Hangs, "concurrency": 4, "timeout": 1}, **{"rollout.prompts": 5})
    released.set()
    assert [t.reward is None for t in rollout.trajectories] == [t.prompt == "why" for t in rollout.trajectories]
    assert len(closed) == 20


def test_waiting_is_logged_and_its_warning_names_the_cure(keys, caplog):
    class Slow(Count):
        def step(self, reply):
            time.sleep(0.2)
            return "", len(reply), True

    keys |= TURNS | {"environment": Slow}
    (serial,) = rollgrad.train(keys, steps=1, progress=False).metrics
    assert 12 * 0.2 <= serial["time/wait"] <= serial["time/collect"] - serial["time/sample"]
    assert "went to waiting for the environment. Set environment.concurrency=12" in caplog.text
    threaded = rollgrad.train(keys, steps=2, **{"environment.concurrency": 12}, progress=False).metrics[1]
    assert 0 < threaded["time/wait"] < serial["time/wait"]
