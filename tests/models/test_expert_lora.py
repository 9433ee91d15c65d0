"""LoRA on the fused weights of routed experts, against peft's own forward."""

import copy

import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import rollgrad
from census.shrink import tiny_model
from rollgrad import UserError, fast_paths
from rollgrad.config.schema import Config, LoraConfig, ModelConfig
from rollgrad.models.loading import load_model
from rollgrad.models.lora import add_lora
from rollgrad.models.policy import policy_settings, trainable_model
from rollgrad.models.probe import probe
from tests.plain import multimodal_checkpoints as multimodal
from tests.plain import on_cuda, tiny
from tests.plain.pretend_cuda import pretend_cuda
from tests.plain.reference import Reference
from tests.plain.replaying import SGD, distance, line, replay

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
_QWEN = {"intermediate_size": 48, "num_key_value_heads": 2, "moe_intermediate_size": 16}


@pytest.fixture(autouse=True)
def _families(monkeypatch):
    monkeypatch.setitem(tiny.FAMILIES, "qwen3_moe", ("qwen3_moe", _QWEN | {"num_experts": 3, "num_experts_per_tok": 2}))


@pytest.fixture
def keys(keys):
    return keys | {"rollout": {"prompts": 2, "group_size": 4}, "sampling": {"max_new_tokens": 5}}


def base(family):
    return multimodal.model(family) if family in multimodal.FAMILIES else tiny.model(family).eval()


def adapted(model, **lora):
    return nudge(add_lora(model, LoraConfig(rank=3, alpha=4, **lora), seed=0))


def nudge(made):
    with torch.no_grad():
        for weight in made.parameters():
            weight += 0.05 * torch.randn_like(weight) * weight.requires_grad
    return made


def adapted_experts(model):
    layers = [module for module in model.modules() if isinstance(module, peft.tuners.lora.ParamWrapper)]
    return {layer.parameter_name for layer in layers if layer.get_param().ndim == 3}


@pytest.mark.parametrize(
    ("family", "implementation"),
    [
        ("mixtral", "eager"),
        ("qwen3_moe", "grouped_mm"),
        ("gpt_oss", "grouped_mm"),
        ("qwen3_5_moe", "batched_mm"),
        ("llama4", None),
    ],
)
def test_the_update_is_that_of_pefts_forward_on_a_bfloat16_base_with_checkpointing(family, implementation):
    model = base(family)
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    if implementation:
        model.set_experts_implementation(implementation)
    model = adapted(model)
    assert adapted_experts(model) == {"gate_up_proj", "down_proj"}
    keys = {"update": SGD, "model": {"activation_checkpointing": True}}
    lines = [line([7, 8, 30, 4], 1.0), line([11], 0.0), line([20, 6, 6], 0.4)]
    assert distance(model, replay(model, lines, keys)[0], Reference(model, keys).train(lines).model) < 1e-4


class Shapes(TorchDispatchMode):
    """Of the results of additions and matmuls."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and ("add" in func.__name__ or "mm" in func.__name__):
            self.seen.add(tuple(result.shape))
        return result


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_the_sampler_follows_the_adapters_and_no_pass_merges_them(keys, family):
    model, changes = adapted(base(family)), {"model.tokenizer": tiny.tokenizer()}
    changes["objective.anchors"] = {name: {"model": name, "estimator": "exact"} for name in ("base", "initial")}
    with rollgrad.Trainer(keys, **{"model.name": model} | changes) as trainer, Shapes() as shapes:
        metrics = [trainer.update(trainer.score(trainer.collect())) for _ in range(2)]
    assert all(each["mismatch/mean_abs"] < 1e-5 and each["kl/base"] > 1e-3 for each in metrics)
    assert metrics[0]["kl/initial"] < 1e-8 and metrics[1]["kl/initial"] > 1e-6
    assert shapes.seen.isdisjoint(tuple(weight.shape) for weight in model.parameters() if weight.ndim == 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_low_rank_forward_agrees_with_its_merged_twin(dtype):
    model, ids = adapted(base("gpt_oss")), torch.tensor([[1, 5, 6, 9, 20, 7]])
    with fast_paths.disabled("fused_layers"):
        merged = probe(copy.deepcopy(model), dtype, key="model.name").run(ids, slice(None))[0].hidden
    low_rank = probe(model, dtype, key="model.name").run(ids, slice(None))[0].hidden
    assert (low_rank - merged).norm() / merged.norm() < (1e-5 if dtype == torch.float32 else 0.05)


@pytest.mark.parametrize(
    ("family", "lora", "expected"),
    [
        ("gpt_oss", {}, {"gate_up_proj", "down_proj"}),
        ("qwen3_moe", {}, {"gate_up_proj", "down_proj"}),
        ("qwen3_moe", {"experts": False}, set()),
        ("qwen3_moe", {"targets": ["q_proj", "gate_proj", "up_proj"]}, {"gate_up_proj"}),
        ("mixtral", {"targets": "experts"}, {"gate_up_proj", "down_proj"}),
        ("gpt_oss", {"targets": r".*\.1\..*down_proj"}, {"down_proj"}),
        ("qwen3_5_moe", {"targets": ["shared_expert.down_proj"]}, set()),
    ],
)
def test_targets_name_experts_and_peft_reloads_the_trained_model(keys, tmp_path, family, lora, expected):
    changes = {"model.name": tiny.save(tmp_path / "base", base(family)), "model.lora": lora}
    result = rollgrad.train(keys, **changes, steps=1, progress=False)
    saved = peft.AutoPeftModelForCausalLM.from_pretrained(result.out / "model")
    assert adapted_experts(result.model) == adapted_experts(saved) == expected
    assert all(weight.any() for name, weight in saved.named_parameters() if "experts" in name and "lora_B" in name)
    torch.testing.assert_close(tiny.logits(saved), tiny.logits(result.model))


@pytest.mark.parametrize("kind", ["nemotron_h", "deepseek_v4", "laguna", "jetmoe"])
def test_all_linear_leaves_out_only_what_peft_cannot_wrap_and_the_adapter_loads_again(tmp_path, caplog, kind):
    settings = ModelConfig(name=tiny.save(tmp_path / "base", tiny_model(kind)), lora={})
    with trainable_model(settings, torch.device("cpu"), 0, sharded=False) as (model, _):
        assert ("experts are not adapted" in caplog.text) == (not adapted_experts(model)) == (kind == "jetmoe")
    nudge(model).save_pretrained(tmp_path / "adapter")
    loaded = load_model(str(tmp_path / "adapter"), "model.name", False, trainable=False)
    torch.testing.assert_close(tiny.logits(loaded), tiny.logits(model))


def test_a_step_on_the_pretend_device_takes_every_fast_path(tmp_path, caplog):
    folder = tiny.save(tmp_path, on_cuda.tiny_model("mixtral", "bfloat16", num_hidden_layers=1).bfloat16())
    with pretend_cuda() as gpu:
        on_cuda.check_against_cpu(folder, "bfloat16", {"model": {"lora": {}}}, caplog)
    assert gpu.calls["replay"]


def test_a_resumed_run_ends_as_an_unbroken_one(keys, tmp_path):
    changes = {"model.name": tiny.save(tmp_path / "base", base("gpt_oss")), "model.lora": {}, "progress": False}
    whole = rollgrad.train(keys, **changes, out=tmp_path / "whole")
    rollgrad.train(keys, **changes, steps=1)
    resumed = rollgrad.train(keys, **changes)
    torch.testing.assert_close(tiny.stored_tensors(resumed.out / "model"), tiny.stored_tensors(whole.out / "model"))


def test_with_vllm_it_is_said_that_the_experts_are_not_adapted(tmp_path, caplog):
    folder = tiny.save(tmp_path / "base", base("qwen3_moe"))
    settings = policy_settings(Config(model={"name": folder, "lora": {}}, rollout={"engine": "vllm"}))
    assert "the routed experts are not adapted" in caplog.text
    config = add_lora(base("qwen3_moe"), settings.lora, seed=0).peft_config["default"]
    assert not config.target_parameters and not config.rank_pattern
    with pytest.raises(UserError, match="It names only experts"):
        add_lora(base("qwen3_moe"), LoraConfig(targets="experts", experts=False), seed=0)
