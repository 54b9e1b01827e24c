"""Things to do later. Time is an argument: the shell owns the clock and the timer."""

import heapq
import itertools
from collections.abc import Callable


class Timers:
    def __init__(self) -> None:
        self._heap: list[tuple[float, int]] = []
        self._actions: dict[int, Callable[[], None]] = {}
        self._serials = itertools.count(1)

    def add(self, when: float, action: Callable[[], None]) -> int:
        """Returns a handle for `cancel`, never 0."""
        serial = next(self._serials)
        self._actions[serial] = action
        heapq.heappush(self._heap, (when, serial))
        return serial

    def cancel(self, serial: int) -> None:
        self._actions.pop(serial, None)
        # Most timeouts are cancelled long before they are due.
        if len(self._heap) > 64 + 2 * len(self._actions):
            self._heap = sorted(entry for entry in self._heap if entry[1] in self._actions)

    def next_due(self) -> float | None:
        while self._heap and self._heap[0][1] not in self._actions:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else None

    def run_due(self, now: float) -> None:
        while (due := self.next_due()) is not None and due <= now:
            self._actions.pop(heapq.heappop(self._heap)[1])()
