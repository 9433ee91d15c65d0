"""The compiled norms, activations and RoPE, on the pretend device."""

from unittest import mock

import pytest
import torch
from torch import nn

import rollgrad
from rollgrad.fast_paths import disabled
from rollgrad.models import probe
from rollgrad.models.patches import compiled
from rollgrad.models.patches.fusion import FusedKernels, Fusion, find_fusion
from tests.plain import tiny
from tests.plain.pretend_cuda import pretend_cuda


@pytest.fixture
def gpu():
    with pretend_cuda() as gpu:
        yield gpu


def logits_and_gradients(model, fusion, dtype):
    autocast = torch.autocast("cuda", torch.bfloat16, dtype == torch.bfloat16)
    with FusedKernels(model, fusion).applied(), autocast:
        logits = model(input_ids=torch.tensor([[1, 5, 6, 9, 20, 7]], device="cuda")).logits
    return logits, *torch.autograd.grad(logits.float().logsumexp(-1).sum(), list(model.parameters()))


@pytest.mark.parametrize(
    ("family", "changes", "stored", "dtype", "modules", "rope"),
    [
        ("qwen3", {}, torch.float32, torch.float32, 6, True),  # with norms of the queries and keys
        ("qwen3", {}, torch.float32, torch.bfloat16, 6, True),
        ("llama", {"hidden_act": "gelu"}, torch.bfloat16, torch.bfloat16, 4, True),  # as FSDP gathers it
        ("gemma3", {}, torch.float32, torch.float32, 8, True),  # its norms add 1 to the weight; its GELU uses tanh
        ("gemma3", {}, torch.float32, torch.bfloat16, 8, True),
        ("cohere", {"hidden_act": "relu"}, torch.float32, torch.float32, 0, False),  # centred norms, paired RoPE
    ],
)
def test_layers_are_fused_by_what_they_compute_with_the_same_gradients(
    gpu, family, changes, stored, dtype, modules, rope
):
    model = tiny.model(family, num_hidden_layers=1, layer_types=["full_attention"], **changes).eval().to("cuda", stored)
    fusion = find_fusion(model, dtype)
    assert (len(fusion.modules), bool(fusion.rope_files)) == (modules, rope)
    gpu.calls.clear()
    fused, own = (logits_and_gradients(model, each, dtype) for each in (fusion, Fusion()))
    assert gpu.calls["compiled"] >= 2 * (modules + rope)
    for got, expected in zip(fused, own, strict=True):
        assert got.dtype == expected.dtype
        assert (got - expected).norm() <= (1e-5 if dtype == torch.float32 else 0.08) * expected.norm()


def test_a_norm_with_the_same_values_and_another_gradient_is_not_fused(gpu):
    class Norm(nn.RMSNorm):
        def forward(self, x):
            rstd = (x.square().mean(-1, keepdim=True) + self.eps).rsqrt()
            return self.weight * x * (rstd.detach() if self.detaches else rstd)

    norms = nn.Sequential(Norm(16, 1e-6), Norm(16, 1e-6)).to("cuda")
    norms[0].detaches, norms[1].detaches = True, False
    assert list(find_fusion(norms).modules) == ["1"]


def no_compiler(function, **_):
    return mock.Mock(side_effect=RuntimeError("Cannot find a working triton installation"))


def miscompiled_backward(function, **_):
    factor = 1.1 if function.__name__ == "_gated_backward" else 1
    return lambda *inputs: tuple(factor * result for result in function(*inputs))


@pytest.mark.parametrize("compiler", [no_compiler, miscompiled_backward])
def test_if_compiling_fails_the_models_own_layers_run_after_one_warning(gpu, compiler, caplog):
    with mock.patch("torch.compile", compiler):
        assert probe(tiny.model("llama").to("cuda"), torch.float32, key="model").fusion == Fusion()
    (warning,) = caplog.messages
    assert "Compiled layers failed" in warning


def test_a_kernel_that_fails_to_compile_during_a_run_is_replaced_by_its_formula(gpu, caplog):
    gate, up = torch.randn(2, 5, 8, device="cuda")
    with mock.patch("torch.compile", no_compiler):
        assert torch.allclose(compiled.Compiler().gated(gate, up, "silu"), nn.functional.silu(gate) * up)
    assert "Compiled layers failed" in caplog.text


def test_the_switch_turns_them_off(gpu):
    with disabled("fused_layers"):
        assert probe(tiny.model("llama").to("cuda"), torch.float32, key="model").fusion == Fusion()
    assert not gpu.calls["compiled"]


def test_each_kernel_is_traced_once_whatever_the_tokens_and_the_mode(keys, caplog):
    keys["model"] |= {"device": "cuda", "dtype": "bfloat16", "activation_checkpointing": True}
    keys["update"] |= {"micro_batch_tokens": 30, "epochs": 2}
    with pretend_cuda(trace=True) as gpu, mock.patch.object(compiled, "_compile", wraps=compiled._compile) as built:
        rollgrad.train(keys, objective={"anchors": {"start": {"coef": 0.1}}})
    assert gpu.compilations == [call.args[0].__name__ for call in built.call_args_list]
    assert gpu.compilations.count("_norm") == 1 and len(gpu.compilations) <= 11
    assert gpu.calls["compiled"] > 100 and gpu.calls["replay"] and "failed" not in caplog.text
