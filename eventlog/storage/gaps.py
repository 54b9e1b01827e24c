"""The positions that pruning has emptied, and following the hash chain across them."""

import struct
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..errors import corrupt
from ..frames import GENESIS, HASH_BYTES, Frame
from .erasure import tombstone_of

_PLACES = struct.Struct(">QQQ")


class Gap(NamedTuple):
    """One span of a pruned graph. `pruned_at` is the position of that graph's tombstone."""

    first: int
    last: int
    pruned_at: int
    previous_hash: bytes | None


class Gaps:
    def __init__(self, tombstones: Iterable[Frame]) -> None:
        # Packed, since a log can have millions. They sort by their first position.
        self._packed: list[bytes] = []
        for frame in tombstones:
            self._packed += _pack_spans(frame)
        self._packed.sort()

    def __len__(self) -> int:
        return len(self._packed)

    def __getitem__(self, index: int) -> Gap:
        packed = self._packed[index]
        first, last, pruned_at = _PLACES.unpack_from(packed)
        return Gap(first, last, pruned_at, packed[_PLACES.size :] or None)

    def __iter__(self) -> Iterator[Gap]:
        return map(self.__getitem__, range(len(self)))

    def at(self, position: int) -> Gap | None:
        index = bisect_right(self._packed, (position + 1).to_bytes(8)) - 1
        return gap if index >= 0 and position <= (gap := self[index]).last else None

    def cover(self, first: int, last: int) -> bool:
        if first > last:
            return False
        while first <= last and (gap := self.at(first)):
            first = gap.last + 1
        return first > last


class Links:
    """Follows the chain. `head` is None in a gap, where only an archive has the hashes."""

    def __init__(self, gaps: Gaps, after: int = 0) -> None:
        self.position = gap.last if (gap := gaps.at(after)) else after
        self.head: bytes | None = None if after else GENESIS
        self._gaps = gaps
        self._crossed = sum(gap.first <= after for gap in gaps) if after else 0

    def follow(self, frame: Frame, stored: bytes) -> None:
        """Raise unless the frame comes next."""
        self.cross_gaps()
        if frame.position != self.position + 1:
            problem = f"its frame is missing, and the next is at {frame.position}"
            raise corrupt(self.position + 1, problem)
        if self.head is not None and frame.previous_hash != self.head:
            raise corrupt(
                frame.position,
                "the frame does not link to the one before it, so one of the two was rewritten",
            )
        self.position, self.head = frame.last_position, stored[:HASH_BYTES]

    def cross_gaps(self) -> None:
        gaps = self._gaps
        while self._crossed < len(gaps) and (gap := gaps[self._crossed]).first <= self.position + 1:
            if gap.first <= self.position:
                problem = f"the prune at position {gap.pruned_at} claims a position that is taken"
                raise corrupt(gap.first, problem)
            if self.head is not None and gap.previous_hash != self.head:
                raise corrupt(
                    gap.first,
                    f"the frames pruned at position {gap.pruned_at} did not link to the one "
                    "before them, so that one was rewritten",
                )
            self.position, self.head = gap.last, None
            self._crossed += 1


def _pack_spans(frame: Frame) -> list[bytes]:
    tombstone, packed, end = tombstone_of(frame), list[bytes](), 0
    for span in tombstone.spans if tombstone else ():
        last = span.position + span.count - 1
        if not end < span.position <= last < frame.position:
            raise corrupt(frame.position, "the prune lists positions that are out of order")
        packed.append(
            _PLACES.pack(span.position, last, frame.position) + (span.previous_hash or b"")
        )
        end = last
    if not packed or end != frame.prior:
        raise corrupt(frame.position, "the prune does not list its graph's last event")
    return packed
