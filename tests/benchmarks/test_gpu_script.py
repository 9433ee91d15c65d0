import json
import os
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from transformers import Qwen3ForCausalLM

from benchmarks.gpu.models import config_of
from benchmarks.gpu.runner import RESULTS, Stage, run_stages, summarize

STAGES = """
import logging, os, subprocess, sys, time

def raises(session):
    with session.attempt("first"):
        raise ValueError("no good")
    session.record("second")

def crashes(session):
    os._exit(3)

def hangs(session):
    session.record("early", worker=subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]).pid)
    time.sleep(60)

def warns(session):
    logging.getLogger("rollgrad.head.backend").warning("The head uses plain torch.")
    logging.getLogger("rollgrad.run.trainer").warning("The completions were cut off.")
    session.record("last")
"""


def test_a_stage_that_fails_or_overruns_keeps_its_rows_and_does_not_stop_the_rest(tmp_path, monkeypatch):
    (tmp_path / "stages.py").write_text(STAGES)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(Path(__file__).parents[2])]))
    stages = [
        Stage("raises", 30, "stages:raises"),
        Stage("crashes", 30, "stages:crashes"),
        Stage("hangs", 1, "stages:hangs"),
        Stage("lacks", 20, "stages:crashes", needs="no_such_package"),
        Stage("warns", 19, "stages:warns"),
    ]
    rows = run_stages(stages, time.time() + 100, tmp_path / "out", tmp_path, tiny=True)

    assert [(row["stage"], row["case"], row["status"]) for row in rows] == [
        ("raises", "first", "failed"),
        ("raises", "second", "ok"),
        ("crashes", "stage", "failed"),
        ("hangs", "early", "ok"),
        ("hangs", "stage", "failed"),
        ("lacks", "stage", "skipped"),
        ("warns", "warning", "failed"),
        ("warns", "last", "ok"),
    ]
    assert rows == [json.loads(line) for line in (tmp_path / "out" / RESULTS).read_text().splitlines()]
    for reason in ("ValueError: no good", "status 3", "stopped at its limit", "plain torch"):
        assert reason in summarize(rows)
    with suppress(psutil.NoSuchProcess):
        assert psutil.Process(rows[3]["worker"]).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(("shape", "weights"), [("1.7b", 1_720_574_976), ("8b", 8_190_735_360)])
def test_the_shapes_have_the_weight_counts_of_qwen3(shape, weights):
    with torch.device("meta"):
        assert Qwen3ForCausalLM(config_of(shape)).num_parameters() == weights
