import dataclasses
import shutil
import threading

import peft
import pytest
import torch

from rollgrad.engines import Request, SamplingParams
from rollgrad.engines.vllm import nccl
from rollgrad.errors import UserError
from rollgrad.head.sampling import Sampler
from tests.engines.vllm.policy import PROMPT, Policy, sampled, tiny_model


def assert_samples_from(pool, policy):
    for completion in sampled(pool, [Request(PROMPT, 2, 4, (0,))], SamplingParams(Sampler())):
        assert completion.sampler_logprobs == pytest.approx(
            policy.logprobs(PROMPT, completion.completion_ids), abs=1e-4
        )


@pytest.fixture
def adapted(tmp_path):
    return Policy(tmp_path, peft.get_peft_model(tiny_model(), peft.LoraConfig(r=4, target_modules="all-linear")))


@pytest.mark.parametrize("saving", [{}, {"max_shard_size": "20KB"}])
@pytest.mark.parametrize("tied", [True, False])
def test_every_server_samples_from_the_new_weights(stand_in, connect, tmp_path, tied, saving):
    policy = Policy(tmp_path, tiny_model(tied))
    policy.model.save_pretrained(tmp_path / "base")
    pool = connect(stand_in(tmp_path / "base"), stand_in(tmp_path / "base"))
    for lr in (1e-6, 0, 1e-2, 0):
        pool.sync(policy.snapshot(pool, **saving))
        assert_samples_from(pool, policy)
        policy.update(lr)


def test_adapters_replace_each_other_and_are_unloaded_at_the_end(stand_in, connect, adapted):
    server = stand_in()
    pool = connect(server, lora_rank=4)
    for _ in range(3):
        pool.sync(adapted.snapshot(pool))
        assert_samples_from(pool, adapted)
        assert len(server.adapters) == 1
        adapted.update()
    pool.close()
    assert not server.adapters


@pytest.mark.parametrize(
    ("fault", "words"),
    [("stale_weights", "not changed at all"), ("stale_head", "tied head"), ("stale_cache", "prefix cache")],
)
def test_one_stale_server_is_caught_after_an_update_of_1e_5(stand_in, synced, policy, fault, words):
    good, bad = stand_in(), stand_in()
    setattr(bad.faults, fault, True)
    pool = synced(good, bad)
    policy.update(1e-5)
    with pytest.raises(UserError, match=words) as caught:
        pool.sync(policy.snapshot(pool))
    assert bad.url in str(caught.value)
    with pytest.raises(RuntimeError, match="call sync"):
        assert_samples_from(pool, policy)


def test_a_head_that_falls_behind_by_less_than_the_noise_at_each_step_is_caught(stand_in, synced, policy):
    server = stand_in()
    server.faults.stale_head = True
    pool = synced(server)
    with pytest.raises(UserError, match="tied head"):
        for _ in range(20):
            policy.update(2e-7)
            pool.sync(policy.snapshot(pool))


def test_fast_training_raises_no_false_alarm(stand_in, synced, policy):
    pool = synced(stand_in(), max_length=12)
    for lr in [0.1, 0, 1e-6] * 8:
        policy.update(lr)
        pool.sync(policy.snapshot(pool))


def test_a_stale_adapter_is_caught(stand_in, connect, adapted):
    server = stand_in()
    server.faults.stale_weights = True
    pool = connect(server, lora_rank=4)
    pool.sync(adapted.snapshot(pool))
    adapted.update(1e-5)
    with pytest.raises(UserError, match="weights of version 1"):
        pool.sync(adapted.snapshot(pool))


def test_in_bfloat16_skipped_updates_are_caught_though_each_is_below_the_noise(stand_in, synced, policy):
    server = stand_in(dtype="bfloat16")
    pool = synced(server)
    policy.update(1e-6)
    pool.sync(policy.snapshot(pool))
    server.faults.stale_weights = True
    with pytest.raises(UserError, match="not changed at all"):
        for _ in range(30):
            policy.update(2e-5)
            pool.sync(policy.snapshot(pool))


def test_other_base_weights_are_caught_at_the_first_sync_unless_tolerated(stand_in, synced, connect, policy, adapted):
    server = stand_in()
    policy.update(1e-3)
    synced(server)
    adapted.versions = policy.versions
    pool = connect(server, lora_rank=4)
    with pytest.raises(UserError, match="left from another run"):
        pool.sync(adapted.snapshot(pool))
    pool = connect(server, lora_rank=4, settings={"tolerance": 5})
    pool.sync(adapted.snapshot(pool))


def test_a_folder_that_the_server_cannot_read_names_the_key(stand_in, connect, adapted):
    pool = connect(stand_in(), lora_rank=4)
    snapshot = adapted.snapshot(pool)
    shutil.rmtree(snapshot.folder)
    with pytest.raises(UserError, match=r"rollout\.vllm\.folder"):
        pool.sync(snapshot)


@pytest.fixture
def wired(stand_in, monkeypatch):
    """Two servers, with queues in place of NCCL. Their requests block until the trainer's side takes part."""
    servers = stand_in(workers=2), stand_in(workers=4)

    class Queues:
        def join(self, rendezvous):
            self.send([rendezvous])

        def send(self, items):
            for item in items:
                for server in servers:
                    server.wire.put(item)

    monkeypatch.setattr(nccl, "Broadcaster", Queues)
    return servers


def test_nccl_joins_one_group_and_sends_what_it_announced(wired, connect, policy):
    pool = connect(*wired, settings={"transfer": "nccl"})
    for _ in range(2):
        policy.update()
        pool.sync(policy.snapshot(pool, nccl=True))
        assert_samples_from(pool, policy)
    pool.close()
    joined = [body["init_info"] for server in wired for body in server.bodies("/init_weight_transfer_engine")]
    assert [(info["rank_offset"], info["world_size"]) for info in joined] == [(1, 7), (3, 7)]
    assert all(server.bodies("/shutdown_weight_transfer_engine") for server in wired)
    assert [len(server.bodies("/finish_weight_update")) for server in wired] == [2, 2]


@pytest.mark.parametrize("route", ["/start_weight_update", "/update_weights", "/finish_weight_update"])
def test_the_next_run_syncs_after_one_that_died_during_an_nccl_update(wired, connect, policy, monkeypatch, route):
    post = nccl.NcclTransfer._post

    def dying(self, path, body):
        if path == route:
            raise MemoryError
        return post(self, path, body)

    pool = connect(*wired, settings={"transfer": "nccl"})
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(nccl.NcclTransfer, "_post", dying)
        pool.sync(policy.snapshot(pool, nccl=True))
    pool.close()
    policy.update()
    pool = connect(*wired, settings={"transfer": "nccl"})
    pool.sync(policy.snapshot(pool, nccl=True))
    assert_samples_from(pool, policy)


def test_nccl_sends_no_tensor_that_was_not_announced(wired, connect, policy):
    pool = connect(*wired, settings={"transfer": "nccl"})
    snapshot = policy.snapshot(pool, nccl=True)
    with pytest.raises(ValueError, match="where its shapes have"):
        pool.sync(dataclasses.replace(snapshot, tensors=[("other", torch.zeros(1))]))


def test_a_collective_that_hangs_times_out(wired, connect, policy, monkeypatch, stack):
    release = threading.Event()
    stack.callback(release.set)
    monkeypatch.setattr(nccl.Broadcaster, "join", lambda *_: release.wait())
    pool = connect(*wired, settings={"transfer": "nccl", "timeout": 0.5})
    with pytest.raises(UserError, match="resumed"):
        pool.sync(policy.snapshot(pool, nccl=True))


def test_nccl_refuses_adapters_and_a_server_without_the_flag(wired, stand_in, connect):
    with pytest.raises(UserError, match="transfer=files"):
        connect(*wired, settings={"transfer": "nccl"}, lora_rank=4)
    with pytest.raises(UserError, match="--weight-transfer-config"):
        connect(stand_in(nccl=False), settings={"transfer": "nccl"})
