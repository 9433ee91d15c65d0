"""Whole runs with staleness, and against a stand-in for a vLLM server."""

import json
from pathlib import Path

import pytest
import torch

import rollgrad
from rollgrad import UserError
from rollgrad.engines.vllm import weight_sync
from rollgrad.models import saving
from tests.engines.vllm.stand_in import COMMAND, StandIn
from tests.plain.replaying import flat


def versions(result):
    lines = map(json.loads, (result.out / "rollouts.jsonl").read_text().splitlines())
    return sorted({(line["step"], line["policy_version"]) for line in lines})


@pytest.fixture
def server(llama):
    with StandIn(llama) as running:
        yield running


def served(server):
    return {"rollout": {"engine": "vllm", "vllm": {"urls": [server.url], "retries": 0}, "save": True}}


@pytest.mark.parametrize("engine", ["builtin", "vllm"])
def test_staleness_reaches_its_bound_and_no_more_and_resumes_bit_for_bit(keys, engine, server, tmp_path):
    changes = {"rollout.max_staleness": 2, "rollout.save": True, "objective.correction": {}}
    changes = (served(server) if engine == "vllm" else {}) | changes
    whole = rollgrad.train(keys, **changes, steps=5, out=tmp_path / "whole")
    assert versions(whole) == [(1, 0), (2, 0), (3, 0), (4, 1), (5, 2)]
    assert [row["rollout/staleness"] for row in whole.metrics] == [0, 1, 2, 2, 2]
    assert whole.metrics[0]["mismatch/mean_abs"] < 1e-5 < 1e-2 < whole.metrics[2]["mismatch/mean_abs"]
    rollgrad.train(keys, **changes, steps=3)
    assert torch.equal(flat(rollgrad.train(keys, **changes, steps=5).model), flat(whole.model))


def test_generation_goes_on_while_the_trainer_updates(keys, server):
    with rollgrad.Trainer(keys, **served(server), **{"rollout.max_staleness": 1}) as trainer:
        trainer.update(trainer.score(trainer.collect()))
        trainer._collector._in_flight[0].wait()
        server.faults.hang = True  # for step 3's rollout, which the next collect starts
        assert trainer.update(trainer.score(trainer.collect()))["step"] == 2


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_the_server_has_the_trainers_weights_at_every_step(keys, server, lora):
    changes = {"model.lora": lora, "sampling": {"temperature": 0.7, "top_p": 0.9}, "data.eval": keys["data"]}
    result = rollgrad.train(keys, **served(server), **changes, steps=4)
    assert versions(result) == [(step, step - 1) for step in (1, 2, 3, 4)]
    assert max(row["mismatch/mean_abs"] for row in result.metrics) < 1e-4
    assert result.evaluations[0] != result.evaluations[1] | {"step": 0}


def test_a_server_that_keeps_its_old_head_stops_the_run(keys, server):
    server.faults.stale_head = True
    with pytest.raises(UserError, match=server.url):
        rollgrad.train(keys, **served(server), steps=3)


def test_a_failed_sync_is_not_repeated_for_the_rollouts_that_were_started_ahead(keys, server):
    server.faults.stale_weights = True
    with rollgrad.Trainer(keys, **served(server), **{"rollout.max_staleness": 2}) as trainer:
        trainer.model.model.norm.weight.data *= 2
        with pytest.raises(UserError, match="does not have the weights"):
            trainer.collect()
        with pytest.raises(UserError, match="does not have the weights"):
            trainer._collector._in_flight[-1].wait()
    assert len(server.bodies("/collective_rpc")) == 1


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_server_that_dies_loses_no_step_and_the_run_resumes(keys, staleness):
    def run(*flags):
        vllm = {"command": COMMAND, "args": flags, "retries": 0}
        return rollgrad.train(keys, rollout={"engine": "vllm", "vllm": vllm, "max_staleness": staleness}, steps=5)

    with pytest.raises(UserError, match="resume"):
        run("--die-at-version", "2")
    assert [path.name for path in Path(keys["out"], "checkpoints").iterdir()] == [f"step-00000{2 + staleness}"]
    assert [row["step"] for row in run().metrics] == [1, 2, 3, 4, 5]
    assert Path(keys["out"], "vllm.log").read_text().count("stand-in: pid") == 2


def test_weights_that_have_not_changed_are_not_sent_again(keys, server):
    rollgrad.train(keys, **served(server), **{"data.eval": keys["data"], "eval.every": 1}, steps=2)
    assert len(server.bodies("/collective_rpc")) == 3


@pytest.mark.parametrize(
    ("dtypes", "sent"),
    [(["bfloat16"], torch.bfloat16), (["float16"], torch.float16), (["bfloat16", "float16"], torch.float32)],
)
def test_weights_are_sent_in_the_servers_dtype(keys, llama, stand_in, monkeypatch, dtypes, sent):
    monkeypatch.setattr(saving, "_FILE_BYTES", 5000)
    servers = [stand_in(llama, dtype=dtype) for dtype in dtypes]
    with rollgrad.Trainer(keys, rollout={"engine": "vllm", "vllm": {"urls": [s.url for s in servers]}}) as trainer:
        for weight in trainer.model.parameters():
            weight.data *= 1.01
        trainer.collect()
        assert len(list(Path(servers[0].bodies("/collective_rpc")[0]["kwargs"]["weights_path"]).glob("model-*"))) > 2
    for server in servers:
        assert {(w.ndim, w.dtype) for w in server.loaded.values()} == {(2, sent), (1, torch.float32)}
        for name, weight in server.model.named_parameters():
            assert torch.equal(weight, trainer.model.get_parameter(name).to(weight.dtype))


def test_weights_that_a_16_bit_server_may_keep_in_float32_are_not_rounded():
    names = ["mlp.gate.weight", "mlp.router.weight", "mixer.A_log", "mlp.gate_proj.weight"]
    sent = weight_sync.in_dtype([(f"layers.0.{name}", torch.ones(2, 2)) for name in names], torch.bfloat16)
    assert [weight.dtype for _, weight in sent] == [torch.float32] * 3 + [torch.bfloat16]
