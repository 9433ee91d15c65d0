import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rollgrad.records import Support
from rollgrad.records.support import pack_bits, unpack_bits

SETS = st.lists(st.sets(st.integers(0, 199) | st.sampled_from([0, 63, 64, 127]), min_size=1), min_size=1, max_size=6)


def listed(support):
    return [set(support.ids(token).tolist()) for token in range(len(support))]


@given(sets=SETS, more=SETS, data=st.data())
def test_sets_survive_every_operation(sets, more, data):
    support = Support.from_ids(sets)
    kept = torch.tensor([[i in ids for i in range(200)] for ids in sets])
    assert listed(support) == sets
    assert Support.from_bitmap(pack_bits(kept)) == support
    assert support.contains(torch.full((len(sets),), 63)).tolist() == [63 in ids for ids in sets]

    order = data.draw(st.lists(st.integers(0, len(sets) + len(more) - 1)))
    assert listed(Support.concat([support, Support.from_ids(more)]).select(order)) == [(sets + more)[i] for i in order]

    kept[:, 127] = True
    bitmap = support.bitmap(slice(0, len(sets)), 200, including=torch.full((len(sets),), 127))
    assert torch.equal(unpack_bits(bitmap)[:, :200], kept)


def test_a_set_stays_small_whether_it_is_two_ids_or_most_of_the_vocabulary():
    few, most = Support.from_ids([[5, 150_000]]), Support.from_ids([range(150_000)])
    assert few.places.nbytes + few.words.nbytes == 24
    assert most.places.nbytes + most.words.nbytes < 150_000 / 5


@pytest.mark.parametrize("seed", range(6))
def test_runs_of_wide_sets_are_selected_and_searched_as_one_by_one(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    kept = torch.rand(60, 150_000, generator=generator) < torch.tensor(rng.choices([0, 1e-5, 0.3], k=60))[:, None]
    support = Support.from_bitmap(pack_bits(kept))
    order = [token for start in rng.sample(range(55), rng.randint(1, 4)) for token in range(start, start + 5)]
    assert support.select(order) == Support.from_bitmap(pack_bits(kept[order]))
    ids = torch.randint(150_000, (60,), generator=generator)
    assert torch.equal(support.contains(ids), kept[range(60), ids])


def test_leaving_out_unrestricted_tokens_copies_no_set():
    support = Support.from_ids([[1], [], [], [70, 2], []])
    selected = support.select([0, 3])
    assert listed(selected) == [{1}, {2, 70}] and selected.words.data_ptr() == support.words.data_ptr()
