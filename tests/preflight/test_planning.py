"""The estimate for narrow weights, supports and a GPU that is not here."""

import json
import re

import pytest
import torch
import transformers
from typer.testing import CliRunner

import rollgrad
from rollgrad import UserError
from rollgrad.cli.commands import app
from rollgrad.config import parse_keywords, resolve
from rollgrad.models.spec import policy_spec
from rollgrad.preflight.dry_run import dry_run
from rollgrad.preflight.memory import estimate
from tests.plain import tiny

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


def estimated(keys, device=CPU, dtype=torch.float32, ranks=1, free=2**34):
    config = resolve([parse_keywords(keys)])
    return estimate(config, policy_spec(config.model), 10, device, dtype, ranks, free)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("model", [{}, {"lora": {}}, {"lora": {}, "quantize": "nf4"}], ids=["full", "lora", "nf4"])
def test_the_estimate_follows_the_dtypes_that_a_run_holds(keys, tmp_path, model, stored, dtype):
    folder = tiny.save(tmp_path / "m", tiny.model("llama", hidden_size=128, intermediate_size=256).to(stored))
    keys |= {"model": {"name": folder, "dtype": dtype, "device": "cpu"} | model, "objective.anchors.start": {}}
    keys |= {"update.optimizer": "adamw" if model else "adamw_8bit"}
    with rollgrad.Trainer(keys) as trainer:
        weights, tensors = list(trainer.model.parameters()), trainer.state().tensors
        scales = [weight.quant_state.absmax for weight in weights if hasattr(weight, "quant_state")]
        held = {
            "weights": sum(tensor.nbytes for tensor in (*weights, *scales)),
            "optimizer": sum(shard.local.nbytes for shard in tensors["optimizer"].values()),
            "anchors": sum(shard.local.nbytes for shard in tensors["initial"].values()),
        }
    persistent = estimated(keys, dtype=getattr(torch, dtype)).persistent
    assert {name: persistent[name] for name in held} == pytest.approx(held, rel=0.05)


@pytest.mark.parametrize("sampling", [{"top_k": 3}, {"top_p": 0.9}, {"min_p": 0.01}])
def test_no_rollouts_supports_exceed_those_of_flat_distributions(keys, tmp_path, sampling):
    folder = tiny.save(tmp_path / "m", tiny.model("llama", vocab_size=4096))
    keys |= {"model.name": folder, "sampling": keys["sampling"] | sampling}
    with rollgrad.Trainer(keys) as trainer:
        supports = [trajectory.support for trajectory in trainer.collect().trajectories]
    held = sum(support.places.nbytes + support.words.nbytes for support in supports)
    assert held < estimated(keys).flat_supports < 5 * held  # it counts three copies
    assert estimated(keys | {"sampling": {}}).flat_supports == 0


@pytest.fixture
def plan(tmp_path):
    """Runs `check` on a model of 8 billion weights, of which there is only the config."""
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
    transformers.Qwen3Config(**sizes, dtype="bfloat16").save_pretrained(tmp_path / "8b")
    tiny.tokenizer().save_pretrained(tmp_path / "8b")
    (tmp_path / "8b" / "model.safetensors").touch()
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "a cat"}\n')
    keys = {"model": str(tmp_path / "8b"), "data": str(tmp_path / "prompts.jsonl"), "out": str(tmp_path / "run")}
    keys |= {"rewards": ["tests.plain.tiny:vowels"], "objective.anchors.start": {}, "sampling.max_new_tokens": 1024}
    (tmp_path / "run.yaml").write_text(json.dumps(keys))

    def plan(gigabytes, *arguments):
        done = CliRunner().invoke(app, ["check", str(tmp_path / "run.yaml"), "--gpu-memory", gigabytes, *arguments])
        assert done.exit_code == 0, done.output
        return done.output

    return plan


@pytest.mark.parametrize(
    ("gigabytes", "too_much", "cure"),
    [
        ("80", [], ["--ranks", "4"]),
        ("80", [], ["update.offload=true"]),
        ("24", [], ["model.lora={}"]),
        ("16", ["model.lora={}"], ["model.quantize=nf4"]),
    ],
)
def test_check_says_whether_a_run_fits_a_gpu_that_is_not_here(plan, gigabytes, too_much, cure):
    assert f"it does not fit a GPU of {gigabytes}.0 GB" in plan(gigabytes, *too_much)
    output = plan(gigabytes, *too_much, *cure)
    assert "in bfloat16 on cuda" in output
    assert f"it fits a GPU of {gigabytes}.0 GB" in output
    assert 0.4 * int(gigabytes) < float(re.search(r"Memory: about (\S+) GB", output)[1]) <= int(gigabytes)


def test_a_run_with_a_thin_margin_is_not_promised_to_fit(plan):
    assert "it may just fit a GPU of 20.0 GB" in plan("20", "model.lora={}")


def test_where_the_samplers_copy_does_not_fit_the_cure_is_not_more_data_ranks(plan):
    output = plan("16", "model.lora={}", "--ranks", "16")
    assert "a larger parallel.tensor, or rollout.engine=vllm" in output
    assert "more ranks" not in output
    for cure in (["parallel.tensor=4"], ["rollout.engine=vllm", "rollout.vllm.urls=[http://127.0.0.1:8000]"]):
        assert "it fits a GPU" in plan("16", "model.lora={}", "--ranks", "16", *cure)


def test_a_vllm_server_that_sleeps_leaves_its_memory_to_the_update_and_must_fit_while_sampling(plan):
    colocated = ["rollout.engine=vllm", "--ranks", "4"]
    assert "it fits a GPU" in plan("64", *colocated)
    for awake in ("rollout.vllm.sleep=false", "rollout.max_staleness=1"):
        assert "it does not fit" in plan("64", *colocated, awake)
    output = plan("24", "rollout.engine=vllm", "model.lora={}")
    assert "it does not fit" in output and "vLLM's weights, while it sleeps 15." in output


def test_offloaded_state_is_counted_on_the_host_and_not_on_the_gpu(keys):
    keys |= {"objective.anchors.start": {}}
    on, off = (estimated(keys | {"update.offload": offload}, CUDA, torch.bfloat16) for offload in (True, False))
    for name in ("optimizer", "anchors"):
        assert on.host[name] == off.persistent[name] > 0
        assert name not in on.persistent


def test_the_dry_run_refuses_what_the_models_layers_rule_out(keys, tmp_path):
    def check(family, **changes):
        keys["model"]["name"] = tiny.save(tmp_path / family, tiny.model(family))
        return list(dry_run(resolve([parse_keywords(keys | changes)]), ranks=2))

    assert check("mixtral", **{"objective.routing_replay": True, "parallel.context": 2})
    with pytest.raises(UserError, match="is not a mixture of experts"):
        check("llama", **{"objective.routing_replay": True})
    with pytest.raises(UserError, match="has recurrent layers"):
        check("qwen3_5", **{"parallel.context": 2})
