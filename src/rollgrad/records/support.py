"""The support of the sampling distribution at each token: the ids that top-k, top-p and min-p kept."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rollgrad.records.tensors import to_device

WORD = 64  # ids in each word of the bitmap
_BLOCK_ENTRIES = 2**16  # words that are worked on at a time, which bounds the temporaries
_MIN_RUN = 256  # entries: from about this length, copying a slice is quicker than gathering


@dataclass(frozen=True, eq=False)
class Support:
    """A bitmap over the vocabulary for each token, of which only the non-zero 64-bit words are stored.

    A set costs at most 12 bytes for each of its ids, and at most 1.5 bits for each id of the vocabulary however large
    it grows. A token with no word at all has no restriction.
    """

    offsets: Tensor  # [tokens + 1] int64: token t owns the entries offsets[t]:offsets[t + 1]
    places: Tensor  # [entries] int32: the index of each word in the bitmap, id // 64
    words: Tensor  # [entries] int64: bit id % 64 is set for each kept id

    @classmethod
    def from_ids(cls, sets: Iterable[Iterable[int]]) -> Self:
        """From one collection of ids for each token."""
        rows = [ids if isinstance(ids, list | tuple) else list(ids) for ids in sets]
        counts = np.fromiter(map(len, rows), np.int64, len(rows))
        ids = np.fromiter(chain.from_iterable(rows), np.int64, counts.sum())
        keys = np.sort(np.arange(len(rows)).repeat(counts) << 38 | ids)  # a word's key is token << 32 | word index
        firsts = np.flatnonzero(np.diff(keys // WORD, prepend=-1))
        words, keys = np.bitwise_or.reduceat(1 << keys % WORD, firsts), keys[firsts] // WORD
        offsets = keys.searchsorted(np.arange(len(rows) + 1) << 32)
        return cls(*map(torch.from_numpy, (offsets, keys.astype(np.int32), words)))

    @classmethod
    def from_bitmap(cls, bitmap: Tensor) -> Self:
        """From the [tokens, words] int64 that `pack_bits` gives."""
        tokens, places = bitmap.nonzero(as_tuple=True)
        return cls(_offsets(bitmap.count_nonzero(1)), places.int(), bitmap[tokens, places])

    @classmethod
    def unrestricted(cls, tokens: int) -> Self:
        return cls.from_bitmap(torch.zeros(tokens, 0, dtype=torch.int64))

    @classmethod
    def concat(cls, parts: Sequence["Support"]) -> Self:
        if len(parts) == 1:
            return cls(parts[0].offsets, parts[0].places, parts[0].words)
        return cls(
            _offsets(torch.cat([part.offsets.diff() for part in parts])),
            torch.cat([part.places for part in parts]),
            torch.cat([part.words for part in parts]),
        )

    @classmethod
    def union(cls, parts: Sequence["Support"]) -> "Support":
        """Merges supports for the same tokens that share no id, such as those of a vocabulary's shards."""
        if len(parts) == 1:
            return parts[0]
        keys = torch.cat([torch.repeat_interleave(part.offsets.diff()) << 32 | part.places for part in parts])
        keys, entry = keys.unique(return_inverse=True)
        words = torch.zeros_like(keys).index_add_(0, entry, torch.cat([part.words for part in parts]))
        return cls(_offsets(torch.bincount(keys >> 32, minlength=len(parts[0]))), (keys & 0xFFFFFFFF).int(), words)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Support) and all(map(torch.equal, vars(self).values(), vars(other).values()))

    def to(self, device: torch.device) -> "Support":
        return Support(*(to_device(x, device) for x in (self.offsets, self.places, self.words)))

    def select(self, tokens: Tensor | Sequence[int]) -> "Support":
        """The sets of these tokens, in this order. If they lie end to end here, the result shares their memory."""
        tokens = torch.as_tensor(tokens, dtype=torch.int64, device=self.offsets.device)
        starts, stops = self.offsets[tokens], self.offsets[tokens + 1]
        counts = stops - starts
        offsets = _offsets(counts)
        if tokens.is_cpu:
            runs = _runs(starts.numpy(), stops.numpy())
            if len(runs) == 1:
                return Support(offsets, self.places[slice(*runs[0])], self.words[slice(*runs[0])])
            if 0 < len(runs) * _MIN_RUN <= offsets[-1]:
                slices = [slice(*run) for run in runs.tolist()]
                return Support(offsets, *(torch.cat([x[run] for run in slices]) for x in (self.places, self.words)))
        shift = torch.repeat_interleave(starts - offsets[:-1], counts)
        entries = shift + torch.arange(len(shift), device=shift.device)
        return Support(offsets, self.places[entries], self.words[entries])

    def bitmap(self, tokens: slice, vocabulary: int, including: Tensor) -> Tensor:
        """[tokens, words] int64 for a run of tokens, with the id `including[t]` added to the set of each.

        It is on the device of `including`. The support is best left on the host, where its offsets cost no sync.
        """
        offsets = self.offsets[tokens.start : tokens.stop + 1]
        entries = slice(int(offsets[0]), int(offsets[-1]))
        parts = offsets.diff(), self.places[entries], self.words[entries]
        counts, places, words = (to_device(part, including.device) for part in parts)
        bitmap = -(counts == 0).long()[:, None].repeat(1, -(-vocabulary // WORD))
        bitmap[torch.repeat_interleave(counts, output_size=len(words)), places.long()] = words
        bitmap[torch.arange(len(counts), device=counts.device), including // WORD] |= 1 << including % WORD
        return bitmap

    def contains(self, ids: Tensor) -> Tensor:
        """[tokens] bool: whether each token's set lists its entry of `ids`."""
        found = [ids.new_zeros(0, dtype=torch.bool)]
        for tokens, block in blocks(self):
            token = torch.repeat_interleave(block.offsets.diff())
            wanted = ids[tokens][token]
            hit = (block.places == wanted // WORD) & (block.words >> wanted % WORD & 1).bool()
            found.append(torch.bincount(token[hit], minlength=len(block)) > 0)
        return torch.cat(found)

    def ids(self, token: int) -> Tensor:
        """The ids of one token's set, ascending."""
        entries = slice(int(self.offsets[token]), int(self.offsets[token + 1]))
        entry, bit = unpack_bits(self.words[entries, None]).nonzero(as_tuple=True)
        return self.places[entries][entry].long() * WORD + bit


def blocks(support: Support, entries: int = _BLOCK_ENTRIES) -> Iterator[tuple[slice, Support]]:
    """Views of runs of tokens with about `entries` words each, and which tokens those are."""
    offsets = support.offsets.cpu().numpy()
    firsts = np.flatnonzero(np.diff(offsets[:-1] // entries, prepend=-1))
    for start, stop in pairwise([*firsts.tolist(), len(support)]):
        run = slice(int(offsets[start]), int(offsets[stop]))
        view = Support(support.offsets[start : stop + 1] - run.start, support.places[run], support.words[run])
        yield slice(start, stop), view


def pack_bits(kept: Tensor) -> Tensor:
    """[tokens, vocabulary] bool to [tokens, words] int64."""
    byte_words = F.pad(kept.view(torch.uint8), (0, -kept.shape[1] % WORD)).contiguous().view(torch.int64)
    # The product gathers the low bit of each of a word's eight bytes into its top byte.
    return (byte_words * 0x0102040810204080 >> 56).to(torch.uint8).view(torch.int64)


def unpack_bits(bitmap: Tensor) -> Tensor:
    """[tokens, words] int64 to [tokens, 64 * words] bool."""
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=bitmap.device)
    return (bitmap.contiguous().view(torch.uint8)[..., None] & bits).flatten(1) != 0


def _runs(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """[runs, 2]: these ranges, with the empty ones left out and those that lie end to end joined."""
    starts, stops = starts[starts < stops], stops[starts < stops]
    breaks = starts[1:] != stops[:-1]
    return np.stack([np.append(starts[:1], starts[1:][breaks]), np.append(stops[:-1][breaks], stops[-1:])], 1)


def _offsets(counts: Tensor) -> Tensor:
    return F.pad(counts.cumsum(0), (1, 0))
