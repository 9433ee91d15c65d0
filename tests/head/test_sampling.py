import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rollgrad.head import Logits, Support
from rollgrad.head.sampling import Sampler
from tests.plain.reference import kept_ids


@given(
    seed=st.integers(0, 1000),
    vocabulary=st.sampled_from([2, 50, 128, 640]),
    ties=st.booleans(),
    sampling=st.fixed_dictionaries(
        {
            "temperature": st.sampled_from([0.5, 1.0, 2.0]),
            "top_k": st.sampled_from([None, 1, 4, 60]),
            "top_p": st.sampled_from([1.0, 0.931, 0.417]),
            "min_p": st.sampled_from([0.0, 0.1]),
        }
    ),
)
def test_filters_keep_what_their_definitions_say_and_draws_report_their_own_log_probs(seed, vocabulary, ties, sampling):
    torch.manual_seed(seed)
    logits = 2 * torch.randn(3, vocabulary)
    logits = logits.round() if ties else logits
    sampler = Sampler(**sampling)
    ids, logprobs, bitmap = sampler.draw(logits.clone(), torch.rand(3, dtype=torch.float64))
    assert (bitmap is not None) == sampler.filters
    derived = sampler.support(Logits(logits, None))
    for row in range(3):
        kept = kept_ids(logits[row].double(), sampling)
        assert derived.ids(row).tolist() == kept
        assert bitmap is None or Support.from_bitmap(bitmap).ids(row).tolist() == kept
        expected = (logits[row, kept] / sampling["temperature"]).log_softmax(0)[kept.index(ids[row])]
        assert logprobs[row].item() == pytest.approx(expected.item(), abs=1e-5)


def test_each_id_is_drawn_as_often_as_its_probability_says():
    torch.manual_seed(0)
    logits, draws = torch.randn(300), 20_000
    grid = torch.linspace(0, 1, draws, dtype=torch.float64)  # with both ends
    ids, _, _ = Sampler(0.8, top_p=0.9).draw(logits.repeat(draws, 1), grid)
    kept = kept_ids(logits.double(), {"temperature": 0.8, "top_p": 0.9})
    assert ids.unique().tolist() == kept
    assert (ids.bincount()[kept] / draws - (logits[kept] / 0.8).softmax(0)).abs().max() < 2 / draws


def test_greedy_takes_the_likeliest():
    ids, logprobs, bitmap = Sampler(0, top_k=2).draw(torch.tensor([[0.0, 2.0, -math.inf]]), torch.tensor([0.99]))
    assert (ids.tolist(), logprobs.tolist(), bitmap) == ([1], [0], None)
