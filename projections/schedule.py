"""The schedule view: what was asked for, in which revision, and whether it still stands."""

from collections.abc import Iterable, Sequence

import msgspec

from ..eventlog.errors import GraphError
from ..eventlog.events import (
    Finished,
    ItemAdded,
    Join,
    Redone,
    ScheduleUpdated,
    Source,
    WorkAdded,
    WorkAdded2,
    WorkStopped,
)
from ..eventlog.frames import Frame
from .state.nodes import WorkStatus


class ScheduledWork(msgspec.Struct, frozen=True, gc=False):
    """`group` names the `each` work that an item belongs to."""

    work_id: str
    agent: str
    revision: int = 0
    after: tuple[str, ...] = ()
    join: Join = "all_completed"
    each: str | None = None
    operator: str | None = None
    replaces: str | None = None
    input_ids: tuple[str, ...] = ()
    group: str | None = None
    status: WorkStatus = "requested"


class StoppedWork(msgspec.Struct, frozen=True, gc=False):
    work_id: str
    reason: str


class ScheduleUpdate(msgspec.Struct, frozen=True, gc=False):
    """A stored update. `created` is false when a request turned out to be a duplicate."""

    graph_id: str
    revision: int
    add_work: tuple[ScheduledWork, ...] = ()
    stop: tuple[StoppedWork, ...] = ()
    finish: Finished | None = None
    update_id: str = ""
    fingerprint: str = ""
    source: Source | None = None
    by: str | None = None
    reason: str = ""
    created: bool = False


class Schedule(msgspec.Struct, frozen=True, gc=False):
    revision: int
    work: tuple[ScheduledWork, ...]
    stops: tuple[StoppedWork, ...]
    finish: Finished | None


def project_schedule(graph_id: str, updates: Iterable[ScheduleUpdate]) -> Schedule:
    fold = ScheduleFold(graph_id)
    for update in updates:
        fold.apply_update(update)
    return fold.snapshot()


def update_row(
    graph_id: str, event: ScheduleUpdated, added: Sequence[WorkAdded], stops: Sequence[WorkStopped]
) -> ScheduleUpdate:
    revision = event.revision
    work = [
        ScheduledWork(
            w.work_id,
            w.agent,
            revision,
            w.after,
            w.join,
            w.each,
            w.operator,
            w.replaces,
            w.input_ids,
        )
        for w in added
    ]
    return ScheduleUpdate(
        graph_id,
        revision,
        tuple(work),
        tuple([StoppedWork(stop.work_id, stop.reason) for stop in stops]),
        event.finish,
        event.update_id,
        event.fingerprint,
        event.source,
        event.by,
        event.reason,
    )


class ScheduleFold:
    def __init__(self, graph_id: str) -> None:
        self._graph_id = graph_id
        self._revision = 0
        self._finish: Finished | None = None
        self._work: dict[str, ScheduledWork] = {}
        self._stops: list[StoppedWork] = []
        self._staged_work: list[WorkAdded] = []
        self._staged_stops: list[WorkStopped] = []

    def apply(self, frames: Iterable[Frame]) -> None:
        for frame in frames:
            for event in frame.events:
                if type(event) not in _SCHEDULE_EVENTS:
                    continue
                if isinstance(event, WorkAdded):
                    self._staged_work.append(event)
                elif type(event) is WorkStopped:
                    self._staged_stops.append(event)
                elif type(event) is ScheduleUpdated:
                    row = update_row(frame.graph_id, event, self._staged_work, self._staged_stops)
                    self._staged_work, self._staged_stops = [], []
                    self.apply_update(row)
                elif type(event) is ItemAdded:
                    self._work[event.work_id] = msgspec.structs.replace(
                        self._work[event.group_id],
                        work_id=event.work_id,
                        each=None,
                        replaces=None,
                        group=event.group_id,
                    )
                elif type(event) is Redone and self._stops:
                    self._request_again(event.work_id)

    def apply_update(self, update: ScheduleUpdate) -> None:
        if update.graph_id != self._graph_id:
            raise self._refusal("foreign_graph", update, f"belongs to graph {update.graph_id!r}")
        if self._finish is not None:
            raise self._refusal("schedule_closed", update, "comes after the finish")
        if update.revision != self._revision + 1:
            raise self._refusal("revision_gap", update, f"follows revision {self._revision}")
        work = self._work
        for entry in update.add_work:
            if entry.work_id in work:
                raise self._refusal("duplicate_work_id", update, f"repeats {entry.work_id!r}")
            work[entry.work_id] = entry
        for stop in update.stop:
            self._withdraw(update, stop.work_id, "stopped")
        for entry in update.add_work:
            if entry.replaces is not None:
                self._withdraw(update, entry.replaces, "superseded")
        self._stops += update.stop
        self._revision, self._finish = update.revision, update.finish

    def snapshot(self) -> Schedule:
        work = tuple(self._work.values())
        return Schedule(self._revision, work, tuple(self._stops), self._finish)

    def _request_again(self, work_id: str) -> None:
        """A redo lifts the stop of work, and of its items."""
        entry = self._work[work_id]
        stopped = [self._work[stop.work_id] for stop in self._stops] if entry.each else ()
        for each in (entry, *(item for item in stopped if item.group == work_id)):
            if each.status == "stopped":
                self._work[each.work_id] = msgspec.structs.replace(each, status="requested")

    def _withdraw(self, update: ScheduleUpdate, work_id: str, status: WorkStatus) -> None:
        entry = self._work.get(work_id)
        if entry is None:
            raise self._refusal("unknown_work", update, f"names the unknown work {work_id!r}")
        if entry.status != "stopped":
            self._work[work_id] = msgspec.structs.replace(entry, status=status)

    def _refusal(self, reason: str, update: ScheduleUpdate, problem: str) -> GraphError:
        return GraphError(
            reason,
            f"revision {update.revision} {problem}. "
            f"Pass the stored updates of graph {self._graph_id!r}, in order.",
        )


_SCHEDULE_EVENTS = frozenset(
    {WorkAdded, WorkAdded2, Redone, WorkStopped, ScheduleUpdated, ItemAdded}
)
