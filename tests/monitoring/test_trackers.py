import json
import logging
import os
import random
import struct
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import rollgrad
from rollgrad.errors import UserError
from rollgrad.monitoring.trackers import Trackers, check_trackers
from rollgrad.recipes import configure

ODD = "# <script>x</script> **b** ![i](x.png) | `c` &amp;\n\n```\n    indented\n```\n</p> $x_1$"
EVALUATION = {"pass@1": 0.25, "ci_low/pass@1": 0.125, "reward/mean": None, "prompts": 4, "successes": [1, 0]}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """W&B knows nobody, and talks to no host: no server, no error reports, and no cloud's metadata service."""
    for name in [name for name in os.environ if name.startswith(("WANDB_", "XDG_"))]:
        monkeypatch.delenv(name)
    quiet = {"MODE": "offline", "ERROR_REPORTING": "false", "DOCKER": "none"}
    for name, value in (quiet | {"X_DISABLE_STATS": "true", "X_DISABLE_MACHINE_INFO": "true"}).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("NETRC", str(home / ".netrc"))
    monkeypatch.chdir(home)
    return home


def config(steps=30, **log):
    reward = {"function": "math", "args": {"api_key": "hunter2"}}
    return configure({"model": "any", "rewards": [reward], "steps": steps, "log": log}, [])


def feed(trackers, steps, text=ODD, reward=0.5):
    for step in steps:
        sample = {"step": step, "group": 0, "prompt": "why?", "reward": None, "finish": "stop"}
        sample |= {"tokens": [text[:3], text[3:]], "entropy": [1.5, None], "forks": [0]}
        trackers.step({"step": step, "reward/mean": reward, "top_logprob/1": -step, "grad_norm": None}, [sample])


def board(folder):
    """By tag, the steps and values that TensorBoard's own loader shows."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    events = EventAccumulator(str(folder / "tensorboard"), size_guidance={"tensors": 0}).Reload()
    tags = events.Tags()["tensors"]
    return {tag: [(event.step, make_ndarray(event.tensor_proto)) for event in events.Tensors(tag)] for tag in tags}


def records(folder, kind):
    """From W&B's offline logs, which have LevelDB's format: blocks of 32 KiB, holding pieces with a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    found = []
    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime_ns):
        data, offset, whole = file.read_bytes(), 7, b""
        while offset < len(data):
            if -offset % 2**15 in range(1, 7):
                offset += -offset % 2**15
                continue
            _, size, part = struct.unpack_from("<IHB", data, offset)
            whole, offset = whole + data[offset + 7 : offset + 7 + size], offset + 7 + size
            if part in (1, 4):
                found.append(Record.FromString(whole))
                whole = b""
    return [getattr(record, kind) for record in found if record.HasField(kind)]


def history(folder, key):
    rows = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row.item}
        for row in records(folder, "history")
    ]
    return [(row["step"], row[key]) for row in rows if key in row]


def test_tensorboard_gets_every_number_and_a_few_tables(tmp_path):
    with Trackers(config(25, tensorboard=True), tmp_path, 0) as trackers:
        trackers.evaluation(0, EVALUATION)
        feed(trackers, range(1, 26))
        trackers.evaluation(25, EVALUATION)
        shown = board(tmp_path)
    assert shown["top_logprob/1"] == [(step, -step) for step in range(1, 26)]
    assert shown["eval/pass@1"] == [(0, 0.25), (25, 0.25)]
    assert [step for step, _ in shown["samples"]] == [1, 10, 20, 25]
    assert not {"grad_norm", "eval/successes", "eval/reward/mean"} & set(shown)
    assert b"hunter2" not in (text := shown["config"][0][1].item())
    assert b"api_key" in text


@pytest.mark.parametrize("markdown", [True, False])
def test_tensorboard_shows_model_text_as_text(tmp_path, markdown):
    from tensorboard.plugins.text.text_plugin import text_array_to_html

    with Trackers(config(tensorboard=True), tmp_path, 0) as trackers:
        feed(trackers, [1])
    tags, pieces = set(), []
    page = HTMLParser()
    page.handle_data = pieces.append
    page.handle_starttag = lambda tag, _: (tags.add(tag), pieces.append("\n" * (tag == "br")))
    page.feed(text_array_to_html(board(tmp_path)["samples"][0][1], markdown))
    assert tags == {"table", "tbody", "tr", "td", "p", "br"}
    assert ODD in "".join(pieces).replace("\xa0", " ")


def test_a_long_runs_tables_are_bounded_in_number_and_size(tmp_path):
    with Trackers(config(2000, tensorboard=True), tmp_path, 0) as trackers:
        feed(trackers, [1], text="x" * 50_000 + "the answer")
        feed(trackers, range(2, 2001), text="short")
    tables = board(tmp_path)["samples"]
    assert len(tables) == 101
    assert len(completion := tables[0][1][1, -1]) < 11_000
    assert b"the answer" in completion


@pytest.mark.parametrize("checkpoint", [0, 2])
def test_a_resume_replaces_tensorboards_steps_after_the_checkpoint(tmp_path, checkpoint):
    with Trackers(config(tensorboard=True), tmp_path, 0) as trackers:
        feed(trackers, range(1, 6), reward=0)
    with Trackers(config(tensorboard=True), tmp_path, checkpoint) as trackers:
        feed(trackers, range(checkpoint + 1, 5), reward=1)
    assert board(tmp_path)["reward/mean"] == [(step, step > checkpoint) for step in range(1, 5)]


def test_wandb_gets_numbers_tables_and_the_masked_configuration_and_disturbs_nothing(
    tmp_path, home, capfd, monkeypatch
):
    monkeypatch.setattr(sys, "argv", ["rollgrad", "rewards=[{args: {api_key: hunter2}}]"])

    def surroundings():
        states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return states, dict(os.environ), sys.stdout, sys.stderr, psutil.Process().children()

    folder, before = tmp_path / "run", surroundings()
    check_trackers(config(wandb="mine").log)
    with Trackers(config(wandb="mine"), folder, 0) as trackers:
        trackers.evaluation(0, EVALUATION)
        feed(trackers, [1, 2])
        trackers.evaluation(2, EVALUATION)
    assert surroundings() == before
    assert capfd.readouterr() == ("", "")
    assert [path for path in home.rglob("*") if path.is_file()] == []

    assert history(folder, "top_logprob/1") == [(1, -1), (2, -2)]
    assert history(folder, "eval/ci_low/pass@1") == [(0, 0.125), (2, 0.125)]
    (run,) = records(folder, "run")
    assert (run.project, run.display_name) == ("mine", "run")
    assert any("api_key" in item.value_json for item in run.config.update)
    assert not any(b"hunter2" in path.read_bytes() for path in folder.rglob("*") if path.is_file())
    (table,) = folder.glob("wandb/offline-run-*/files/media/table/*.json")
    assert json.loads(table.read_text())["data"] == [[1, 0, None, "stop", None, None, "{}", 2, 1.5, 1, "why?", ODD]]


def test_a_resume_goes_on_in_the_same_wandb_run_without_doubled_steps(tmp_path):
    for first, last in ((0, 4), (2, 5)):
        with Trackers(config(wandb=True), tmp_path, first) as trackers:
            for step in range(first + 1, last + 1):
                feed(trackers, [step])
                trackers.evaluation(step, EVALUATION)
    assert len({run.run_id for run in records(tmp_path, "run")}) == 1
    for key in ("reward/mean", "eval/pass@1"):
        assert [step for step, _ in history(tmp_path, key)] == [1, 2, 3, 4, 5]


def test_a_programs_own_wandb_run_stays_open(tmp_path):
    import wandb

    try:
        theirs = wandb.init(dir=tmp_path / "theirs")
        with Trackers(config(wandb=True), tmp_path / "ours", 0) as trackers:
            feed(trackers, [1])
        assert wandb.run is theirs
        theirs.log({"step": 7, "reward/mean": 1})
        theirs.finish()
    finally:
        wandb.teardown()
    assert history(tmp_path / "theirs", "reward/mean") == [(7, 1)]
    assert history(tmp_path / "ours", "reward/mean") == [(1, 0.5)]


def test_when_wandbs_process_dies_there_is_one_warning_and_tensorboard_goes_on(tmp_path, caplog):
    before = set(psutil.Process().children())
    with Trackers(config(wandb=True, tensorboard=True), tmp_path, 0) as trackers:
        feed(trackers, [1])
        (service,) = set(psutil.Process().children()) - before
        service.kill()
        feed(trackers, range(2, 31))
    ours = [r for r in caplog.records if r.name.startswith("rollgrad") and r.levelno == logging.WARNING]
    assert len(ours) == 1
    assert "log.wandb" in ours[0].getMessage()
    assert len(board(tmp_path)["reward/mean"]) == 30


def test_when_tensorboards_disk_fills_there_is_one_warning_and_training_goes_on(tmp_path, caplog, monkeypatch):
    def full(self, data):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("threading.excepthook", lambda _: None)  # its writer's thread raises too
    with Trackers(config(tensorboard=True), tmp_path, 0) as trackers:
        monkeypatch.setattr("tensorboard.summary.writer.record_writer.RecordWriter.write", full)
        feed(trackers, range(1, 31))
    (warning,) = [record.getMessage() for record in caplog.records if record.name.startswith("rollgrad")]
    assert "log.tensorboard" in warning and "No space left" in warning


def test_a_tracker_that_cannot_start_is_refused(tmp_path):
    (tmp_path / "tensorboard").touch()
    with pytest.raises(UserError, match=r"log\.tensorboard=false"), Trackers(config(tensorboard=True), tmp_path, 0):
        pass


def test_not_being_logged_in_is_an_error_and_never_a_prompt(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")  # without a key, the client has nothing to ask a server
    with pytest.raises(UserError, match=r"wandb login.*WANDB_MODE=offline"):
        check_trackers(config(wandb=True).log)
    monkeypatch.setenv("WANDB_MODE", "offline")
    check_trackers(config(wandb=True).log)


def test_a_project_name_that_wandb_refuses_is_found_before_training():
    with pytest.raises(UserError, match=r"log\.wandb: Invalid project name"):
        check_trackers(config(wandb="team/project").log)


@pytest.mark.parametrize("name", ["wandb", "tensorboard"])
def test_a_missing_package_names_the_fix(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(UserError, match=f"pip install {name}$"):
        check_trackers(config(**{name: True}).log)


def test_importing_the_trackers_loads_no_heavy_package():
    program = "import sys, rollgrad.monitoring.trackers; print({'torch', 'wandb', 'tensorboard'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "set()\n"


def test_an_extended_run_is_one_curve_in_both_trackers(keys):
    keys |= {"data": {"train": keys["data"], "eval": keys["data"]}, "algorithm": "simko"}
    keys["log"] = {"wandb": True, "tensorboard": True}
    rollgrad.train(**keys, progress=False)
    result = rollgrad.train(**keys | {"steps": 3}, progress=False)
    folder = Path(keys["out"])
    for key, rows, name in (("top_logprob/2", result.metrics, ""), ("pass@1", result.evaluations, "eval/")):
        expected = [(row["step"], pytest.approx(row[key])) for row in rows]
        assert history(folder, name + key) == expected
        assert [(step, value.item()) for step, value in board(folder)[name + key]] == expected
    assert [step for step, _ in board(folder)["samples"]] == [1, 2, 3]
