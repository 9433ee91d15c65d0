"""What an engine is asked for and what it must implement, with the stopping rules that all engines share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from rollgrad.head.sampling import Sampler
from rollgrad.records import Finish, Support, Trajectory


@dataclass(frozen=True)
class SamplingParams:
    """How tokens are sampled, and which of them end a completion."""

    sampler: Sampler  # temperature, top-k, top-p and min-p
    stop_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    detokenize: Callable[[Sequence[int]], str] | None = None  # needed with stop strings

    def stops(self, ids: list[int]) -> bool:
        """Whether the last id is a stop id, or completes a stop string."""
        if ids[-1] in self.stop_ids:
            return True
        for stop in self.stop_strings:
            assert self.detokenize is not None
            # A token holds at least one byte. The spare ones keep a tokenizer from trimming a leading space.
            if stop in self.detokenize(ids[-len(stop.encode()) - 4 :]):
                return True
        return False


@dataclass(frozen=True)
class Request:
    """Asks for `n` completions of one prompt."""

    prompt_ids: tuple[int, ...]
    n: int
    max_tokens: int  # of each completion
    seed: tuple[int, ...]  # fixes the samples, whatever else is in the batch
    group: int = 0  # of the trajectories that come back


class Engine(Protocol):
    """Samples from the policy, for a whole run. Training, episodes and evaluation use it through `EngineClient`."""

    # False: it runs on the trainer's own devices, and all ranks call `generate` together and get every trajectory.
    # True: it runs elsewhere. Rank 0 alone calls `generate`, possibly from another thread while training goes on.
    remote: bool

    def update_weights(self, version: int) -> None:
        """Tells it that the policy's weights are now `version`. All ranks call it, before any request for them."""

    def generate(self, requests: Sequence[Request], params: SamplingParams, version: int) -> list[Trajectory]:
        """The `n` trajectories of each request, in order, with no text and no reward yet.

        Build them with `SequenceState`: it applies the stop rules, and fills `sampler_logprobs` and `policy_version`,
        which episodes and metrics rely on. `support` is optional, as the learner can derive it.

        `version` is the latest, except that a remote engine may still be working through requests for earlier ones.
        """

    def close(self) -> None:
        """Frees what it holds, and ends any call of `generate` in another thread."""


@dataclass
class SequenceState:
    """A completion while an engine is sampling it."""

    request: Request
    params: SamplingParams
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish: Finish | None = None

    @property
    def tokens_left(self) -> int:
        return self.request.max_tokens - len(self.ids)

    def append(self, token: int, logprob: float) -> None:
        self.ids.append(token)
        self.logprobs.append(logprob)
        self.finish = "stop" if self.params.stops(self.ids) else None if self.tokens_left else "length"

    def trajectory(self, support: Support | None, version: int) -> Trajectory:
        assert self.finish is not None
        return Trajectory(
            self.request.group,
            self.request.prompt_ids,
            tuple(self.ids),
            finish=self.finish,
            sampler_logprobs=tuple(self.logprobs),
            support=support,
            policy_version=version,
        )
