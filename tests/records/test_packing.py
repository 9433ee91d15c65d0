"""Branches are packed as a prefix tree."""

from itertools import chain

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rollgrad.records import Image, PromptImages, RoutedExperts, Trajectory, pack
from rollgrad.records.packing import packed_tokens

IDS = st.lists(st.integers(1, 2), min_size=1, max_size=6).map(tuple)
BRANCHES = st.lists(st.builds(Trajectory, st.just(0), IDS, IDS, episode_id=st.sampled_from([0, 1])), min_size=1)


@given(branches=BRANCHES, whole=st.booleans())
def test_each_distinct_prefix_is_packed_once_and_each_token_sees_just_its_own(branches, whole):
    packed = pack(branches, whole=whole)
    sequences = [(t.prompt_ids + t.completion_ids)[: None if whole else -1] for t in branches]
    assert len(packed.ids) == len({ids[: end + 1] for ids in sequences for end in range(len(ids))})
    assert whole or packed_tokens(branches) == len(packed.ids)
    contexts = [list(chain(*spans)) for group in packed.prefix_groups for spans in group.contexts]
    seen = {row: rows[: place + 1] for rows in contexts for place, row in enumerate(rows)}
    assert [len(seen[row]) - 1 for row in range(len(packed.ids))] == packed.positions.tolist()
    expected = [t.prompt_ids + t.completion_ids[:place] for t in branches for place in t.actions]
    assert [tuple(packed.ids[seen[row]].tolist()) for row in packed.logits_indices.tolist()] == expected
    for group in packed.prefix_groups:
        for prefix, followers in group.prefixes.items():
            assert list(followers) == [row for row in sorted(seen) if row not in prefix and prefix.start in seen[row]]


def branch(last, **fields):
    return Trajectory(0, (5, 6, 7), (8, 9, last, 2), episode_id=0, **fields)


def test_a_prefix_is_shared_only_as_far_as_its_recorded_experts_are_the_same():
    one, other = np.zeros((2, 6, 1, 1), np.int16)
    other[2:] = 1
    assert (
        packed_tokens([branch(3, routed_experts=RoutedExperts(one)), branch(4, routed_experts=RoutedExperts(one))]) == 7
    )
    assert (
        packed_tokens([branch(3, routed_experts=RoutedExperts(one)), branch(4, routed_experts=RoutedExperts(other))])
        == 10
    )
    assert packed_tokens([branch(3, routed_experts=RoutedExperts(one)), branch(4)]) == 12


def test_a_prefix_is_shared_only_with_the_same_images():
    one, other = (PromptImages((Image.of(content),), "<image>", 3) for content in (b"a", b"b"))
    assert packed_tokens([branch(3, images=one), branch(4, images=one)]) == 7
    assert packed_tokens([branch(3, images=one), branch(4, images=other)]) == 12
