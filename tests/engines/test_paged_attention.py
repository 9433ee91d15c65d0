"""Each kernel for the paged cache, against eager attention over whole sequences in float64."""

from contextlib import nullcontext
from inspect import signature
from random import Random
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rollgrad import fast_paths
from rollgrad.engines.builtin import paged_attention
from rollgrad.engines.builtin.kv_cache import PAGE_SIZES, KVCache
from rollgrad.engines.builtin.paged_attention import PagedBatch
from rollgrad.models.attention.eager import AttentionParams, Window, attend_causal
from tests.plain.pretend_cuda import needs_paged_flash, pretend_cuda


def check(seed, dtype, dims, window, softcap, has_sinks, device="cpu"):
    """Feeds three sequences in random chunks, through two layers of a cache whose pages are shuffled."""
    random, generator, size = Random(seed), torch.Generator().manual_seed(seed), PAGE_SIZES[device]
    kv_heads, heads = random.choice([(1, 1), (2, 6), (1, 7)])
    shapes = [(heads, dims[0]), (kv_heads, dims[0]), (kv_heads, dims[1])]
    lengths = [random.randint(1, 3 * size) for _ in range(3)]
    inputs = [[torch.randn(n, *shape, generator=generator).to(dtype) for shape in shapes] for n in lengths]
    sinks = torch.randn(heads, generator=generator) if has_sinks else None
    params = AttentionParams(0.3, window, softcap, sinks)
    expected = [torch.cat(attend_causal(*(x.double() for x in each), params)) for each in inputs]

    cache = KVCache(2 * kv_heads * sum(dims), size, dtype, torch.device(device))
    cache.resize(9)
    cache.zero_up_to(9)
    params = AttentionParams(0.3, window, softcap, sinks.to(device) if has_sinks else None)
    table, done = torch.randperm(9, generator=generator).int().view(3, 3), [0, 0, 0]
    while done != lengths:
        spans = {row: range(done[row], min(done[row] + random.choice([1, size + 3]), lengths[row])) for row in range(3)}
        rows = sorted((row for row in spans if spans[row]), key=lambda row: len(spans[row]) > 1)
        positions = torch.tensor([position for row in rows for position in spans[row]])
        prefills = [spans[row] for row in rows if len(spans[row]) > 1]
        batch = PagedBatch(table[rows].to(device), positions.to(device), size, prefills)
        attend = paged_attention.paged_attention(cache, batch)
        query, key, value = (torch.cat([inputs[row][n][spans[row]] for row in rows]).to(device) for n in range(3))
        attend(query, -key, -value, params)
        got, wanted = attend(query, key, value, params).cpu(), torch.cat([expected[row][spans[row]] for row in rows])
        assert got.dtype == dtype
        torch.testing.assert_close(got.double(), wanted, rtol=0, atol=2e-5 if dtype == torch.float32 else 0.06)
        done = [spans[row].stop for row in range(3)]


@settings(max_examples=60)
@given(
    seed=st.integers(0, 2**20),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    dims=st.sampled_from([(8, 8), (12, 6), (32, 32), (24, 40)]),
    window=st.none() | st.builds(Window, st.integers(1, 20), st.booleans()),
    softcap=st.sampled_from([None, 1.5]),
    has_sinks=st.booleans(),
    is_plain=st.booleans(),
)
def test_the_cpus_kernel_and_the_plain_one(is_plain, **case):
    gathered = mock.patch.object(paged_attention, "_GATHERED_ELEMENTS", 2000)
    with fast_paths.disabled("cpu_kernels") if is_plain else nullcontext(), gathered:
        check(**case)


@needs_paged_flash
@pytest.mark.parametrize(
    ("window", "softcap", "has_sinks", "is_flash"),
    [
        (None, None, False, True),
        (Window(100, chunked=False), None, True, True),
        (Window(100, chunked=True), None, False, False),
        (None, 1.5, False, False),
    ],
)
def test_on_a_gpu_flash_attention_takes_what_it_can(window, softcap, has_sinks, is_flash, caplog):
    with pretend_cuda() as gpu:
        check(0, torch.bfloat16, (8, 8), window, softcap, has_sinks, "cuda")
    assert (gpu.calls["varlen_attn"] > 4) == is_flash and not caplog.text


@needs_paged_flash
def test_a_flash_kernel_that_ignores_the_block_table_is_set_aside(caplog):
    def unpaged(*inputs, block_table, **options):
        return real(*inputs, block_table=block_table * 0, **options)

    with pretend_cuda():
        real = torch.nn.attention.varlen.varlen_attn
        unpaged.__signature__ = signature(real)
        with mock.patch("torch.nn.attention.varlen.varlen_attn", unpaged):
            check(0, torch.bfloat16, (8, 8), None, None, False, "cuda")
    assert caplog.text.count("Paged flash attention failed its check (its results differ)") == 1
