import re
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from rollgrad.config.vllm import VllmConfig
from rollgrad.engines.vllm import watchdog
from rollgrad.engines.vllm.launch import command, environment
from rollgrad.errors import UserError
from tests.engines.vllm.policy import server_spec
from tests.engines.vllm.stand_in import COMMAND


def ends(process):
    with suppress(psutil.NoSuchProcess):
        for _ in range(200):
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
            time.sleep(0.05)
        return False
    return True


def logged_process(log):
    return psutil.Process(int(re.search(r"pid (\d+)", log.read_text())[1]))


def test_a_started_server_has_the_needed_flags_and_ends_with_the_engine(connect, tmp_path):
    log = tmp_path / "logs" / "vllm.log"
    pool = connect(settings={"command": COMMAND}, log=log, lora_rank=12)
    server = logged_process(log)
    pool.close()
    pool.close()
    assert ends(server)


def test_the_death_of_a_started_server_shows_its_log(connect, policy, tmp_path):
    pool = connect(settings={"command": COMMAND, "retries": 10}, log=tmp_path / "vllm.log")
    logged_process(tmp_path / "vllm.log").kill()
    with pytest.raises(UserError, match=r"(?s)has died.*vllm\.log.*status -9.*can be resumed"):
        pool.sync(policy.snapshot(pool))


def test_a_failed_start_shows_the_first_exception_and_the_end_of_the_log(connect):
    script = "print('ValueError: no memory', *range(100), sep='\\n'); raise SystemExit(3)"
    with pytest.raises(UserError, match=r"(?s)ended while starting.*no memory.*99.*status 3") as caught:
        connect(settings={"command": [sys.executable, "-c", script]})
    assert len(str(caught.value).splitlines()) < 20


def test_a_server_that_never_gets_ready_is_stopped(connect, tmp_path):
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(UserError, match="start_timeout"):
        connect(settings={"command": [sys.executable, "-c", "import time; time.sleep(60)"], "start_timeout": 0.3})
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_port_in_use_and_a_missing_program_are_refused(stand_in, connect, tmp_path):
    with pytest.raises(UserError, match=r"rollout\.vllm\.host and port"):
        connect(settings={"command": COMMAND, "port": stand_in(lazy=True).port})
    with pytest.raises(UserError, match=r"rollout\.vllm\.python: there is no program"):
        connect(settings={"python": str(tmp_path / "python")})


def test_a_server_and_its_stubborn_worker_do_not_outlive_a_killed_trainer(stack):
    server = ["sh", "-c", "(trap '' TERM; echo ready; exec sleep 60) & wait"]
    script = (
        "import os, subprocess, sys;"
        "subprocess.run([sys.executable, '-I', sys.argv[1], str(os.getpid()), *sys.argv[2:]], start_new_session=True)"
    )
    words = [sys.executable, "-c", script, watchdog.__file__, *server]
    trainer = stack.enter_context(subprocess.Popen(words, stdout=subprocess.PIPE))
    assert trainer.stdout.readline() == b"ready\n"
    family = psutil.Process(trainer.pid).children(recursive=True)
    trainer.kill()
    assert len(family) == 3 and all(map(ends, family))


def test_a_started_server_keeps_to_loopback_and_is_no_rank_of_the_trainer(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "0")
    settings = VllmConfig(python=sys.executable, args="--seed 3", env={"CUDA_VISIBLE_DEVICES": 1})
    line = " ".join(command(settings, server_spec("name", max_support=50), 8000))
    assert "--model name --host 127.0.0.1" in line and "--max-logprobs 54" in line and line.endswith("--seed 3")
    variables = environment(settings, server_spec("name"))
    assert "RANK" not in variables
    expected = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "CUDA_VISIBLE_DEVICES": "1"}
    assert expected.items() <= variables.items()
