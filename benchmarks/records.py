"""What passes between a benchmark command and the processes that it starts."""

from dataclasses import dataclass
from statistics import mean, median
from typing import Self

from benchmarks.workloads import Workload

PHASES = ("sample", "score", "forward", "backward", "optimizer")


@dataclass(frozen=True)
class Machine:
    name: str
    cuda: bool
    dtype: str
    torch: str
    free_bytes: int
    matmul_rate: float  # FLOP/s

    def __str__(self) -> str:
        return f"{self.name}, {self.dtype}, torch {self.torch}, matmul at {self.matmul_rate / 1e9:,.0f} GFLOP/s"


@dataclass(frozen=True)
class Job:
    """A workload made ready for either trainer."""

    workload: Workload
    model: str  # a folder
    prompts: tuple[str, ...]
    body_weights: int  # in the matrices that every token passes through
    head_weights: int

    def unavoidable_flops(self, mean_length: float) -> float:
        """Five forward passes' worth: sampling, the anchor, and three for training. Each prompt counts once.

        With LoRA the frozen weights need no gradient, which leaves four. Attention and adapters are not counted.
        """
        new_tokens = self.workload.completions * mean_length
        forward = 2 * (self.body_weights * (sum(self.workload.prompts) + new_tokens) + self.head_weights * new_tokens)
        return (4 if self.workload.lora else 5) * forward


@dataclass(frozen=True)
class Step:
    seconds: float
    phases: dict[str, float]  # seconds in each of PHASES
    mean_length: float


@dataclass(frozen=True)
class Measurement:
    """Times are medians over the timed steps."""

    seconds: float
    phases: dict[str, float]  # PHASES and "other"
    mean_length: float
    peak_bytes: int
    step_seconds: tuple[float, ...]

    @classmethod
    def of(cls, steps: list[Step], peak_bytes: int) -> Self:
        phases = {phase: median(step.phases[phase] for step in steps) for phase in PHASES}
        phases["other"] = median(step.seconds - sum(step.phases.values()) for step in steps)
        seconds = tuple(step.seconds for step in steps)
        return cls(median(seconds), phases, mean(step.mean_length for step in steps), peak_bytes, seconds)
