"""Reading a log that another process writes. It asks nothing of that process."""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Generator
from functools import partial
from typing import TypeVar

from ...eventlog.errors import GraphError
from ...eventlog.frames import Frame
from ...eventlog.limits import MAX_SAFE_INTEGER
from ...eventlog.storage.reader import EventLog
from ...projections.state.apply import apply_frames
from ...projections.state.graph import GraphState
from ...projections.state.load import catch_up, load_graph
from ..protocol.messages import Loaded
from ..runtime.notifier import CommitNotifier
from ..runtime.replies import Replies, Reply
from ..runtime.threads import spawn_thread
from ..store.cache import GraphCache

T = TypeVar("T")

POLL_SECONDS = 0.01


class LocalStates:
    """Graphs' states, each brought up to the end of the log when it is used."""

    def __init__(self, log: EventLog, cache_events: int | None) -> None:
        self._log, self._opening = log, log.opening()
        self._lock = threading.Lock()
        self._loading = weakref.WeakValueDictionary[str, "threading.Lock"]()
        self._cache = GraphCache(log, lambda change: None)
        if cache_events is not None:
            self._cache.max_events = cache_events

    def read(self, graph_id: str, ask: Callable[[GraphState], T]) -> T:
        if graph_id not in self._cache:
            self._load(graph_id)
        with self.current([graph_id]) as cache:
            return ask(cache.get(graph_id))

    @contextlib.contextmanager
    def current(self, graph_ids: list[str] | None = None) -> Generator[GraphCache]:
        """The cache, with none of these graphs, or none at all, behind the log."""
        with self._lock:
            try:
                if (opening := self._log.opening()) is not self._opening:
                    self._opening = opening
                    self._drop(list(self._cache))
                for graph_id in graph_ids or list(self._cache):
                    if graph_id in self._cache:
                        self._catch_up(graph_id)
                yield self._cache
            except BaseException as error:
                if not isinstance(error, GraphError):  # Ctrl-C may have cut an event in two.
                    self._drop(graph_ids or list(self._cache))
                raise
            finally:
                self._cache.sweep(time.monotonic())

    def clear(self) -> None:
        with self._lock:
            self._cache = GraphCache(self._log, lambda change: None)

    def _load(self, graph_id: str) -> None:
        """Outside the lock, so that a large graph holds up only those who read it."""
        with self._lock:
            turn = self._loading.setdefault(graph_id, threading.Lock())
        with turn:
            if graph_id not in self._cache:
                frames: list[Frame] = []
                state = load_graph(self._log, graph_id, on_page=frames.extend)
                with self._lock:
                    if graph_id not in self._cache:
                        self._cache.add(state, Loaded(graph_id, frames))

    def _catch_up(self, graph_id: str) -> None:
        state, log = self._cache.get(graph_id), self._log
        try:
            if log.pruned_at(graph_id) or log.last_frame_position(graph_id) > state.position:
                folds = partial(apply_frames, state), self._cache.count
                catch_up(log, graph_id, folds, state.position)
                state.written = None
        except GraphError:  # Loading it afresh says what is wrong.
            self._drop([graph_id])

    def _drop(self, graph_ids: list[str]) -> None:
        for graph_id in graph_ids:
            if graph_id in self._cache:
                self._cache.drop(graph_id)


class PollingNotifier(CommitNotifier):
    """Looks at the end of the log while anyone watches, until a store of this process publishes.

    So a subscription depends on no leader, and sees clients' own commits too.
    """

    def __init__(self, replies: Replies, log: EventLog) -> None:
        super().__init__(replies)
        self._log = log
        self._poll_lock = threading.Lock()
        self._is_polling = False
        self._has_store = False

    def watch(self, graph_id: str) -> Reply:
        self.replies.check()
        with self._poll_lock:
            if not (self._is_polling or self._has_store):
                place = self._log.opening(), *self._log.tip()
                spawn_thread(partial(self._poll, *place), "poll")
                self._is_polling = True
            return super().watch(graph_id)

    def stop_polling(self) -> None:
        with self._poll_lock:
            self._has_store = True
        self._wake_all()

    def _poll(self, opening: object, position: int, head: bytes) -> None:
        while self._goes_on():
            time.sleep(POLL_SECONDS)
            try:
                if (now := self._log.opening()) is not opening:
                    opening, (position, head) = now, self._log.tip()
                    self._wake_all()
                if (latest := self._log.hash_before(MAX_SAFE_INTEGER)) != head:
                    head = latest
                    for page in self._log.frame_pages(None, position):
                        self.publish(page)
                        position = page[-1].last_position
            except GraphError:  # Each subscriber finds out whether its own graph is readable.
                with self._poll_lock:
                    self._is_polling = False
                self._wake_all()
                return

    def _goes_on(self) -> bool:
        with self._poll_lock:
            has_ended = self._has_store or self.replies.ended_with is not None
            self._is_polling = bool(self._watchers) and not has_ended
            return self._is_polling

    def _wake_all(self) -> None:
        with self._lock:
            watchers, self._watchers = self._watchers, {}
        for replies in watchers.values():
            for reply in replies:
                self.replies.settle(reply, None)
