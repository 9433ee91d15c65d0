import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollgrad.engines import Request, SamplingParams
from rollgrad.errors import UserError
from rollgrad.head.sampling import Sampler
from tests.engines.vllm.policy import PROMPT, sampled


def generate(pool, groups=1):
    return sampled(pool, [Request(PROMPT, 2, 3, (seed,)) for seed in range(groups)], SamplingParams(Sampler()))


@pytest.mark.parametrize(
    ("flags", "cure"),
    [
        ({"dev_mode": False}, "VLLM_SERVER_DEV_MODE=1"),
        ({"logprobs_mode": "raw_logprobs"}, "--logprobs-mode processed_logprobs"),
        ({"max_model_len": 32}, "--max-model-len 64"),
        ({"max_lora_rank": None}, "--enable-lora, --max-lora-rank 16"),
        ({"max_lora_rank": 8}, "--max-lora-rank 16"),
        ({"lora_updates": False}, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
    ],
)
def test_a_missing_flag_is_named(stand_in, connect, flags, cure):
    with pytest.raises(UserError, match=cure):
        connect(stand_in(lazy=True), stand_in(lazy=True, **flags), lora_rank=12)


def test_the_key_comes_from_the_environment_and_reaches_no_message(stand_in, connect, monkeypatch):
    server = stand_in(lazy=True, api_key="right-secret")
    for key in ("", "wrong-secret", "two\nsecret lines"):
        monkeypatch.setenv("VLLM_API_KEY", key)
        with pytest.raises(UserError, match="VLLM_API_KEY") as caught:
            connect(server)
        assert "secret" not in str(caught.value)
    monkeypatch.setenv("VLLM_API_KEY", "right-secret\n")
    connect(server)


def test_retries_give_the_same_samples_and_are_bounded(stand_in, synced):
    server = stand_in()
    pool = synced(server, settings={"retries": 2})
    expected = generate(pool)
    server.faults.errors = 2
    assert generate(pool) == expected
    server.faults.errors = 10
    with pytest.raises(UserError, match=r"(?s)HTTP 500: EngineCore.*resumed"):
        generate(pool)
    assert server.faults.errors == 7


def test_a_server_that_dies_stops_the_call_though_another_hangs(stand_in, synced):
    slow, dying = stand_in(), stand_in()
    pool = synced(slow, dying)
    slow.faults.hang, dying.faults.die_after = True, 1
    with pytest.raises(UserError, match=f"(?s){dying.url}.*can be resumed"):
        generate(pool, groups=6)


def test_a_server_that_hangs_times_out(stand_in, synced):
    server = stand_in()
    pool = synced(server, settings={"timeout": 1})
    server.faults.hang = True
    with pytest.raises(UserError, match=r"rollout\.vllm\.timeout.*resumed"):
        generate(pool)


def test_time_in_the_queue_of_a_server_that_is_working_does_not_count_as_a_timeout(stand_in, synced):
    server = stand_in()
    pool, answer = synced(server, settings={"timeout": 1}), server._on_completions
    server._on_completions = lambda **body: time.sleep(0.1) or answer(**body)  # one at a time
    assert len(generate(pool, groups=12)) == 24


def test_samples_from_a_restarted_server_are_not_used(stand_in, synced, policy):
    server = stand_in()
    policy.update()
    pool = synced(server)
    server.die()
    stand_in(port=server.port)
    with pytest.raises(UserError, match="was restarted"):
        generate(pool)


def test_waiting_for_a_server_is_bounded(stand_in, connect):
    server = stand_in(lazy=True)
    server.die()
    with pytest.raises(UserError, match="start_timeout"):
        connect(server, settings={"start_timeout": 0.1})


def test_close_ends_a_call_in_flight(stand_in, synced):
    server = stand_in()
    pool = synced(server)
    server.faults.hang = True
    with ThreadPoolExecutor() as threads:
        call = threads.submit(generate, pool, 4)
        assert server.hanging.wait(10)
        start = time.monotonic()
        pool.close()
        assert isinstance(call.exception(5), RuntimeError)
    assert time.monotonic() - start < 3
    with pytest.raises(RuntimeError, match="closed"):
        generate(pool)
