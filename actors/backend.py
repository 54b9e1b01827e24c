"""What the public handles need of a log, whether its actors run in this process or in another."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from ..eventlog.storage.pruning import Prune, PruneOutcome
from ..eventlog.storage.reader import EventLog
from ..projections.replay import GraphView
from ..projections.state.graph import GraphState
from ..projections.summary import GraphSummary
from .protocol.commands import Command
from .runtime.replies import Replies, Reply
from .runtime.workers import Workers
from .subscriptions import CommitNotifier

T = TypeVar("T")

DEFAULT_GRACE = 5.0
# How many of an async host's calls may be under way at once.
ASYNC_CALLS = 16


class Store(Protocol):
    """All that a `ControlStore` needs."""

    @property
    def log(self) -> EventLog: ...

    @property
    def replies(self) -> Replies: ...

    def write_each(self, graph_ids: list[str], command: Command[T], wakes: bool = False) -> list[T]:
        """Returns once it is durable. With `wakes`, a drive of each graph follows."""
        ...

    def read(self, graph_id: str, ask: Callable[[GraphState], T]) -> T:
        """`ask` sees all that was acknowledged, and must not keep the state."""
        ...


class Backend(Store, Protocol):
    @property
    def calls(self) -> Workers:
        """The threads on which an async handle's calls block."""
        ...

    @property
    def notifier(self) -> CommitNotifier: ...

    @property
    def is_leader(self) -> bool: ...

    def prune(self, command: Prune) -> PruneOutcome: ...

    def summary(self, graph_id: str) -> GraphSummary: ...

    def view(self, graph_id: str, routes: bool = True) -> GraphView: ...

    def is_on_agents_loop(self) -> bool: ...

    def join_drive(self, graph_id: str) -> Reply:
        """The reply is a function that gives the drive's result. This must not block."""
        ...

    def leave_drive(self, graph_id: str, reply: Reply) -> None: ...

    def recover(self) -> list[str]: ...

    def close(self, grace: float) -> None: ...
