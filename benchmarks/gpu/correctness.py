"""The stages that ask whether the results are right: the GPU tests, a run that learns, and the gradient."""

import os
from importlib.util import find_spec
from pathlib import Path
from statistics import mean
from typing import Any

import rollgrad.api
from benchmarks.device import CUDA
from benchmarks.gpu.command import run_command
from benchmarks.gpu.models import build, write_run
from benchmarks.gpu.runner import Session
from benchmarks.workloads import WORKLOADS

TESTS = Path(__file__).resolve().parents[2] / "tests"
MAX_TEST_WORKERS = 6  # the models are tiny, and most of the time goes to compiling kernels on the CPU
ALL_METHODS = {key: getattr(WORKLOADS["all-methods"], key) for key in ("sampling", "objective")}
LEARNING_STEPS = 30
LEARNED_REWARD = 0.75  # a model that ignores its prompt gets 0.5


def run_tests(session: Session) -> None:
    if not session.has("pytest", "stage"):
        return
    import pytest

    class Recorder:
        def pytest_runtest_logreport(self, report: Any) -> None:
            name = report.nodeid.partition("::")[2].removeprefix("test_")
            if report.failed:
                crash = getattr(report.longrepr, "reprcrash", None)
                session.record(name, "failed", reason=(crash.message if crash else report.longreprtext)[:400])
                print(report.longreprtext)  # pytest prints it at the end, which a time-out would cut off
            elif report.skipped:
                session.record(name, "skipped", reason=report.longreprtext.rpartition("Skipped: ")[2].rstrip("')"))
            elif report.when == "call":
                session.record(name, seconds=report.duration)

    # The other files import packages that a bare machine lacks.
    files = [str(file) for file in sorted(TESTS.rglob("test_*.py")) if "mark.gpu" in file.read_text()]
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # an image's plugins may import other frameworks
    workers = min(MAX_TEST_WORKERS, (os.cpu_count() or 1) // 2)
    parallel = ["-p", "xdist.plugin", "-n", str(workers)] if workers > 1 and find_spec("xdist") else []
    status = pytest.main(["-q", "-m", "gpu", "-p", "no:cacheprovider", *parallel, *files], plugins=[Recorder()])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise RuntimeError(f"pytest ended with {pytest.ExitCode(status).name}")


def learn(session: Session) -> None:
    """Trains the tiny shape on any machine, so that a rehearsal shows what the GPU must reach."""
    build("tiny", session.scratch / "tiny")
    metrics = rollgrad.train(
        model={"name": str(session.scratch / "tiny"), "dtype": "bfloat16"},
        data=[{"prompt": f"{first} 2"} for first in (0, 1)],
        rewards=[same_parity],
        sampling={"max_new_tokens": 4, **ALL_METHODS["sampling"]},
        objective={"anchors": {"start": {"coef": 0.001}}, **ALL_METHODS["objective"]},
        rollout={"prompts": 2, "group_size": 32},
        update={"lr": 2e-3},
        steps=LEARNING_STEPS,
        out=session.scratch / "learning",
        progress=False,
    ).metrics
    last = mean(row["reward/mean"] for row in metrics[-3:])
    session.record(
        f"{LEARNING_STEPS} steps in bfloat16 on {'cuda' if CUDA else 'cpu'}",
        "ok" if last > LEARNED_REWARD else "failed",
        first_reward=metrics[0]["reward/mean"],
        last_reward=last,
        mismatch=max(row["mismatch/mean_abs"] for row in metrics),
    )


def same_parity(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
    """The share of a completion's numbers that are odd or even as the prompt's first is. It takes attention to tell."""
    pairs = zip(prompts, completions, strict=True)
    return [mean((int(word) - int(prompt[0])) % 2 == 0 for word in text.split()) for prompt, text in pairs]


def check_gradient(session: Session) -> None:
    config = write_run(session, "1.7b", 2, *((8, 4) if session.tiny else (64, 32)), **ALL_METHODS)
    status, output = run_command("check", "--gradient", str(config))
    session.record("rollgrad check --gradient", "failed" if status else "ok", output=output[-1200:])
