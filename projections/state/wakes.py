"""The state of a graph's supervisor wakes."""

from typing import Literal

import msgspec

from ...eventlog.events import (
    WakeAttemptBegun,
    WakeAttemptCompleted,
    WakeClaimed,
    WakeEvent,
    WakeExhausted,
    WakeOutcome,
)

WakeStatus = Literal["pending", "running", "exhausted"] | WakeOutcome
FINAL_WAKE_STATUSES = ("delivered", "superseded", "exhausted")


class Wake(msgspec.Struct, gc=False):
    claimed: WakeClaimed
    attempts: dict[str, Literal["running"] | WakeOutcome]
    status: WakeStatus = "pending"
    ended_because: str | None = None
    # Attempt id → the position and payload digest of its error.
    errors: dict[str, tuple[int, bytes]] = {}

    @property
    def current_attempt(self) -> str | None:
        return next(reversed(self.attempts), None)


class Wakes:
    def __init__(self) -> None:
        self.by_id: dict[str, Wake] = {}
        self.open: dict[str, Wake] = {}
        # Below 0, so that a graph with no facts at all is uncovered too.
        self.covered = -1
        # These two start over when a person wakes the graph.
        self.turns = 0
        self.exhausted = False
        # The position and payload digest of the latest failed turn's error.
        self.last_error: tuple[int, bytes | None] | None = None
        self._last_event = 0
        self._fact_before = 0

    def last_fact(self, graph_position: int) -> int:
        """The position of the graph's last event that is not about a wake."""
        return self._fact_before if graph_position == self._last_event else graph_position

    def pass_over(self, position: int, graph_position: int) -> None:
        """The event at `position` is no fact that a supervisor must hear of."""
        self._fact_before, self._last_event = self.last_fact(graph_position), position

    def pass_over_as_first(self, position: int, graph_position: int) -> None:
        """Also, a graph that begins with such an event is owed no first turn."""
        self.covered = self.covered if graph_position else 0
        self.pass_over(position, graph_position)

    def apply(self, event: WakeEvent, position: int, graph_position: int) -> None:
        self.pass_over(position, graph_position)
        if isinstance(event, WakeClaimed):
            self.by_id[event.wake_id] = self.open[event.wake_id] = Wake(event, {})
            return
        wake = self.by_id[event.wake_id]
        if isinstance(event, WakeAttemptBegun):
            wake.status = wake.attempts[event.attempt_id] = "running"
        elif isinstance(event, WakeAttemptCompleted):
            wake.status = wake.attempts[event.attempt_id] = event.outcome
            if event.payload is not None:
                wake.errors[event.attempt_id] = (position, event.payload)
            if event.outcome == "delivered":
                self.covered = max(self.covered, event.covers)
                self.turns += 1
                self.last_error = None
            elif event.outcome == "retryable_failed":
                self.last_error = (position, event.payload)
        elif isinstance(event, WakeExhausted):
            wake.status, wake.ended_because = "exhausted", event.reason
            self.exhausted = True
        else:
            attempt = wake.current_attempt
            if attempt is not None and wake.status != "retryable_failed":
                wake.attempts[attempt] = "superseded"
            wake.status, wake.ended_because = "superseded", event.reason
        if wake.status in FINAL_WAKE_STATUSES:
            del self.open[event.wake_id]
