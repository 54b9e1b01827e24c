"""Deciding a batch of commands. Later ones see earlier ones, and a refusal affects no other."""

from collections.abc import Callable
from typing import Protocol

from ...eventlog.errors import GraphError
from ...eventlog.events import Event, IntentClaimed
from ...eventlog.frames import MAX_FRAME_EVENTS
from ...eventlog.writer import Segment
from ..progress.explain import summarize
from .draft import Draft
from .ledger import Ledger
from .rules import check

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
        self._open: tuple[Segment, Ledger] | None = None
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
        self._add(ledger, event, payload)
        while ledger.owed:
            self._add(ledger, ledger.owed[0], None)

    def read(self, position: int, digest: bytes | None) -> bytes | None:
        return self._payloads.get(position) or self._history.payload(position, digest)

    def seal(self) -> list[Segment]:
        if self._open is not None:
            segment, ledger = self._open
            segment.summary = summarize(ledger)
            self._open = None
        return self._segments

    def _add(self, ledger: Ledger, event: Event, payload: bytes | None) -> None:
        position = self._position = self._position + 1
        current = self._open
        if (
            current is None
            or current[1] is not ledger
            or len(current[0].events) == MAX_FRAME_EVENTS
        ):
            # A graph's times never go backwards, whatever the clock does.
            time = max(self._now, ledger.time)
            segment = Segment(ledger.graph_id, position, ledger.position, time, [], [], [])
            self.seal().append(segment)
            self._open = segment, ledger
        else:
            segment = current[0]
        segment.events.append(event)
        if payload is not None:
            segment.payloads.append((position, payload))
            self._payloads[position] = payload
        if type(event) is IntentClaimed and (holds := ledger.holds_of(event)):
            segment.holds += holds
            self._holds.update(holds)
        ledger.apply_event(event, position, segment.time)

    def _is_held(self, hold: bytes) -> bool:
        return hold in self._holds or self._history.is_held(hold)
