"""A rollout, with all that the learner works out about its trained tokens."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal

import torch
from torch import Tensor

from rollgrad.objective.correction import Mismatch
from rollgrad.objective.tokens import Completions
from rollgrad.records import Rollout, Support, Trajectory

Table = Literal["old", "anchor_logprob", "anchor_hidden"]
Entry = tuple[Table, str, Sequence[int], Tensor]


class Scored:
    """Its per-token tensors stay on the CPU, and run over the trained tokens of `trajectories`, end to end.

    Every rank has all of them, so advantages, denominators and metrics need no distributed code.
    """

    def __init__(self, rollout: Rollout, train_truncated: bool) -> None:
        self.rollout = rollout
        # By content, so that nothing, not even the shuffle into mini-batches, depends on the order they came in.
        self.trajectories = sorted(rollout.trajectories, key=_content)
        self.actions = [t.actions if train_truncated or t.finish == "stop" else [] for t in self.trajectories]
        self.trained = [index for index, example in enumerate(self.actions) if example]
        self.lengths = torch.tensor([len(example) for example in self.actions], dtype=torch.int64)
        self.tokens = int(self.lengths.sum())
        self._starts = (self.lengths.cumsum(0) - self.lengths).tolist()

        pairs = list(zip(self.trajectories, self.actions, strict=True))
        reported = [t.sampler_logprobs[place] if t.sampler_logprobs else None for t, e in pairs for place in e]
        self.sampler_logprob = torch.tensor([math.nan if x is None else x for x in reported], dtype=torch.float32)
        self.supports = [None if t.support is None else t.support.select(e) for t, e in pairs]

        self.advantage = torch.zeros(self.tokens)
        self.returns: Tensor | None = None
        self.anchor_logprob: dict[str, Tensor] = {}
        self.anchor_hidden: dict[str, Tensor] = {}  # [tokens, hidden], for exact KL
        self.old: dict[str, Tensor] = {}  # of the old policy; filled in for the completions in `measured`
        self.measured: set[int] = set()
        self.metrics: dict[str, float] = {}
        self._written: list[Entry] = []

    def span(self, index: int) -> slice:
        """Where one completion's tokens are."""
        return slice(self._starts[index], self._starts[index] + len(self.actions[index]))

    def places(self, members: Sequence[int]) -> Tensor:
        return torch.cat([torch.arange(span.start, span.stop) for span in map(self.span, members)])

    def completions(self, members: Sequence[int], device: torch.device | None = None) -> Completions:
        lengths = self.lengths[list(members)]
        return Completions(torch.repeat_interleave(lengths).to(device), lengths.to(device))

    def support(self, members: Sequence[int]) -> Support | None:
        if all(self.supports[index] is None for index in members):
            return None
        return Support.concat([self.supports[i] or Support.unrestricted(int(self.lengths[i])) for i in members])

    def mismatch(self, members: Sequence[int], view: str, device: torch.device | None = None) -> Mismatch:
        places = self.places(members)
        sampler = self.sampler_logprob[places]
        log_ratio = torch.where(sampler.isfinite(), self.old[f"logprob/{view}"][places] - sampler, 0)
        return Mismatch(**vars(self.completions(members, device)), log_ratio=log_ratio.to(device))

    def write(self, table: Table, name: str, members: Sequence[int], values: Tensor) -> None:
        """Stores the members' rows of one of the per-token tensors."""
        self._written.append((table, name, members, values.detach().cpu().clone()))
        self.adopt(self._written[-1:])

    def take_written(self) -> list[Entry]:
        """What has been written since this was last called, for other ranks to `adopt`."""
        written, self._written = self._written, []
        return written

    def adopt(self, entries: Iterable[Entry]) -> None:
        for table, name, members, values in entries:
            tensors = getattr(self, table)
            if name not in tensors:
                tensors[name] = torch.zeros(self.tokens, *values.shape[1:], dtype=values.dtype)
            tensors[name][self.places(members)] = values
            if table == "old":
                self.measured.update(members)


def _content(trajectory: Trajectory) -> tuple[object, ...]:
    rest = (trajectory.reward, trajectory.finish, trajectory.action_mask, trajectory.sampler_logprobs)
    return trajectory.group, trajectory.prompt_ids, trajectory.completion_ids, repr(rest)
