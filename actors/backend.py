"""What the public handles need of a log, whether its actors run in this process or in another."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar, cast

from ..eventlog.storage.reader import EventLog
from ..projections.replay import GraphView
from ..projections.state.graph import GraphState
from .protocol.commands import Command, HostCommand
from .protocol.wire import Request, Submit
from .runtime.loop import Loop
from .runtime.notifier import CommitNotifier
from .runtime.replies import Replies, Reply
from .runtime.workers import Workers

T = TypeVar("T")

DEFAULT_GRACE = 5.0
# How many of an async host's calls may be under way at once.
ASYNC_CALLS = 16

# A reply, which is a function that gives a drive's result, and the function that stops waiting.
Joined = tuple[Reply, Callable[[], object]]


class Store(Protocol):
    """All that a `ControlStore` needs."""

    log: EventLog
    replies: Replies

    def submit(self, request: Request, /) -> Any:
        """Returns the request's result, once that is durable."""
        ...

    def read(self, graph_id: str, ask: Callable[[GraphState], T]) -> T:
        """`ask` sees all that was acknowledged. It must be quick, and not keep the state."""
        ...


class Backend(Store, Protocol):
    notifier: CommitNotifier
    # The threads on which an async handle's calls block, and the loop of async agents.
    calls: Workers
    loop: Loop | None

    @property
    def is_leader(self) -> bool: ...

    def view(self, graph_id: str, routes: bool = True) -> GraphView: ...

    def join(self, graph_id: str) -> Joined:
        """Wait for the graph's drive. This must not block."""
        ...

    def close(self, grace: float) -> None: ...


def write(
    store: Store, graph_id: str, command: Command[T], wakes: bool = True, by_run: bool = False
) -> T:
    """With `wakes`, a drive of the graph follows."""
    return store.submit(Submit([graph_id], cast("HostCommand", command), wakes, None, by_run))[0]
