"""The work that both trainers are given."""

import random
from dataclasses import dataclass, field
from typing import Any

GROUP_SIZE = 8
KL_COEF = 0.04
LEARNING_RATE = 1e-6
LORA_RANK = 16
LORA_ALPHA = 32
REPLY_TOKENS = 64  # the limit of one turn. A reply that reaches it ends its episode
OBSERVATION = " The keeper nodded and wrote that down in his book. Then the next visitor said that"


@dataclass(frozen=True)
class Workload:
    prompts: tuple[int, ...]  # the tokens in each prompt of a step
    new_tokens: int
    ends: tuple[str, ...] = ()  # tokens that end a completion early
    turns: int = 1  # each reply but the last is followed by OBSERVATION. `new_tokens` limits the whole episode
    lora: bool = False
    hybrid_layers: int = 0  # if any, the model is a random Qwen3.5 of so many layers, with the named one's other sizes
    sampling: dict[str, Any] = field(default_factory=dict)  # further settings, for rollgrad alone
    objective: dict[str, Any] = field(default_factory=dict)
    baseline: str | None = None  # where TRL has no equivalent: the workload to compare with

    @property
    def completions(self) -> int:
        return len(self.prompts) * GROUP_SIZE

    def __str__(self) -> str:
        lengths = "/".join(map(str, dict.fromkeys(self.prompts)))
        new = f"up to {self.new_tokens}" if self.ends else self.new_tokens
        turns = f" in {self.turns} turns" if self.turns > 1 else ""
        model = f", on a random Qwen3.5 of {self.hybrid_layers} layers" if self.hybrid_layers else ""
        return f"{len(self.prompts)} prompts x {GROUP_SIZE}, {lengths} + {new} tokens{turns}{model}"


WORKLOADS = {
    "base": Workload((128,) * 4, 64),
    "long-completions": Workload((32,) * 4, 128),
    "512-tokens": Workload((32,), 512),
    "many-turns": Workload((64,) * 2, 640, ends=(".", ",", "\n"), turns=8),
    "long-prompts": Workload((512,) * 4, 16),
    "uneven": Workload((16, 48, 128, 384), 128, ends=(".", "\n")),
    "lora": Workload((128,) * 4, 64, lora=True),
    "hybrid": Workload((128,) * 4, 64, hybrid_layers=12),
    "all-methods": Workload(
        (128,) * 4,
        64,
        sampling={"top_p": 0.9},
        objective={"simko": {}, "entropy_bonus": 0.001, "correction": {}},
        baseline="base",
    ),
}


class Interviewer:
    """An environment that costs nothing, and never ends an episode."""

    def reset(self) -> None:
        """It keeps the row's prompt."""

    def step(self, reply: str) -> tuple[str, None, bool]:
        return OBSERVATION, None, False


_rewards = random.Random(0)


def noise(completions: list[str], **_: Any) -> list[float]:
    """A reward that differs for every completion, so that no advantage is zero and no work can be skipped."""
    return [_rewards.random() for _ in completions]
