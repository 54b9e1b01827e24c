"""What a command is given: one graph's ledger, and a way to add events to it."""

from typing import Protocol

from ....eventlog.errors import GraphError
from ....eventlog.events import Event
from ..ledger import Ledger

# An event with the content to store beside it.
Entry = tuple[Event, bytes | None]


class Draft(Protocol):
    ledger: Ledger
    # The log's position when this writer opened it. What began by then began in another life.
    opened_at: int

    def append(self, event: Event, payload: bytes | None = None) -> None:
        """Check the event and apply it, or raise and change nothing."""

    def read(self, position: int, digest: bytes | None) -> bytes | None: ...


def require_revision(ledger: Ledger, expected: int) -> None:
    if expected != ledger.revision:
        raise revision_conflict(ledger, expected)


def revision_conflict(ledger: Ledger, expected: int) -> GraphError:
    return GraphError(
        "schedule_revision_conflict",
        f"graph {ledger.graph_id!r} is at revision {ledger.revision}, not {expected}. "
        "Read the schedule again, then retry.",
    )


def require_open(ledger: Ledger) -> None:
    if ledger.closed:
        raise schedule_closed(ledger.graph_id)


def schedule_closed(graph_id: str) -> GraphError:
    return GraphError(
        "schedule_closed", f"graph {graph_id!r} is finished. Put new work in a new graph."
    )


def inconsistent(problem: str) -> GraphError:
    """For events that no command builds, so only a forged or faulty history holds them."""
    return GraphError("event_not_admissible", f"{problem}.")
