"""Supports as the rollouts file has them: for each token a list of ids, a compressed bitmap or null."""

import base64
import json
import zlib
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from rollgrad.records.support import WORD, Support, blocks
from rollgrad.records.support_builder import SupportBuilder

MAX_BITMAP_BYTES = 2**21  # a vocabulary of 16 million
_MAX_LISTED_IDS = 4096  # a larger support is written as a compressed bitmap
_BLOCK = 2**14  # words that are written at a time, and ids that are read

Entry = Sequence[int] | str | None


def format_support(support: Support) -> Iterator[str]:
    """The text between the brackets of a JSON list, in pieces."""
    for tokens, block in blocks(support, _BLOCK):
        yield ", " * bool(tokens.start) + json.dumps(_entries(block))[1:-1]


def parse_support(entries: Sequence[Entry], tokens: Sequence[int]) -> Support:
    """Each set gains its token. A bitmap stays one: as a list, 3 KB of the file could be 16 million ids."""
    builder, listed, count = SupportBuilder(), list[tuple[int, ...]](), 0
    for entry, token in zip(entries, tokens, strict=True):
        if listed and (isinstance(entry, str) or count >= _BLOCK):
            builder.extend(Support.from_ids(listed))
            listed, count = [], 0
        if isinstance(entry, str):
            raw = _decompress(entry)
            bitmap = bytearray(raw.ljust(8 * (max(8 * len(raw) - 1, token) // WORD + 1), b"\0"))
            bitmap[token // 8] |= 1 << token % 8
            words = np.frombuffer(bitmap, np.int64)
            places = np.flatnonzero(words != 0)
            builder.append(places.astype(np.int32).view(np.uint8).data, words[places].view(np.uint8).data)
        else:
            listed.append(() if entry is None else (token, *entry))
            count += len(listed[-1])
    builder.extend(Support.from_ids(listed))
    return builder.build()


def largest_id(entries: Sequence[Entry]) -> int:
    largest = 0
    for entry in entries:
        if isinstance(entry, str):
            raw = _decompress(entry).rstrip(b"\0")
            largest = max(largest, 8 * (len(raw) - 1) + int.from_bytes(raw[-1:]).bit_length() - 1)
        elif entry:
            largest = max(largest, max(entry))
    return largest


def _entries(support: Support) -> list[Entry]:
    offsets, places, words = (x.cpu().contiguous().numpy() for x in (support.offsets, support.places, support.words))
    sizes = np.diff(np.append(0, np.bitwise_count(words.view(np.uint64)).cumsum(dtype=np.int64))[offsets])
    is_listed = sizes <= _MAX_LISTED_IDS
    chosen = is_listed.repeat(np.diff(offsets))
    bits = np.flatnonzero(np.unpackbits(words[chosen].view(np.uint8), bitorder="little").view(bool))
    ids = (places[chosen].astype(np.int64)[bits // WORD] * WORD + bits % WORD).tolist()
    entries = [ids[start:stop] or None for start, stop in pairwise([0, *(sizes * is_listed).cumsum().tolist()])]
    for token in np.flatnonzero(~is_listed):
        own = slice(offsets[token], offsets[token + 1])
        entries[token] = _compress(places[own], words[own])
    return entries


def _compress(places: np.ndarray, words: np.ndarray) -> str:
    bitmap = np.zeros(places.max() + 1, np.int64)
    bitmap[places] = words
    # A bitmap has runs of equal bytes and no other repeats, so searching for those would only take time.
    compressor = zlib.compressobj(strategy=zlib.Z_RLE)
    return base64.b64encode(compressor.compress(bitmap.data) + compressor.flush()).decode()


def _decompress(text: str) -> bytes:
    try:
        decompressor = zlib.decompressobj()
        raw = decompressor.decompress(base64.b64decode(text, validate=True), MAX_BITMAP_BYTES)
        if not (decompressor.eof and raw):
            raise ValueError
    except (ValueError, zlib.error):
        raise ValueError("an entry of `support` is text, but no compressed bitmap. Give a list of ids.") from None
    return raw
