"""Deciding a batch of commands. Later ones see earlier ones, and a refusal affects no other."""

from collections.abc import Callable
from typing import Protocol

from ...eventlog.errors import GraphError
from ...eventlog.events import Event, IntentClaimed
from ...eventlog.frames import MAX_FRAME_EVENTS
from ...eventlog.storage.writer import Segment
from ...projections.state.checks.draft import Draft
from ...projections.state.checks.rules import check
from ...projections.state.explain import summarize
from ...projections.state.ledger import Ledger

Command = Callable[[Draft], object]


class History(Protocol):
    """What is already committed. An EventLog is one."""

    def payload(self, position: int, expected: bytes | None) -> bytes | None: ...

    def is_held(self, hold: bytes) -> bool: ...


class Transaction:
    """Applies events to ledgers as it goes. If its commit fails, those ledgers must be dropped."""

    ledger: Ledger

    def __init__(self, history: History, position: int, now: float, opened_at: int = 0) -> None:
        self.opened_at = opened_at
        self._history = history
        self._position = position
        self._now = now
        self._segments: list[Segment] = []
        self._open: Segment | None = None
        self._open_ledger: Ledger | None = None
        self._is_paying = False
        self._payloads: dict[int, bytes] = {}
        self._holds: set[bytes] = set()

    def decide(self, ledger: Ledger, command: Command) -> object:
        """The command's result, or its refusal as a value."""
        self.ledger = ledger
        try:
            return command(self)
        except GraphError as refusal:
            return refusal.with_traceback(None)

    def append(self, event: Event, payload: bytes | None = None) -> None:
        ledger = self.ledger
        check(ledger, event, self._is_held)
        segment = self._open
        if (
            segment is None
            or self._open_ledger is not ledger
            or len(segment.events) == MAX_FRAME_EVENTS
        ):
            segment = self._open_segment(ledger)
        position = self._position = self._position + 1
        segment.events.append(event)
        if payload is not None:
            segment.payloads.append((position, payload))
            self._payloads[position] = payload
        if type(event) is IntentClaimed and (holds := ledger.holds_of(event)):
            segment.holds += holds
            self._holds.update(holds)
        ledger.apply_event(event, position, segment.time)
        if ledger.owed and not self._is_paying:
            self._append_owed(ledger)

    def read(self, position: int, digest: bytes | None) -> bytes | None:
        return self._payloads.get(position) or self._history.payload(position, digest)

    def seal(self) -> list[Segment]:
        if self._open is not None and self._open_ledger is not None:
            self._open.summary = summarize(self._open_ledger)
            self._open = None
        return self._segments

    def _open_segment(self, ledger: Ledger) -> Segment:
        # A graph's times never go backwards, whatever the clock does.
        time = max(self._now, ledger.time)
        segment = Segment(ledger.graph_id, self._position + 1, ledger.position, time, [], [], [])
        self.seal().append(segment)
        self._open, self._open_ledger = segment, ledger
        return segment

    def _append_owed(self, ledger: Ledger) -> None:
        self._is_paying = True
        while ledger.owed:
            self.append(ledger.owed[0])
        self._is_paying = False

    def _is_held(self, hold: bytes) -> bool:
        return hold in self._holds or self._history.is_held(hold)
