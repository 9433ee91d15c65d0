"""Run folders that earlier releases wrote still resume, replay and report. add_release.py describes them."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import rollgrad
from tests.compatibility.stored import LAST_STEP, RELEASES, SAVED_STEP, unpack
from tests.report.made_up import charts, embedded, markup

ONLY_WHEN_SAMPLING = (
    *("reward/vowels/", "reward/low_ids/", "reward/timeouts"),
    *("rollout/staleness", "completion/mean_turns", "environment/", "tools/"),
)


def runs_with(part):
    runs = [run for release in RELEASES for run in sorted((release / "saved").iterdir()) if (run / part).exists()]
    assert runs
    return pytest.mark.parametrize("run", runs, indirect=True, ids=lambda run: f"{run.parents[1].name}-{run.name}")


@pytest.fixture
def run(request, tmp_path):
    return unpack(request.param.parents[1], tmp_path / "release") / "saved" / request.param.name


def rows(log):
    return [json.loads(line) for line in log.read_text("utf-8").splitlines()] if log.exists() else []


def assert_same_rows(actual, expected, unlogged=()):
    """A later version may log more keys."""
    assert len(actual) == len(expected)
    for new, old in zip(actual, expected, strict=True):
        for key in old:
            if not key.startswith(("time/", "tokens_per_second", *unlogged)):
                assert new[key] == pytest.approx(old[key], rel=1e-4, abs=1e-5), f"{key} at step {old['step']}"


def assert_same_weights(actual, expected):
    """A step moves a weight by about 3e-3."""
    (file,) = (expected / "model").glob("*.safetensors")
    torch.testing.assert_close(load_file(actual / "model" / file.name), load_file(file), rtol=0, atol=1e-5)


@runs_with("checkpoints")
def test_a_resumed_run_ends_as_it_did_under_the_release_that_saved_it(run):
    expected = run.parents[1] / "continued" / run.name
    result = rollgrad.train(run / "config.yaml", steps=LAST_STEP, progress=False)
    assert_same_rows(result.metrics, rows(expected / "metrics.jsonl"))
    assert_same_rows(result.evaluations, rows(expected / "eval.jsonl"))
    assert_same_weights(run, expected)


@runs_with("checkpoints")
def test_resuming_keeps_the_log_lines_up_to_the_checkpoint_and_writes_each_later_step_once(run):
    before = {log: log.read_bytes().splitlines() for log in run.glob("*.jsonl")}
    rollgrad.train(run / "config.yaml", steps=LAST_STEP, progress=False)
    for log, lines in before.items():
        kept = [line for line in lines if json.loads(line)["step"] <= SAVED_STEP]
        assert log.read_bytes().splitlines()[: len(kept)] == kept, log.name
        added = [row["step"] for row in rows(log)[len(kept) :]]
        assert added == sorted(added) and added[0] > SAVED_STEP and added[-1] == LAST_STEP, log.name
    assert [row["step"] for row in rows(run / "metrics.jsonl")] == list(range(1, LAST_STEP + 1))


@runs_with("rollouts.jsonl")
def test_a_rollouts_file_replays_to_the_weights_of_the_run_that_wrote_it(run, tmp_path):
    # At the first update, the KL to the start has a gradient of 0, and Adam magnifies any rounding error in it. MKL's
    # rounding depends on the CPU and the batch, less so in this mode, which is set when a process starts. With one
    # completion in each micro-batch, the policy and its reference model round alike.
    variables, out = os.environ | {"MKL_CBWR": "COMPATIBLE"}, tmp_path / "replay"
    replay = ["rollout.engine=replay", f"rollout.path={run / 'rollouts.jsonl'}", "rollout.save=false", f"out={out}"]
    replay.append("update.micro_batch_tokens=1")
    subprocess.run([sys.executable, "-m", "rollgrad", "train", run / "config.yaml", *replay], env=variables, check=True)
    assert_same_rows(rows(out / "metrics.jsonl"), rows(run / "metrics.jsonl"), unlogged=ONLY_WHEN_SAMPLING)
    assert_same_weights(out, run)


@runs_with("metrics.jsonl")
def test_the_report_shows_a_runs_metrics_evaluations_and_samples(run):
    subprocess.run([sys.executable, "-m", "rollgrad", "report", run], check=True)
    page, metrics = run / "report.html", rows(run / "metrics.jsonl")
    drawn = {title: chart["lines"][0]["curve"]["y"] for title, chart in charts(page).items()}
    assert drawn["Reward"] == pytest.approx([row["reward/mean"] for row in metrics], rel=1e-4)
    assert drawn.get("Held-out reward", []) == pytest.approx([x["reward/mean"] for x in rows(run / "eval.jsonl")], 1e-4)
    assert [step["step"] for step in embedded(page)["samples"][0]["steps"]] == [row["step"] for row in metrics]
    assert "update.lr" in markup(page)
