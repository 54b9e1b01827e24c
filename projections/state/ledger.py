"""A graph's progress, with the extra tables that only admission needs."""

from typing import Self

import msgspec

from ...eventlog import ids
from ...eventlog.events import (
    TERMINALS,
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
from ...eventlog.storage.index import hold_key
from ..replay import impossible_history
from .apply import Progress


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

    def _operator_provisioned(self, event: OperatorProvisioned, position: int) -> None:
        self.first_use[event.operator_id] = event
        Progress._operator_provisioned(self, event, position)

    def _intent_claimed(self, event: IntentClaimed, position: int) -> None:
        self.work_of_intent[event.intent_id] = event.work_id
        if type(self.first_use[event.operator_id]) is OperatorProvisioned:
            self.first_use[event.operator_id] = event
        Progress._intent_claimed(self, event, position)

    def _runtime_event(self, event: RuntimeEvent, position: int) -> None:
        if event.facet not in TERMINALS:
            intent_id = self._claimed(event.work_id)[1].event.intent_id
            self.event_ids.setdefault(intent_id, set()).add(event.event_id)
        Progress._runtime_event(self, event, position)

    def _schedule_updated(self, event: ScheduleUpdated, position: int) -> None:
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
        Progress._schedule_updated(self, event, position)


def source_key(source: Source) -> tuple[str, str, str]:
    return source.session_id, source.run_id, source.tool_call_id


def prefixes_of(work_id: str) -> list[str]:
    parts = work_id.split("/")
    return ["/".join(parts[:count]) for count in range(1, len(parts))]
