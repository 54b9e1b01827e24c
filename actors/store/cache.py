"""Which graphs are in memory. The other actors follow the store in this."""

import time
from collections import OrderedDict
from collections.abc import Callable

from ...eventlog.storage.reader import EventLog
from ...projections.state.ledger import Ledger
from ..coordinator.messages import Loaded, Unloaded

MAX_IDLE_GRAPHS = 128
MAX_IDLE_SECONDS = 30.0


class GraphCache:
    """A graph loads on first use. Unless a drive has pinned it, it leaves again when unused."""

    def __init__(self, log: EventLog, announce: Callable[[Loaded | Unloaded], None]) -> None:
        self._log = log
        self._announce = announce
        self._ledgers: dict[str, Ledger] = {}
        self._pinned: set[str] = set()
        self._last_used: OrderedDict[str, float] = OrderedDict()

    def get(self, graph_id: str) -> Ledger:
        ledger = self._ledgers.get(graph_id)
        if ledger is None:
            frames = list(self._log.frames(graph_id))
            ledger = self._ledgers[graph_id] = Ledger.load(graph_id, frames)
            # All actors fold these same objects, so a graph's ids are in memory once.
            self._announce(Loaded(graph_id, frames))
        if graph_id not in self._pinned:
            self._touch(graph_id)
        return ledger

    def pin(self, graph_id: str) -> None:
        self.get(graph_id)
        self._pinned.add(graph_id)
        self._last_used.pop(graph_id, None)

    def unpin(self, graph_id: str) -> None:
        self._pinned.discard(graph_id)
        if graph_id in self._ledgers:
            self._touch(graph_id)

    def drop(self, graph_id: str) -> None:
        del self._ledgers[graph_id]
        self._last_used.pop(graph_id, None)
        self._announce(Unloaded(graph_id))

    def sweep(self) -> float | None:
        """Drop what has been idle for too long. Returns when to sweep again."""
        while self._last_used:
            graph_id, used = next(iter(self._last_used.items()))
            due = used + MAX_IDLE_SECONDS
            if len(self._last_used) <= MAX_IDLE_GRAPHS and due > time.monotonic():
                return due
            self.drop(graph_id)
        return None

    def _touch(self, graph_id: str) -> None:
        self._last_used[graph_id] = time.monotonic()
        self._last_used.move_to_end(graph_id)
