"""What the terminal says of an evaluation."""

import pytest

from rollgrad.monitoring.progress import describe_evaluation


@pytest.mark.parametrize(
    ("mean_reward", "label"), [(0.75, "accuracy (pass@1)"), (0.075, "pass@1 (any reward above eval.threshold)")]
)
def test_passing_on_a_bonus_alone_is_not_called_accuracy(mean_reward, label):
    text = describe_evaluation({"pass@1": 0.75, "pass@4": 1.0, "reward/mean": mean_reward, "prompts": 8})
    assert text.startswith(f"{label} 75.0%, pass@4 100.0%, ")
