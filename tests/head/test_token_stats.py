import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rollgrad import UserError, native, token_stats
from rollgrad.head import ExactKL, Group, Logits, Shard, Support, native_kernels, torch_kernels
from rollgrad.head.backend import Backend, backend_for
from tests.plain.dense_head import Case

KL_VIEWS = [("tempered", "tempered"), ("raw", "tempered"), ("sampled", "sampled"), ("sampled", "raw")]


def of_logits(logits, targets, **options):
    """`token_stats` on given logits, which it returns too, as the leaf for gradients."""
    weight = torch.tensor(logits)[:, None].requires_grad_()
    hidden = torch.ones(len(targets), 1, requires_grad=True)
    return token_stats(hidden, weight, torch.tensor(targets), **options), weight, hidden


@pytest.mark.parametrize("kernels", [torch_kernels, native_kernels], ids=["torch", "native"])
@settings(max_examples=80)
@given(
    case=st.builds(
        Case,
        tokens=st.integers(1, 20),
        vocabulary=st.sampled_from([1, 2, 7, 64, 131, 1024]),
        seed=st.integers(0, 1000),
        temperature=st.sampled_from([0.4, 1.0, 1.7]),
        top_k=st.sampled_from([0, 1, 3, 9]),
        bias=st.booleans(),
        scale=st.sampled_from([1.0, 0.5]),
        softcap=st.sampled_from([None, 6.0]),
        support=st.booleans(),
        kl_views=st.sampled_from(KL_VIEWS),
        cache_bytes=st.sampled_from([0, 2000, 2**20]),
    ),
    rows=st.sampled_from([3, 64]),
    columns=st.sampled_from([50, 64, 512]),
)
def test_values_and_gradients_match_dense_autograd_for_any_tiling(kernels, case, rows, columns):
    if kernels is native_kernels and not native.accepts():
        pytest.skip("needs a C++ compiler with OpenMP")
    with mock.patch("rollgrad.head.stats.backend_for", return_value=Backend(kernels, rows, columns)):
        case.check()


@pytest.mark.parametrize("starts", [(0, 50), (0, 2, 77)])
def test_shards_of_the_vocabulary_merge_to_the_same_result(starts):
    case, store = Case(9, 131, seed=0, kl_views=("sampled", "raw")), dist.HashStore()
    shards = [slice(start, stop) for start, stop in zip(starts, (*starts[1:], 131), strict=True)]

    def rank(number):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        group = dist.ProcessGroupGloo(store, number, len(starts), options)
        return case.tiled(ids=shards[number], shard=Shard(starts[number], 131, Group.of(group)))

    *shared, weight, bias = case.dense()
    with ThreadPoolExecutor(len(starts)) as pool:
        for ids, got in zip(shards, pool.map(rank, range(len(starts))), strict=True):
            torch.testing.assert_close(got, [*shared, weight[ids], bias[ids]], rtol=1e-4, atol=1e-4)


class LargestTensor(TorchDispatchMode):
    numel = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.numel = max([self.numel, *(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))])
        return result


def test_no_tensor_is_larger_than_a_tile_with_everything_on():
    case = Case(1100, 9000, seed=0, kl_views=("sampled", "sampled"))
    case.sets = [[1, 2]] * case.tokens
    with LargestTensor() as largest:
        case.tiled()
    assert largest.numel <= 2**20 < case.tokens * case.vocabulary / 8


MEASURE_PEAK = """
import resource, torch, rollgrad
hidden, weight = (torch.randn(size, 8, requires_grad=True) for size in (12_000, 40_000))
rollgrad.token_stats(hidden[:4], weight, torch.arange(4)).entropy.sum().backward()
before = int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
stats = rollgrad.token_stats(hidden, weight, torch.arange(12_000))
(stats.logprob + stats.entropy + stats.top_logprobs.sum(1)).sum().backward()
print(1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_process_itself_stays_small_however_many_tiles_there_are():
    done = subprocess.run([sys.executable, "-c", MEASURE_PEAK], capture_output=True, text=True, check=True)
    assert int(done.stdout) < 80e6  # the logits would be 1.9 GB


def test_views_that_coincide_cost_one_pass():
    hidden, weight, targets = torch.randn(4, 3), torch.randn(9, 3), torch.arange(4)
    kernels = backend_for(hidden.device, hidden.dtype).kernels
    with mock.patch.object(kernels, "reduce_tile", wraps=kernels.reduce_tile) as reduce_tile:
        token_stats(hidden, weight, targets, views=("raw", "tempered", "sampled"))
    assert reduce_tile.call_count == 1


@pytest.mark.parametrize(("cache_bytes", "recomputed"), [(0, 4), (2 * 4 * 5 * 1024 + 100, 2), (2**30, 0)])
def test_cached_tiles_are_not_computed_again_and_change_no_bit(cache_bytes, recomputed):
    hidden, weight = torch.randn(5, 3, requires_grad=True), torch.randn(4096, 3)
    loss = token_stats(hidden, weight, torch.arange(5), softcap=2.0, cache_bytes=cache_bytes).entropy.sum()
    with mock.patch.object(Logits, "tile", autospec=True, side_effect=Logits.tile) as tile:
        (first,) = torch.autograd.grad(loss, hidden, retain_graph=True)
        assert tile.call_count == recomputed
        assert torch.equal(first, torch.autograd.grad(loss, hidden)[0])
        assert tile.call_count == recomputed + 4


def test_temperature_is_applied_once():
    assert of_logits([1.0, 0.0], [0], temperature=0.5)[0].logprob.item() == pytest.approx(-0.12693, abs=1e-5)


def test_the_sampled_view_renormalises_over_the_support():
    logits = [math.log(p) for p in (0.5, 0.3, 0.15, 0.05)]
    stats, _, _ = of_logits(logits, [0], support=Support.from_ids([[0, 1]]))
    assert stats.logprob.item() == pytest.approx(-0.47000, abs=1e-5)
    assert stats.top_logprobs[0, 2] == -math.inf


def test_a_sampled_token_that_has_left_the_top_k_stays_finite():
    stats, weight, _ = of_logits([3.0, 1.0, 2.0, 0.0], [1], support=Support.from_ids([[0, 1]]))
    stats.logprob.sum().backward()
    assert stats.logprob.item() == pytest.approx(-math.log(1 + math.e**2))
    assert weight.grad.isfinite().all()


def test_a_logit_of_minus_infinity_has_no_probability_and_makes_no_nan():
    stats, weight, hidden = of_logits([1.0, 1.0, 1.0, -math.inf], [0])
    (stats.entropy + stats.logprob + stats.top_logprobs.sum()).sum().backward()
    assert stats.entropy.item() == pytest.approx(math.log(3))
    assert weight.grad.isfinite().all()
    assert hidden.grad.isfinite().all()


def test_exact_kl_has_its_textbook_value_and_gradient():
    exact = {"a": ExactKL(Logits(torch.zeros(1, 2), None))}
    stats, weight, _ = of_logits([math.log(0.9), math.log(0.1)], [0], exact=exact)
    stats.exact["a"].kl.sum().backward()
    assert stats.exact["a"].kl.item() == pytest.approx(0.36806, abs=1e-5)
    assert weight.grad[:, 0].tolist() == pytest.approx([0.19775, -0.19775], abs=1e-5)


def test_large_logits_lose_no_precision():
    stats, _, _ = of_logits([-10_000.0, -10_001.0], [0])
    p = 1 / (1 + math.exp(-1))
    assert stats.entropy.item() == pytest.approx(-p * math.log(p) - (1 - p) * math.log(1 - p), abs=1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_inputs_are_summed_and_returned_in_float32_even_under_autocast(dtype):
    torch.manual_seed(0)
    hidden, weight = (torch.randn(size, 16).to(dtype).requires_grad_() for size in (5, 5000))
    with torch.autocast("cpu", torch.bfloat16):
        stats = token_stats(hidden, weight, torch.arange(5))
    assert stats.logprob.dtype == stats.entropy.dtype == stats.top_logprobs.dtype == torch.float32
    dense = (hidden.double() @ weight.double().T).log_softmax(1).diagonal()
    torch.testing.assert_close(stats.logprob.double(), dense, rtol=0, atol=1e-4)
    gradients = [torch.autograd.grad(x.sum(), (hidden, weight)) for x in (stats.logprob, dense)]
    torch.testing.assert_close(*gradients)


def test_no_tokens_give_empty_results_and_a_zero_gradient():
    weight = torch.randn(7, 3, requires_grad=True)
    stats = token_stats(torch.zeros(0, 3), weight, torch.zeros(0, dtype=torch.int64))
    stats.logprob.sum().backward()
    assert stats.top_ids.shape == (0, 3)
    assert not weight.grad.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden": torch.zeros(1, 2, 3)}, "Flatten"),
        ({"weight": torch.zeros(3, 5)}, r"weight \[V, H\]"),
        ({"targets": torch.tensor([0, -100])}, "-100"),
        ({"targets": torch.tensor([0, 5])}, "from 0 to 4"),
        ({"weight": torch.nn.Linear(3, 5)}, "pass layer.weight"),
        ({"temperature": 0}, "above 0"),
        ({"views": ["filtered"]}, "no view 'filtered'"),
        ({"support": Support.from_ids([[0]])}, "1 sets for 2 tokens"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(UserError, match=message):
        token_stats(**{"hidden": torch.zeros(2, 3), "weight": torch.zeros(5, 3), "targets": torch.arange(2)} | change)


def test_the_head_and_the_objective_load_without_transformers():
    program = "import sys, rollgrad.objective; from rollgrad import token_stats; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not {"transformers", "pydantic", "peft"} & set(loaded)
