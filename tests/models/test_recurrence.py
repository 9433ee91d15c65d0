"""Convolutions and scans, packed and cached, in C++ and in torch: each against a float64 loop over whole sequences."""

import sys
from contextlib import nullcontext
from itertools import accumulate, pairwise
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.integrations import hub_kernels

from rollgrad import fast_paths
from rollgrad.engines.builtin.state_cache import CachedRecurrence, StateCache
from rollgrad.models import probe
from rollgrad.models.patches.recurrence_interface import find_recurrent_functions, patch_recurrence
from rollgrad.models.recurrence import fla
from rollgrad.models.recurrence.packed import PackedRecurrence
from rollgrad.models.recurrence.segments import Segments
from rollgrad.native.scan import ScanInputs
from rollgrad.records import PrefixGroup
from tests.plain import tiny
from tests.plain.pretend_cuda import pretend_cuda

CPU = torch.device("cpu")
RULES = ["gated_delta_rule", "kda", "simple_gla"]
LENGTHS = st.sampled_from([1, 2, 3, 16, 17, 70])
GROUPS = st.lists(st.lists(LENGTHS, min_size=1, max_size=3), min_size=1, max_size=3)  # a prompt, then its completions


def kernels(native):
    return nullcontext() if native else fast_paths.disabled("cpu_kernels")


def groups_of(lengths):
    spans = iter(range(*ends) for ends in pairwise(accumulate((n for group in lengths for n in group), initial=0)))
    return [PrefixGroup(next(spans), tuple(next(spans) for _ in group[1:])) for group in lengths]


def by_whole_sequences(run, groups, *tensors):
    """Each segment's part of `run` on the sequence that it ends."""
    pairs = [pair for g in groups for pair in [((), g.prompt), *((g.prompt, span) for span in g.completions)]]
    return torch.cat([run(*(x[[*before, *span]] for x in tensors))[len(before) :] for before, span in pairs])


def scan_loop(query, key, value, log_decay, beta=None, *, scale, normalizes, state=None):
    if normalizes:
        query, key = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (query, key))
    query, key = (x.repeat_interleave(value.shape[1] // x.shape[1], 1) for x in (query, key))
    state, outputs = value.new_zeros(*key.shape[1:], value.shape[2]) if state is None else state, []
    for t in range(len(value)):
        state = state * log_decay[t].exp()[..., None]
        update = value[t] if beta is None else beta[t, :, None] * (value[t] - (key[t, ..., None] * state).sum(1))
        state = state + key[t, ..., None] * update[:, None]
        outputs.append(scale * (query[t, ..., None] * state).sum(1))
    return torch.stack(outputs), state


def scan_inputs(rule, tokens, key_dim=5, value_dim=4, repeats=2, decay=1.0):
    """Queries, keys and values are slices of one projection, as in the models."""
    torch.manual_seed(tokens)
    sizes, heads = [2 * key_dim, 2 * key_dim, 2 * repeats * value_dim], 2 * repeats
    parts = torch.randn(tokens, sum(sizes)).split(sizes, 1)
    query, key, value = (x.unflatten(1, (n, -1)) for x, n in zip(parts, (2, 2, heads), strict=True))
    log_decay = -decay * torch.rand(tokens, heads, key_dim if rule == "kda" else 1)
    beta = None if rule == "simple_gla" else 2 * torch.rand(tokens, heads)
    return ScanInputs(query, key, value, log_decay, beta, 0.7, normalizes=beta is not None)


def check(fast, plain, tensors, tolerance=2e-5):
    results = []
    for run, dtype in ((fast, torch.float32), (plain, torch.float64)):
        leaves = [x.detach().to(dtype).requires_grad_() for x in tensors]
        output = run(*leaves)
        grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
        results.append([output, *torch.autograd.grad(output, leaves, grad)])
    for got, expected in zip(*results, strict=True):
        assert (got - expected).norm() <= tolerance * max(expected.norm(), 1)


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("rule", RULES)
@settings(max_examples=8)
@given(
    lengths=GROUPS,
    key_dim=st.sampled_from([3, 20]),
    value_dim=st.sampled_from([4, 16, 83]),
    repeats=st.integers(1, 2),
    decay=st.sampled_from([0.02, 1.0, 8.0]),
)
def test_a_packed_scan_has_the_values_and_gradients_of_whole_sequences(
    rule, native, lengths, key_dim, value_dim, repeats, decay
):
    groups, inputs = groups_of(lengths), scan_inputs(rule, sum(map(sum, lengths)), key_dim, value_dim, repeats, decay)

    def loop(*tensors):
        return scan_loop(*tensors, scale=inputs.scale, normalizes=inputs.normalizes)[0]

    with kernels(native):
        check(
            lambda *tensors: PackedRecurrence(groups, CPU).scan(inputs.with_tensors(*tensors)),
            lambda *tensors: by_whole_sequences(loop, groups, *tensors),
            inputs.tensors,
        )


def plain_convolution(x, weight, bias=None, *, silu):
    out = F.conv1d(F.pad(x.T, (weight.shape[1] - 1, 0)), weight[:, None], bias, groups=len(weight)).T
    return F.silu(out) if silu else out


@pytest.mark.parametrize("native", [True, False])
@settings(max_examples=25)
@given(GROUPS, st.sampled_from([3, 300]), st.integers(1, 5), st.booleans(), st.booleans())
def test_a_packed_convolution_sees_each_tokens_true_predecessors(native, lengths, channels, width, biased, silu):
    torch.manual_seed(0)
    groups, weights = groups_of(lengths), [torch.randn(channels, width), torch.randn(channels)][: 1 + biased]
    with kernels(native):
        check(
            lambda x, weight, bias=None: PackedRecurrence(groups, CPU).convolve(x, weight, bias, silu=silu),
            lambda x, *rest: by_whole_sequences(lambda part: plain_convolution(part, *rest, silu=silu), groups, x),
            [torch.randn(sum(map(sum, lengths)), channels), *weights],
        )


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("rule", RULES)
def test_cached_states_carry_sequences_from_pass_to_pass(rule, native):
    passes, slots = [(1, 2, 70), (1, 1, 1), (20, 1, 2), (1, 1, 1)], torch.tensor([[2, 0, 1]] * 2)
    inputs, weight = scan_inputs(rule, sum(map(sum, passes))), torch.randn(6, 4)
    x, cache = torch.randn(len(inputs.value), 6), StateCache(3 * 6 + 4 * 5 * 4, CPU)
    cache.resize(3)
    cache.buffer.zero_()
    scanned, convolved = [], []
    for lengths, part in zip(passes, torch.arange(len(x)).split(list(map(sum, passes))), strict=True):
        recurrence = CachedRecurrence(cache, Segments(lengths, CPU), slots)
        with kernels(native), torch.no_grad():
            convolved.append(recurrence.convolve(x[part], weight, None, silu=True))
            scanned.append(recurrence.scan(inputs.with_tensors(*(each[part] for each in inputs.tensors))))
    owners = torch.arange(3).repeat(len(passes)).repeat_interleave(torch.tensor(passes).flatten())
    for own in (owners == n for n in range(3)):
        expected, _ = scan_loop(*(each[own] for each in inputs.tensors), scale=0.7, normalizes=inputs.normalizes)
        torch.testing.assert_close(torch.cat(scanned)[own], expected, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(torch.cat(convolved)[own], plain_convolution(x[own], weight, silu=True))


@pytest.mark.parametrize("options", [{"dilation": 3}, {"activation": "gelu"}])
def test_the_stand_in_takes_all_that_transformers_own_convolution_does(options):
    model, x, weight = tiny.model("lfm2"), torch.randn(1, 5, 12), torch.randn(5, 3)
    file = sys.modules[type(model).__module__]
    expected = torch.cat([file.causal_conv1d_fn(part, weight, **options) for part in x.split([8, 4], 2)], 2)
    with patch_recurrence(find_recurrent_functions(model), PackedRecurrence(groups_of([[8], [4]]), CPU)):
        torch.testing.assert_close(file.causal_conv1d_fn(x, weight, **options), expected)


def test_an_installed_kernel_that_rounds_more_does_not_cost_a_hybrid_its_fast_path():
    model = tiny.model("qwen3_5")
    file = sys.modules[type(model).__module__]
    reference = file.torch_chunk_gated_delta_rule

    def rounding(query, key, value, g, beta):
        output, state = reference(query, key, value, g, beta, output_final_state=True, use_qk_l2norm_in_kernel=True)
        return output.bfloat16().float(), state

    def torch_code(*inputs, **options):
        return reference(*inputs, **options)

    with mock.patch.dict(sys.modules, package=SimpleNamespace(rounding=rounding)):
        kernel = hub_kernels.use_kernel_func_from_hub_with_fallback("rounding", "package")(torch_code)
    exact = tiny.logits(model)
    with mock.patch.object(file, "torch_chunk_gated_delta_rule", kernel):
        assert (tiny.logits(model) - exact).abs().max() > 1e-3
        assert probe(model, torch.float32, key="model").layout == "packed"
        assert file.torch_chunk_gated_delta_rule is kernel


def fla_stand_in(rule, calls, error=0.0):
    """The shapes, dtypes and keywords that flash-linear-attention 0.6 documents, computed by the loop."""

    def run(q, k, v, g, *, scale, initial_state, output_final_state, beta=None, cu_seqlens=None, **options):
        assert q.dtype == k.dtype == v.dtype == torch.bfloat16 and initial_state.dtype == torch.float32
        assert output_final_state and g.ndim == (4 if rule == "kda" else 3) and (beta is None) == (rule == "simple_gla")
        assert (len(q) == 1) if cu_seqlens is not None else q.shape[1] == 1
        assert q.shape[2] == v.shape[2] or rule != "simple_gla"
        calls.append(cu_seqlens is None)
        lengths = [1] * len(q) if cu_seqlens is None else options["cu_seqlens_cpu"].diff().tolist()
        tensors = [
            x.flatten(0, 1).float() for x in (q, k, v, g if g.ndim == 4 else g[..., None], beta) if x is not None
        ]
        normalizes, parts = (
            options.get("use_qk_l2norm_in_kernel"),
            zip(*(x.split(lengths) for x in tensors), strict=True),
        )
        pairs = zip(parts, initial_state, strict=True)
        outputs, states = zip(
            *(scan_loop(*p, scale=scale, normalizes=normalizes, state=s) for p, s in pairs), strict=True
        )
        return (torch.cat(outputs) * (1 + error)).view(v.shape).bfloat16(), torch.stack(states)

    return SimpleNamespace(**{f"chunk_{rule}": run, f"fused_recurrent_{rule}": run})


@pytest.mark.parametrize(("rule", "error"), [*((rule, 0.0) for rule in RULES), ("gated_delta_rule", 0.2)])
def test_flash_linear_attention_is_used_on_a_gpu_unless_it_fails_its_check(rule, error, caplog):
    groups, inputs, calls = groups_of([[3, 2, 5], [4]]), scan_inputs(rule, 14), []
    expected = PackedRecurrence(groups, CPU).scan(inputs)
    fla._agrees.cache_clear()
    with (
        mock.patch.object(fla, "find_spec"),
        mock.patch.object(fla, "import_module", {f"fla.ops.{rule}": fla_stand_in(rule, calls, error)}.get),
        pretend_cuda(),
        torch.autocast("cuda", torch.bfloat16),
    ):
        on_device = inputs.with_tensors(*(x.to("cuda") for x in inputs.tensors))
        output = PackedRecurrence(groups, on_device.value.device).scan(on_device).float().cpu()
    fla._agrees.cache_clear()
    assert (output - expected).norm() < 0.02 * expected.norm()
    assert calls == ([False] if error else [False, True, False, False])
    assert ("flash-linear-attention failed" in caplog.text) == bool(error)
