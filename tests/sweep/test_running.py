import csv
import json
import multiprocessing
import os
import re
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean, stdev

import psutil
import pytest

import rollgrad
from rollgrad.errors import UserError
from rollgrad.report import write_report
from rollgrad.sweep import command, run_sweep
from tests.report.made_up import markup

REWARDS = """
import os, signal, sys, time
from pathlib import Path

calls = 0

def vowels(completions, fate="", **_):
    global calls
    calls += 1
    if calls == 3 and not Path("mended").exists():
        if fate == "raise":
            raise KeyError("no such answer")
        if fate == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if fate == "exit":
            os._exit(0)
        if fate == "wait":
            Path("waiting").touch()
            while not Path("mended").exists():
                time.sleep(0.01)
    return [sum(map(text.count, "aeiou")) for text in completions]
"""


@pytest.fixture(autouse=True)
def project(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rewards.py").write_text(REWARDS)
    Path("prompts.jsonl").write_text('{"prompt": "a cat"}\n{"prompt": "why"}\n')
    Path("mine.yaml").write_text(
        f"model: {{name: {llama}, dtype: float32, device: cpu}}\ndata: prompts.jsonl\nrewards: [rewards.py:vowels]\n"
        "sampling: {max_new_tokens: 6}\nrollout: {prompts: 2}\nupdate: {lr: 0.01}\nsteps: 3\nout: sweep\n"
    )


def sweep(*overrides):
    return run_sweep("mine.yaml", overrides)


def fates(*names):
    return "rewards=" + ",".join(f"[{{args: {{fate: {name}}}, function: rewards.py:vowels}}]" for name in names)


def rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def summary():
    with Path("sweep/summary.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def folders():
    return sorted(path.name for path in Path("sweep").iterdir() if path.is_dir())


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_the_table_has_means_and_spreads_over_seeds_of_runs_like_those_of_train(capfd):
    assert sweep("update.epochs=2,1", "seed=0,1", "data.eval=prompts.jsonl", "eval.k=[1,4]") == 0
    shown = capfd.readouterr().out
    assert shown.count("step 3/3") == 4
    assert "rollgrad report sweep\n" in shown
    for row in summary():
        runs = [f"sweep/update.epochs={row['update.epochs']}+seed={seed}" for seed in (0, 1)]
        for name, values in {
            "reward": [rows(f"{run}/metrics.jsonl")[-1]["reward/mean"] for run in runs],
            "pass@4": [rows(f"{run}/eval.jsonl")[-1]["pass@4"] for run in runs],
            "seconds": [sum(step["time/step"] for step in rows(f"{run}/metrics.jsonl")) for run in runs],
            "entropy": (entropies := [rows(f"{run}/metrics.jsonl")[-1]["entropy"] for run in runs]),
        }.items():
            assert (float(row[f"{name}/mean"]), float(row[f"{name}/std"])) == (fmean(values), stdev(values))
        assert f"{fmean(entropies):.3f} ± {stdev(entropies):.3f}" in shown
    assert [row["seeds"] for row in summary()] == ["2", "2"]

    with Path("sweep/differences.csv").open(newline="") as file:
        differences = {row["measure"]: row for row in csv.DictReader(file)}
    for name, prompts in {"entropy": "", "pass@4": "2", "held-out reward": "2", "distinct right": "2"}.items():
        baseline, other = (float(row[f"{name}/mean"]) for row in summary())
        found = differences[name]
        assert float(found["low"]) < float(found["difference"]) == pytest.approx(other - baseline)
        assert (found["update.epochs"], found["baseline"], found["prompts"]) == ("1", "update.epochs=2", prompts)
    assert "the baseline, update.epochs=2:\n\nupdate.epochs=1: These runs cannot tell it from the baseline." in shown
    assert "The baseline is update.epochs=2." in re.sub("<[^>]*>", "", markup(write_report([Path("sweep")])))

    alone = rollgrad.train("mine.yaml", update={"epochs": 2}, seed=1, out="alone", progress=False)
    weights = "model/model.safetensors"
    assert (alone.out / weights).read_bytes() == Path("sweep/update.epochs=2+seed=1", weights).read_bytes()


def test_values_that_are_secret_are_never_taken_for_earlier_ones():
    for names in (("a", "b"), ("c", "d")):
        assert sweep(fates(*names).replace("fate", "token"), "steps=1") == 0
    assert len(folders()) == 4
    with pytest.raises(UserError, match="holds a sweep"):
        rollgrad.train("mine.yaml")


def test_failed_runs_leave_the_others_alone_and_resume_once_mended(capfd):
    overrides = fates("raise", "kill", "exit", "fine") + ",[]", "checkpoint.every=1"
    assert sweep(*overrides) == 1
    shown = capfd.readouterr()
    failures = [line for line in shown.out.splitlines() if line.startswith("Failed: ")]
    for line, reason in zip(failures, ("rewards is empty", "no such answer", "SIGKILL", "status 0"), strict=True):
        assert reason in line
    assert shown.err.count("Traceback") == 1
    assert [row["seeds"] for row in summary()] == ["0", "0", "0", "1", "0"]

    Path("mended").touch()
    assert sweep(*overrides) == 1
    shown = capfd.readouterr()
    assert (shown.out.count("Resuming from step 2"), shown.out.count("has finished before")) == (3, 1)
    assert len({row["entropy/mean"] for row in summary()[:4]}) == 1


def test_more_values_or_keys_run_only_what_is_new(capfd):
    sweep("update.epochs=1,2")
    capfd.readouterr()
    assert sweep("seed=0,1", "update.epochs=2,1") == 0
    assert capfd.readouterr().out.count("step 3/3") == 2
    made = ["update.epochs=1", "update.epochs=1+seed=1", "update.epochs=2", "update.epochs=2+seed=1"]
    assert folders() == made

    assert sweep("seed=0,1", "update.epochs=2", "steps=4") == 0
    assert [len(rows(f"sweep/{name}/metrics.jsonl")) for name in folders()] == [3, 3, 4, 4]
    with pytest.raises(UserError, match="another experiment"):
        sweep("update.epochs=1,2", "update.lr=0.5")


def test_a_sweep_over_steps_never_extends_the_shorter_run():
    sweep("steps=1,2")
    sweep("steps=2,3")
    assert [len(rows(f"sweep/{name}/metrics.jsonl")) for name in folders()] == [1, 2, 3]


def test_text_stays_text_in_the_table_and_the_csv(capfd):
    long = "x" * 90
    sweep(f'data.system_prompt="=1+1","@a,\\e[31m",{long}', "objective.entropy_bonus=-0.5,0", "rewards=[no.py:f]")
    assert [row["data.system_prompt"] for row in summary()[::2]] == ["'=1+1", "'@a,\\x1b[31m", long]
    assert summary()[0]["objective.entropy_bonus"] == "-0.5"
    shown = capfd.readouterr().out
    assert f"\n{long}  -0.5" in shown
    assert "\x1b" not in shown


def test_runs_also_start_without_a_fork(monkeypatch):
    monkeypatch.setattr(command, "start_method", lambda: "spawn")
    assert sweep() == 0
    assert folders() == ["run"]


def _in_a_session(overrides):
    os.setsid()
    sys.exit(sweep(*overrides))


def _to_each(*, sweep_first):
    """As Slurm does it: process by process, so one of the two gets the signal well before the other."""

    def send(sweep, number):
        pids = [sweep, *(child.pid for child in psutil.Process(sweep).children())]
        for pid in pids if sweep_first else reversed(pids):
            os.kill(pid, number)
            time.sleep(0.7)

    return send


@contextmanager
def _sweep_in_its_third_step():
    if sys.platform != "linux":
        pytest.skip("forks the test's process")
    overrides = fates("wait"), "seed=0,1", "steps=5"
    process = multiprocessing.get_context("fork").Process(target=_in_a_session, args=(overrides,))
    process.start()
    try:
        until(Path("waiting").exists)
        children = psutil.Process(process.pid).children(recursive=True)
        yield process
    finally:
        Path("mended").touch()
        process.join()
    until(lambda: not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children))
    assert folders() == ["seed=0"]


@pytest.mark.parametrize(
    ("send", "number"),
    [
        (os.killpg, signal.SIGINT),  # a terminal
        (os.killpg, signal.SIGTERM),  # a scheduler
        (_to_each(sweep_first=True), signal.SIGTERM),
        (_to_each(sweep_first=False), signal.SIGTERM),
        (os.kill, signal.SIGTERM),
        (os.kill, signal.SIGKILL),
    ],
)
def test_a_signal_saves_the_run_and_ends_the_sweep_without_an_orphan(send, number, capfd):
    with _sweep_in_its_third_step() as process:
        send(process.pid, number)
        until(lambda: "Stopping after this step" in capfd.readouterr().err)
        time.sleep(0.8 * (send is os.killpg))  # time for the sweep to forward the signal
    assert process.exitcode == (-number if number == signal.SIGKILL else 128 + number)
    assert [path.name for path in Path("sweep/seed=0/checkpoints").iterdir()] == ["step-000003"]


@pytest.mark.parametrize("send", [os.killpg, os.kill])
def test_a_second_signal_stops_the_run_at_once(send, capfd):
    with _sweep_in_its_third_step() as process:
        send(process.pid, signal.SIGINT)
        until(lambda: "Stopping after this step" in capfd.readouterr().err)
        time.sleep(0.3)  # or the sweep may get the two as one
        send(process.pid, signal.SIGINT)
        until(lambda: process.exitcode == 130)
    assert not Path("sweep/seed=0/checkpoints/step-000003").exists()
