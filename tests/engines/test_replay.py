import base64
import json
import random
import tracemalloc
import zlib

import pytest

from rollgrad import UserError
from rollgrad.engines.replay import Replay
from rollgrad.records import Rollout, Support, Trajectory, support_json
from rollgrad.records.rollouts_file import format_rollout
from tests.plain.replaying import line, write_lines


def test_a_rollout_survives_the_file_and_a_huge_support_stays_small(tmp_path):
    support = Support.concat([Support.from_ids([[7, 3], range(2, 100_000)]), Support.unrestricted(1)])
    text = "a\u2028b\n\x1b[0m \ud800"
    full = Trajectory(
        4, (5, 9), (7, 2, 8), 0.5, "length", (-0.25, None, -1.0), support, (True, True, False), 3, "Q", text
    )
    (written,) = format_rollout(Rollout(2, (full,)))
    (tmp_path / "r.jsonl").write_text(written)
    assert len(written) < 1000
    assert json.loads(written)["support"][0] == [3, 7]
    assert Replay(tmp_path / "r.jsonl").rollout(2).trajectories == (full,)


@pytest.mark.parametrize("seed", range(6))
def test_supports_are_written_as_the_format_says_and_read_back(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(support_json, "_BLOCK", rng.choice([1, 300, 2**14]))
    sets = [sorted(rng.sample(range(9000), rng.choice([0, 1, 20, 4096, 4097]))) for _ in range(12)]
    tokens = tuple(rng.choice(ids or [0]) for ids in sets)
    (written,) = format_rollout(Rollout(1, (Trajectory(0, (0,), tokens, support=Support.from_ids(sets)),)))
    for entry, ids in zip(json.loads(written)["support"], sets, strict=True):
        if len(ids) > 4096:
            bitmap = zlib.decompress(base64.b64decode(entry))
            entry = [i for i in range(8 * len(bitmap)) if bitmap[i // 8] >> i % 8 & 1]
        assert entry == (ids or None)
    (tmp_path / "r.jsonl").write_text(written)
    replay, largest = Replay(tmp_path / "r.jsonl"), max(i for ids in sets for i in ids)
    (read,) = replay.rollout(1).trajectories
    assert [read.support.ids(token).tolist() for token in range(12)] == sets
    with pytest.raises(UserError, match=f"the id {largest} is outside"):
        replay.check_fits(largest, None)


def test_bitmaps_beyond_the_vocabulary_are_refused_without_being_built(tmp_path):
    bitmap = base64.b64encode(zlib.compress(b"\xff" * 2**21)).decode()
    write_lines(tmp_path / "r.jsonl", [line([7] * 20, 1, support=[bitmap] * 20)])
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="the id 16777215 is outside"):
            Replay(tmp_path / "r.jsonl").check_fits(40, None)
        assert tracemalloc.get_traced_memory()[1] < 5 * 2**21
    finally:
        tracemalloc.stop()


def test_the_sampled_token_is_always_in_its_support_and_groups_may_have_names(tmp_path):
    lines = [line([7, 2], 1, support=[[3], []], group="x", extra="kept out"), line([8], 0, group="x"), line([8], 0)]
    write_lines(tmp_path / "r.jsonl", lines)
    first, second, third = Replay(tmp_path / "r.jsonl").rollout(1).trajectories
    assert first.support == Support.from_ids([[3, 7], [2]])
    assert first.group == second.group != third.group


def test_a_bitmap_gains_its_token_wherever_that_lies(tmp_path):
    bitmap = base64.b64encode(zlib.compress(bytes([0b101]))).decode()
    write_lines(tmp_path / "r.jsonl", [line([64, 1, 9, 2], 1, support=[bitmap, [4], None, bitmap])])
    (trajectory,) = Replay(tmp_path / "r.jsonl").rollout(1).trajectories
    assert trajectory.support == Support.from_ids([[0, 2, 64], [1, 4], [], [0, 2]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"finish": "eos"}, "`finish`: input should be 'stop' or 'length', got 'eos'"),
        ({"step": 0}, "`step`"),
        ({"prompt_ids": []}, "`prompt_ids`"),
        ({"completion_ids": [1.5]}, "`completion_ids`"),
        ({"completion_ids": [-1]}, "`completion_ids`"),
        ({"reward": float("inf")}, "the reward is infinite"),
        ({"sampler_logprobs": [-1.0]}, "`sampler_logprobs` has 1 entries for 2 tokens"),
        ({"action_mask": [1, 2]}, "`action_mask`"),
        ({"support": [[1], "not a bitmap"]}, "an entry of `support`"),
        ({"completion_ids": [40]}, "the id 40 is outside the model's vocabulary of 40"),
        ({"support": [[1], [63]]}, "the id 63 is outside"),
        ({"prompt_ids": [1] * 20}, "it has 22 tokens and the model takes 16"),
    ],
)
def test_a_bad_line_is_named_before_any_training(tmp_path, change, message):
    write_lines(tmp_path / "r.jsonl", [line([7, 2], 1.0), line([7, 2], 0.0, step=9) | change])
    with pytest.raises(UserError, match=f"line 2: {message}"):
        Replay(tmp_path / "r.jsonl").check_fits(vocabulary=40, context=16)
