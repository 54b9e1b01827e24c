"""A graph's progress, with the extra tables that only admission needs."""

from collections.abc import Iterable
from typing import Self

import msgspec

from ...eventlog import ids
from ...eventlog.events import (
    Event,
    IntentClaimed,
    OperatorProvisioned,
    RuntimeEvent,
    ScheduleUpdated,
    Source,
    WorkAdded,
    WorkStopped,
)
from ...eventlog.frames import Frame
from ...eventlog.index import hold_key
from ..progress.fold import Progress
from ..view import impossible_history


class StoredUpdate(msgspec.Struct, frozen=True, gc=False):
    event: ScheduleUpdated
    added: tuple[WorkAdded, ...]
    stops: tuple[WorkStopped, ...]


class Ledger(Progress):
    def __init__(self, graph_id: str) -> None:
        super().__init__(graph_id)
        self.updates: dict[str, StoredUpdate] = {}
        self.update_of_source: dict[tuple[str, str, str], StoredUpdate] = {}
        self.work_of_intent: dict[str, str] = {}
        # Operator id → the operator, until its first claim takes its place.
        self.first_use: dict[str, OperatorProvisioned | IntentClaimed] = {}
        # Intent id → the ids of its runtime events before the terminal.
        self.event_ids: dict[str, set[str]] = {}
        # Every "a" and "a/b" of a work id "a/b/c", which no `each` work may take as its id.
        self.prefixes: set[str] = set()
        # Work id → dependents that the fold does not link: by `input_ids`, or `after` of a group.
        self.readers: dict[str, list[str]] = {}
        # The work whose operator a follow-up names.
        self.followed: set[str] = set()

    @classmethod
    def load(cls, graph_id: str, frames: list[Frame]) -> Self:
        ledger = cls(graph_id)
        try:
            ledger.apply(frames)
        except LookupError as error:
            raise impossible_history(frames, error) from None
        return ledger

    def apply(self, frames: Iterable[Frame]) -> None:
        for frame in frames:
            for position, event in enumerate(frame.events, frame.position):
                self.apply_event(event, position, frame.time)

    def apply_event(self, event: Event, position: int, time: float) -> None:
        if type(event) is OperatorProvisioned:
            self.first_use[event.operator_id] = event
        elif type(event) is IntentClaimed:
            self.work_of_intent[event.intent_id] = event.work_id
            if type(self.first_use[event.operator_id]) is OperatorProvisioned:
                self.first_use[event.operator_id] = event
        elif type(event) is RuntimeEvent:
            if event.facet in ("emitted", "partial", "noted"):
                intent_id = self._claimed(event.work_id)[1].event.intent_id
                self.event_ids.setdefault(intent_id, set()).add(event.event_id)
        elif type(event) is ScheduleUpdated:
            self._remember_update(event)
        Progress.apply_event(self, event, position, time)

    def holds_of(self, event: Event) -> list[bytes]:
        """The turn and run ids that an event, not yet applied, adds to the log-wide index.

        The first claim on a derived session needs none: no other graph can have that session.
        """
        if type(event) is not IntentClaimed:
            return []
        is_first = type(self.first_use[event.operator_id]) is OperatorProvisioned
        if is_first and event.session_id.startswith(ids.SESSION_PREFIX):
            return []
        session = event.session_id
        return [hold_key(session, "turn", event.turn_id), hold_key(session, "run", event.run_id)]

    def _remember_update(self, event: ScheduleUpdated) -> None:
        added = tuple([node.spec for node in self.staged_work])
        update = StoredUpdate(event, added, tuple(self.staged_stops))
        self.updates[event.update_id] = self.update_of_source[source_key(event.source)] = update
        for work in added:
            if "/" in work.work_id:
                self.prefixes.update(prefixes_of(work.work_id))
            if work.operator is not None:
                self.followed.add(work.operator)
            if work.input_ids or work.each:
                owners = [self.records[record_id].event.work_id for record_id in work.input_ids]
                for name in (*owners, *(work.after if work.each else ())):
                    self.readers.setdefault(name, []).append(work.work_id)


def source_key(source: Source) -> tuple[str, str, str]:
    return source.session_id, source.run_id, source.tool_call_id


def prefixes_of(work_id: str) -> list[str]:
    parts = work_id.split("/")
    return ["/".join(parts[:count]) for count in range(1, len(parts))]
