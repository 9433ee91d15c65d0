"""What an engine is asked for and what it must implement."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from rollgrad.engines.sampling_params import SamplingParams
from rollgrad.records import Finish, PromptImages, RoutedExperts, Support, Trajectory


@dataclass(frozen=True)
class Request:
    """Asks for `n` completions of one prompt."""

    prompt_ids: tuple[int, ...]
    n: int
    max_tokens: int  # of each completion
    seed: tuple[int, ...]  # fixes the samples, whatever else is in the batch
    group: int = 0  # of the trajectories that come back
    continues: bool = False  # a later request may begin with this prompt and one of its completions
    images: PromptImages | None = None
    first_member: int = 0  # it gets the seed's samples from this one on
    stop_strings: tuple[str, ...] = ()  # of this request alone: `params_for` adds them

    @property
    def members(self) -> range:
        """Which of the seed's samples it asks for."""
        return range(self.first_member, self.first_member + self.n)

    def params_for(self, shared: SamplingParams) -> SamplingParams:
        return replace(shared, stop_strings=shared.stop_strings + self.stop_strings) if self.stop_strings else shared


class Engine(Protocol):
    """Samples from the policy, for a whole run. Training, episodes and evaluation use it through `EngineClient`."""

    # False: it runs on the trainer's own devices, and all ranks make the same calls and get every trajectory.
    # True: it runs elsewhere. Rank 0 alone adds requests and steps, maybe in another thread while training goes on.
    remote: bool
    max_length: int | None = None  # of a prompt and its completion, if it has a limit of its own
    caches_prefixes: bool = True  # so requests with one prompt cost no more than one request for all their samples
    needs_fixed_batches: bool = False  # its samples can be repeated bit for bit, but only in the same batches

    def update_weights(self, version: int) -> None:
        """Tells it that the policy's weights are now `version`. All ranks call it, before any request for them."""

    def add_request(self, request: Request, params: SamplingParams, version: int) -> int:
        """Queues a request, also while others are under way, and returns its id.

        `version` is the latest, except that a remote engine may still be working through requests for earlier ones.
        """

    def step(self, *, drain: bool = False) -> dict[int, list[Trajectory]]:
        """Works for a short while, or with `drain` to the end, and returns the requests that have finished, by id.

        Each has `n` trajectories, with no text and no reward yet. Build them with `SequenceState`: it applies the stop
        rules, and fills `sampler_logprobs` and `policy_version`, which episodes and metrics rely on. `support` is
        optional, as the learner can derive it. If it raises, all unfinished requests are dropped.
        """

    def abort(self) -> None:
        """Drops the unfinished requests. It is called wherever `step` is."""

    def sleep(self) -> None:
        """Gives back the memory that it shares with the learner, until the next `update_weights`.

        All ranks call it after each rollout and evaluation, with no request under way, and then `update_weights` before
        the next, even if the version is the same. It is never called on an engine that overlaps with training.
        """

    def close(self) -> None:
        """Frees what it holds, and ends any `step` in another thread."""

    def generate(self, requests: Sequence[Request], params: SamplingParams, version: int) -> list[Trajectory]:
        """The trajectories of all the requests, in order."""
        ids = [self.add_request(request, params, version) for request in requests]
        finished = self.step(drain=True)
        return [trajectory for each in ids for trajectory in finished[each]]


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

    def trajectory(
        self, support: Support | None, version: int, routed_experts: RoutedExperts | None = None
    ) -> Trajectory:
        assert self.finish is not None
        return Trajectory(
            self.request.group,
            self.request.prompt_ids,
            np.array(self.ids, np.int32),
            finish=self.finish,
            sampler_logprobs=np.array(self.logprobs, np.float64),
            support=support,
            policy_version=version,
            images=self.request.images,
            routed_experts=routed_experts,
        )
