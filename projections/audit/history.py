"""A graph's events in words, with what only the state beside them tells: who asked, what lapsed."""

from collections.abc import Iterator
from typing import Literal

import msgspec

from ...eventlog import events as ev
from ...eventlog.storage.reader import EventLog
from ..content.timeline import kind_of
from ..replay import impossible_history, pages_until
from ..state.apply import Progress
from ..state.nodes import Node
from .requests import Request, request_of
from .wording import joined, plural

# The list that an auditor looks in for an entry, if it is in one.
Category = Literal["", "decisions", "failures", "turns"]

SETBACKS: dict[ev.RearmCause, str] = {
    "failed": "failed",
    "timeout": "timed out",
    "lost": "was lost with its process",
    "interrupted": "was interrupted",
    "undispatched": "was never dispatched",
}
_DECISIONS: dict[type, str] = {
    ev.Approved: "Approved",
    ev.Rejected: "Rejected",
    ev.ReplayConfirmed: "Replay confirmed",
    ev.Retried: "Retried",
    ev.Resolved: "Resolved",
    ev.GraphPaused: "Graph paused",
    ev.GraphWoken: "Graph woken",
}
_TURN_ENDS: dict[ev.WakeOutcome, str] = {
    "delivered": "ended",
    "retryable_failed": "failed",
    "superseded": "was superseded",
    "waiting_permission": "waits for permission",
}


class Entry(msgspec.Struct, frozen=True):
    """One thing that happened, to a work item or, with no `work_id`, to the graph."""

    position: int
    time: float
    kind: str
    work_id: str | None
    title: str
    by: str | None = None
    remark: str = ""
    category: Category = ""

    @property
    def note(self) -> str:
        """All that follows the title."""
        return joined(self.by and f"by {self.by}", self.remark)


class GraphHistory:
    """Replays a graph event by event. Its attributes and `entries` tell of the latest event."""

    def __init__(self, graph_id: str) -> None:
        self.state = Progress(graph_id)
        # The work whose status the event may have changed.
        self.touched: dict[str, None] = {}
        # Work id → the position at which it entered the graph.
        self.added_at: dict[str, int] = {}
        self._requests: dict[str, Request] = {}
        self._outcomes: dict[str, int] = {}
        self._staged: list[ev.WorkAdded | ev.WorkStopped] = []
        self._update_parts: list[ev.WorkAdded | ev.WorkStopped] = []
        # Approvals on which no run has started yet, and those that the event voided.
        self._approvals: dict[str, ev.Approved] = {}
        self._voided: list[ev.Approved] = []
        self._rejected: set[str] = set()
        # Attempt id → the number of that turn of the supervisor.
        self.turns: dict[str, int] = {}

    def replay(self, log: EventLog, at: int | None = None) -> Iterator[ev.Event]:
        state = self.state
        for page in pages_until(log, state.graph_id, at):
            for frame in page:
                for position, event in enumerate(frame.events, frame.position):
                    state.changed = self.touched = {}
                    try:
                        state.apply_event(event, position, frame.time)
                    except LookupError as error:
                        raise impossible_history(page, error) from None
                    self._observe(event)
                    yield event

    def request_for(self, node: Node) -> Request:
        """An item of `each` work was asked for with its group."""
        return self._requests[node.spec.work_id]

    def entries(self, event: ev.Event) -> list[Entry]:
        """What the latest event did. The first entry is the one that its content belongs to."""
        if isinstance(event, ev.ScheduleUpdated):
            entries = list(self._update_entries(event))
        else:
            entries = [*filter(None, [describe_event(self.state, event, self.turns)])]
        for approval in self._voided:
            giver = f" by {approval.by}" if approval.by else ""
            title, remark = "Approval voided", f"it was given{giver} for inputs that have changed"
            entries.append(self._entry("approval_voided", approval.work_id, title, None, remark))
        return entries

    def _observe(self, event: ev.Event) -> None:
        state, touched = self.state, self.touched
        if isinstance(event, ev.WorkAdded | ev.WorkStopped):
            self._staged.append(event)
        elif isinstance(event, ev.ScheduleUpdated):
            self._update_parts, self._staged = self._staged, []
            request = request_of(state, event, state.position, state.time)
            for part in self._update_parts:
                touched[part.work_id] = None
                if isinstance(part, ev.WorkAdded):
                    self._requests[part.work_id] = request
        elif isinstance(event, ev.WakeAttemptBegun):
            self.turns[event.attempt_id] = len(self.turns) + 1
        elif isinstance(event, ev.Approved):
            self._approvals[event.work_id] = event
        elif isinstance(event, ev.Rejected):
            self._rejected.add(event.work_id)
        elif isinstance(event, ev.IntentClaimed):
            self._approvals.pop(event.work_id, None)
        for work_id in list(touched):
            node = state.nodes[work_id]
            self.added_at.setdefault(work_id, state.position)
            if node.item is not None:
                touched[node.spec.work_id] = None
            if self._outcomes.get(work_id) != node.outcome:
                self._outcomes[work_id] = node.outcome
                touched.update(dict.fromkeys(node.dependents or ()))
        self._voided = [
            self._approvals.pop(work_id)
            for work_id in (touched if self._approvals else ())
            if work_id in self._approvals and not state.approvals.get(work_id)
        ]

    def _update_entries(self, update: ev.ScheduleUpdated) -> Iterator[Entry]:
        request = request_of(self.state, update, self.state.position, self.state.time)
        by, added = request.asker, 0
        for part in self._update_parts:
            if isinstance(part, ev.WorkStopped):
                remark = joined(part.cause and f"along with {part.cause}", part.reason)
                # The decision behind such a stop is listed already.
                follows = part.cause is not None or part.work_id in self._rejected
                category = "" if follows else "decisions"
                yield self._entry("work_stopped", part.work_id, "Stopped", by, remark, category)
            elif part.replaces is not None:
                remark = joined(f"with {part.work_id}", update.reason)
                yield self._entry("replaced", part.replaces, "Replaced", by, remark)
            else:
                added += 1
        if added and (update.by or update.reason):
            title = f"Added {plural(added, 'item')}"
            yield self._entry("schedule_updated", None, title, by, update.reason)
        if update.finish is not None:
            yield describe_finish(request, update.finish)

    def _entry(
        self,
        kind: str,
        work_id: str | None,
        title: str,
        by: str | None,
        remark: str,
        category: Category = "decisions",
    ) -> Entry:
        state = self.state
        return Entry(state.position, state.time, kind, work_id, title, by, remark, category)


def attempt_outcome(event: ev.Event) -> str | None:
    """How the event ends an attempt at its work, if it does."""
    if isinstance(event, ev.AttemptRearmed):
        return event.cause
    is_terminal = isinstance(event, ev.RuntimeEvent) and event.facet in ev.TERMINALS
    return kind_of(event) if is_terminal else None


def describe_finish(request: Request, finish: ev.Finished) -> Entry:
    results = finish.result_ids and plural(len(finish.result_ids), "result")
    remark = joined(finish.reason or request.reason, results or None)
    position, time, by = request.position, request.time, request.asker
    return Entry(position, time, "finished", None, "Graph finished", by, remark, "decisions")


def describe_decision(
    event: ev.Decision | ev.GraphPaused | ev.GraphWoken, position: int, time: float
) -> Entry:
    kind, work_id = str(event.__struct_config__.tag), getattr(event, "work_id", None)
    title = _DECISIONS[type(event)]
    return Entry(position, time, kind, work_id, title, event.by, event.reason, "decisions")


def describe_event(state: Progress, event: ev.Event, turns: dict[str, int]) -> Entry | None:
    """None for an event that tells a reader nothing of its own."""

    def entry(title: str, remark: str = "", category: Category = "") -> Entry:
        work_id: str | None = getattr(event, "work_id", None)
        kind = kind_of(event)
        return Entry(state.position, state.time, kind, work_id, title, None, remark, category)

    match event:
        case ev.Decision() | ev.GraphPaused() | ev.GraphWoken():
            return describe_decision(event, state.position, state.time)
        case ev.IntentClaimed():
            return entry("Claimed", f"run {event.run_id}")
        case ev.AttemptBegun():
            version = joined(event.version and f"host version {event.version}")
            return entry(f"Attempt {event.attempt} began", version)
        case ev.AttemptRearmed():
            delay = joined(event.delay > 0 and f"retry after {event.delay:.3g} s")
            return entry(f"Attempt {event.attempt} {SETBACKS[event.cause]}", delay, "failures")
        case ev.RuntimeEvent(facet="failed"):
            return entry("Failed", f"in attempt {event.attempt}", "failures")
        case ev.RuntimeEvent():
            return entry(event.facet.capitalize(), joined(event.key and f"key {event.key}"))
        case ev.ClaimCancelled():
            return entry("Run cancelled", event.reason)
        case ev.ProvisionDeferred():
            return entry("The host had no operator")
        case ev.DispatchFailed():
            return entry("Could not be dispatched", "", "failures")
        case ev.ApprovalRequested():
            return entry("Approval requested")
        case ev.WakeAttemptBegun():
            reason = state.wakes.by_id[event.wake_id].claimed.reason
            title = f"Supervisor's turn {turns[event.attempt_id]} began"
            return entry(title, f"woken: {reason}", "turns")
        case ev.WakeAttemptCompleted():
            title = f"Supervisor's turn {turns[event.attempt_id]} {_TURN_ENDS[event.outcome]}"
            return entry(title, "", "failures" if event.outcome == "retryable_failed" else "turns")
        case ev.WakeExhausted():
            return entry("Supervisor gave up", event.reason, "failures")
        case ev.WakeSuperseded():
            return entry("Supervisor's wake-up dropped", event.reason, "turns")
        case _:
            return None
