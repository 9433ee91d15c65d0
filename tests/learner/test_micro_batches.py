from hypothesis import given
from hypothesis import strategies as st

from rollgrad.learner.micro_batches import TokenBudget, micro_batches, micro_batches_by_rank, minibatches
from rollgrad.records import Trajectory, pack


def trajectory(prompt, length):
    return Trajectory(0, tuple(prompt), tuple(range(100, 100 + length)))


TRAJECTORIES = st.lists(
    st.builds(trajectory, st.sampled_from([[1], [1, 2, 3], [4] * 20]), st.integers(1, 30)), min_size=1
)


@given(trajectories=TRAJECTORIES, target=st.integers(1, 80), spare=st.integers(0, 80))
def test_every_completion_is_in_one_micro_batch_and_only_a_lone_one_exceeds_the_limit(trajectories, target, spare):
    batches = micro_batches(trajectories, range(len(trajectories)), TokenBudget(target + spare, target))
    assert sorted(index for batch in batches for index in batch) == list(range(len(trajectories)))
    for batch in batches:
        assert len(batch) == 1 or len(pack([trajectories[index] for index in batch]).ids) <= target + spare


def test_a_long_prompt_keeps_its_completions_beyond_the_target_while_memory_allows():
    trajectories = [trajectory([4] * 500, 40)] * 8
    assert len(micro_batches(trajectories, range(8), TokenBudget(limit=4096, target=600))) == 1
    assert len(micro_batches(trajectories, range(8), TokenBudget(limit=600, target=600))) == 4


def test_each_token_is_predicted_from_the_row_before_it_in_its_own_sequence():
    masked = Trajectory(0, (5, 6), (8, 9, 3, 4), action_mask=(True, False, True, False))
    packed = pack([Trajectory(0, (5, 6), (7, 2)), masked, Trajectory(1, (1,), (2,))])
    assert packed.ids.tolist() == [5, 6, 7, 8, 9, 1]
    assert packed.positions.tolist() == [0, 1, 2, 2, 3, 0]
    assert packed.logits_indices.tolist() == [1, 2, 1, 4, 5]
    assert packed.targets.tolist() == [7, 2, 8, 3, 2]


def test_minibatches_are_an_even_seeded_shuffle():
    parts = minibatches(11, 3, (0, 1))
    assert sorted(map(len, parts)) == [3, 4, 4]
    assert sorted(index for part in parts for index in part) == list(range(11))
    assert parts == minibatches(11, 3, (0, 1)) != minibatches(11, 3, (0, 2))


def test_ranks_get_about_the_same_number_of_tokens():
    trajectories = [trajectory([n] * 10, length) for n, length in enumerate([90, 10, 40, 25, 60, 5]) for _ in range(8)]
    plan = micro_batches_by_rank(trajectories, range(48), TokenBudget(limit=8192, target=4096), ranks=4)
    rows = [[len(pack([trajectories[index] for index in batch]).ids) for batch in batches] for batches in plan]
    assert sorted(index for batches in plan for batch in batches for index in batch) == list(range(48))
    assert sum(map(max, rows)) < 1.35 * len(pack(trajectories).ids) / 4
