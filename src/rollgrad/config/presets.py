"""What each `algorithm` sets."""

from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {"objective": {"aggregate": "sequence_mean"}},
    "dr_grpo": {"objective": {"aggregate": "constant", "advantage": {"scale": "none"}}},
    "dapo": {"objective": {"clip_high": 0.28, "train_truncated": False}, "rollout": {"resample": 3}},
    "gspo": {"objective": {"ratio": "sequence", "aggregate": "sequence_mean", "clip_low": 3e-4, "clip_high": 4e-4}},
    "cispo": {"objective": {"surrogate": "cispo", "clip_high": 4.0}},
    "sapo": {"objective": {"surrogate": "sapo"}},
    "rloo": {"objective": {"advantage": {"baseline": "leave_one_out", "scale": "none"}, "aggregate": "constant"}},
    "simko": {"objective": {"simko": {}}},
    "ppo": {"objective": {"advantage": {"baseline": "gae"}}},
    "dppo": {"objective": {"surrogate": "dppo"}},
    "maxrl": {"objective": {"advantage": {"scale": "mean"}}},
    "gdpo": {"objective": {"advantage": {"per_reward": True}}},
    "sft": {"objective": {"surrogate": "sft", "views": {"loss": "raw"}}},
    "distill": {
        "objective": {"anchors": {"teacher": {"estimator": "exact", "coef": 1.0}}},
        "rollout": {"group_size": 1},
    },
}
