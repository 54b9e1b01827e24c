"""The store without its thread: it batches commands, commits them, and says what to publish."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import msgspec

from ...eventlog.errors import GraphError
from ...eventlog.frames import Frame
from ...eventlog.storage.writer import Segment
from ...projections.state.graph import GraphState
from ..protocol import messages as m
from ..protocol.commands import Command
from .cache import GraphCache
from .decide import decide
from .functions import graphs_of
from .transaction import CommittedLog, Transaction, WriterFacts


class Write(msgspec.Struct, frozen=True):
    """Runs the command on each graph. `reply` gets the list of results, or the first refusal.

    With a `receipt`, it gets that list as MessagePack, and the write takes effect only once for
    that key.
    """

    graph_ids: list[str]
    command: Command[object]
    reply: Any
    wakes: bool = False
    receipt: bytes | None = None
    by_run: bool = False


class Writer(Protocol):
    position: int

    def append(
        self, segments: Sequence[Segment], receipts: Sequence[tuple[bytes, bytes]], /
    ) -> list[Frame]: ...


class Listeners(Protocol):
    """Those who hear from the store. None of these may wait."""

    def tell_coordinator(self, message: m.Message, /) -> None: ...

    def announce(self, change: m.Loaded | m.Unloaded, /) -> None: ...

    def publish(self, frames: list[Frame], /) -> None: ...

    def answer(self, reply: Any, value: object, /) -> None: ...

    def report_failure(self, error: GraphError, /) -> None: ...


class StoreCore:
    def __init__(
        self, history: CommittedLog, writer: Writer, listeners: Listeners, copied_at: int = 0
    ) -> None:
        self.facts = WriterFacts(writer.position, copied_at)
        self.cache = GraphCache(history, self._announce)
        self.waiting: list[Write | m.Commit] = []
        # How many callers the last commit answered, with the coordinator if it has more to do.
        self.answered = 0
        self._history = history
        self._writer = writer
        self._listeners = listeners

    def read(self, graph_id: str, ask: Callable[[GraphState], object]) -> object:
        """The answer, or a refusal as a value."""
        try:
            return ask(self.cache.get(graph_id))
        except GraphError as refusal:
            return refusal

    def pin(self, message: m.Pin) -> None:
        if not message.pinned:
            self.cache.unpin(message.graph_id)
            return
        try:
            self.cache.pin(message.graph_id)
        except GraphError as error:
            self._listeners.tell_coordinator(m.LoadFailed(message.graph_id, error))

    def commit(self, now: float) -> None:
        """Commit all that waits at once. If that fails, each part gets a try of its own."""
        batch, self.waiting = self.waiting, []
        error = self._commit(batch, now)
        if error is None:
            return
        self._listeners.report_failure(error)
        parts = [part for message in batch for part in _parts(message)]
        for part in parts:
            if own_error := (error if len(parts) == 1 else self._commit([part], now)):
                self._fail(part, own_error)

    def _commit(self, batch: list[Write | m.Commit], now: float) -> GraphError | None:
        transaction = Transaction(self._history, self._writer.position, now, self.facts, self.cache)
        receipts: dict[bytes, bytes] = {}
        results: list[tuple[int, object]] = []
        answers: list[tuple[Write, object]] = []
        for message in batch:
            if isinstance(message, Write):
                answers.append((message, self._write(transaction, message, receipts)))
            else:
                results += [
                    (number, self._decide(transaction, graph_id, command))
                    for number, graph_id, command in message.commands
                ]
        if segments := transaction.seal():
            segments[-1].counts = transaction.lookups.changes
        try:
            frames = self._writer.append(segments, list(receipts.items()) if segments else ())
        except GraphError as error:
            # Their states have run ahead of the log, so they are read from it again.
            for graph_id in dict.fromkeys(segment.graph_id for segment in segments):
                self.cache.drop(graph_id)
            return error
        self.cache.count(frames)
        woken = list(transaction.woken)
        self.answered = len(answers) + bool(woken or results)
        # The coordinator hears first, so it knows of a stop before the stop's caller goes on.
        if frames or woken or results:
            self._listeners.tell_coordinator(m.Committed(frames, woken, results))
        self._listeners.publish(frames)
        for message, answer in answers:
            self._listeners.answer(message.reply, answer)
        return None

    def _write(
        self, transaction: Transaction, message: Write, receipts: dict[bytes, bytes]
    ) -> object:
        key = message.receipt
        try:
            graph_ids = [
                _latest(transaction, each) if message.by_run else each for each in message.graph_ids
            ]
        except GraphError as unreadable:
            return unreadable
        known = key and (receipts.get(key) or self._history.receipt(key))
        results = [
            self._decide(transaction, each, message.command) for each in graph_ids if not known
        ]
        if refusal := next((each for each in results if isinstance(each, GraphError)), None):
            return refusal
        if message.wakes:
            transaction.woken.update(dict.fromkeys(graph_ids))
        if key is None or known:
            return known or results
        receipts[key] = msgspec.msgpack.encode(results)
        return receipts[key]

    def _decide(self, transaction: Transaction, graph_id: str, command: Command[object]) -> object:
        try:
            state = self.cache.get(graph_id)
        except GraphError as unreadable:
            return unreadable
        return transaction.run(state, decide, command)

    def _fail(self, message: Write | m.Commit, error: GraphError) -> None:
        if isinstance(message, Write):
            self._listeners.answer(message.reply, error)
        else:
            numbers = [number for number, _, _ in message.commands]
            self._listeners.tell_coordinator(m.CommitFailed(numbers, error))

    def _announce(self, change: m.Loaded | m.Unloaded) -> None:
        self._listeners.tell_coordinator(change)
        self._listeners.announce(change)


def _latest(transaction: Transaction, run: str) -> str:
    state = next(graphs_of(transaction, run), None)
    return run if state is None else state.graph_id


def _parts(message: Write | m.Commit) -> list[Write] | list[m.Commit]:
    """The coordinator's commands go by graph, so that what does not fit holds up no other graph."""
    if isinstance(message, Write):
        return [message]
    by_graph: dict[str, m.Commit] = {}
    for entry in message.commands:
        by_graph.setdefault(entry[1], m.Commit([])).commands.append(entry)
    return list(by_graph.values())
