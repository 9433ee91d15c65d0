"""Which sequences use which slots of the state cache, and snapshots of states by their tokens, for prefix caching.

Unlike keys and values, a recurrent state cannot be cut back. A prefix can be reused only up to a snapshot.
"""

from collections import OrderedDict
from dataclasses import dataclass

_TAIL = 8  # tokens, by which a snapshot is looked up before all are compared


@dataclass(eq=False)
class Snapshot:
    tokens: tuple[int, ...]
    slot: int
    uses: int  # that are still expected

    @property
    def key(self) -> tuple[int, tuple[int, ...]]:
        return len(self.tokens), self.tokens[-_TAIL:]


class StatePool:
    """Hands out slots. A snapshot stays until its slot is needed; one that has had its uses is worth no new memory."""

    def __init__(self, capacity: int, reserved: int = 0) -> None:
        """The first `reserved` slots are beyond the capacity, and are never handed out."""
        self.capacity, self.touched = capacity + reserved, reserved
        self._free: list[int] = []
        self._copies: list[tuple[int | None, int]] = [(None, slot) for slot in range(reserved)]
        self._disposable: OrderedDict[Snapshot, None] = OrderedDict()  # least recently used first
        self._kept: OrderedDict[Snapshot, None] = OrderedDict()
        self._by_length: dict[int, dict[tuple[int, ...], list[Snapshot]]] = {}

    def find(self, tokens: tuple[int, ...], limit: int) -> Snapshot | None:
        """That of the longest prefix of the tokens, of at most `limit`."""
        for length in sorted(filter(limit.__ge__, self._by_length), reverse=True):
            for snapshot in self._by_length[length].get(tokens[max(length - _TAIL, 0) : length], ()):
                if snapshot.tokens == tokens[:length]:
                    return snapshot
        return None

    def start(self, snapshot: Snapshot | None) -> int:
        """A slot for a sequence that goes on from this snapshot, or from nothing. Not all may be in use."""
        if snapshot:
            (self._kept if snapshot.uses > 0 else self._disposable).pop(snapshot)
            snapshot.uses -= 1
            (self._kept if snapshot.uses > 0 else self._disposable)[snapshot] = None
        self._copies.append((snapshot.slot if snapshot else None, slot := self._unused_slot()))
        return slot

    def save(self, slot: int, tokens: tuple[int, ...], uses: int) -> None:
        """Takes a snapshot of a sequence that goes on, if there is a slot for it."""
        if uses and (self._free or self._disposable or self._kept or self.touched < self.capacity):
            self._copies.append((slot, copy := self._unused_slot()))
            self.release(copy, tokens, uses)

    def release(self, slot: int, tokens: tuple[int, ...] = (), uses: int = 0) -> None:
        """With `uses`, the slot becomes the snapshot of these tokens."""
        if not uses or not tokens:
            self._free.append(slot)
            return
        if (same := self.find(tokens, len(tokens))) and len(same.tokens) == len(tokens):
            uses += max(same.uses, 0)
            self._free.append(self._evict(same))
        self._kept[snapshot := Snapshot(tokens, slot, uses)] = None
        length, tail = snapshot.key
        self._by_length.setdefault(length, {}).setdefault(tail, []).append(snapshot)

    def take_copies(self) -> list[tuple[int | None, int]]:
        """The sources and destinations that the cache must copy, in this order, before its next pass."""
        copies, self._copies = self._copies, []
        return copies

    def _unused_slot(self) -> int:
        if self._free:
            return self._free.pop()
        if not self._disposable and self.touched < self.capacity:
            self.touched += 1
            return self.touched - 1
        return self._evict(next(iter(self._disposable or self._kept)))

    def _evict(self, snapshot: Snapshot) -> int:
        (self._kept if snapshot.uses > 0 else self._disposable).pop(snapshot)
        length, tail = snapshot.key
        by_tail = self._by_length[length]
        by_tail[tail].remove(snapshot)
        if not by_tail[tail]:
            del by_tail[tail]
        if not by_tail:
            del self._by_length[length]
        return snapshot.slot
