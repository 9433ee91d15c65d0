"""Whole steps on the pretend device: nothing is on a wrong device, no fast path falls back, and the CPU agrees."""

import pytest

from tests.plain import tiny
from tests.plain.on_cuda import check_against_cpu, needs_bitsandbytes, tiny_model
from tests.plain.pretend_cuda import pretend_cuda

RUNS = {
    "all_weights": ("llama", {"model": {"activation_checkpointing": True}}),
    "lora": ("qwen3", {"model": {"lora": {}}}),
    "nf4": ("llama", {"model": {"lora": {}, "quantize": "nf4"}}),
    "ppo": ("mistral", {"objective": {"advantage": {"baseline": "gae"}}}),
    "experts": ("mixtral", {}),
    "hybrid": ("qwen3_5", {"model": {"activation_checkpointing": True}}),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("run", [pytest.param(run, marks=[needs_bitsandbytes] * (run == "nf4")) for run in RUNS])
def test_a_step_with_all_methods_takes_every_fast_path_and_gives_the_cpus_update(run, dtype, tmp_path, caplog):
    family, changes = RUNS[run]
    model = tiny_model(family, dtype, num_hidden_layers=1 + (family in tiny.HYBRIDS))
    folder = tiny.save(tmp_path, model.bfloat16())  # as checkpoints are; under LoRA it stays so
    with pretend_cuda() as gpu:
        check_against_cpu(folder, dtype, changes, caplog)
    assert gpu.calls["replay"] > len(gpu.captures) > 0
    assert gpu.calls["compiled"] > 50
    # The checks at start-up account for four calls. There is no flash attention in float32.
    assert gpu.calls["varlen_attn"] > 4 if dtype == "bfloat16" else not gpu.calls["varlen_attn"]


@needs_bitsandbytes
def test_8_bit_adamw_with_offload_gives_the_cpus_update(tmp_path, caplog):
    folder = tiny.save(tmp_path, tiny.model("llama", num_hidden_layers=1, intermediate_size=128))
    update = {"optimizer": "adamw_8bit", "lr": 1e-4, "offload": True}
    with pretend_cuda() as gpu:
        # Adam divides by the gradient's size, which magnifies the rounding of the smallest gradients.
        check_against_cpu(folder, "float32", {"update": update}, caplog, tolerance=0.05)
    assert gpu.calls["optimizer_update_8bit_blockwise"] and gpu.copies
