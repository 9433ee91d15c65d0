"""The OpenEnv example against the real server and client: `make openenv`."""

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx2
import pytest

import rollgrad
from tests.plain import tiny

pytest.importorskip("openenv")
EXAMPLE = Path(__file__).parents[2] / "examples" / "openenv_game"


@pytest.fixture
def url():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    quiet = os.environ | {"GRADIO_ANALYTICS_ENABLED": "False", "FASTMCP_CHECK_FOR_UPDATES": "off"}
    with subprocess.Popen([sys.executable, EXAMPLE / "server.py", str(port)], env=quiet) as server:
        try:
            while server.poll() is None:
                with suppress(httpx2.TransportError):
                    httpx2.get(f"http://127.0.0.1:{port}/health", trust_env=False)
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def test_the_example_plays_the_servers_problems_with_only_its_model_changed(url, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(list("W0123456789"))
    model = tiny.model("phi", vocab_size=len(tokenizer), max_position_embeddings=512)
    model.lm_head.bias.data[tokenizer.convert_tokens_to_ids(list("0123456789."))] += 20
    changes = {"environment.args.url": url, "sampling.max_new_tokens": 300, "environment.max_turn_tokens": 80}
    changes |= {"eval.problems": 2, "rollout.group_size": 12, "environment.retries": 0, "out": tmp_path}
    with rollgrad.Trainer(EXAMPLE / "config.yaml", model=model, tokenizer=tokenizer, **changes) as trainer:
        rollout = trainer.collect()  # more episodes than the server has sessions
        assert trainer.update(trainer.score(rollout))["mismatch/mean_abs"] < 1e-4
        assert trainer.evaluate()["prompts"] == 2
    assert (
        len({t.prompt for t in rollout.trajectories}) == len({(t.group, t.prompt) for t in rollout.trajectories}) == 4
    )
    assert all("Which is smaller" in t.prompt and t.episode.turn_rewards for t in rollout.trajectories)
    assert max(t.episode.turns for t in rollout.trajectories) == 3
