"""The store actor, the log's only writer. It commits all that waits at once, and then replies."""

from collections.abc import Callable

import msgspec

from ...eventlog.errors import GraphError
from ...eventlog.frames import Frame
from ...eventlog.limits import check_number
from ...eventlog.storage.reader import EventLog
from ...eventlog.storage.writer import LogWriter
from ...projections.state.ledger import Ledger
from ..coordinator import messages as m
from ..runtime.actor import Address, BaseActor, logger, send
from ..runtime.replies import Replies, Reply
from ..runtime.timers import Alarm
from ..subscriptions import CommitNotifier
from ..views import Query, ViewFeeder
from .cache import GraphCache
from .transaction import Command, Transaction


class Write(msgspec.Struct, frozen=True):
    """Runs the command on each graph, and replies with the list of results."""

    graph_ids: list[str]
    command: Command
    reply: Reply
    wakes: bool = False


class Read(msgspec.Struct, frozen=True):
    graph_id: str
    ask: Callable[[Ledger], object]
    reply: Reply


class ReadViews(msgspec.Struct, frozen=True):
    """One query, or None, for each view."""

    graph_id: str
    queries: list[Query | None]


class Connect(msgspec.Struct, frozen=True):
    coordinator: Address
    views: list[Address]


class End(msgspec.Struct, frozen=True):
    """Commit what came before this, and give everyone else the error."""

    error: GraphError


class _Sweep:
    pass


StoreMessage = Write | Read | ReadViews | Connect | End | _Sweep | m.Commit | m.Pin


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
        self._log = log
        self._writer = writer
        self._opened_at = writer.position
        self._clock = clock
        self._notifier = notifier
        self._cache = GraphCache(log, self._announce)
        self._coordinator: Address | None = None
        self._views = ViewFeeder([])
        self._waiting: list[Write | m.Commit] = []
        self._alarm = Alarm(lambda: send(self.actor_ref, _Sweep()))

    def receive(self, message: StoreMessage) -> None:
        if isinstance(message, (Write, m.Commit)):
            self._waiting.append(message)
        elif isinstance(message, Read):
            self.replies.settle(message.reply, self._with_ledger(message.graph_id, message.ask))
        elif isinstance(message, ReadViews):
            self._read_views(message)
        elif isinstance(message, m.Pin):
            self._pin(message)
        elif isinstance(message, Connect):
            self._coordinator, self._views = message.coordinator, ViewFeeder(message.views)
        elif isinstance(message, End):
            self.flush()
            self.replies.end(message.error)
        else:
            self.flush()
            self._views.send()

    def flush(self) -> None:
        if self._waiting:
            batch, self._waiting = self._waiting, []
            self._commit(batch)
        if (due := self._cache.sweep()) is not None:
            self._alarm.ring_by(due)

    def on_stop(self) -> None:
        super().on_stop()
        self._alarm.close()
        del self._cache, self._views

    def _commit(self, batch: list[Write | m.Commit]) -> None:
        now = check_number(self._clock(), "the time from clock")
        transaction = Transaction(self._log, self._writer.position, now, self._opened_at)

        def decide(graph_id: str, command: Command) -> object:
            try:
                return transaction.decide(self._cache.get(graph_id), command)
            except GraphError as unreadable:
                return unreadable

        results = [
            [decide(graph_id, message.command) for graph_id in message.graph_ids]
            if isinstance(message, Write)
            else [decide(graph_id, command) for graph_id, command in message.commands]
            for message in batch
        ]
        segments = transaction.seal()
        try:
            frames = self._writer.append(segments)
        except GraphError as error:
            # The ledgers have run ahead of the log, so they are read from it again.
            for graph_id in dict.fromkeys(segment.graph_id for segment in segments):
                self._cache.drop(graph_id)
            self._fail(batch, error)
        else:
            self._publish(batch, results, frames)

    def _publish(
        self, batch: list[Write | m.Commit], results: list[list[object]], frames: list[Frame]
    ) -> None:
        coordinators: list[object] | None = None
        woken: list[str] = []
        answers: list[tuple[Reply, object]] = []
        for message, outcome in zip(batch, results, strict=True):
            if isinstance(message, m.Commit):
                coordinators = outcome
                continue
            refusal = next((each for each in outcome if isinstance(each, GraphError)), None)
            answers.append((message.reply, refusal or outcome))
            if message.wakes and refusal is None:
                woken += message.graph_ids
        # The coordinator hears first, so it knows of a stop before the stop's caller goes on.
        if frames or woken or coordinators is not None:
            self._tell_coordinator(m.Committed(frames, woken, coordinators))
        for frame in frames:
            self._views.add(frame)
        self._notifier.publish(frames)
        for reply, answer in answers:
            self.replies.settle(reply, answer)

    def _fail(self, batch: list[Write | m.Commit], error: GraphError) -> None:
        logger.error("%s", error)
        for message in batch:
            if isinstance(message, Write):
                self.replies.settle(message.reply, error)
            else:
                self._tell_coordinator(m.CommitFailed(error))

    def _read_views(self, message: ReadViews) -> None:
        unreadable = self._with_ledger(message.graph_id, lambda ledger: None)
        if unreadable is None:
            self._views.send(message.queries)
        else:
            for query in filter(None, message.queries):
                self.replies.settle(query.reply, unreadable)
        message.queries.clear()  # pykka keeps the message, and through it the answers.

    def _pin(self, message: m.Pin) -> None:
        if not message.pinned:
            self._cache.unpin(message.graph_id)
            return
        try:
            self._cache.pin(message.graph_id)
        except GraphError as error:
            self._tell_coordinator(m.LoadFailed(message.graph_id, error))

    def _with_ledger(self, graph_id: str, ask: Callable[[Ledger], object]) -> object:
        try:
            return ask(self._cache.get(graph_id))
        except GraphError as refusal:
            return refusal

    def _announce(self, change: m.Loaded | m.Unloaded) -> None:
        self._tell_coordinator(change)
        self._views.add(change)

    def _tell_coordinator(self, message: m.Message) -> None:
        if self._coordinator is not None:
            send(self._coordinator, message)
