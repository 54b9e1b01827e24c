"""Following a graph's events. Subscribers read from the log, so none can slow the system down."""

import asyncio
import contextlib
import time
from collections import deque
from pathlib import Path
from typing import Self

from ..eventlog.errors import GraphError
from ..eventlog.frames import Frame
from ..eventlog.limits import Duration, check_count
from ..eventlog.storage.reader import EventLog
from ..projections.content.timeline import GraphEvent, graph_events
from ..projections.search import graph_at, latest_of
from .runtime.notifier import CommitNotifier
from .runtime.replies import Reply, awaited, check_timeout
from .runtime.workers import Workers

_STREAMED = ("emitted", "partial", "retracted")
_READ_AHEAD_EVENTS = 256
_READ_AHEAD_BYTES = 1 << 20


class Cursor:
    """A place in one graph's events."""

    def __init__(self, path: Path, notifier: CommitNotifier, graph_id: str, after: int) -> None:
        self.ready: deque[GraphEvent] = deque()
        self.is_over = False
        self._path = path
        self._notifier = notifier
        self._graph_id = graph_id
        self._after = check_count(after, "after", least=0)
        self._frames: deque[Frame] = deque()
        self._watch: Reply | None = None
        self._opening: object = None
        # Of the partial emits that were read last: the place before, position, time and work.
        self._partials: list[tuple[int, int, float, str | None]] = []

    def advance(self) -> Reply | None:
        """Fill `ready`, or set `is_over`, or return what to wait for."""
        self.stop_watching()
        if self.is_over:
            return None
        try:
            # Watching starts before reading, so no commit falls between the two.
            watch = self._watch = self._notifier.watch(self._graph_id)
        except GraphError as ended:
            self._read_all_left()
            if not self.ready and ended.reason not in ("system_closed", "log_closed"):
                raise
            self.is_over = not self.ready
            return None
        self._read()
        if self.ready or self.is_over or watch.done():
            self.stop_watching()
            return None
        return watch

    def close(self) -> None:
        self.is_over = True
        self.ready.clear()
        self.stop_watching()

    def stop_watching(self) -> None:
        watch, self._watch = self._watch, None
        if watch is not None:
            self._notifier.unwatch(self._graph_id, watch)

    def _read_all_left(self) -> None:
        place = "", 0
        while not self.ready and place != (self._graph_id, self._after):
            place = self._graph_id, self._after
            self._read()

    def _read(self) -> None:
        # A handle of its own lets a subscriber finish reading after the system has closed.
        with EventLog.open(self._path, readonly=True) as log:
            size = 0
            self._retract_lost(log)

            def read(position: int, digest: bytes | None) -> bytes | None:
                nonlocal size
                payload = log.payload(position, digest)
                size += len(payload or b"")
                return payload

            if not self._frames:
                self._frames.extend(next(log.frame_pages(self._graph_id, self._after), ()))
            while self._frames:
                for event in graph_events(self._frames[0], read, self._after):
                    self.ready.append(event)
                    self._partials.append((self._after, event.position, event.time, event.work_id))
                    if event.kind != "partial":
                        self._partials.clear()
                    self._after = event.position
                    if len(self.ready) >= _READ_AHEAD_EVENTS or size >= _READ_AHEAD_BYTES:
                        if event.position == self._frames[0].last_position:
                            self._frames.popleft()
                        return
                self._frames.popleft()

    def _retract_lost(self, log: EventLog) -> None:
        """Partial emits that another machine never got leave the file when it catches up."""
        if (opening := log.opening()) is self._opening:
            return
        self._opening, lost = opening, dict[str | None, list[int]]()
        self._frames.clear()
        while self._partials and not log.pruned_at(self._graph_id):
            _, position, when, work_id = self._partials[-1]
            if position <= log.position and log.frame_at(position).time == when:
                break
            self._after = self._partials.pop()[0]
            lost.setdefault(work_id, []).append(position)
        place = self._after, time.time(), self._graph_id
        for work_id, positions in lost.items():
            facts = {"positions": positions[::-1]}
            self.ready.append(GraphEvent(*place, "retracted", work_id, facts))


class RunCursor(Cursor):
    """A place in a run's emits and retractions, through all of its graphs."""

    def __init__(self, path: Path, notifier: CommitNotifier, run: str, after: int) -> None:
        super().__init__(path, notifier, run, after)
        self._run = run

    def _read(self) -> None:
        with EventLog.open(self._path, readonly=True) as log:
            self._retract_lost(log)
            latest = latest_of(log, self._run)  # First, so that all before its end is read.
            graph_id, next_at = graph_at(log, self._run, self._after)
        if graph_id != self._graph_id:
            self.stop_watching()
            self._graph_id = graph_id
            self._frames.clear()
            return
        before = self._after
        super()._read()
        read, self.ready = self.ready, deque()
        self.ready += [e for e in read if e.kind in _STREAMED and e.work_id == latest.work_id]
        if next_at is not None and not before < self._after < next_at:
            self._after = next_at  # What this graph has later is only messages being taken.
        if self._after != before:
            self.stop_watching()
        elif graph_id == latest.graph_id and latest.state not in ("running", "waiting"):
            self.is_over = True


class Subscription:
    """An iterator of committed events. It ends when it, or the system, is closed."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor

    def get(self, timeout: Duration | None = None) -> GraphEvent | None:
        """The next event, or None at the end. Raises TimeoutError if none comes in time."""
        cursor, timeout = self._cursor, check_timeout(timeout)
        deadline = None if timeout is None else time.monotonic() + timeout
        while not cursor.is_over:
            if cursor.ready:
                return cursor.ready.popleft()
            if (watch := cursor.advance()) is not None:
                try:
                    watch.exception(None if deadline is None else deadline - time.monotonic())
                except TimeoutError:
                    raise TimeoutError(f"no event came within {timeout} s") from None
                finally:
                    cursor.stop_watching()
        return None

    def close(self) -> None:
        """Any thread may call this."""
        self._cursor.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> GraphEvent:
        event = self.get()
        if event is None:
            raise StopIteration
        return event

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class AsyncSubscription:
    """The same for `async for`. Waiting takes no thread, and cancelling a wait loses no event."""

    def __init__(self, cursor: Cursor, workers: Workers) -> None:
        self._cursor = cursor
        self._workers = workers
        self._advancing: asyncio.Future[Reply | None] | None = None

    async def get(self, timeout: Duration | None = None) -> GraphEvent | None:
        async with asyncio.timeout(check_timeout(timeout)):
            return await anext(self, None)

    def close(self) -> None:
        self._cursor.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> GraphEvent:
        cursor = self._cursor
        while not cursor.is_over:
            if self._advancing is None:
                if cursor.ready:
                    return cursor.ready.popleft()
                self._advancing = asyncio.ensure_future(self._workers.call(cursor.advance))
            # A cancelled wait leaves the read running, and the next wait joins it.
            watch = await asyncio.shield(self._advancing)
            self._advancing = None
            if watch is not None:
                try:
                    with contextlib.suppress(GraphError):
                        await awaited(watch)
                finally:
                    cursor.stop_watching()
        raise StopAsyncIteration

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self.close()
