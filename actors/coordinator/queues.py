"""A queue by priority, and first come, first served within one."""

import heapq
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class PriorityQueue(Generic[T]):
    """Queues that share `serials` have entries that compare across them."""

    def __init__(self, serials: Iterator[int]) -> None:
        self.entries: dict[T, tuple[int, int, T]] = {}
        self._heap: list[tuple[int, int, T]] = []
        self._serials = serials

    def put(self, item: T, priority: int) -> None:
        """An item that is there with this priority keeps its place."""
        known = self.entries.get(item)
        if known is None or known[0] != -priority:
            entry = self.entries[item] = (-priority, next(self._serials), item)
            heapq.heappush(self._heap, entry)

    def promote(self, item: T, priority: int) -> bool:
        """`put`, unless it is there with at least that priority."""
        known = self.entries.get(item)
        if is_new := known is None or -known[0] < priority:
            self.put(item, priority)
        return is_new

    def move(self, item: T, other: "PriorityQueue[T]") -> None:
        """It keeps its place, so it gets a new entry that compares as the old one did."""
        rank, serial, _ = self.entries[item]
        self.discard(item)
        entry = other.entries[item] = (rank, serial, item)
        heapq.heappush(other._heap, entry)

    def discard(self, item: T) -> None:
        entry, heap = self.entries.pop(item, None), self._heap
        if entry is None:
            return
        if entry is heap[0]:
            heapq.heappop(heap)
        if heap and len(heap) > 2 * len(self.entries):
            self._heap = sorted(self.entries.values())

    def first(self) -> tuple[int, int, T]:
        """Its negated priority, its serial and the item. The queue must not be empty."""
        heap = self._heap
        while len(heap) > len(self.entries) and self.entries.get(heap[0][2]) is not heap[0]:
            heapq.heappop(heap)
        return heap[0]
