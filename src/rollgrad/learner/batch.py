"""The training batch: a rollout, with all that the learner computes about its trained tokens."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor

from rollgrad.head import KLStats, View
from rollgrad.objective.correction import Mismatch
from rollgrad.objective.tokens import CompletionTokens
from rollgrad.records import Rollout, Support, Trajectory


@dataclass(frozen=True)
class OldPolicy:
    """The outputs of the policy as it was before the first update on a batch."""

    logprob_in: Mapping[View, Tensor]  # [tokens]
    entropy: Tensor  # [tokens]
    top_logprobs: Tensor  # [tokens, K], in the `tempered` view
    exact_kl: Mapping[str, KLStats]  # by anchor
    value: Tensor | None  # [tokens], with a critic


@dataclass(frozen=True, eq=False)
class Batch:
    """What `Learner.score` returns. Per-token tensors are on the CPU, and hold the trained tokens end to end.

    Every rank has all of it, so advantages, denominators and metrics need no distributed code. `members` are always
    indices into `trajectories`.
    """

    rollout: Rollout
    trajectories: tuple[Trajectory, ...]
    offsets: tuple[int, ...]  # [trajectories + 1]: where each one's trained tokens start
    supports: tuple[Support | None, ...]  # of each trajectory's trained tokens
    sampler_logprob: Tensor  # [tokens]: NaN where the engine gave none
    advantage: Tensor  # [tokens]
    returns: Tensor | None = None  # [tokens], with a critic: NaN in an unscored completion
    anchor_logprob: Mapping[str, Tensor] = field(default_factory=dict)  # [tokens], by anchor
    anchor_hidden: Mapping[str, Tensor] = field(default_factory=dict)  # [tokens, hidden], by anchor, for exact KL
    old: OldPolicy | None = None  # only if the advantages needed it; otherwise see `Learner.old_policy`
    metrics: Mapping[str, float] = field(default_factory=dict)  # from scoring it

    @classmethod
    def of(cls, rollout: Rollout, train_truncated: bool) -> Self:
        # By content, so that nothing, not even the shuffle into mini-batches, depends on the order they came in.
        trajectories = tuple(sorted(rollout.trajectories, key=_content))
        pairs = [(t, t.actions if train_truncated or t.finish == "stop" else []) for t in trajectories]
        reported = [t.sampler_logprobs[i] if t.sampler_logprobs else None for t, trained in pairs for i in trained]
        return cls(
            rollout,
            trajectories,
            offsets=(0, *accumulate(len(trained) for _, trained in pairs)),
            supports=tuple(None if t.support is None else t.support.select(trained) for t, trained in pairs),
            sampler_logprob=torch.tensor([math.nan if x is None else x for x in reported], dtype=torch.float32),
            advantage=torch.zeros(len(reported)),
        )

    @property
    def tokens(self) -> int:
        """The number of trained tokens."""
        return self.offsets[-1]

    @cached_property
    def lengths(self) -> Tensor:
        """[trajectories]: how many trained tokens each has."""
        return torch.tensor(self.offsets).diff()

    @cached_property
    def trained(self) -> list[int]:
        """The members that have a trained token."""
        return self.lengths.nonzero()[:, 0].tolist()

    def span(self, member: int) -> slice:
        return slice(self.offsets[member], self.offsets[member + 1])

    def token_indices(self, members: Sequence[int]) -> Tensor:
        return torch.cat([torch.arange(span.start, span.stop) for span in map(self.span, members)])

    def completions(self, members: Sequence[int], device: torch.device | None = None) -> CompletionTokens:
        lengths = self.lengths[list(members)]
        return CompletionTokens(*(x.to(device, non_blocking=True) for x in (torch.repeat_interleave(lengths), lengths)))

    def support(self, members: Sequence[int]) -> Support | None:
        if all(self.supports[member] is None for member in members):
            return None
        return Support.concat([self.supports[i] or Support.unrestricted(int(self.lengths[i])) for i in members])

    def mismatch(self, members: Sequence[int], old_logprob: Tensor, device: torch.device | None = None) -> Mismatch:
        """How the sampler disagrees with `old_logprob`, which is the whole batch's."""
        return self.mismatch_of(members, old_logprob[self.token_indices(members)].to(device))

    def mismatch_of(self, members: Sequence[int], old_logprob: Tensor) -> Mismatch:
        """The same for an `old_logprob` of the members' tokens alone, and on its device."""
        sampler = self.sampler_logprob[self.token_indices(members)].to(old_logprob.device, non_blocking=True)
        log_ratio = torch.where(sampler.isfinite(), old_logprob - sampler, 0)
        return Mismatch(**vars(self.completions(members, old_logprob.device)), log_ratio=log_ratio)


def _content(trajectory: Trajectory) -> tuple[object, ...]:
    rest = (trajectory.reward, trajectory.finish, trajectory.action_mask, trajectory.sampler_logprobs)
    return trajectory.group, trajectory.prompt_ids, trajectory.completion_ids, repr(rest)
