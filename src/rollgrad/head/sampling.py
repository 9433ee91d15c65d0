"""A draw from the tempered and filtered distribution, also when the vocabulary is split over ranks."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rollgrad.head.filters import lowest_kept
from rollgrad.head.logits import Logits, spans
from rollgrad.head.shard import Shard
from rollgrad.head.summary import SHIFTED_FLOOR
from rollgrad.parallel import RankGroup
from rollgrad.records.support import Support, pack_bits

_BLOCK = 128
# Filters need whole rows of logits, so memory is bounded by taking this many rows at a time.
ROWS = 64


@dataclass(frozen=True)
class Sampler:
    """The filters apply in the order of the fields, each to the renormalised result of the last. All keep ties."""

    temperature: float = 1.0  # 0: greedy
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0

    @property
    def filters(self) -> bool:
        return self.temperature > 0 and (self.top_k is not None or self.top_p < 1 or self.min_p > 0)

    def draw(self, logits: Tensor, uniform: Tensor, shard: Shard | None = None) -> tuple[Tensor, Tensor, Tensor | None]:
        """Ids, their log-probs and the bitmap of the kept ids, from [rows, vocabulary] logits, which it overwrites.

        A row's draw depends on its own float64 `uniform` alone, so not on the batch or the ranks. The bitmap has only
        the shard's own ids.
        """
        shard = shard or Shard(0, logits.shape[1], RankGroup())
        if self.temperature == 0:
            peaks, places = (shard.group.all_gather(x) for x in (logits.amax(1), logits.argmax(1) + shard.start))
            return places.gather(0, peaks.argmax(0)[None])[0], peaks.amax(0) * 0, None
        shifted, kept = self._filter(logits, shard)
        mass = shifted.clamp_(min=SHIFTED_FLOOR).exp_()
        ids, probabilities = _invert_cdf(mass if kept is None else mass.mul_(kept), uniform, shard)
        return ids, probabilities.log().float(), None if kept is None else _bitmap(kept, shard)

    @torch.no_grad()
    def support(self, logits: Logits, shard: Shard | None = None) -> Support:
        """The ids that the filters keep, for samples whose engine did not report them."""
        shard, parts = shard or Shard(0, logits.vocabulary, RankGroup()), []
        for rows in spans(len(logits.hidden), ROWS):
            shifted, kept = self._filter(logits.tile(rows, slice(None)), shard)
            parts.append(Support.from_bitmap(_bitmap(shifted.isfinite() if kept is None else kept, shard).cpu()))
        return Support.union(shard.group.all_gather_object(Support.concat(parts)))

    def _filter(self, logits: Tensor, shard: Shard) -> tuple[Tensor, Tensor | None]:
        logits -= shard.group.all_gather(logits.amax(1, keepdim=True)).amax(0)
        shifted = logits if self.temperature == 1 else logits.div_(self.temperature)
        if not self.filters:
            return shifted, None
        top_k = self.top_k if self.top_k is not None and self.top_k < shard.vocabulary else None
        return shifted, shifted >= lowest_kept(shifted, top_k, self.top_p, self.min_p, shard.group)


def _bitmap(kept: Tensor, shard: Shard) -> Tensor:
    return pack_bits(F.pad(kept, (shard.start, 0)) if shard.start else kept)


def _invert_cdf(mass: Tensor, uniform: Tensor, shard: Shard) -> tuple[Tensor, Tensor]:
    """Ids and their probabilities. It finds a rank, a block and then an id, so the float64 running sums stay short."""
    (rows, columns), ranks = mass.shape, shard.group
    blocks = (F.pad(mass, (0, -columns % _BLOCK)) if columns % _BLOCK else mass).view(rows, -1, _BLOCK)
    by_block = blocks.sum(2).double()
    by_rank = ranks.all_gather(by_block.sum(1)).T.contiguous()
    rank, rest = _locate(by_rank, uniform[:, None])
    block, rest = _locate(by_block, rest)
    place, _ = _locate(blocks.gather(1, block[..., None].expand(-1, -1, _BLOCK))[:, 0], rest)
    column = (block * _BLOCK + place).clamp_(max=columns - 1)
    found = torch.cat([(column + shard.start).double(), mass.gather(1, column).double()], dim=1)
    ids, own_mass = ranks.all_reduce_(found.where(rank == ranks.rank, 0)).T
    return ids.long(), own_mass / by_rank.sum(1)


def _locate(mass: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
    """The entry in which a share of a row's mass falls, and how far into that entry."""
    running = mass.cumsum(1, dtype=torch.float64)
    point = share.clamp(0, 1 - 1e-12) * running[:, -1:]
    # Strictly above, so that an entry with no mass is never chosen.
    place = torch.searchsorted(running, point, right=True).clamp_(max=mass.shape[1] - 1)
    width = mass.gather(1, place)
    return place, (point - running.gather(1, place) + width) / width
