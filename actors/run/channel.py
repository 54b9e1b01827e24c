"""A run's two-way channel to the system, which is the same under every executor."""

import contextlib
import threading
from collections.abc import Awaitable, Callable, Generator
from typing import Any, Protocol

import msgspec

from ...eventlog.errors import GraphError
from ...projections.content.reports import Report
from ..protocol.messages import Reported
from ..protocol.run_messages import Request
from ..runtime.loop import is_on_a_loop
from ..runtime.replies import Listener, Replies, Reply, awaited, new_reply

# A run may be two windows ahead of the log. A large event counts as several.
WINDOW_EVENTS = 256
BYTES_PER_EVENT = 16 * 1024

OnDurable = Callable[[], object] | None


class Channel(Protocol):
    """Requests are taken in the order in which they were sent. Neither method blocks."""

    def send(self, request: Request, on_durable: OnDurable = None) -> None: ...

    def ask(self, request: Request, hear: Callable[[Any], None]) -> None:
        """`hear` gets the reply, or a GraphError, once this and all before it are durable."""
        ...


def reply_to(channel: Channel, request: Request) -> Reply:
    def hear(value: object) -> None:
        reply.set_exception(value) if isinstance(value, GraphError) else reply.set_result(value)

    reply = new_reply()
    channel.ask(request, hear)
    return reply


class CoordinatorChannel(msgspec.Struct, frozen=True):
    """The channel of an attempt in the system's own process."""

    ticket: int
    tell: Callable[[Reported], None]
    replies: Replies

    def send(self, request: Request, on_durable: OnDurable = None) -> None:
        self.tell(Reported(self.ticket, request, on_durable))

    def ask(self, request: Request, hear: Callable[[Any], None]) -> None:
        self.replies.add(listener := Listener(hear))
        self.tell(Reported(self.ticket, request, listener))


class CatchUp:
    """Awaiting it waits until the log is at most one window behind."""

    def __init__(self, reply: Reply | None = None) -> None:
        self._reply = reply

    def __await__(self) -> Generator[Any, None, None]:
        if self._reply is not None:
            with contextlib.suppress(GraphError):  # The system has ended, and the run is cancelled.
                yield from awaited(self._reply).__await__()


NO_WAIT = CatchUp()


class Throttle:
    """Sends requests that need no reply, and holds a run back that gets far ahead of the log."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._lock = threading.Lock()
        self._filled = 0
        self._last_window: Reply | None = None

    def put(self, request: Request) -> Awaitable[None]:
        """A thread waits here. A task awaits the result, as it must not block its loop."""
        earlier = None
        with self._lock:
            self._filled += 1
            if isinstance(request, Report) and request.payload is not None:
                self._filled += len(request.payload) // BYTES_PER_EVENT
            if self._filled < WINDOW_EVENTS:
                self._channel.send(request)
            else:
                self._filled, earlier = 0, self._last_window
                with contextlib.suppress(GraphError):
                    self._last_window = reply_to(self._channel, request)
        if earlier is None:
            return NO_WAIT
        if not is_on_a_loop():
            earlier.exception()
        return CatchUp(earlier)
