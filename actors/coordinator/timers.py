"""Things to do later. Time is an argument: the actor owns the clock and the timer."""

import heapq
import itertools
from collections.abc import Callable
from functools import partial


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
        while self._heap and (due := self.next_due()) is not None and due <= now:
            self._actions.pop(heapq.heappop(self._heap)[1])()


class Deadlines:
    """When to wake each graph, on the host's clock. It holds no graph in memory."""

    def __init__(self) -> None:
        self._timers = Timers()
        self.of_graph: dict[str, tuple[float, int]] = {}
        self._due: list[str] = []

    def set(self, graph_id: str, due: float | None) -> None:
        known, serial = self.of_graph.get(graph_id, (None, 0))
        if known != due:
            self._timers.cancel(serial)
            self.of_graph.pop(graph_id, None)
            if due is not None:
                serial = self._timers.add(due, partial(self._due.append, graph_id))
                self.of_graph[graph_id] = due, serial

    def next_due(self) -> float | None:
        return self._timers.next_due()

    def take_due(self, clock: float) -> list[str]:
        self._timers.run_due(clock)
        due = self._due.copy()
        self._due.clear()
        for graph_id in due:
            del self.of_graph[graph_id]
        return due
