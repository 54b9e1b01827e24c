"""A handle on one run that `start` began, whichever of its graphs is the latest."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, Generic, Self, TypeVar, cast

from msgspec import UNSET

from ..eventlog.errors import GraphError
from ..eventlog.events import CancelRequested, RuntimeEvent
from ..eventlog.limits import Duration, check_id, check_optional_id, check_work_ref
from ..eventlog.payloads import convert_value, decode_value, digest, encode_value
from ..eventlog.storage.reader import EventLog
from ..projections.content.work import Question, look_up_output
from ..projections.listing import RunState
from ..projections.search import Latest, latest_of
from ..projections.state.graph import GraphState
from ..projections.state.phases import SKIPPED
from .async_graph import AsyncGraph, Twin, off_the_loop
from .backend import Backend, Joined, write
from .graph import Graph, join_drive, refuse_on_agents_loop
from .protocol import commands as c
from .protocol.decisions import encode_send
from .protocol.work import check_author
from .runtime.replies import awaited, check_timeout
from .subscriptions import AsyncSubscription, RunCursor, Subscription

R = TypeVar("R")
T = TypeVar("T")

_UNFINISHED = ("running", "waiting")


class Handle(Generic[R]):
    """Safe to share between threads. `type_of` gives the result's type by the agent's name."""

    def __init__(self, backend: Backend, id: str, type_of: Callable[[str], Any]) -> None:
        self.id = id
        self._backend = backend
        self._type_of = type_of

    @property
    def graph(self) -> Graph:
        """The run's latest graph. Its one item of work has the agent's name as its id."""
        return Graph(self._backend, self._latest().graph_id)

    def state(self) -> RunState:
        return self._latest().state

    def result(self, timeout: Duration | None = None) -> R:
        """Wait for the run's end. Raises `work_failed` or `work_stopped`, or TimeoutError."""
        timeout, has_joined = check_timeout(timeout), False
        deadline = None if timeout is None else time.monotonic() + timeout
        while (latest := self._latest()).state in _UNFINISHED:
            waiting = self._next_wait(latest, has_joined)
            try:
                refuse_on_agents_loop(self._backend, f"run {self.id!r}", "handle.result")
                waiting[0].result(deadline and max(deadline - time.monotonic(), 0.0))
            except TimeoutError:
                raise _unfinished(self.id, timeout) from None
            finally:
                waiting[1]()
            has_joined = not has_joined
        return self._outcome(latest)

    def questions(self) -> list[Question]:
        """The open waits, oldest first."""
        return self.graph.questions()

    def send(
        self, name: str, value: object = None, *, by: str | None = None, reason: str = ""
    ) -> None:
        """Answer the `run.wait` of that name, also ahead of time."""
        askers = [each.work_id for each in self.questions() if each.name == name]
        work_id = askers[0] if askers else self._latest().work_id
        self._write(encode_send(work_id, name, value, by, reason))

    def post(
        self, value: object, *, key: str | None = None, by: str | None = None, reason: str = ""
    ) -> bool:
        """Add a message to the run's mailbox. False if one with that `key` was already posted."""
        return self._write(encode_post(None, value, key, by, reason))

    def cancel(self, *, by: str | None = None, reason: str = "") -> None:
        """Have the run's pending or next step or wait raise `Cancelled`, so that it can clean up.

        A step in flight finishes first. A run that has ended, or then returns, stays as it is.
        """
        self._write(c.Append(CancelRequested(self._latest().work_id, *check_author(by, reason))))

    def stream(self, after: int = 0) -> Subscription:
        """The run's emits and retractions past that position, until it ends."""
        return Subscription(self._cursor(after))

    def fork(
        self, from_step: str, *, id: str | None = None, by: str | None = None, reason: str = ""
    ) -> "Handle[R]":
        """A new run with a copy of this one's history before that step."""
        fork = c.Fork(check_work_ref(from_step, "from_step"), run_id(id), *check_author(by, reason))
        self._write(fork, wakes=False)
        return Handle(self._backend, fork.run, self._type_of)

    def __repr__(self) -> str:
        return f"<Handle {self.id!r}>"

    def _write(self, command: c.Command[T], wakes: bool = True) -> T:
        return write(self._backend, self.id, command, wakes, by_run=True)

    def _latest(self) -> Latest:
        self._backend.replies.check()
        return latest_of(self._backend.log, self.id)

    def _cursor(self, after: int) -> RunCursor:
        return RunCursor(self._backend.log.path, self._backend.notifier, self.id, after)

    def _next_wait(self, latest: Latest, has_joined: bool) -> Joined:
        """In turn for the drive to rest, which spares a look at each commit, and for a commit."""
        notifier = self._backend.notifier
        if has_joined or not self._backend.is_leader:
            watch = notifier.watch(latest.graph_id)
            if self._latest() != latest:  # Before the watch began.
                notifier.unwatch(latest.graph_id, watch)
            return watch, partial(notifier.unwatch, latest.graph_id, watch)
        return join_drive(self._backend, latest.graph_id)

    def _outcome(self, latest: Latest) -> R:
        graph_id, work_id, state = latest
        if state == "completed":
            output = _last_output(self._backend.log, graph_id, work_id)
            if output is UNSET:
                output = self._backend.read(graph_id, partial(self._look_up, work_id))()
            if output is UNSET:  # It was skipped.
                return cast("R", None)
            return convert_value(output, self._type_of(work_id), f"the result of run {self.id!r}")
        if state == "cancelled":
            raise GraphError("work_stopped", f"run {self.id!r} was cancelled or stopped.")
        raise GraphError(
            "work_failed",
            f"run {self.id!r} failed with {Graph(self._backend, graph_id).work(work_id).error}. "
            f"Run it again with handle.graph.retry({work_id!r}).",
        )

    def _look_up(self, work_id: str, graph: GraphState) -> Callable[[], object]:
        node = graph.latest(work_id)
        if node.phase == SKIPPED:
            return lambda: UNSET
        return look_up_output(graph, node.work_id, self._backend.log.payload)


# pyright: reportPrivateUsage=false


class AsyncHandle(Twin[Handle[R]]):
    """`Handle` for async hosts. Waiting takes no thread, and cancelling a wait cancels no work."""

    state = off_the_loop(Handle[Any].state)
    questions = off_the_loop(Handle[Any].questions)
    send = off_the_loop(Handle[Any].send)
    cancel = off_the_loop(Handle[Any].cancel)
    post = off_the_loop(Handle[Any].post)

    def __init__(self, handle: Handle[R]) -> None:
        super().__init__(handle, handle._backend)
        self.id = handle.id

    def __await__(self) -> Generator[Any, None, Self]:
        """`system.handle(id)` may be awaited, as `system.start` is."""
        return asyncio.sleep(0, self).__await__()

    @property
    def graph(self) -> AsyncGraph:
        return AsyncGraph(self._backend, self._twin.graph.id)

    async def result(self, timeout: Duration | None = None) -> R:
        timeout, has_joined = check_timeout(timeout), False
        try:
            async with asyncio.timeout(timeout):
                while (latest := self._twin._latest()).state in _UNFINISHED:
                    waiting = self._twin._next_wait(latest, has_joined)
                    with contextlib.ExitStack() as stack:
                        stack.callback(waiting[1])
                        await awaited(waiting[0])
                    has_joined = not has_joined
        except TimeoutError:
            raise _unfinished(self.id, timeout) from None
        return await self._backend.calls.call(partial(self._twin._outcome, latest))

    def stream(self, after: int = 0) -> AsyncSubscription:
        return AsyncSubscription(self._twin._cursor(after), self._backend.calls)

    async def fork(
        self, from_step: str, *, id: str | None = None, by: str | None = None, reason: str = ""
    ) -> "AsyncHandle[R]":
        fork = partial(self._twin.fork, from_step, id=id, by=by, reason=reason)
        return AsyncHandle(await self._backend.calls.call(fork))

    def __repr__(self) -> str:
        return f"<AsyncHandle {self.id!r}>"


def run_id(given: str | None) -> str:
    return check_optional_id(given, "the run's id") or uuid.uuid4().hex


def encode_post(
    topic: str | None, value: object, key: str | None, by: str | None, reason: str
) -> c.Post:
    key_digest = None if key is None else digest(check_id(key, "the key").encode())[:16]
    payload = encode_value(value, "the message") or b"null"  # So that there is something to erase.
    return c.Post(topic, payload, key_digest, *check_author(by, reason))


def _last_output(log: EventLog, graph_id: str, work_id: str) -> object:
    """Most runs' last event is their result, and reading that spares a load of the graph."""
    frame = log.frame_at(log.last_frame_position(graph_id))
    match event := frame.events[-1]:
        case RuntimeEvent(facet="completed") if event.work_id == work_id:
            return decode_value(log.payload(frame.last_position, event.payload))
        case _:
            return UNSET


def _unfinished(id: str, timeout: float | None) -> TimeoutError:
    return TimeoutError(f"run {id!r} has not ended after {timeout:g} s. It goes on.")
