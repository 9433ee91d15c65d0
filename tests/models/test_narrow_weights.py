"""Frozen weights stay in their checkpoint's 16 bits, or in 4, and float32 arithmetic on them stays exact."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import rollgrad
from rollgrad.models.quantization import dequantize
from tests.plain import tiny
from tests.plain.reference import Reference
from tests.plain.replaying import SGD, distance, make_lines, replaying

SAMPLING = {"temperature": 0.7, "top_p": 0.9}
ANCHORS = {"start": {"coef": 0.2}, "base": {"model": "base", "estimator": "exact", "coef": 0.3}}
KEYS = {"sampling": SAMPLING, "update": SGD | {"epochs": 2}, "objective": {"simko": {}, "correction": {}}}
TARGETS = {"mamba": ["in_proj", "x_proj"], "mixtral": ["q_proj", "v_proj"], "gpt_oss": ["q_proj", "v_proj"]}
WIDE = {"hidden_size": 256, "intermediate_size": 320, "num_hidden_layers": 1, "noise": 0.03}  # for the C++ kernel


def saved_adapter(folder, family, dtype, **changes):
    base = tiny.save(folder / "base", tiny.model(family, **changes).to(dtype))
    adapted = tiny.adapted(base, dtype=torch.float32, target_modules=TARGETS.get(family, "all-linear"))
    return tiny.save(folder / "adapter", adapted), adapted


def check_update(source, twin, model_keys=None):
    """Trains the files, and compares the adapter's update with the float64 reference's on their float32 `twin`."""
    # With seed 0 two of Gemma's entropies tie at SimKO's threshold, to 3e-9.
    lines, keys = (
        make_lines(twin, sampling=SAMPLING, seed=1),
        KEYS | {"objective": KEYS["objective"] | {"anchors": ANCHORS}},
    )
    expected = Reference(twin, keys).train(lines).model
    with replaying(source, lines, keys | {"model": model_keys or {}}) as trainer:
        trainer.update(trainer.score(trainer.collect()))
        frozen = {weight.dtype for weight in trainer.model.parameters() if not weight.requires_grad}
    start, trained, expected = (
        torch.nn.ParameterList(weight for name, weight in model.named_parameters() if "lora_" in name)
        for model in (twin, trainer.model, expected)
    )
    assert distance(start, trained, expected) < 1e-4
    return frozen


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "dtype", "checkpointing"),
    [
        *((family, torch.bfloat16, False) for family in ("llama", "gemma2", "gpt2", "mixtral", "gpt_oss", "mamba")),
        ("qwen2", torch.float16, True),
    ],
)
def test_lora_on_a_16_bit_checkpoint_gives_the_reference_update(tmp_path, family, dtype, checkpointing):
    source, twin = saved_adapter(tmp_path, family, dtype)
    assert check_update(source, twin, {"activation_checkpointing": checkpointing}) == {dtype}


@pytest.mark.parametrize(("family", "checkpointing"), [("llama", False), ("qwen2", True)])
def test_lora_on_a_4_bit_base_gives_the_update_of_its_dequantized_twin(tmp_path, family, checkpointing):
    source, twin = saved_adapter(tmp_path, family, torch.bfloat16)
    frozen = check_update(
        source, tiny.round_to_nf4(twin), {"quantize": "nf4", "activation_checkpointing": checkpointing}
    )
    assert frozen == {torch.uint8, torch.bfloat16}


@pytest.mark.parametrize("nested", [False, True])
def test_a_large_4_bit_weight_is_widened_in_pieces_to_the_librarys_values(nested):
    bnb = pytest.importorskip("bitsandbytes")
    options = {"requires_grad": False, "quant_type": "nf4", "compress_statistics": nested}
    weight = bnb.nn.Params4bit(torch.randn(1001, 602), **options).to("cpu")
    expected = bnb.functional.dequantize_4bit(weight.data, weight.quant_state)
    assert torch.equal(dequantize(weight, torch.float32), expected)


def wide_run(keys, folder, **model):
    name = tiny.save(folder / "wide", tiny.model("qwen2", **WIDE).bfloat16())
    return keys | {"model": keys["model"] | {"name": name, "lora": {"rank": 2}} | model, "objective.anchors.start": {}}


@pytest.mark.parametrize("model", [{}, {"quantize": "nf4"}, {"lora": None}], ids=["lora", "nf4", "full"])
def test_the_sampler_agrees_with_the_learner_and_no_pass_keeps_a_copy_of_a_weight(keys, tmp_path, model):
    cache = {"rollout.cache_gb": 2**17 / 2**30}  # one allocation, which must not be taken for a weight's copy
    with rollgrad.Trainer(wide_run(keys, tmp_path, **model) | cache) as trainer:
        own = {weight.untyped_storage().data_ptr() for weight in trainer.model.parameters()}
        trainer.update(trainer.score(trainer.collect()))
        with torch.profiler.profile(profile_memory=True) as sampling:
            rollout = trainer.collect()
        saved = []

        def save(tensor):
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.untyped_storage().data_ptr() not in own:
                saved.append(sorted(tensor.shape))
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
            metrics = trainer.update(trainer.score(rollout))
    assert metrics["mismatch/mean_abs"] < 1e-5
    assert metrics["grad_norm"] > 0
    assert saved
    assert [256, 320] not in saved
    assert 0 < max(event.self_cpu_memory_usage for event in sampling.events()) < 2 * 256 * 320


def test_the_anchor_of_a_fully_trained_model_has_its_checkpoints_dtype_and_starts_at_a_kl_of_0(keys, tmp_path):
    with rollgrad.Trainer(wide_run(keys, tmp_path, lora=None)) as trainer:
        assert {weight.dtype for weight in trainer.model.parameters()} == {torch.float32}
        assert {shard.local.dtype for shard in trainer.state().tensors["initial"].values()} == {torch.bfloat16}
        assert abs(trainer.update(trainer.score(trainer.collect()))["kl/start"]) < 1e-7
        trainer.save(tmp_path / "saved")
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved").dtype == torch.float32


def test_a_4_bit_run_resumes_bit_for_bit_and_its_adapter_loads_in_peft(keys, tmp_path):
    keys = wide_run(keys, tmp_path, quantize="nf4")
    whole = rollgrad.train(keys, steps=2, out=tmp_path / "whole")
    rollgrad.train(keys, steps=1)
    resumed = rollgrad.train(keys, steps=2)
    torch.testing.assert_close(*(tiny.stored_tensors(run.out / "model") for run in (whole, resumed)), rtol=0, atol=0)
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    options = {"quantization_config": quantization, "dtype": torch.float32, "device_map": "cpu"}
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(resumed.out / "model", **options)
    torch.testing.assert_close(tiny.logits(loaded), tiny.logits(resumed.model), rtol=0.05, atol=0.05)


@pytest.mark.parametrize("narrow", [(), ("proj",)], ids=["stale config", "mixed"])
@pytest.mark.parametrize("prefix", ["model.", ""], ids=["same names", "renamed"])
def test_no_weight_is_rounded_to_the_dtype_that_the_config_names(keys, tmp_path, narrow, prefix):
    folder = Path(tiny.save(tmp_path / "m", tiny.model("llama")))
    tensors = {
        prefix + name.removeprefix("model."): tensor.bfloat16() if any(part in name for part in narrow) else tensor
        for name, tensor in tiny.stored_tensors(folder).items()
    }
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    with rollgrad.Trainer(keys, **{"model.name": str(folder)}) as trainer:
        loaded = {prefix + name: weight.data for name, weight in trainer.model.model.named_parameters()}
    torch.testing.assert_close(loaded, {name: tensor.float() for name, tensor in tensors.items()}, rtol=0, atol=0)


def test_an_adapter_from_a_4_bit_base_warns_on_another_until_the_key_is_set(keys, tmp_path, caplog):
    keys = wide_run(keys, tmp_path, quantize="nf4")
    adapter = str(rollgrad.train(keys, steps=1).out / "model")
    for quantize in (None, "nf4"):
        caplog.clear()
        rollgrad.Trainer(keys, **{"model.name": adapter, "model.quantize": quantize}).close()
        assert ("Set model.quantize=nf4 for the model that was trained" in caplog.text) == (quantize is None)


def test_a_new_adapter_starts_the_same_whatever_the_dtype_of_its_base(keys, tmp_path):
    def adapter(dtype):
        folder = tiny.save(tmp_path / str(dtype), tiny.model("llama").to(dtype))
        with rollgrad.Trainer(keys, **{"model.name": folder, "model.lora": {}}) as trainer:
            return {name: weight.data for name, weight in trainer.model.named_parameters() if weight.requires_grad}

    torch.testing.assert_close(adapter(torch.bfloat16), adapter(torch.float32), rtol=0, atol=0)
