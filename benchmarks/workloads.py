"""The work that both trainers are given."""

import random
from dataclasses import dataclass, field
from typing import Any

GROUP_SIZE = 8
KL_COEF = 0.04
LEARNING_RATE = 1e-6
LORA_RANK = 16
LORA_ALPHA = 32


@dataclass(frozen=True)
class Workload:
    prompts: tuple[int, ...]  # the tokens in each prompt of a step
    new_tokens: int
    ends: tuple[str, ...] = ()  # tokens that end a completion early
    lora: bool = False
    sampling: dict[str, Any] = field(default_factory=dict)  # further settings, for rollgrad alone
    objective: dict[str, Any] = field(default_factory=dict)
    baseline: str | None = None  # where TRL has no equivalent: the workload to compare with

    @property
    def completions(self) -> int:
        return len(self.prompts) * GROUP_SIZE

    def __str__(self) -> str:
        lengths = "/".join(map(str, dict.fromkeys(self.prompts)))
        new = f"up to {self.new_tokens}" if self.ends else self.new_tokens
        return f"{len(self.prompts)} prompts x {GROUP_SIZE}, {lengths} + {new} tokens"


WORKLOADS = {
    "base": Workload((128,) * 4, 64),
    "long-completions": Workload((32,) * 4, 128),
    "long-prompts": Workload((512,) * 4, 16),
    "uneven": Workload((16, 48, 128, 384), 128, ends=(".", "\n")),
    "lora": Workload((128,) * 4, 64, lora=True),
    "all-methods": Workload(
        (128,) * 4,
        64,
        sampling={"top_p": 0.9},
        objective={"simko": {}, "entropy_bonus": 0.001, "correction": {}},
        baseline="base",
    ),
}

_rewards = random.Random(0)


def noise(completions: list[str], **_: Any) -> list[float]:
    """A reward that differs for every completion, so that no advantage is zero and no work can be skipped."""
    return [_rewards.random() for _ in completions]
