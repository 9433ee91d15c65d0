from dataclasses import replace

import pytest
import torch

from rollgrad.engines import Request, SamplingParams
from rollgrad.engines.vllm.completions import _support
from rollgrad.errors import UserError
from rollgrad.head.sampling import Sampler
from rollgrad.records import Support, by_group
from tests.engines.vllm.policy import PROMPT, sampled

FREE = SamplingParams(Sampler())


def group(pool, params=FREE, samples=3, seed=(0,), max_tokens=6):
    return sampled(pool, [Request(PROMPT, samples, max_tokens, seed)], params)


def text(ids):
    return "".join(f"<{token}>" for token in ids)


@pytest.mark.parametrize(
    ("sampler", "reported"),
    [
        (Sampler(), False),
        (Sampler(0.7, top_p=0.8), False),
        (Sampler(0.7, 5, 0.9), True),
        (Sampler(1.3, 8, min_p=0.3), True),
        (Sampler(1.0, 20), True),  # all the log-probs that the server gives
        (Sampler(1.0, 30), False),
    ],
)
def test_logprobs_and_supports_are_those_of_the_users_sampler_alone(stand_in, synced, policy, sampler, reported):
    pool = synced(stand_in(defaults={"temperature": 0.2, "top_k": 2, "top_p": 0.3, "min_p": 0.5}))
    for completion in group(pool, SamplingParams(sampler)):
        logits = policy.logits(PROMPT, completion.completion_ids)
        kept = torch.ones_like(logits, dtype=torch.bool)
        if sampler.filters:
            support = Support.from_bitmap(sampler.draw(logits.clone(), torch.zeros(6, dtype=torch.float64))[2])
            kept = torch.stack([torch.isin(torch.arange(logits.shape[1]), support.ids(t)) for t in range(6)])
        expected = (logits / sampler.temperature).masked_fill(~kept, -torch.inf).log_softmax(1)
        assert completion.sampler_logprobs == pytest.approx(
            expected[range(6), completion.completion_ids].tolist(), abs=1e-4
        )
        assert completion.support == (support if reported else None)
        assert completion.finish == "length"


def test_a_support_whose_ties_may_go_on_past_the_list_is_left_to_the_learner():
    assert _support({"token_id:1": -1.1, "token_id:2": -1.1}) == []
    assert _support({"token_id:1": -0.7, "token_id:2": -0.7, "token_id:3": -9999.0}) == [1, 2]


def test_greedy_tokens_have_probability_one(stand_in, synced, policy):
    completion, twin = group(synced(stand_in()), SamplingParams(Sampler(0, top_k=3)), samples=2, max_tokens=4)
    assert completion == twin
    assert list(completion.completion_ids) == policy.logits(PROMPT, completion.completion_ids).argmax(1).tolist()
    assert (completion.sampler_logprobs, completion.support) == ((0.0,) * 4, None)


def test_the_token_that_ends_a_completion_is_kept(stand_in, synced):
    pool = synced(stand_in())
    ids = group(pool, samples=1)[0].completion_ids
    strings = ("a", "b", "c", "d", text(ids[1:3])[:-1])
    for params, max_tokens, length in [
        (SamplingParams(Sampler(), frozenset({ids[3]})), 6, ids.index(ids[3]) + 1),
        (SamplingParams(Sampler(), frozenset({ids[3]})), ids.index(ids[3]) + 1, ids.index(ids[3]) + 1),
        (SamplingParams(Sampler(), frozenset(), strings, text), 6, 3),
    ]:
        (completion,) = group(pool, params, samples=1, max_tokens=max_tokens)
        assert (completion.completion_ids, len(completion.sampler_logprobs), completion.finish) == (
            ids[:length],
            length,
            "stop",
        )


def test_the_servers_own_stop_ids_end_nothing(stand_in, synced, policy):
    for completion in group(synced(stand_in(defaults={"stop_token_ids": range(48)}))):
        assert (len(completion.completion_ids), completion.finish) == (6, "length")
        assert completion.sampler_logprobs == pytest.approx(
            policy.logprobs(PROMPT, completion.completion_ids), abs=1e-4
        )


def test_samples_depend_on_the_seed_and_not_on_the_servers(stand_in, synced):
    alone = synced(stand_in())
    first = group(alone, samples=5)
    assert len({completion.completion_ids for completion in first + group(alone, samples=5, seed=(1,))}) == 10
    servers = stand_in(), stand_in()
    assert group(synced(*servers), samples=5) == [replace(t, policy_version=1) for t in first]
    assert [server.bodies("/v1/completions")[-1]["n"] for server in servers] == [3, 2]


@pytest.mark.parametrize("concurrency", [1, 128])
def test_groups_are_shared_out_and_come_back_in_order(stand_in, synced, policy, concurrency):
    servers = stand_in(), stand_in()
    pool = synced(*servers, settings={"concurrency": concurrency})
    requests = [Request(PROMPT[: 3 + place], 1 + place % 2, 6, (place,), place) for place in range(8)]
    for request, completions in zip(requests, by_group(sampled(pool, requests, FREE)), strict=True):
        assert len(completions) == request.n
        assert completions[0].sampler_logprobs == pytest.approx(
            policy.logprobs(request.prompt_ids, completions[0].completion_ids), abs=1e-4
        )
    counts = [sum(body.get("n", 0) for body in server.bodies("/v1/completions")) for server in servers]
    assert counts == [6, 6] if concurrency > 1 else min(counts) > 0
    assert sampled(pool, [], FREE) == []


@pytest.mark.parametrize(("sampler", "key"), [(Sampler(0.001), "temperature"), (Sampler(1, None, 0.9, 0.1), "min_p")])
def test_settings_that_vllm_reads_differently_are_refused(stand_in, connect, sampler, key):
    with pytest.raises(UserError, match=key):
        group(connect(stand_in()), SamplingParams(sampler))
