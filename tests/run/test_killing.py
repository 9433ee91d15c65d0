"""Runs in processes of their own, killed without warning."""

import json
import multiprocessing
import random
import signal
import sys
import time
from pathlib import Path

import pytest

import rollgrad
from tests.plain import tiny

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL and a fork server")

EVERYTHING = {
    "algorithm": "ppo",
    "rollout": {"save": True, "resample": 1, "max_staleness": 1},
    "update": {"warmup_steps": 3, "minibatches": 2, "epochs": 2},
    "objective.anchors.start": {"target": 0.01, "horizon": 10},
    "objective.simko": {},
    "objective.correction": {},
    "sampling": {"top_p": 0.9, "max_new_tokens": 12, "stop": list("stuvwxyz")},
    "eval": {"every": 3, "samples": 2},
    "checkpoint": {"every": 1, "keep": 1},
    "steps": 6,
}


class Chance:
    def reset(self):
        pass

    def step(self, reply):
        return random.choice("cdefg"), random.random(), random.random() < 0.5


def train(keys, out, changes):
    changes = EVERYTHING | {"environment": Chance, "data.eval": keys["data"]} | changes
    rollgrad.train(keys, progress=False, **changes, out=out)


@pytest.fixture(scope="module")
def processes():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["rollgrad.api", "transformers.models.llama.modeling_llama", tiny.__name__, __name__]
    )
    return context


def finish(processes, *arguments):
    process = processes.Process(target=train, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == 0


def record(out):
    files = [*out.glob("*.jsonl"), *out.glob("eval_samples/*.jsonl"), out / "model" / "model.safetensors"]
    found = {str(path.relative_to(out)): path.read_bytes() for path in files}
    rows = map(json.loads, found["metrics.jsonl"].splitlines())
    return found | {
        "metrics.jsonl": [{k: x for k, x in row.items() if "time/" not in k and "second" not in k} for row in rows]
    }


def test_six_steps_equal_three_and_three_in_a_new_process(keys, processes, tmp_path):
    finish(processes, keys, tmp_path / "whole", {})
    for steps in (3, 6):
        finish(processes, keys, tmp_path / "parts", {"steps": steps})
    assert record(tmp_path / "parts") == record(tmp_path / "whole")


def test_a_run_killed_at_random_moments_ends_as_if_it_never_was(keys, processes, tmp_path):
    changes, out, draw = {"update.schedule": "cosine"}, tmp_path / "killed", random.Random(0)
    finish(processes, keys, tmp_path / "whole", changes)
    step = min(
        json.loads(line)["time/step"] for line in (tmp_path / "whole" / "metrics.jsonl").read_text().splitlines()
    )

    def written():
        return (out / "config.yaml").stat().st_mtime_ns if (out / "config.yaml").exists() else None

    def saving():
        return any(Path(out).glob("checkpoints/.*.partial")) or (out / ".model.partial").exists()

    kills = 0
    for attempt in range(10):
        before, process = written(), processes.Process(target=train, args=(keys, out, changes))
        process.start()
        while process.is_alive() and written() == before:
            time.sleep(0.002)
        time.sleep(draw.uniform(0, 2 * step))
        while attempt % 2 and process.is_alive() and not saving():  # every other time, in the middle of a save
            pass
        process.kill()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        kills += process.exitcode != 0
    finish(processes, keys, out, changes)
    assert kills >= 2
    assert record(out) == record(tmp_path / "whole")
