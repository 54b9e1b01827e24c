"""Loading a large graph on a thread of its own, so that the other graphs go on meanwhile."""

import time
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

import msgspec

from ...eventlog.errors import GraphError
from ...eventlog.frames import Frame
from ...eventlog.storage.reader import EventLog
from ...projections.state.apply import apply_frames
from ...projections.state.graph import GraphState
from ...projections.state.load import folding, load_graph
from ..protocol.messages import Loaded
from ..runtime.workers import Workers
from .cache import GraphCache

M = TypeVar("M")

# Beyond this, a load on the actors' own threads would take over some 10 ms.
_LARGE_GRAPH_EVENTS = 1_000


class LoadEnded(msgspec.Struct):
    """With no `result`, the store loads the graph itself, and so meets the error."""

    graph_id: str
    result: tuple[GraphState, Loaded] | None


class Loader(Generic[M]):
    """Holds back a graph's messages while it loads. Only the store actor calls this."""

    def __init__(self, log: EventLog, cache: GraphCache, tell: Callable[[LoadEnded], None]) -> None:
        self.has_coordinator = False
        self._log = log
        self._cache = cache
        self._tell = tell
        self._held: dict[str, list[M]] = {}
        self._threads = Workers("loader", limit=1)

    def holds(self, graph_id: str, message: M) -> bool:
        """Whether the message must wait. It then comes back from `finish`."""
        if graph_id not in self._held:
            if graph_id in self._cache or self._loads_at_once(graph_id):
                return False
            self._held[graph_id] = []
            self._threads.submit(partial(self._load, graph_id))
        self._held[graph_id].append(message)
        return True

    def finish(self, ended: LoadEnded) -> list[M]:
        if ended.result is not None and self._is_current(ended.result[0]):
            self._cache.add(*ended.result)
        ended.result = None  # pykka keeps the message until the next one.
        return self._held.pop(ended.graph_id)

    def close(self) -> None:
        self._threads.close()

    def _loads_at_once(self, graph_id: str) -> bool:
        state, frames, events = GraphState(graph_id), list[Frame](), 0
        try:
            for page in self._log.frame_pages(graph_id):
                frames += page
                events += sum(len(frame.events) for frame in page)
                if events > _LARGE_GRAPH_EVENTS:
                    return False
                with folding(page[0].position):
                    apply_frames(state, page)
        except GraphError:
            return True  # The store's own load reports it.
        self._cache.add(state, Loaded(graph_id, frames))
        return True

    def _is_current(self, state: GraphState) -> bool:
        """A write for several graphs, or a prune, does not wait for a load."""
        try:
            later = next(self._log.frames(state.graph_id, state.position), None)
        except GraphError:
            return False
        return later is None and state.graph_id not in self._cache

    def _load(self, graph_id: str) -> None:
        result = None
        try:
            frames: list[Frame] = []
            second = GraphState(graph_id) if self.has_coordinator else None

            def on_page(page: list[Frame]) -> None:
                frames.extend(page)
                time.sleep(0)  # Else each turn of an actor would wait 5 ms for the interpreter.
                if second is not None:
                    apply_frames(second, page)
                    time.sleep(0)

            state = load_graph(self._log, graph_id, on_page=on_page)
            result = state, Loaded(graph_id, frames, second)
        except GraphError:
            pass
        finally:
            self._tell(LoadEnded(graph_id, result))
