"""Each C++ kernel against plain torch in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from rollgrad.models.patches.fusion import find_fusion
from rollgrad.native import library
from rollgrad.native.elementwise import rms_norm, rope, swiglu
from tests.plain import tiny
from tests.plain.replaying import SGD, check_against_reference, make_lines

needs_compiler = pytest.mark.skipif(library.library() is None, reason="needs a C++ compiler with OpenMP")
SHAPES = {
    "rows": st.sampled_from([1, 5, 7, 33, 400]),
    "width": st.sampled_from([2, 16, 38, 128]),
    "seed": st.integers(0, 99),
}


@pytest.fixture(autouse=True)
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


def assert_matches(fused, plain, *inputs):
    results = []
    for function, dtype in ((fused, torch.float32), (plain, torch.float64)):
        leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
        output = function(*leaves)
        grad_output = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(dtype)
        results.append([x.detach().double() for x in (output, *torch.autograd.grad(output, leaves, grad_output))])
    for got, expected in zip(*results, strict=True):
        assert (got - expected).norm() <= 1e-5 * expected.norm() + 1e-6
    with torch.no_grad():
        assert torch.equal(fused(*inputs).double(), results[0][0])


@needs_compiler
@settings(max_examples=20)
@given(**SHAPES)
def test_elementwise_kernels_match_autograd(rows, width, seed):
    torch.manual_seed(seed)
    x, y = torch.randn(2, width, rows).mT  # not contiguous
    assert_matches(lambda x, w: rms_norm(x, w, 0.1), lambda x, w: F.rms_norm(x, [width], w, 0.1), x, torch.randn(width))
    for size in (1, 100):
        assert_matches(swiglu, lambda gate, up: F.silu(gate) * up, size * x, y)

    def plain_rope(heads):
        low, high = heads.chunk(2, -1)
        return heads * x[:, None] + torch.cat([-high, low], -1) * y[:, None]

    assert_matches(lambda heads: rope(heads, x, y), plain_rope, torch.randn(rows, 3, width))


@needs_compiler
def test_nan_is_not_hidden():
    assert swiglu(torch.tensor([torch.nan, 1.0]), torch.ones(2)).isnan().tolist() == [True, False]


@needs_compiler
def test_parts_are_fused_by_what_they_compute_and_not_by_name():
    llama = find_fusion(tiny.model("llama"))
    assert len(llama.modules) == 7  # two norms and an MLP in each layer, and the last norm
    assert llama.rope_files
    gemma = find_fusion(tiny.model("gemma2")).modules  # its norms add 1 to the weight, and its gate is GELU
    assert len(gemma) == 9 and all(name.endswith("norm") and fused.args == (1,) for name, fused in gemma.items())
    assert "model.layers.0.linear_attn.norm" in find_fusion(tiny.model("qwen3_5")).modules
    assert not find_fusion(tiny.model("cohere")).rope_files  # it rotates neighbouring pairs


@pytest.mark.parametrize("variable", [("CXX", "no-such-compiler"), ("CXX", "false"), ("ROLLGRAD_NATIVE", "0")])
def test_without_a_compiler_plain_torch_gives_the_same_update(variable, monkeypatch):
    monkeypatch.setenv(*variable)
    library.library.cache_clear()
    try:
        assert library.library() is None
        model = tiny.model("llama", head_dim=32)
        check_against_reference(model, make_lines(model), {"update": SGD})
    finally:
        library.library.cache_clear()
