"""The training batch: a rollout, with all that the learner computes about its trained tokens."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, groupby
from typing import Self

import numpy as np
import torch
from torch import Tensor

from rollgrad.errors import UserError
from rollgrad.head import KLStats, View
from rollgrad.objective.correction import Mismatch
from rollgrad.objective.tokens import CompletionTokens
from rollgrad.records import Rollout, Support, Trajectory, by_episode, episode_indices


@dataclass(frozen=True)
class OldPolicy:
    """The outputs of the policy as it was before the first update on a batch."""

    logprob_in: Mapping[View, Tensor]  # [tokens]
    entropy: Tensor  # [tokens]
    top_logprobs: Tensor  # [tokens, K], in the `tempered` view
    exact_kl: Mapping[str, KLStats]  # by anchor
    value: Tensor | None  # [tokens], with a critic
    # [tokens], under routing replay: the share of routers that would not have chosen as recorded. NaN with no record
    routing_disagreement: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Batch:
    """What `Learner.score` returns. Per-token tensors are on the CPU, and hold the trained tokens end to end.

    Every rank sees all of it, so advantages, denominators and metrics need no distributed code. `members` are always
    indices into `trajectories`.
    """

    rollout: Rollout
    trajectories: tuple[Trajectory, ...]
    offsets: tuple[int, ...]  # [trajectories + 1]: where each one's trained tokens start
    sampler_logprob: Tensor  # [tokens]: NaN where the engine gave none
    advantage: Tensor  # [tokens]
    derived_supports: Mapping[int, Support] = field(default_factory=dict)  # by member, in the place of its own
    returns: Tensor | None = None  # [tokens], with a critic: NaN in an unscored completion
    anchor_logprob: Mapping[str, Tensor] = field(default_factory=dict)  # [tokens], by anchor
    anchor_hidden: Mapping[str, Tensor] = field(default_factory=dict)  # [tokens, hidden], by anchor, for exact KL
    old: OldPolicy | None = None  # only if the advantages needed it; otherwise see `Learner.old_policy`
    metrics: Mapping[str, float] = field(default_factory=dict)  # from scoring it

    @classmethod
    def of(cls, rollout: Rollout, train_truncated: bool) -> Self:
        episodes = by_episode(list(_by_content(rollout.trajectories)))
        if any(len({branch.reward for branch in branches}) > 1 for branches in episodes):
            raise UserError("Branches with one episode_id have different rewards. Give each that of the whole episode.")
        trajectories = tuple(branch for branches in episodes for branch in branches)
        lengths = [len(t.actions_array) if train_truncated or t.finish == "stop" else 0 for t in trajectories]
        offsets = (0, *accumulate(lengths))
        reported = np.full(offsets[-1], np.nan, np.float32)
        for t, start, length in zip(trajectories, offsets, lengths, strict=False):
            if length and (logprobs := t.logprobs_array) is not None and len(logprobs):
                with np.errstate(over="ignore"):
                    reported[start : start + length] = logprobs[t.actions_array]
        return cls(rollout, trajectories, offsets, torch.from_numpy(reported), advantage=torch.zeros(offsets[-1]))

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

    @cached_property
    def episodes(self) -> list[list[int]]:
        """The members of each episode. The objective counts an episode as one completion, however it branches."""
        return episode_indices(self.trajectories)

    def episodes_among(self, members: Sequence[int]) -> list[list[int]]:
        return episode_indices(self.trajectories, members)

    @cached_property
    def _episode_lengths(self) -> Tensor:
        """[trajectories]: how many trained tokens the whole episode of each has."""
        numbers = torch.repeat_interleave(torch.tensor(list(map(len, self.episodes))))
        return torch.zeros_like(self.lengths).index_add(0, numbers, self.lengths)[numbers]

    @cached_property
    def is_stale(self) -> bool:
        """Whether any sample came from other weights than those that are about to be trained."""
        return any(trajectory.policy_version != self.rollout.step - 1 for trajectory in self.trajectories)

    def span(self, member: int) -> slice:
        return slice(self.offsets[member], self.offsets[member + 1])

    def token_indices(self, members: Sequence[int]) -> Tensor:
        return torch.cat([torch.arange(span.start, span.stop) for span in map(self.span, members)])

    def completions(self, members: Sequence[int], device: torch.device | None = None) -> CompletionTokens:
        """An episode's members must be neighbours. If only some are given, its length is still that of all."""
        episodes = self.episodes_among(members)
        numbers = torch.repeat_interleave(torch.tensor(list(map(len, episodes))))
        lengths = self._episode_lengths[[branches[0] for branches in episodes]]
        tensors = numbers.repeat_interleave(self.lengths[list(members)]), lengths
        return CompletionTokens(*(x.to(device, non_blocking=True) for x in tensors))

    def support(self, members: Sequence[int]) -> Support | None:
        """The supports of the members' trained tokens. Those of several are copied, so ask for one micro-batch's."""
        parts = [self._support(member) for member in members]
        if all(part is None for part in parts):
            return None
        lengths = self.lengths[list(members)].tolist()
        return Support.concat([part or Support.unrestricted(n) for part, n in zip(parts, lengths, strict=True)])

    def _support(self, member: int) -> Support | None:
        trajectory, span = self.trajectories[member], self.span(member)
        support = self.derived_supports.get(member, trajectory.support)
        if support is None or len(support) == span.stop - span.start:
            return support
        return support.select(torch.from_numpy(trajectory.actions_array[: span.stop - span.start]))

    def mismatch(self, members: Sequence[int], old_logprob: Tensor, device: torch.device | None = None) -> Mismatch:
        """How the sampler disagrees with `old_logprob`, which is the whole batch's."""
        return self.mismatch_of(members, self._of_members(old_logprob, members).to(device))

    def mismatch_of(self, members: Sequence[int], old_logprob: Tensor) -> Mismatch:
        """The same for an `old_logprob` of the members' tokens alone, and on its device."""
        sampler = self._of_members(self.sampler_logprob, members).to(old_logprob.device, non_blocking=True)
        log_ratio = torch.where(sampler.isfinite(), old_logprob - sampler, 0)
        return Mismatch(**vars(self.completions(members, old_logprob.device)), log_ratio=log_ratio)

    def _of_members(self, values: Tensor, members: Sequence[int]) -> Tensor:
        return values if members == self.trained else torch.cat([values[self.span(member)] for member in members])


def _by_content(trajectories: Sequence[Trajectory]) -> Iterator[Trajectory]:
    """Sorted, so that nothing, not even the shuffle into mini-batches, depends on the order that they came in."""
    for _, members in groupby(sorted(trajectories, key=_prompt_key), _prompt_key):
        for _, equal in groupby(sorted(members, key=_ids_key), _ids_key):
            tied = list(equal)
            yield from sorted(tied, key=_remaining_key) if len(tied) > 1 else tied


def _prompt_key(trajectory: Trajectory) -> tuple[int, tuple[int, ...]]:
    return trajectory.group, trajectory.prompt_ids


def _ids_key(trajectory: Trajectory) -> bytes:
    return trajectory.ids_array.astype(">u4").tobytes()  # big-endian, so that it sorts as the ids would


def _remaining_key(trajectory: Trajectory) -> str:
    t = copy(trajectory)  # so that the tuples are not kept
    routing = t.routed_experts and t.routed_experts.digest(len(t.routed_experts.ids))
    images = t.images and (t.images.text, [image.digest for image in t.images.images])
    return repr((t.reward, t.finish, t.action_mask, t.sampler_logprobs, images, routing, t.token_rewards, t.episode_id))
