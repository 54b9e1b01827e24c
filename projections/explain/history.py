"""A graph's events in words, with what only the state beside them tells: who asked, what lapsed."""

from collections.abc import Iterator
from copy import copy

from ...eventlog import events as ev
from ...eventlog.storage.reader import EventLog
from ..state.graph import GraphState
from ..state.links import whole_of
from ..state.load import replay_events
from ..state.nodes import Node
from .answers import Answers, Loss
from .entries import Category, HistoryEntry, describe_event, describe_finish, describe_loss
from .redos import RedoSummary, redo_of
from .requests import Request, request_of
from .wording import joined, plural


class GraphHistory:
    """Replays a graph event by event. Its attributes and `entries` tell of the latest event."""

    def __init__(self, log: EventLog, graph_id: str) -> None:
        self.state = GraphState(graph_id)
        # The work whose status the event may have changed.
        self.touched: dict[str, None] = {}
        # Work id → the position at which it entered the graph.
        self.added_at: dict[str, int] = {}
        # Attempt id → the number of that turn of the supervisor.
        self.turns: dict[str, int] = {}
        # Position → what that redo changed, for those that `entries` was asked about.
        self.redos: dict[int, RedoSummary] = {}
        self.answers = Answers(self.state)
        self._losses: list[Loss] = []
        self._log = log
        self._requests: dict[str, Request] = {}
        self._outcomes: dict[str, int] = {}
        # Work id → the work with the instruction and terms that it has, and had before that.
        self._versions: dict[str, Node] = {}
        self._earlier_versions: dict[str, Node] = {}
        # Approvals on which no run has started yet, and those that the event voided.
        self._approvals: dict[str, ev.Approved] = {}
        self._voided: list[ev.Approved] = []
        # Work id → the revision that stopped it on a rejection.
        self._rejected: dict[str, int] = {}

    def replay(self, at: int | None = None) -> Iterator[ev.Event]:
        state = self.state
        state.changed = {}
        for _, _, event in replay_events(self._log, state, at):
            self.touched, state.changed = state.changed, {}
            self._observe(event)
            self._spread()
            self._losses = self.answers.add(event, self.touched)
            yield event

    def request_for(self, node: Node) -> Request:
        """An item of `each` work was asked for with its group."""
        return self._requests[node.spec.work_id]

    def adder_of(self, node: Node) -> str | None:
        """The work of this graph whose run added it, by `run.call` or by an update of its own."""
        caller, state = self.request_for(node).caller, self.state
        is_here = caller and caller.graph_id == state.graph_id and caller.work_id in state.nodes
        return caller.work_id if caller and is_here else None

    def entries(self, event: ev.Event) -> list[HistoryEntry]:
        """What the latest event did. The first entry is the one that its content belongs to."""
        if isinstance(event, ev.ScheduleUpdated):
            entries = list(self._update_entries(event))
        elif isinstance(event, ev.Redone):
            entries = [self._redo_entry(event)]
        else:
            entries = [*filter(None, [describe_event(self.state, event, self.turns)])]
        for approval in self._voided:
            giver = f" by {approval.by}" if approval.by else ""
            title, remark = "Approval voided", f"it was given{giver} for inputs that have changed"
            entries.append(self._entry("approval_voided", approval.work_id, title, None, remark))
        return entries + [describe_loss(self.state, loss) for loss in self._losses]

    def _observe(self, event: ev.Event) -> None:
        state, touched = self.state, self.touched
        if isinstance(event, ev.ScheduleUpdated):
            request = self._request(event)
            for spec in state.updates[event.update_id].added:
                self._requests[spec.work_id] = request
                touched[spec.work_id] = None
        elif isinstance(event, ev.WakeAttemptBegun):
            self.turns[event.attempt_id] = len(self.turns) + 1
        elif isinstance(event, ev.Approved):
            self._approvals[event.work_id] = event
        elif isinstance(event, ev.Rejected):
            self._rejected[event.work_id] = state.revision + 1
            self._approvals.pop(event.work_id, None)
        elif isinstance(event, ev.IntentClaimed):
            self._approvals.pop(event.work_id, None)
        elif isinstance(event, ev.Spent) or (isinstance(event, ev.StepEnded) and event.spent):
            work_id: str | None = event.work_id
            while work_id is not None:  # It counts towards the usage of all that it is part of.
                touched[work_id] = None
                work_id = whole_of(state.nodes[work_id])

    def _spread(self) -> None:
        """The fold names the work whose phase may differ. What others wait for may differ too."""
        state, touched = self.state, self.touched
        for work_id in list(touched):
            node = state.nodes[work_id]
            version = self._versions.get(work_id)
            if version is None:
                self.added_at[work_id], self._versions[work_id] = state.position, copy(node)
            elif version.spec is not node.spec:
                self._earlier_versions[work_id], self._versions[work_id] = version, copy(node)
            if (whole := whole_of(node)) is not None:
                touched[whole] = None
            if self._outcomes.get(work_id) != node.outcome:
                self._outcomes[work_id] = node.outcome
                touched.update(dict.fromkeys(node.dependents))
        self._voided = [
            self._approvals.pop(work_id)
            for work_id in (touched if self._approvals else ())
            if work_id in self._approvals and not state.approvals.get(work_id)
        ]

    def _request(self, update: ev.ScheduleUpdated) -> Request:
        state = self.state
        added = next(iter(state.updates[update.update_id].added), None)
        return request_of(state, update, state.position, state.time, added)

    def _redo_entry(self, event: ev.Redone) -> HistoryEntry:
        state, work_id = self.state, event.work_id
        old, new = self._earlier_versions[work_id], state.nodes[work_id]
        redo = redo_of(event, state.position, state.time, old, new, self._log.payload)
        self.redos[state.position] = redo
        # A running parent that calls its child again has decided nothing.
        parent = state.nodes[new.spec.parent].claim if new.spec.parent else None
        category = "" if event.by is None and parent and parent.open else "decisions"
        remark = joined(redo.summary, event.reason)
        return self._entry("redone", work_id, "Redone", event.by, remark, category)

    def _update_entries(self, update: ev.ScheduleUpdated) -> Iterator[HistoryEntry]:
        request, parts = self._request(update), self.state.updates[update.update_id]
        by = request.asker
        added = sum(spec.replaces is None for spec in parts.added)
        if added and (update.by or update.reason):
            title = f"Added {plural(added, 'item')}"
            yield self._entry("schedule_updated", None, title, by, update.reason)
        for spec in parts.added:
            if spec.replaces is not None:
                remark = joined(f"with {spec.work_id}", update.reason)
                yield self._entry("replaced", spec.replaces, "Replaced", by, remark)
        for stop in parts.stops:
            remark = joined(stop.cause and f"along with {stop.cause}", stop.reason)
            # The decision behind such a stop is listed already.
            follows = stop.cause is not None or self._rejected.get(stop.work_id) == update.revision
            category = "" if follows else "decisions"
            yield self._entry("work_stopped", stop.work_id, "Stopped", by, remark, category)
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
    ) -> HistoryEntry:
        state = self.state
        return HistoryEntry(state.position, state.time, kind, work_id, title, by, remark, category)
