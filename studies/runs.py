"""Runs a study's sweep, and keeps of each run what the page needs: a few kilobytes, which the repository can hold."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import rollgrad
from rollgrad.comparison import read_outcome
from rollgrad.config import Config
from rollgrad.recipes import configure
from rollgrad.storage.logs import EVALUATIONS, METRICS, Row, evaluation_samples, read_log
from rollgrad.sweep.plan import assign_folders, plan
from studies.plan import RECIPE, Study

Record = dict[str, Any]  # `arm`, `seed`, `samples`, each prompt's `successes` and `distinct`, and each step's `curves`

_CURVES = (
    *("reward/mean", "entropy", "completion/mean_length", "time/step", "time/collect", "clip/low", "clip/high"),
    *("top_logprob/1", "top_logprob/2", "top_logprob/3", "kl/start", "kl/start/coef", "kl/base", "kl/base/coef"),
    *("mismatch/mean_abs", "mismatch/truncated", "mismatch/masked"),
)


def sweep(study: Study, out: Path) -> Iterator[Record]:
    """Runs that have finished before are only read."""
    overrides = study.overrides(out)
    subprocess.run([sys.executable, "-m", "rollgrad", "sweep", study.source, *overrides], check=True)
    folder, combinations = plan(study.source, overrides)
    arms = [label for label in study.arms for _ in range(study.seeds)]
    for arm, run in zip(arms, assign_folders(combinations, folder), strict=True):
        steps, evaluations = (read_log(folder / run.name / log)[0] for log in (METRICS, EVALUATIONS))
        yield _record(arm, folder / run.name, run.config, steps, evaluations[-1])


def evaluate_start(out: Path) -> Iterator[Record]:
    result = rollgrad.evaluate(RECIPE, save=evaluation_samples(out / "start", 0), progress=True)
    yield _record("before RL", out / "start", configure(RECIPE, []), [], {"step": 0, **result})


def _record(arm: str, folder: Path, config: Config, steps: list[Row], evaluation: Row) -> Record:
    outcome = read_outcome(folder, config, steps, [evaluation])
    logged = [key for key in _CURVES if steps and key in steps[0]]
    return {
        "arm": arm,
        "seed": config.seed,
        "samples": outcome.samples,
        "successes": [round(share * outcome.samples) for share in outcome.by_prompt["pass@1"]],
        "distinct": outcome.by_prompt["distinct right"],
        "curves": {key: [float(f"{step[key]:.4g}") for step in steps] for key in logged},
    }
