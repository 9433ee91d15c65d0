"""Each kernel for packed attention against one dense mask over the whole batch, in float64."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rollgrad.models.attention import cpu, varlen
from rollgrad.models.attention.eager import AttentionParams, Window, attend_in_blocks
from rollgrad.models.attention.packed import PackedAttention
from rollgrad.records import Trajectory, pack
from tests.plain.pretend_cuda import varlen_by_its_documentation

LENGTHS = st.sampled_from([1, 2, 17, 17, 40, 75])
PACKS = st.lists(st.tuples(LENGTHS, st.lists(LENGTHS, min_size=1, max_size=3)), min_size=1, max_size=3).map(
    lambda prefix_groups: pack(
        [Trajectory(n, (n,) * prompt, (0,) * own) for n, (prompt, rest) in enumerate(prefix_groups) for own in rest]
    )
)
HEADS = st.sampled_from([(1, 1), (4, 2), (3, 1)])


def dense(query, key, value, packed, params):
    visible = torch.zeros(len(query), len(query), dtype=torch.bool)
    for group in packed.prefix_groups:
        for span in (group.prompt, *group.completions):
            for token in span:
                visible[token, [*group.prompt, *span]] = True
    visible = visible.tril()
    if window := params.window:
        own, other = packed.positions[:, None], packed.positions
        visible &= own // window.size == other // window.size if window.chunked else own - other < window.size
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * params.scale
    scores = scores if params.softcap is None else params.softcap * torch.tanh(scores / params.softcap)
    weights = scores.exp() * visible
    total = weights.sum(-1, keepdim=True) + (0 if params.sinks is None else params.sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, value)


def check(kernel, packed, heads, params, width=32):
    torch.manual_seed(0)
    *inputs, grad_output = (torch.randn(len(packed.ids), n, width) for n in (heads[0], heads[1], heads[1], heads[0]))
    results = []
    for function, dtype in ((kernel, torch.float32), (lambda *x: dense(*x, packed, params), torch.float64)):
        leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
        output = function(*leaves)
        results.append([x.double() for x in (output, *torch.autograd.grad(output, leaves, grad_output.to(dtype)))])
    torch.testing.assert_close(*results, rtol=1e-4, atol=5e-5)


@settings(max_examples=25)
@given(packed=PACKS, heads=HEADS, threads=st.sampled_from([1, 3]), width=st.sampled_from([6, 32, 64]))
def test_the_cpu_kernels_match(packed, heads, threads, width):
    params, chosen = AttentionParams(0.3), PackedAttention(packed.prefix_groups, torch.device("cpu"))
    with mock.patch("torch.get_num_threads", return_value=threads):
        check(lambda *x: chosen(*x, params), packed, heads, params, width)
    check(lambda *x: cpu.attend(*x, packed.prefix_groups, params.scale), packed, heads, params, width)


@settings(max_examples=25)
@given(
    packed=PACKS,
    heads=HEADS,
    window=st.none() | st.builds(Window, st.sampled_from([1, 5, 30]), st.booleans()),
    softcap=st.sampled_from([None, 2.0]),
    sinks=st.booleans(),
)
def test_blocks_match_with_windows_soft_caps_and_sinks(packed, heads, window, softcap, sinks):
    params = AttentionParams(0.3, window, softcap, torch.arange(float(heads[0])) if sinks else None)
    with mock.patch("rollgrad.models.attention.eager._QUERY_BLOCK", 16):
        check(lambda *x: attend_in_blocks(*x, packed.prefix_groups, params), packed, heads, params)


@settings(max_examples=15)
@given(packed=PACKS, heads=HEADS, window=st.sampled_from([None, Window(5, chunked=False)]))
def test_the_layout_for_the_cuda_kernel_matches(packed, heads, window):
    layout = varlen.Layout.of(packed.prefix_groups, torch.device("cpu"))
    with mock.patch("torch.nn.attention.varlen.varlen_attn", autospec=True, side_effect=varlen_by_its_documentation):
        check(lambda *x: varlen.attend(*x, layout, 0.3, window), packed, heads, AttentionParams(0.3, window))


@pytest.mark.parametrize(
    ("kernel", "usable"),
    [(varlen_by_its_documentation, True), (lambda q, k, v, *_, **__: q * k.sum() * v.sum(), False), (KeyError, False)],
)
def test_the_cuda_kernel_is_used_only_if_it_passes_its_probe(kernel, usable, caplog):
    with mock.patch("torch.nn.attention.varlen.varlen_attn", autospec=True, side_effect=kernel):
        assert varlen.agrees.__wrapped__(torch.device("cpu"), 4, 2, 16) == usable
    assert ("failed its check" in caplog.text) != usable


@pytest.mark.parametrize("params", [AttentionParams(0.3), AttentionParams(0.3, softcap=2.0)])
def test_what_is_saved_for_the_backward_pass_grows_with_the_tokens_and_not_their_square(params):
    def saved(groups):
        packed, sizes = pack([Trajectory(n, (n,) * 50, (0,) * 50) for n in range(groups)]), []
        inputs = [torch.randn(len(packed.ids), 2, 32, requires_grad=True) for _ in range(3)]
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x.detach(), lambda x: x):
            PackedAttention(packed.prefix_groups, torch.device("cpu"))(*inputs, params)
        return sum(sizes)

    assert saved(20) == 10 * saved(2)


def test_the_cuda_kernel_is_called_as_torch_2_11_declares_it():
    def kernel(
        query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, return_aux=None, scale=None, window_size=(-1, -1)
    ):
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        layout = cu_seq_q, cu_seq_k, max_q, max_k
        return varlen_by_its_documentation(query, key, value, *layout, scale=scale, window_size=window_size)

    with mock.patch("torch.nn.attention.varlen.varlen_attn", kernel):
        assert varlen.agrees.__wrapped__(torch.device("cpu"), 4, 2, 16)
