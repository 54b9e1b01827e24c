"""The store actor, the log's only writer. It commits all that waits at once, and then replies."""

import time
from collections.abc import Callable, Collection
from typing import Any

import msgspec

from ...eventlog.errors import GraphError
from ...eventlog.frames import Frame
from ...eventlog.limits import check_number
from ...eventlog.storage.pruning import Prune
from ...eventlog.storage.reader import EventLog
from ...eventlog.storage.writer import LogWriter
from ...projections.state.graph import GraphState
from ..protocol import messages as m
from ..runtime.actor import Address, BaseActor, logger, send
from ..runtime.notifier import CommitNotifier
from ..runtime.replies import Replies, Reply
from ..runtime.timers import Alarm
from ..views import Query
from .core import StoreCore, Write
from .loader import LoadEnded, Loader

_LINGER_SECONDS = 0.0001


class Read(msgspec.Struct, frozen=True):
    graph_id: str
    ask: Callable[[GraphState], object]
    reply: Reply


class ReadViews(msgspec.Struct, frozen=True):
    """One query for each view."""

    graph_id: str
    queries: list[Query]


class WritePrune(msgspec.Struct, frozen=True):
    """One batch of a prune. It has a commit of its own, and loads no graph."""

    command: Prune
    reply: Reply


class Connect(msgspec.Struct, frozen=True):
    coordinator: Address
    views: list[Address]
    agents: Collection[str] | None = None
    max_supervisor_turns: int | None = None
    # How many events of large, idle graphs stay in memory. None keeps the default.
    cache_events: int | None = None


class End(msgspec.Struct, frozen=True):
    """Commit what came before this, and give everyone else the error."""

    error: GraphError


class _Sweep:
    pass


StoreMessage = (
    Write | WritePrune | Read | ReadViews | Connect | End | _Sweep | LoadEnded | m.Commit | m.Pin
)


class StoreActor(BaseActor):
    def __init__(
        self,
        replies: Replies,
        log: EventLog,
        writer: LogWriter,
        clock: Callable[[], float],
        notifier: CommitNotifier,
    ) -> None:
        super().__init__(replies)
        self._clock = clock
        self._notifier = notifier
        self._writer = writer
        self._core = StoreCore(log, writer, self, log.copied_at)
        self._loader = Loader[StoreMessage](
            log, self._core.cache, lambda ended: send(self.actor_ref, ended)
        )
        self._coordinator: Address | None = None
        self._views: list[Address] = []
        self._viewed: set[str] = set()
        self._alarm = Alarm(lambda: send(self.actor_ref, _Sweep()))

    def receive(self, message: StoreMessage) -> None:
        if isinstance(message, m.Commit):  # Its graphs are pinned, so it waits for no load.
            self._core.waiting.append(message)
        elif isinstance(message, LoadEnded):
            for held in self._loader.finish(message):
                self._handle(held)
        elif (graph_id := _graph_of(message)) is None or not self._loader.holds(graph_id, message):
            self._handle(message)

    def _handle(self, message: StoreMessage) -> None:
        core = self._core
        if isinstance(message, Write):
            core.waiting.append(message)
        elif isinstance(message, Read):
            self.replies.settle(message.reply, core.read(message.graph_id, message.ask))
        elif isinstance(message, ReadViews):
            self._read_views(message)
        elif isinstance(message, m.Pin):
            core.pin(message)
        elif isinstance(message, WritePrune):
            self.replies.settle(message.reply, self._prune(message.command))
        elif isinstance(message, Connect):
            self._connect(message)
        elif isinstance(message, End):
            self._commit_and_sweep()
            self.replies.end(message.error)
        else:
            self._commit_and_sweep()

    def flush(self) -> None:
        if 0 < len(self._core.waiting) < self._core.answered:
            # The others that the last commit answered may write next, and can share this one.
            self._core.answered = 0
            time.sleep(_LINGER_SECONDS)
            if not self.actor_inbox.empty():
                return
        self._commit_and_sweep()

    def _commit_and_sweep(self) -> None:
        if self._core.waiting:
            self._core.commit(check_number(self._clock(), "the time from clock"))
        if (due := self._core.cache.sweep(time.monotonic())) is not None:
            self._alarm.ring_by(due)

    def on_stop(self) -> None:
        super().on_stop()
        self._alarm.close()
        self._loader.close()
        del self._core, self._loader

    def tell_coordinator(self, message: m.Message) -> None:
        if self._coordinator is not None:
            send(self._coordinator, message)

    def announce(self, change: m.Loaded | m.Unloaded) -> None:
        if change.graph_id in self._viewed and isinstance(change, m.Unloaded):
            self._viewed.remove(change.graph_id)
            for view in self._views:
                send(view, change)

    def publish(self, frames: list[Frame]) -> None:
        self._notifier.publish(frames)

    def answer(self, reply: Reply, value: object) -> None:
        self.replies.settle(reply, value)

    def report_failure(self, error: GraphError) -> None:
        logger.error("%s", error)

    def _connect(self, message: Connect) -> None:
        self._coordinator, self._views = message.coordinator, message.views
        self._loader.has_coordinator = True
        self._core.facts.agents = message.agents
        self._core.facts.max_supervisor_turns = message.max_supervisor_turns
        if message.cache_events is not None:
            self._core.cache.max_events = message.cache_events

    def _prune(self, command: Prune) -> object:
        self._commit_and_sweep()
        cache, now = self._core.cache, check_number(self._clock(), "the time from clock")
        try:
            frames, outcome = self._writer.prune(command, now, busy=cache.pinned)
        except GraphError as error:
            return error
        for graph_id in outcome.pruned:
            if graph_id in cache:
                cache.drop(graph_id)
        self._notifier.publish(frames)
        return outcome

    def _read_views(self, message: ReadViews) -> None:
        frames: Any = self._core.read(message.graph_id, self._core.cache.take_unviewed)
        for view, query in zip(self._views, message.queries, strict=True):
            if not isinstance(frames, GraphError):
                query.frames = frames
                self._viewed.add(message.graph_id)
                send(view, query)
            elif query.reply is not None:
                self.replies.settle(query.reply, frames)


def _graph_of(message: StoreMessage) -> str | None:
    """The graph that must be in memory for it."""
    if isinstance(message, Write):
        return message.graph_ids[0] if len(message.graph_ids) == 1 else None
    return message.graph_id if isinstance(message, Read | ReadViews | m.Pin) else None
