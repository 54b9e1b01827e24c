"""The `Backend` of a process that does not lead. It sends its writes, and reads the log itself."""

import contextlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import msgspec

from ...eventlog.errors import GraphError
from ...eventlog.storage.connection import NO_RESULT
from ...eventlog.storage.pruning import Prune, PruneOutcome
from ...eventlog.storage.reader import EventLog
from ...projections.replay import GraphView, replay
from ...projections.state.graph import GraphState
from ...projections.summary import GraphSummary, summary_of
from ..backend import ASYNC_CALLS, Joined
from ..coordinator.status import DriveResult, look_up_result
from ..protocol import wire as p
from ..runtime.loop import Loop
from ..runtime.notifier import CommitNotifier
from ..runtime.replies import Replies
from ..runtime.workers import Workers
from ..store.client import closed_error
from ..store.opening import open_reader
from . import hostless
from .link import Link, PendingCall
from .reading import LocalStates, PollingNotifier

T = TypeVar("T")

# For this long after a leader has gone, a wait expects another, which may owe a supervisor a turn.
_TAKEOVER_SECONDS = 2.0


class RemoteBackend:
    def __init__(self, path: object, cache_events: int | None = None) -> None:
        self.log = open_reader(path)
        self.replies = Replies()
        self.calls = Workers("call", limit=ASYNC_CALLS)
        self._poller = PollingNotifier(self.replies, self.log)
        self.notifier: CommitNotifier = self._poller
        self._states = LocalStates(self.log, cache_events)
        self._link = Link(self.log.path, self.replies, self)
        self.loop: Loop | None = None

    @property
    def is_leader(self) -> bool:
        return False

    @property
    def has_met_a_leader(self) -> bool:
        return self._link.has_met_a_leader

    def submit(self, request: p.Request, /) -> Any:
        if isinstance(request, p.Submit):
            return self._write(request, p.new_receipt())
        if isinstance(request, Prune):
            return self.prune(request)
        if isinstance(request, p.Summarize):
            return self._summary(request.graph_id)
        return p.decode_value(self._link.start(request).result(), list[str])

    def _write(self, request: p.Submit, receipt: bytes) -> list[object]:
        reply = self._link.start(msgspec.structs.replace(request, receipt=receipt))
        try:
            results = reply.result()
        except GraphError:
            # A leader may have committed it and died, before whatever went wrong since.
            if self.replies.ended_with or not (results := self.log.receipt(receipt)):
                raise
        if results == NO_RESULT:
            raise GraphError(
                "result_lost",
                "the call took effect, but its leader died before it replied, and the log was "
                "compacted since. Do not repeat it: read the graph.",
            )
        return p.decode_results(results, request.command)

    def prune(self, command: Prune) -> PruneOutcome:
        began_at, lost_at = self.log.position, self._link.lost_at
        outcome = p.decode_value(self._link.start(command).result(), PruneOutcome)
        if self._link.lost_at == lost_at or not command.plans:
            return outcome
        # The leader that went may have pruned them, and its successor then found nothing to do.
        graph_ids = (plan.graph_id for plan in command.plans)
        pruned = tuple(each for each in graph_ids if self.log.pruned_at(each) > began_at)
        return PruneOutcome(pruned, pruned)

    def read(self, graph_id: str, ask: Callable[[GraphState], T]) -> T:
        self.replies.check()
        return self._states.read(graph_id, ask)

    def _summary(self, graph_id: str) -> GraphSummary:
        """The leader has a busy graph in memory, so asking it spares this process the fold."""
        with contextlib.suppress(GraphError):  # The log has the answer too, or the same refusal.
            if answer := self._link.start(p.Summarize(graph_id)).result():
                return p.decode_value(answer, GraphSummary)
        return self.read(graph_id, summary_of)

    def view(self, graph_id: str, routes: bool = True) -> GraphView:
        self.replies.check()
        return replay(self.log, graph_id, routes=routes)

    def join(self, graph_id: str) -> Joined:
        reply, called = self.replies.new(), self._link.start(p.JoinDrive(graph_id))

        def pass_on(_: object) -> None:
            load = called.exception() or partial(p.decode_value, called.result(), DriveResult)
            self.replies.settle(reply, load)

        called.add_done_callback(pass_on)
        return reply, partial(self._link.withdraw, called)

    def close(self, grace: float) -> None:
        if not self.replies.in_forked_child:
            with contextlib.closing(self.log):
                self._link.close(grace, closed_error(self.log))
            self.calls.close()
            self._states.clear()

    # While nobody leads.

    def wants_to_lead(self) -> bool:
        return False

    def answer_from_log(self, calls: list[PendingCall]) -> list[PendingCall]:
        for_the_writer: list[PendingCall] = []
        expects_a_leader = time.monotonic() < self._link.lost_at + _TAKEOVER_SECONDS
        for call in calls:
            match call.request:
                case p.Summarize():
                    self._link.settle(call.reply, None)
                case p.Submit() | Prune():
                    for_the_writer.append(call)
                # Only the writer knows that no host runs, whose supervisor might add work.
                case p.JoinDrive(graph_id) if not expects_a_leader and self._is_idle(graph_id):
                    for_the_writer.append(call)
                case _:
                    pass
        return for_the_writer

    def write_alone(self, calls: list[PendingCall]) -> None:
        with EventLog.open(self.log.path) as log:
            answers = hostless.commit(log, self._states, calls)
            for call in calls:
                if isinstance(call.request, p.JoinDrive) and self._is_idle(call.request.graph_id):
                    answers[call] = self._drive_result(call.request.graph_id)
        # Only now, so that a caller who goes on to open the log finds it free.
        for call, answer in answers.items():
            self._link.settle(call.reply, answer)

    def _is_idle(self, graph_id: str) -> bool:
        try:
            return not self._states.read(graph_id, hostless.needs_a_host)
        except GraphError:  # No host could run it either.
            return True

    def _drive_result(self, graph_id: str) -> bytes | GraphError:
        try:
            load = self._states.read(graph_id, partial(look_up_result, read=self.log.payload))
            return p.encode_value(load())
        except GraphError as error:
            return error
