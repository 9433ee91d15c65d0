import base64
import json
import zlib

import pytest

from rollgrad import UserError
from rollgrad.engines.replay import Replay
from rollgrad.records import Rollout, Support, Trajectory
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
