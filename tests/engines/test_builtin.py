from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rollgrad
from rollgrad import UserError, fast_paths, native
from rollgrad.config.schema import LoraConfig
from rollgrad.engines import Request, SamplingParams
from rollgrad.engines.builtin.cuda_graphs import CudaGraphs
from rollgrad.engines.builtin.engine import BuiltinEngine
from rollgrad.engines.builtin.scheduler import SchedulerConfig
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
    with fast_paths.disabled("cpu_kernels"):
        check_against_own_forward(model.module, generate(BuiltinEngine(model)))


class Rerun(CudaGraphs):
    """Stands in for CUDA graphs: like one, it repeats the first call of each shape, on the tensors that it saw."""

    def capture(self, step):
        return step


def page_bytes(model):
    return BuiltinEngine(model).cache.page_bytes


@st.composite
def overlapping_requests(draw):
    """Prompts that share prefixes of any length, with each other and across pages."""
    stem, requests = draw(st.lists(st.integers(3, 4), min_size=40, max_size=40)), []
    for n in range(draw(st.integers(1, 5))):
        prompt = (*stem[: draw(st.integers(0, 40))], *draw(st.lists(st.integers(3, 9), min_size=1, max_size=20)))
        requests.append(
            Request(prompt, draw(st.integers(1, 4)), draw(st.integers(1, 21)), (0, n), n, draw(st.booleans()))
        )
    return requests


@settings(max_examples=70)
@given(
    family=st.sampled_from(["llama", "gemma2", "qwen3_5", "mamba2"]),
    requests=overlapping_requests(),
    rows=st.integers(1, 14),
    tokens=st.sampled_from([1, 9, 100]),
    steps=st.sampled_from([1, 3, 16]),
    pages=st.sampled_from([5, 7, 12, 100]),
    graphs=st.booleans(),
    random=st.randoms(use_true_random=False),
)
def test_samples_depend_neither_on_the_batch_nor_on_the_cache_nor_on_when_requests_come(
    family, requests, rows, tokens, steps, pages, graphs, random
):
    model = policy(family) if family in tiny.HYBRIDS else policy(family, head_dim=32)
    expected = [generate(BuiltinEngine(model), [request])[0] for request in requests]
    slots = random.choice([1, 2, 6, 40])
    engine = BuiltinEngine(model, cache_bytes=pages * page_bytes(model) + 4 * slots * model.profile.state_elements)
    engine.config, engine.graphs = SchedulerConfig(rows, tokens, steps), Rerun() if graphs else None
    ids, finished = {}, {}
    for request in random.sample(requests, len(requests)):
        ids[request] = engine.add_request(request, PARAMS, 0)
        for _ in range(random.randrange(4)):
            finished |= engine.step()
    finished |= engine.step(drain=True)
    got = [finished[ids[request]] for request in requests]
    assert ids_of(got) == ids_of(expected)
    assert [c.support for group in got for c in group] == [c.support for group in expected for c in group]
    assert not (graphs and engine.graphs.failed)
    if native.accepts() and family == "llama":  # every step of which has a kernel that ignores the batch
        assert got == expected


@pytest.mark.parametrize(
    "capture", [mock.Mock(side_effect=RuntimeError("no")), lambda _, step: lambda: [step()[0] + 1]]
)
def test_graphs_that_fail_or_disagree_are_set_aside_with_a_message(capture, caplog):
    expected, engine = generate(BuiltinEngine(policy("llama"))), BuiltinEngine(policy("llama"))
    engine.config, engine.graphs = SchedulerConfig(128, 100, 4), CudaGraphs()
    with mock.patch.object(CudaGraphs, "capture", capture):
        assert ids_of(generate(engine)) == ids_of(expected)
    assert caplog.text.count("CUDA graphs failed") == 1


@contextmanager
def passes(model):
    """The number of tokens in each forward pass."""
    sizes = []
    with model.get_input_embeddings().register_forward_hook(lambda _, ids, __: sizes.append(ids[0].numel())):
        yield sizes


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
@pytest.mark.parametrize("rows", [2, 128])
def test_a_prompt_is_prefilled_once_and_finished_samples_cost_nothing(rows, family):
    engine = BuiltinEngine(policy(family))
    engine.config = replace(engine.config, max_sequences=rows)
    requests = [replace(request, prompt_ids=(20 + n, *request.prompt_ids) * 5) for n, request in enumerate(REQUESTS)]
    with passes(engine.model.hf_model) as sizes:
        groups = generate(engine, requests)
    lengths = [len(ids) for group in ids_of(groups) for ids in group]
    assert len(set(lengths)) > 2
    assert sum(sizes) == sum(len(request.prompt_ids) for request in requests) + sum(length - 1 for length in lengths)


# A hybrid computes it a second time, up to where the rows part, to take a snapshot of its state there.
@pytest.mark.parametrize(("family", "expected"), [("llama", [53 + 3, 19 * 3]), ("qwen3_5", [53 + 3, 53, 19 * 3])])
def test_a_system_prompt_is_not_computed_for_every_row(family, expected):
    system, engine = tuple(3 + n % 7 for n in range(53)), BuiltinEngine(policy(family))
    requests = [Request((*system, 10 + n, 5, 6), 2, 1, (n,), n) for n in range(20)]
    with passes(engine.model.hf_model) as sizes:
        groups = generate(engine, requests)
    assert sizes == expected
    check_against_own_forward(engine.model.module, groups, requests)


class Chatter:
    def reset(self, prompt):
        pass

    def step(self, text):
        return "ok, go on", 0.0, False


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_each_token_of_a_16_turn_episode_goes_through_the_model_once(keys, family):
    keys |= {"model": {"name": tiny.model(family, max_position_embeddings=512), "tokenizer": tiny.tokenizer()}}
    keys |= {
        "environment": {"function": Chatter, "max_turns": 16},
        "sampling": {"max_new_tokens": 480, "stop": [*"aeiou"]},
    }
    with rollgrad.Trainer(keys, model={"dtype": "float32"}) as trainer:
        with passes(trainer.model) as sizes:
            rollout = trainer.collect()
        assert trainer.update(trainer.score(rollout))["mismatch/mean_abs"] < 1e-5
    assert [t.episode.turns for t in rollout.trajectories] == [16] * 12
    tokens = sum(len(t.prompt_ids) / 4 + len(t.completion_ids) for t in rollout.trajectories)
    assert 0.9 * tokens < sum(sizes) <= tokens


@pytest.mark.parametrize("length", [4, 30])
def test_a_seeds_samples_may_be_asked_for_one_by_one_and_their_prompts_are_still_prefilled_together(length):
    engine = BuiltinEngine(policy("llama"))
    whole = [Request((3 + group,) * length, 4, 6, (group,), continues=True) for group in range(5)]
    expected = generate(engine, whole)
    engine.sleep()
    with passes(engine.model.hf_model) as sizes:
        apart = generate(engine, [replace(request, n=1, first_member=n) for request in whole for n in range(4)])
    assert apart == expected and sizes[0] == 5 * length and max(sizes[1:]) <= 20


@pytest.mark.parametrize("steps", [1, 16])
@pytest.mark.parametrize("graphs", [False, True])
def test_a_hybrids_next_turn_starts_from_the_right_state_though_its_reply_ended_between_two_syncs(steps, graphs):
    engine = BuiltinEngine(policy("qwen3_5"))
    engine.config, engine.graphs = SchedulerConfig(128, 100, steps), Rerun() if graphs else None
    requests = [Request((1, *[5, 6] * 12), 12, 12, (0,), continues=True)]
    (replies,) = generate(engine, requests)
    assert len({len(reply.completion_ids) for reply in replies}) > 2
    requests = [Request((*t.prompt_ids, *t.completion_ids, 7, 8), 1, 1, (1, n), n) for n, t in enumerate(replies)]
    with passes(engine.model.hf_model) as sizes:
        groups = generate(engine, requests)
    check_against_own_forward(engine.model.module, groups, requests)
    assert sum(sizes) <= sum(3 if steps == 1 else len(reply.completion_ids) + 2 for reply in replies)


def test_layers_that_share_keys_and_values_share_their_cache():
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    own, shared = (probe(tiny.model("gemma4", **layers, num_kv_shared_layers=n), torch.float32, key="") for n in (0, 2))
    assert 2 * page_bytes(shared) == page_bytes(own)
    check_against_own_forward(shared.module, generate(BuiltinEngine(shared)))


def test_a_generous_limit_costs_neither_passes_nor_pages():
    model = policy("llama", max_position_embeddings=8192)
    engine = BuiltinEngine(model, cache_bytes=8100 * page_bytes(model) // 16)
    with passes(model.hf_model) as sizes:
        groups = generate(engine, [Request((1, 3 + n), 8, 8000, (n,), n) for n in range(8)])
    lengths = [len(ids) for group in ids_of(groups) for ids in group]
    assert len(sizes) == max(lengths) < 200
    assert engine._awake.scheduler.pool.touched <= sum(-(-(1 + length) // 16) for length in lengths)


def test_rows_stay_full_and_pages_are_used_again_when_lengths_vary_a_lot():
    engine = BuiltinEngine(policy("llama"))
    engine.config = replace(engine.config, max_sequences=16)
    requests = [Request((3 + n % 30, 3 + n // 30), 4, 60, (n,), n) for n in range(100)]
    with passes(engine.model.hf_model) as sizes:
        groups = generate(engine, requests, SamplingParams(Sampler(), frozenset({2, 11, 12})))
    assert sum(len(ids) for group in ids_of(groups) for ids in group) / len(sizes) > 0.85 * 16
    assert engine._awake.scheduler.pool.touched <= 16 * 4


def test_a_full_cache_preempts_and_recomputes_within_its_budget():
    model, params = policy("llama"), SamplingParams(Sampler())
    engine, requests = BuiltinEngine(model, cache_bytes=7 * page_bytes(model)), [Request((1, 5), 6, 60, (0,))]
    with passes(model.hf_model) as sizes:
        small = generate(engine, requests, params)
    assert engine.cache.buffer.untyped_storage().nbytes() == 7 * page_bytes(model)
    assert max(sizes) > 16  # a completion that is computed again
    assert ids_of(small) == ids_of(generate(BuiltinEngine(model), requests, params))
    with pytest.raises(UserError, match=r"raise rollout\.cache_gb"):
        generate(BuiltinEngine(model, cache_bytes=3 * page_bytes(model)), requests, params)


def test_a_budget_beyond_the_free_memory_is_held_to_it():
    model, params = policy("llama"), SamplingParams(Sampler())
    engine = BuiltinEngine(model, cache_bytes=2**50)
    with mock.patch("rollgrad.engines.builtin.engine.free_bytes", return_value=10 * page_bytes(model)):
        generate(engine, [Request((1, 5), 6, 60, (0,))], params)
        assert engine.cache.pages == 9
        with pytest.raises(UserError, match=r"is free for it\. Lower sampling\.max_new_tokens\.$"):
            generate(engine, [Request((1, 5), 1, 200, (0,))], params)


def test_a_budget_of_nothing_is_not_taken_for_the_default():
    with pytest.raises(UserError, match=r"7 prompt and 12 new tokens.*raise rollout\.cache_gb"):
        generate(BuiltinEngine(policy("llama"), cache_bytes=0))


def test_a_limit_past_the_length_at_which_rope_changes_is_warned_of_once(caplog):
    model = policy("longrope")
    engine, room = BuiltinEngine(model), model.packable_length - 2
    generate(engine, [Request((1, 5), 2, room, (0,))])
    assert "position encoding" not in caplog.text
    generate(engine, [Request((1, 5), 2, room + 1, (group,), group) for group in range(2)])
    assert caplog.text.count("position encoding") == 1


def test_a_request_joins_those_under_way_and_returns_before_them():
    engine, params = BuiltinEngine(policy("llama")), SamplingParams(Sampler())
    long = engine.add_request(Request((1, 5), 2, 30, (0,)), params, 0)
    assert [engine.step() for _ in range(5)] == [{}] * 5
    short = engine.add_request(Request((1, 6), 2, 3, (1,)), params, 0)
    greedy = engine.add_request(Request((1, 7), 2, 3, (2,)), SamplingParams(Sampler(0)), 0)
    assert [list(engine.step()) for _ in range(3)] == [[], [], [short]]
    rest = engine.step(drain=True)
    assert list(rest) == [long, greedy] and {t.sampler_logprobs for t in rest[greedy]} == {(0, 0, 0)}


def test_nothing_cached_outlives_a_weight_update():
    model = probe(tiny.model("llama"), torch.float32, key="model")
    engine, requests = BuiltinEngine(model), [replace(request, continues=True) for request in REQUESTS]
    generate(engine, requests)
    model.module.load_state_dict(tiny.model("llama", seed=1).state_dict())
    engine.update_weights(1)
    assert engine.cache.buffer.untyped_storage().nbytes() == 0
    check_against_own_forward(model.module, generate(engine, requests))


def test_between_two_steps_the_model_is_not_patched_and_a_failure_leaves_no_request_behind():
    engine = BuiltinEngine(policy("llama"))
    expected = generate(engine)
    engine.add_request(REQUESTS[0], PARAMS, 0)
    engine.step()
    assert not any("forward" in vars(module) for module in engine.model.module.modules())
    with engine.model.layers[1].register_forward_hook(mock.Mock(side_effect=KeyError)), pytest.raises(KeyError):
        engine.step()
    assert engine.step(drain=True) == {} and generate(engine) == expected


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
    engine = BuiltinEngine(model, precision)
    for version in range(100):
        engine.update_weights(version)
        generate(engine, [replace(REQUESTS[0], max_tokens=1)])
    assert all(torch.equal(weight, before[name]) for name, weight in model.module.named_parameters())
