from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rollgrad import UserError
from rollgrad.config.schema import LoraConfig
from rollgrad.engines import Request, SamplingParams
from rollgrad.engines.builtin.cuda_graphs import CudaGraphs
from rollgrad.engines.builtin.engine import BuiltinEngine
from rollgrad.engines.builtin.scheduler import Scheduler, SchedulerConfig
from rollgrad.head.sampling import Sampler
from rollgrad.models import probe
from rollgrad.models.lora import add_lora
from rollgrad.records import by_group
from tests.plain import tiny
from tests.plain.reference import forward, in_float64, kept_ids

FILTERS = {"temperature": 0.9, "top_k": 30, "top_p": 0.9, "min_p": 0.02}
PROMPTS = [(1, 5, 9, 7, 3, 4, 8), (6,), (1, 8, 8), (9, 2, 9, 4)]
REQUESTS = [
    Request(prompt, samples, 12, (0, n), n)
    for n, (prompt, samples) in enumerate(zip(PROMPTS, (3, 5, 1, 4), strict=True))
]
PARAMS = SamplingParams(Sampler(**FILTERS), frozenset({2, 11, 12}))


@cache
def policy(family, **changes):
    return probe(tiny.model(family, **changes), torch.float32, key="model")


def generate(engine, requests=REQUESTS, params=PARAMS):
    return by_group(engine.generate(requests, params, version=0))


def ids_of(groups):
    return [[completion.completion_ids for completion in group] for group in groups]


def check_against_own_forward(model, groups, requests=REQUESTS):
    model = in_float64(model)
    for request, group in zip(requests, groups, strict=True):
        assert len(group) == request.n
        for completion in group:
            logits, _ = forward(model, {"prompt_ids": request.prompt_ids, "completion_ids": completion.completion_ids})
            for place, token in enumerate(completion.completion_ids):
                kept = kept_ids(logits[place], FILTERS)
                assert completion.support.ids(place).tolist() == kept
                expected = (logits[place, kept] / FILTERS["temperature"]).log_softmax(0)[kept.index(token)]
                assert completion.sampler_logprobs[place] == pytest.approx(expected.item(), abs=1e-4)
            assert not PARAMS.stop_ids & set(completion.completion_ids[:-1])
            stopped = completion.completion_ids[-1] in PARAMS.stop_ids
            assert completion.finish == ("stop" if stopped else "length")
            assert stopped or len(completion.completion_ids) == request.max_tokens


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_log_probs_and_supports_are_those_of_the_models_own_forward(family, caplog):
    # Past their original length, these two rescale the positions that they have already cached.
    requests = [replace(request, max_tokens=2) for request in REQUESTS] if "rope" in family else REQUESTS
    groups = generate(BuiltinEngine(policy(family)), requests)
    check_against_own_forward(policy(family).module, groups, requests)
    assert "own cache" not in caplog.text


@pytest.mark.parametrize("family", ["llama", "mistral", "llama4"])
def test_sizes_that_take_the_compiled_and_packed_kernels_give_the_same(family):
    model = policy(family, head_dim=32, hidden_size=128, intermediate_size=520, noise=0.03)
    check_against_own_forward(model.module, generate(BuiltinEngine(model)))
    with mock.patch("rollgrad.native.accepts", return_value=False):
        check_against_own_forward(model.module, generate(BuiltinEngine(model)))


class Rerun(CudaGraphs):
    """Stands in for CUDA graphs: like one, it repeats the first call of each shape, on the tensors that it saw."""

    def capture(self, step):
        return step


@settings(max_examples=25)
@given(
    family=st.sampled_from(["llama", "gemma2"]),
    rows=st.integers(1, 14),
    prefill=st.sampled_from([1, 9, 100]),
    steps=st.sampled_from([1, 3, 16]),
    graphs=st.booleans(),
)
def test_samples_do_not_depend_on_how_they_are_batched(family, rows, prefill, steps, graphs):
    model = policy(family, head_dim=32)
    engine = BuiltinEngine(model)
    expected = generate(engine)
    engine.config = SchedulerConfig(rows, prefill, steps, Rerun() if graphs else None)
    got = generate(engine)
    assert ids_of(got) == ids_of(expected)
    assert [c.support for group in got for c in group] == [c.support for group in expected for c in group]
    assert not (graphs and engine.config.graphs.failed)


@pytest.mark.parametrize("capture", [mock.Mock(side_effect=RuntimeError("no")), lambda _, step: lambda: step() + 1])
def test_graphs_that_fail_or_disagree_are_set_aside_with_a_message(capture, caplog):
    engine = BuiltinEngine(policy("llama"))
    expected = generate(engine)
    engine.config = SchedulerConfig(128, 100, 4, CudaGraphs())
    with mock.patch.object(CudaGraphs, "capture", capture):
        assert ids_of(generate(engine)) == ids_of(expected)
    assert caplog.text.count("CUDA graphs failed") == 1


def test_a_prompt_is_prefilled_once_and_finished_samples_cost_nothing():
    model, rows = policy("llama"), []
    with model.hf_model.get_input_embeddings().register_forward_hook(lambda _, ids, __: rows.append(ids[0].numel())):
        groups = generate(BuiltinEngine(model))
    lengths = [len(ids) for group in ids_of(groups) for ids in group]
    assert len(set(lengths)) > 2
    assert sum(rows) == sum(map(len, PROMPTS)) + sum(length - 1 for length in lengths)


def test_rows_stay_full_when_lengths_vary_a_lot():
    engine, sizes, step = BuiltinEngine(policy("llama")), [], Scheduler._step
    engine.config = replace(engine.config, max_sequences=16)
    requests = [Request((1, 3 + n % 30), 4, 60, (n,), n) for n in range(100)]
    with mock.patch.object(
        Scheduler, "_step", lambda scheduler, shape: sizes.append(shape.rows) or step(scheduler, shape)
    ):
        generate(engine, requests, SamplingParams(Sampler(), frozenset({2, 11, 12})))
    assert sum(sizes) / len(sizes) > 0.85 * 16


def test_the_cache_keeps_within_its_budget():
    model = policy("llama")
    token_bytes, sizes, step = 4 * model.profile.kv_elements, [], Scheduler._step

    def watched(scheduler, shape):
        sizes.append(sum(tensor.nbytes for layer in scheduler.cache._layers for tensor in layer))
        return step(scheduler, shape)

    with mock.patch.object(Scheduler, "_step", watched):
        small = generate(BuiltinEngine(model, cache_bytes=50 * token_bytes))
    assert 25 * token_bytes < max(sizes) <= 50 * token_bytes
    assert ids_of(small) == ids_of(generate(BuiltinEngine(model)))
    with pytest.raises(UserError, match=r"raise rollout\.cache_gb"):
        generate(BuiltinEngine(model, cache_bytes=10 * token_bytes))


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_a_stop_string_ends_a_completion_at_the_token_that_completes_it(family):
    decode, stops = tiny.tokenizer().decode, ("e", "</answer>")
    engine, requests = BuiltinEngine(policy(family)), [Request((1, 5), 40, 10, (0,))]
    (free,) = generate(engine, requests, SamplingParams(Sampler()))
    stops += (decode(free[0].completion_ids[:2]),)  # one that spans tokens
    (stopped,) = generate(engine, requests, SamplingParams(Sampler(), stop_strings=stops, detokenize=decode))
    for whole, cut in zip(free, stopped, strict=True):
        ends = [n for n in range(1, 11) if any(stop in decode(whole.completion_ids[:n]) for stop in stops)]
        assert (cut.completion_ids, cut.finish) == (
            (whole.completion_ids[: ends[0]], "stop") if ends else (whole.completion_ids, "length")
        )


def test_the_seed_fixes_the_samples_and_no_global_generator_is_touched():
    engine, state = BuiltinEngine(policy("llama")), torch.get_rng_state()
    first, again, another = ids_of(
        generate(engine, [Request((1, 5), 4, 12, (seed,), n) for n, seed in enumerate((0, 0, 1))])
    )
    assert first == again != another
    assert len(set(first)) > 1
    assert torch.equal(state, torch.get_rng_state())


def lora_policy(family, dtype, targets="all-linear"):
    model = add_lora(tiny.model(family).to(dtype), LoraConfig(rank=2, alpha=2, targets=targets), seed=0)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    return probe(model, dtype, key="model")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("family", "targets"), [("gpt2", "all-linear"), ("llama", ("lm_head", "v_proj"))])
def test_adapters_are_sampled_with(family, targets):
    model = lora_policy(family, torch.float32, targets)
    check_against_own_forward(model.module, generate(BuiltinEngine(model)))


@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_a_hundred_rollouts_with_lora_in_bfloat16_leave_the_frozen_weights_bit_identical(precision):
    model = lora_policy("llama", torch.bfloat16)
    before = {name: weight.clone() for name, weight in model.module.named_parameters()}
    for _ in range(100):
        generate(BuiltinEngine(model, precision), [replace(REQUESTS[0], max_tokens=1)])
    assert all(torch.equal(weight, before[name]) for name, weight in model.module.named_parameters())
