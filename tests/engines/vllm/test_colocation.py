"""Started servers beside the trainer: their GPUs, their share of the memory, and sleep."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import rollgrad
from rollgrad import UserError
from rollgrad.config.vllm import VllmConfig
from rollgrad.engines.vllm import gpus, launch
from tests.engines.vllm.in_threads import started_in_threads
from tests.engines.vllm.policy import server_spec
from tests.engines.vllm.stand_in import COMMAND
from tests.engines.vllm.test_process import ends, logged_process
from tests.plain.forked_ranks import on_two_ranks
from tests.plain.pretend_cuda import pretend_cuda
from tests.plain.replaying import flat
from tests.plain.run_folders import OnCall, checkpoints

MOVING = {"objective.entropy_bonus": 1, "rollout.prompts": 2, "rollout.group_size": 2, "sampling.max_new_tokens": 3}


class Nagging:
    def reset(self):
        return None

    def step(self, reply):
        return "no", 0.0, False


@pytest.fixture
def servers():
    with started_in_threads() as started:
        yield started


def started(**vllm):
    return MOVING | {"rollout.engine": "vllm", "rollout.vllm": {"command": COMMAND, "timeout": 20, "retries": 0} | vllm}


def sleep_and_syncs(server):
    names = {"/collective_rpc": "sync", "/v1/load_lora_adapter": "sync", "/sleep": "sleep", "/wake_up": "wake"}
    return [
        names[path] + "".join(f" {body[key]}" for key in ("level", "tags") if key in body)
        for path, body in server.calls
        if path in names
    ]


@pytest.mark.parametrize(("lora", "level"), [(None, 2), ({"rank": 2}, 1)])
def test_a_server_on_the_trainers_gpu_sleeps_whenever_it_is_not_sampling(keys, servers, monkeypatch, lora, level):
    changes = started() | {"model.lora": lora, "model.device": "cuda", "data.eval": keys["data"][:1]}
    del keys["out"]
    with pretend_cuda(), rollgrad.Trainer(keys, **changes) as trainer:
        (server,) = servers
        monkeypatch.setattr(torch.cuda, "empty_cache", lambda: server.calls.append(("empty_cache", {})))
        trainer.evaluate()
        for _ in range(2):
            rollout = trainer.collect()
            assert server.sleeping == {"weights", "kv_cache"}
            assert trainer.update(trainer.score(rollout))["mismatch/mean_abs"] < 1e-4
    assert server.flags.sleep_mode and server.flags.gpu_memory_utilization == 0.8
    assert sleep_and_syncs(server) == [f"sleep {level}", "wake weights", "sync", "wake kv_cache"] * 3 + [
        f"sleep {level}"
    ]
    waking = [index for index, call in enumerate(server.calls) if call == ("/wake_up", {"tags": "weights"})]
    assert {server.calls[index - 1][0] for index in waking} == {"empty_cache"}


@pytest.mark.parametrize(
    ("changes", "fraction"),
    [
        ({"rollout.max_staleness": 1}, 0.35),
        ({"rollout.vllm.sleep": False}, 0.35),
        ({"rollout.vllm.env": {"CUDA_VISIBLE_DEVICES": 1}}, None),
        ({"model.device": "cpu"}, None),
    ],
)
def test_a_server_that_overlaps_with_training_or_has_its_own_gpu_stays_awake(keys, servers, changes, fraction):
    del keys["out"]
    with pretend_cuda(), rollgrad.Trainer(keys, **started() | {"model.device": "cuda"} | changes) as trainer:
        trainer.collect()
    assert sleep_and_syncs(servers[0]) == ["sync"]
    assert (servers[0].flags.sleep_mode, servers[0].flags.gpu_memory_utilization) == (False, fraction)


def test_a_server_stays_awake_between_turns_and_rounds(keys, servers):
    del keys["out"]
    changes = {"rewards": [lambda completions, **_: [0] * len(completions)], "rollout.resample": 1}
    changes |= {
        "environment": {"function": Nagging, "max_turns": 2},
        "sampling": {"max_new_tokens": 24, "stop": [*range(32)]},
    }
    with rollgrad.Trainer(keys, **started(sleep=True) | changes) as trainer:
        metrics = trainer.collect().metrics
    assert metrics["rollout/groups_drawn"] == 4 and metrics["completion/mean_turns"] > 1
    assert sleep_and_syncs(servers[0]) == ["sleep 2", "wake weights", "sync", "wake kv_cache", "sleep 2"]


def test_a_server_that_dies_before_it_sleeps_loses_no_step_and_the_run_resumes_bit_for_bit(keys, servers, tmp_path):
    whole = rollgrad.train(keys, **started(), rewards=[OnCall()], steps=3, out=tmp_path / "awake")
    with pytest.raises(UserError, match="has died"):
        rollgrad.train(keys, **started(sleep=True), rewards=[OnCall(2, lambda: servers[-1].die())], steps=3)
    assert checkpoints(keys["out"]) == [2]
    resumed = rollgrad.train(keys, **started(sleep=True), rewards=[OnCall()], steps=3)
    assert torch.equal(flat(resumed.model), flat(whole.model))


def test_two_ranks_sample_from_two_servers_that_sleep(keys, servers, tmp_path):
    def work():
        torch.set_num_threads(1)  # or the servers' threads race to rebuild the thread pool that the fork lost
        result = rollgrad.train(keys, **started(servers=2, sleep=True), steps=2)
        assert max(row["mismatch/mean_abs"] for row in result.metrics) < 1e-4
        assert len(servers) == (0 if torch.distributed.get_rank() else 2)
        for server in servers:
            assert sleep_and_syncs(server) == ["sleep 2", "wake weights", "sync", "wake kv_cache"] * 2 + ["sleep 2"]
            assert sum(body.get("n", 0) for body in server.bodies("/v1/completions")) == 4

    on_two_ranks(work, tmp_path)


def test_servers_get_the_gpus_of_rank_zeros_node_and_what_the_fullest_has_free(monkeypatch):
    def gather(own):
        node, *_ = own
        return [own, (node, "GPU-b", 0.5), (("elsewhere", "1"), "GPU-c", 0.1)]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-b, GPU-a")
    with pretend_cuda():
        spec = gpus.colocated(
            server_spec("m", sleep_level=2), torch.device("cuda", 1), SimpleNamespace(all_gather_object=gather)
        )
    assert (spec.gpus, spec.memory_fraction) == (("GPU-a", "GPU-b"), 0.4)


@pytest.mark.parametrize(
    ("settings", "visible"),
    [
        ({}, ["4", "5", "6", "7"]),
        ({"args": "--tensor-parallel-size 2"}, ["4,5", "6,7"]),
        ({"args": "-tp 4 --tensor_parallel_size=1 -pp 2"}, ["4,5", "6,7"]),
        ({"args": "-tp 2 -dp 2"}, ["4,5,6,7"]),
        ({"args": "--config vllm.yaml"}, ["4,5,6,7"]),
        ({"port": 8000}, ["4,5,6,7"]),
        ({"servers": 2}, ["4", "5"]),
        ({"env": {"CUDA_VISIBLE_DEVICES": "0,1"}}, ["0", "1"]),
        ({"env": {"CUDA_VISIBLE_DEVICES": ""}}, [""]),
    ],
)
def test_each_server_has_its_own_gpus_port_and_log(monkeypatch, settings, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    spec = server_spec("m", gpus=("4", "5", "6", "7"), log=Path("vllm.log"))
    plans = gpus.plan_servers(VllmConfig(python=sys.executable, **settings), spec)
    assert [launch.environment(*plan)["CUDA_VISIBLE_DEVICES"] for plan in plans] == visible
    assert len({each.port for each, _ in plans}) == len({each.log for _, each in plans}) == len(visible)


def test_all_started_servers_end_with_the_engine(connect, tmp_path):
    pool = connect(settings={"command": COMMAND, "servers": 2}, log=tmp_path / "vllm.log")
    processes = [logged_process(tmp_path / f"vllm-{index}.log") for index in range(2)]
    pool.close()
    assert all(map(ends, processes))
