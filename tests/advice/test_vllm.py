"""Each cure that a message about vLLM names is followed, against a stand-in for the server, and works."""

import re
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest

import rollgrad
from rollgrad import UserError
from rollgrad.config.vllm import VllmConfig
from rollgrad.engines.vllm import gpus, launch, nccl
from tests.engines.vllm.in_threads import started_in_threads
from tests.engines.vllm.policy import server_spec
from tests.engines.vllm.stand_in import COMMAND, Refused, StandIn
from tests.plain.pretend_cuda import pretend_cuda
from tests.plain.run_folders import OnCall, checkpoints

SMALL = {"rollout.prompts": 1, "rollout.group_size": 2, "sampling.max_new_tokens": 2, "progress": False}
LORA = {"model.lora": {"rank": 12}}


def refused(advice):
    return pytest.raises(UserError, match=re.escape(advice))


@pytest.fixture
def start(llama, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    with ExitStack() as stack:
        yield lambda **flags: stack.enter_context(StandIn(llama, **flags))


@pytest.fixture
def train(keys):
    """Trains or resumes one run on a server, and returns its last step."""

    def train(server, changes=(), steps=1):
        served = {"rollout.engine": "vllm", "rollout.vllm.urls": server.url, "rollout.vllm.retries": 0}
        return rollgrad.train(keys, steps=steps, **SMALL | served | dict(changes)).metrics[-1]["step"]

    return train


@pytest.mark.parametrize(
    ("flags", "changes", "advice", "cure"),
    [
        ({"dev_mode": False}, {}, "VLLM_SERVER_DEV_MODE=1", {}),
        (
            {"logprobs_mode": "raw_logprobs", "max_model_len": 4, "max_lora_rank": None, "lora_updates": False},
            LORA,
            "Start it with --logprobs-mode processed_logprobs, --max-model-len 15, --enable-lora, --max-lora-rank 16, "
            "the environment variable VLLM_ALLOW_RUNTIME_LORA_UPDATING=1",
            {"max_model_len": 15, "max_lora_rank": 16},
        ),
    ],
    ids=["development mode", "the others"],
)
def test_a_server_serves_once_it_has_the_flags_that_were_named(start, train, flags, changes, advice, cure):
    with refused(advice):
        train(start(lazy=True, **flags), changes)
    assert train(start(**cure), changes)


@pytest.mark.parametrize(
    ("mistake", "advice", "cure"),
    [
        ({"sampling.temperature": 0.001}, "0.01. Use at least that", {"sampling.temperature": 0.01}),
        ({"sampling.temperature": 2.5}, "no value above 2. Lower it", {"sampling.temperature": 2}),
        ({"sampling.top_p": 0.9, "sampling.min_p": 0.1}, "Set only one of the two", {"sampling.min_p": 0.1}),
    ],
)
def test_sampling_that_vllm_does_differently_is_cured(start, train, mistake, advice, cure):
    server = start()
    with refused(advice):
        train(server, mistake)
    assert not server.calls
    assert train(server, cure)


def test_the_key_is_accepted_from_the_environment(start, train, monkeypatch):
    server = start(api_key="right")
    with refused("Put the API key in the environment variable VLLM_API_KEY"):
        train(server, {"rollout.vllm.urls": server.url.replace("//", "//me:right@")})
    with refused("Put it in the environment variable VLLM_API_KEY"):
        train(server)
    monkeypatch.setenv("VLLM_API_KEY", "ríght")
    with refused("Set it to the server's key"):
        train(server)
    monkeypatch.setenv("VLLM_API_KEY", "right")
    assert train(server)


def test_a_run_starts_once_the_address_is_that_of_a_vllm_that_is_known_and_ready(start, train):
    gone, other, unknown = (start(lazy=True) for _ in range(3))
    gone.die()
    other._on_models, unknown._on_server_info = dict, lambda: {"vllm_config": {}}
    with refused("Check that it runs at that address, or raise rollout.vllm.start_timeout"):
        train(gone, {"rollout.vllm.start_timeout": 0.01})
    with refused("Check rollout.vllm.urls"):
        train(other)
    with refused("Use vLLM 0.32"):
        train(unknown)
    late = start()
    late._on_health = mock.Mock(side_effect=[Refused(503, "loading"), ""])
    assert train(late, {"rollout.vllm.start_timeout": 600})


def forgetful(server):
    server._on_weight_info = lambda: {"weight_version": "another run's"}


def shortened(server):
    server.flags.max_model_len = 4


@pytest.mark.parametrize(
    ("provoke", "advice"),
    [
        (StandIn.die, "start it again if it has died"),
        (shortened, "Check its flags and its model"),
        (forgetful, "Give each run servers of its own"),
        (lambda server: setattr(server.faults, "stale_head", True), "such as a tied head: see its log"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_run_whose_server_fails_resumes_on_a_sound_one(start, train, keys, provoke, advice):
    server, moving = start(), {"objective.entropy_bonus": 1}
    with pytest.raises(UserError, match=f"(?s){advice}.*give the same command again"):
        train(server, moving | {"rewards": [OnCall(1, lambda: provoke(server))]}, steps=2)
    assert checkpoints(keys["out"]) == [1]
    assert train(start(), moving | {"rewards": [OnCall()]}, steps=2) == 2


def test_a_slow_server_serves_with_a_longer_timeout(start, train):
    server, released = start(), threading.Event()
    answer = server._on_reset_prefix_cache
    server._on_reset_prefix_cache = lambda: released.wait() and answer()
    with refused("raise rollout.vllm.timeout"):
        train(server, {"rollout.vllm.timeout": 0.2})
    released.set()
    assert train(server, {"rollout.vllm.timeout": 600})


def test_a_server_with_a_stale_prefix_cache_serves_without_one(start, train):
    class NoCache(dict):
        def __contains__(self, key):
            return False

    server, moving = start(), {"objective.entropy_bonus": 1, "data": ["a long prompt fills a block"]}
    server.faults.stale_cache = True
    with refused("Start it with --no-enable-prefix-caching"):
        train(server, moving, steps=2)
    server.cache = NoCache()
    assert train(server, moving, steps=2) == 2


def test_a_server_with_its_own_disk_reads_the_weights_from_a_shared_folder(start, train, tmp_path):
    server, shared = start(), tmp_path / "shared"
    reload = server._on_collective_rpc

    def from_shared(method, kwargs):
        if shared not in Path(kwargs["weights_path"]).parents:
            raise Refused(404, "Cannot find any model weights")
        return reload(method, kwargs)

    server._on_collective_rpc = from_shared
    with refused("set rollout.vllm.folder"):
        train(server)
    assert train(server, {"rollout.vllm.folder": shared})


def test_a_transfer_by_nccl_that_hangs_goes_on_by_files(start, train, monkeypatch):
    server, released = start(), threading.Event()
    monkeypatch.setattr(nccl, "Broadcaster", lambda: mock.Mock(join=lambda _: released.wait()))
    server._on_init_weight_transfer_engine = lambda init_info: None
    with refused("use transfer=files"):
        train(server, {"rollout.vllm.transfer": "nccl", "rollout.vllm.timeout": 1})
    released.set()
    assert train(server, {"rollout.vllm.transfer": "files"})


def test_nccl_starts_once_vllm_imports_in_the_trainers_python(monkeypatch):
    module = "vllm.distributed.weight_transfer.nccl_common"
    monkeypatch.setitem(sys.modules, module, None)
    with pretend_cuda():
        with refused("transformers below 5.20. Install rollgrad into the servers' environment"):
            nccl.Broadcaster()
        monkeypatch.setitem(sys.modules, module, mock.Mock())
        nccl.Broadcaster()


@pytest.mark.parametrize(
    ("mistake", "advice", "cure"),
    [
        ({}, "Set rollout.vllm.env.CUDA_VISIBLE_DEVICES", {"env": {"CUDA_VISIBLE_DEVICES": 1}}),
        ({"urls": ["http://node.invalid:1"]}, "Set rollout.vllm.nccl_host", {"nccl_host": "trainer.invalid"}),
    ],
)
def test_the_settings_for_nccl_pass_their_check_once_cured(mistake, advice, cure):
    """The check connects to nothing. The transfer itself needs GPUs."""
    with refused(advice):
        nccl.check_nccl(VllmConfig(transfer="nccl", **mistake), server_spec("m"))
    nccl.check_nccl(VllmConfig(transfer="nccl", **mistake, **cure), server_spec("m"))


def test_a_server_is_started_once_each_refusal_is_cured(start, tmp_path, monkeypatch):
    def launched(rank=None, **settings):
        return launch.ServerProcess(VllmConfig(**settings), server_spec("m", lora_rank=rank))

    monkeypatch.setattr(launch, "find_spec", lambda name: None)
    with refused("set rollout.vllm.python to a Python that has it"):
        launched()
    with refused("Give its path"):
        launched(python=str(tmp_path / "python"))
    with refused("Check rollout.vllm.host and port"):
        launched(python=sys.executable, port=start(lazy=True).port)
    with refused("up to 512, not 513. Lower it"):
        launched(513, python=sys.executable)
    launched(512, python=sys.executable).stop()


def test_a_server_that_ends_while_starting_starts_once_its_arguments_are_mended(keys):
    def started(*args):
        rollgrad.Trainer(keys, rollout={"engine": "vllm", "vllm": {"command": COMMAND, "args": args}}).close()

    with pytest.raises(UserError, match=r"(?s)invalid int value.*with rollout\.vllm\.args or env"):
        started("--max-logprobs", "many")
    started("--max-logprobs", "30")


def test_servers_start_once_there_are_no_more_of_them_than_gpus():
    with refused("3 servers need 3 GPUs, and there are 2. Lower it"):
        gpus.plan_servers(VllmConfig(servers=3), server_spec("m", gpus=("0", "1")))
    assert len(gpus.plan_servers(VllmConfig(servers=2), server_spec("m", gpus=("0", "1")))) == 2


def test_a_server_that_runs_out_of_memory_on_waking_wakes_with_a_smaller_share(keys, monkeypatch):
    wake_up = StandIn._on_wake_up

    def in_half_the_memory(server, tags):
        if server.flags.gpu_memory_utilization > 0.5:
            raise Refused(500, "CUDA Error: out of memory")
        return wake_up(server, tags)

    def train(*args):
        rollout = {"engine": "vllm", "vllm": {"command": COMMAND, "args": args}}
        changes = SMALL | {"model.device": "cuda", "steps": 1}
        with started_in_threads(), pretend_cuda():
            return rollgrad.train(keys, rollout=rollout, **changes).metrics

    monkeypatch.setattr(StandIn, "_on_wake_up", in_half_the_memory)
    with refused("a lower --gpu-memory-utilization in rollout.vllm.args"):
        train()
    assert train("--gpu-memory-utilization", "0.5")


def test_a_system_that_cannot_start_vllm_uses_a_running_server(start, train, keys, monkeypatch):
    monkeypatch.setattr(launch, "os", mock.Mock())
    with refused("Start it elsewhere and set rollout.vllm.urls"):
        rollgrad.Trainer(keys, rollout={"engine": "vllm"})
    assert train(start())
