"""The paths that only a CUDA device takes. `make gpu` runs these."""

from unittest import mock

import pytest
import torch

import rollgrad
from rollgrad import token_stats
from rollgrad.engines.builtin.paged_attention import flash_agrees
from rollgrad.head import torch_kernels
from rollgrad.head.backend import backend_for
from rollgrad.models.attention import varlen
from rollgrad.models.patches import compiled
from rollgrad.models.patches.fusion import find_fusion
from tests.plain import tiny
from tests.plain.dense_head import Case
from tests.plain.on_cuda import check_against_cpu, needs_bitsandbytes, tiny_model
from tests.plain.pretend_cuda import needs_paged_flash
from tests.plain.replaying import SGD, check_against_reference, distance, make_lines, replay

pytestmark = pytest.mark.gpu

SAMPLING = {"temperature": 0.7, "top_p": 0.9}
OBJECTIVE = {"simko": {}, "correction": {}, "anchors": {"start": {"estimator": "exact", "coef": 0.3}}}


def test_the_triton_kernels_are_in_use_and_match_dense_autograd(pytestconfig):
    if pytestconfig.getoption("--pretend-cuda"):
        pytest.skip("needs real kernels")
    assert backend_for(torch.device("cuda", 0), torch.float32).kernels is not torch_kernels
    Case(20, 20_000, seed=0, kl_views=("sampled", "raw"), softcap=6.0).check("cuda")


def test_bfloat16_logits_are_not_rounded():
    hidden, weight = (torch.randn(size, 256, device="cuda").bfloat16() for size in (300, 20_000))
    dense = (hidden.double() @ weight.double().T).log_softmax(1).diagonal()
    assert (token_stats(hidden, weight, torch.arange(300, device="cuda")).logprob - dense).abs().max() < 1e-3


def test_variable_length_attention_passes_its_probe():
    assert varlen.agrees(torch.device("cuda", 0), 8, 2, 64)


@needs_paged_flash
@pytest.mark.parametrize("has_sinks", [False, True])
def test_paged_flash_attention_passes_its_probe(has_sinks):
    assert flash_agrees(torch.device("cuda", 0), 8, 2, 64, has_sinks)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt2", "bloom"])
def test_the_update_matches_the_reference_in_float32_and_nearly_in_bfloat16(family, caplog):
    model = tiny.model(family)
    # A prompt of one token followed by that token gives two equal entropies, and rounding would set SimKO's gate.
    lines = [line for line in make_lines(model, sampling=SAMPLING) if line["prompt_ids"] != line["completion_ids"][:1]]
    keys = {"model": {"device": "cuda"}, "sampling": SAMPLING, "objective": OBJECTIVE, "update": SGD}
    reference = check_against_reference(model, lines, keys)
    rough, _ = replay(model, lines, keys | {"model": {"device": "cuda", "dtype": "bfloat16"}})
    assert distance(model, rough, reference.model) < 0.2
    assert "failed" not in caplog.text


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.05)])
def test_decoding_with_cuda_graphs_agrees_with_the_learner(keys, dtype, tolerance, caplog):
    result = rollgrad.train(keys, model={"device": "cuda", "dtype": dtype}, sampling=SAMPLING | {"max_new_tokens": 40})
    assert max(row["mismatch/mean_abs"] for row in result.metrics) < tolerance
    assert "failed" not in caplog.text


@pytest.mark.parametrize(("family", "dtype"), [("qwen3", "bfloat16"), ("gemma3", "float32")])
def test_compiled_layers_are_in_use_and_give_the_cpus_update(family, dtype, tmp_path, caplog):
    model = tiny.model(family)
    folder = tiny.save(tmp_path, model)
    fusion = find_fusion(model.to("cuda"), getattr(torch, dtype))
    assert set(fusion.modules) == {name for name, _ in model.named_modules() if name.endswith(("norm", "mlp"))}
    assert fusion.rope_files
    check_against_cpu(folder, dtype, {"model": {"activation_checkpointing": True}}, caplog)


def test_a_compiled_kernel_serves_any_number_of_tokens(caplog):
    def norm(tokens):
        x = torch.randn(tokens, 1024, device="cuda", requires_grad=True)
        results = compiler.rms_norm(x, weight, 1e-6, 0.0, x.dtype), torch.rms_norm(x, (1024,), weight, 1e-6)
        got, expected = ([y, *torch.autograd.grad(y, (x, weight), x.detach().cos())] for y in results)
        torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)

    compiler, weight = compiled.Compiler(), torch.randn(1024, device="cuda", requires_grad=True)
    norm(5)
    with torch.compiler.set_stance("fail_on_recompile"):
        for tokens in (1, 2, 64, 1024, 3001):
            norm(tokens)
    assert compiler.enabled, caplog.text


def test_experts_decode_in_cuda_graphs(tmp_path, caplog):
    folder, graph = tiny.save(tmp_path, tiny_model("mixtral", "bfloat16")), torch.cuda.CUDAGraph
    with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replays:
        check_against_cpu(folder, "bfloat16", {}, caplog)
    assert replays.call_count > 2


@pytest.mark.parametrize(("family", "dtype"), [("qwen3_5", "bfloat16"), ("mamba2", "float32")])
def test_a_hybrid_decodes_in_cuda_graphs_and_gives_the_cpus_update(family, dtype, tmp_path, caplog):
    folder, graph = tiny.save(tmp_path, tiny.model(family)), torch.cuda.CUDAGraph
    with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replays:
        check_against_cpu(folder, dtype, {}, caplog)
    assert replays.call_count > 2


@needs_bitsandbytes
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_lora_on_a_4_bit_base_gives_the_cpus_update(dtype, tmp_path, caplog):
    folder = tiny.save(tmp_path, tiny.model("llama", hidden_size=64, intermediate_size=128).bfloat16())
    trained = check_against_cpu(folder, dtype, {"model": {"lora": {}, "quantize": "nf4"}}, caplog)
    assert any(weight.dtype == torch.uint8 for weight in trained.parameters())


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("optimizer", ["adamw", pytest.param("adamw_8bit", marks=needs_bitsandbytes)])
def test_adamw_gives_the_cpus_update_in_8_bits_and_with_offload(optimizer, offload, tmp_path, caplog):
    folder = tiny.save(tmp_path, tiny.model("llama", hidden_size=64, intermediate_size=128))
    # Adam divides by the gradient's size, which magnifies the rounding of the smallest gradients.
    update = {"optimizer": optimizer, "lr": 1e-4, "offload": offload}
    check_against_cpu(folder, "float32", {"update": update}, caplog, tolerance=0.05)
