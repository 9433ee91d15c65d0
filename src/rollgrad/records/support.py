"""The support of the sampling distribution at each token: the ids that top-k, top-p and min-p kept."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from rollgrad.records.tensors import to_device

WORD = 64  # ids in each word of the bitmap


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
        rows = [torch.tensor(sorted(set(ids)), dtype=torch.int64) for ids in sets]
        if not rows:
            return cls.unrestricted(0)
        ids = torch.cat(rows)
        token = torch.repeat_interleave(torch.tensor([len(row) for row in rows]))
        return cls._from_words(len(rows), token << 32 | ids // WORD, 1 << ids % WORD)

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
        return cls._from_words(len(parts[0]), keys, torch.cat([part.words for part in parts]))

    @classmethod
    def _from_words(cls, tokens: int, keys: Tensor, words: Tensor) -> Self:
        """From words with disjoint bits, each under the key token << 32 | word index."""
        keys, entry = keys.unique(return_inverse=True)
        merged = torch.zeros_like(keys).index_add_(0, entry, words)
        return cls(_offsets(torch.bincount(keys >> 32, minlength=tokens)), (keys & 0xFFFFFFFF).int(), merged)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Support) and all(map(torch.equal, vars(self).values(), vars(other).values()))

    def to(self, device: torch.device) -> "Support":
        return Support(*(to_device(x, device) for x in (self.offsets, self.places, self.words)))

    def select(self, tokens: Tensor | Sequence[int]) -> "Support":
        """The sets of these tokens, in this order."""
        tokens = torch.as_tensor(tokens, dtype=torch.int64, device=self.offsets.device)
        counts = self.offsets[tokens + 1] - self.offsets[tokens]
        offsets = _offsets(counts)
        shift = torch.repeat_interleave(self.offsets[tokens] - offsets[:-1], counts)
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
        token = torch.repeat_interleave(self.offsets.diff())
        hit = (self.places == ids[token] // WORD) & (self.words >> ids[token] % WORD & 1).bool()
        return torch.bincount(token[hit], minlength=len(self)) > 0

    def ids(self, token: int) -> Tensor:
        """The ids of one token's set, ascending."""
        entries = slice(int(self.offsets[token]), int(self.offsets[token + 1]))
        entry, bit = unpack_bits(self.words[entries, None]).nonzero(as_tuple=True)
        return self.places[entries][entry].long() * WORD + bit


def pack_bits(kept: Tensor) -> Tensor:
    """[tokens, vocabulary] bool to [tokens, words] int64."""
    byte_words = F.pad(kept.view(torch.uint8), (0, -kept.shape[1] % WORD)).contiguous().view(torch.int64)
    # The product gathers the low bit of each of a word's eight bytes into its top byte.
    return (byte_words * 0x0102040810204080 >> 56).to(torch.uint8).view(torch.int64)


def unpack_bits(bitmap: Tensor) -> Tensor:
    """[tokens, words] int64 to [tokens, 64 * words] bool."""
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=bitmap.device)
    return (bitmap.contiguous().view(torch.uint8)[..., None] & bits).flatten(1) != 0


def _offsets(counts: Tensor) -> Tensor:
    return F.pad(counts.cumsum(0), (1, 0))
