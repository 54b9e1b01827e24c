"""The callers' end of the store actor. Each waits for its reply, which bounds the mailbox."""

import contextlib
import os
import random
from collections.abc import Callable
from typing import Any, TypeVar

from ...eventlog.errors import GraphError
from ...eventlog.limits import check_id, check_number, invalid
from ...eventlog.replica.attaching import Replica, attach
from ...eventlog.storage.pruning import Prune
from ...eventlog.storage.reader import EventLog
from ...eventlog.storage.writer import LogWriter
from ...projections.reindex import index_segments
from ...projections.state.graph import GraphState
from ..protocol.wire import Request, Submit
from ..runtime.actor import logger, send, stop
from ..runtime.notifier import CommitNotifier
from ..runtime.replies import Replies, Reply
from .actor import End, Read, StoreActor, WritePrune
from .compactor import Compactor
from .core import Write

T = TypeVar("T")


class StoreClient:
    def __init__(
        self,
        path: str | os.PathLike[str],
        clock: Callable[[], float],
        notifier: CommitNotifier | None = None,
        replica: Replica | None = None,
    ) -> None:
        check_clock(clock)
        self.replies = Replies()
        self.notifier = notifier or CommitNotifier(self.replies)
        self.log = EventLog.open(path)
        with contextlib.ExitStack() as undo:
            undo.callback(self.log.close)
            writer = writer_of(self.log, replica)
            self.replica = writer.replica
            self.address = StoreActor.start(self.replies, self.log, writer, clock, self.notifier)
            undo.callback(stop, self.address)
            self._compactor = Compactor(writer, clock)
            undo.pop_all()

    def submit(self, request: Request) -> Any:
        return self.start(request).result()

    def start(self, request: Request) -> Reply:
        named = request.graph_ids if isinstance(request, Submit) else ()
        graph_ids = [check_id(graph_id, "the graph id") for graph_id in named]
        reply = self.replies.new()
        if isinstance(request, Submit):
            send(
                self.address,
                Write(
                    graph_ids,
                    request.command,
                    reply,
                    request.wakes,
                    request.receipt,
                    request.by_run,
                ),
            )
        elif isinstance(request, Prune):
            send(self.address, WritePrune(request, reply))
        else:
            self.replies.settle(reply, None)
        return reply

    def read(self, graph_id: str, ask: Callable[[GraphState], T]) -> T:
        return self.start_read(graph_id, ask).result()

    def start_read(self, graph_id: str, ask: Callable[[GraphState], object]) -> Reply:
        graph_id = check_id(graph_id, "the graph id")
        reply = self.replies.new()
        send(self.address, Read(graph_id, ask, reply))
        return reply

    def end(self) -> None:
        """Commit what was already sent, then answer everyone else with `system_closed`."""
        error = closed_error(self.log)
        try:
            with contextlib.suppress(GraphError):
                ended = self.replies.new()
                # The store ends it, so that nobody gets the error for a write that commits.
                send(self.address, End(error))
                ended.result()
        finally:
            self.replies.end(error)

    def close(self) -> None:
        if not self.replies.in_forked_child:
            self.end()
            stop(self.address)
            with contextlib.closing(self.log):
                self._compactor.close()
            logger.flush()


def writer_of(log: EventLog, replica: Replica | None) -> LogWriter:
    writer = LogWriter(log)
    if not (log.index_is_current() and log.has_lookups()):
        logger.warning("rebuilding the index of the log at %s", log.path)
        writer.rebuild_index(index_segments(log))
    return attach(writer, replica, index_segments)


def closed_error(log: EventLog) -> GraphError:
    message = f"the system at {log.path} is closed. Open it again to go on."
    return GraphError("system_closed", message)


def check_clock(clock: Callable[[], float]) -> None:
    check_number(check_callable(clock, "clock")(), "the time from clock")


def check_callable(value: T, what: str) -> T:
    if not callable(value):
        raise invalid(what, value, "a function")
    return value


def random_ids() -> Callable[[], str]:
    """128 random bits an id. A system call for each would give up the interpreter lock."""
    generator = random.Random()
    return lambda: f"{generator.getrandbits(128):032x}"
