"""What the terminal says of an evaluation."""

import pytest

from rollgrad.monitoring.progress import Progress, describe_evaluation


@pytest.mark.parametrize(
    ("mean_reward", "label"), [(0.75, "accuracy (pass@1)"), (0.075, "pass@1 (any reward above eval.threshold)")]
)
def test_passing_on_a_bonus_alone_is_not_called_accuracy(mean_reward, label):
    text = describe_evaluation({"pass@1": 0.75, "pass@4": 1.0, "reward/mean": mean_reward, "prompts": 8})
    assert text.startswith(f"{label} 75.0%, pass@4 100.0%, ")


def test_a_step_shows_each_reward_each_source_the_length_and_the_share_cut_off(capsys):
    metrics = {"step": 1, "time/step": 1, "loss": 2, "entropy": 1, "tokens_per_second": 1}
    metrics |= {"completion/mean_length": 12, "completion/truncated": 0.25}
    rewards = {"reward/mean": 1.5, "reward/a/mean": 1, "reward/b/mean": None, "source/x/reward/mean": 0.5}
    for each in (metrics | rewards, metrics):
        Progress(2, enabled=True).step(each)
    with_rewards, without = capsys.readouterr().out.splitlines()
    assert "reward 1.500 (a 1.000, b none)  [x] 0.500" in with_rewards and "length 12.0 (25% cut off)" in with_rewards
    assert "loss 2.000" in without and "reward" not in without
