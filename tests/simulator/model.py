"""A second, naive reading of a graph's events. It imports none of the rules that it is to check.

It keeps only what the events say, and works out the rest from scratch whenever it is asked.
"""

from dataclasses import dataclass, field

from graphfold.eventlog import events as ev

# A run that was lost this often waits for a person, whatever its replay policy.
MAX_LOSSES = 10


@dataclass(slots=True)
class Intent:
    claimed: ev.IntentClaimed
    attempt: int = 0
    begun_position: int = 0
    begun_time: float = 0.0
    is_open: bool = False
    is_cancelled: bool = False
    is_resolved: bool = False
    needs_confirm: bool = False
    confirmed_attempt: int = 0
    rearms: dict[int, ev.AttemptRearmed] = field(default_factory=dict)
    terminal: ev.RuntimeEvent | None = None

    def count(self, *causes):
        return sum(rearm.cause in causes for rearm in self.rearms.values())


@dataclass(slots=True)
class WorkModel:
    work_id: str
    spec: ev.WorkAdded
    # Key → work id, for `each` work only.
    items: dict[str, str] | None = None
    is_stopped: bool = False
    # Complete `each` work outlasts its stop, until something under it changes.
    outlasts_stop: bool = False
    replaced_by: str | None = None
    intent: Intent | None = None
    emitted_keys: list[str] = field(default_factory=list)
    approval_is_asked: bool = False
    approved_inputs: list | None = None
    is_set_aside: bool = False

    @property
    def is_wanted(self):
        return not self.is_stopped and self.replaced_by is None

    @property
    def terminal(self):
        return self.intent and self.intent.terminal


class GraphModel:
    def __init__(self, graph_id):
        self.graph_id = graph_id
        self.position = self.last_fact = self.last_pause = self.revision = 0
        self.time = float("-inf")
        self.work = {}
        self.records = {}
        self.provisioned = set()
        self.paused = self.closed = self.limited = False
        self.covered = -1
        self.turns = 0
        # Revision → the ids of the work that it stopped.
        self.stopped_by = {}
        self.is_exhausted = False
        self.open_wakes = set()
        # Attempt id → outcome, or None while it is open.
        self.wake_attempts = {}
        self._staged = []

    def latest(self, name):
        work = self.work[name]
        while work.replaced_by is not None:
            work = self.work[work.replaced_by]
        return work

    def feeds_each(self, work_id):
        return any(
            work.items is not None and self.latest(work.spec.each).work_id == work_id
            for work in self.work.values()
        )

    def outcome(self, name):
        """How work looks to its dependents: "good", "bad", or None while it has not ended."""
        work = self.latest(name)
        if work.terminal:
            return "good" if work.terminal.facet == "completed" else "bad"
        if work.is_stopped and not work.outlasts_stop:
            is_winding_up = work.intent and (work.intent.attempt or not work.intent.is_cancelled)
            return None if is_winding_up else "bad"
        if work.items is None:
            return None
        source = self.outcome(work.spec.each)
        items = [self.outcome(item) for item in work.items.values()]
        if source is None or None in items:
            return None
        is_bad = "bad" in items or (source == "bad" and work.spec.join == "all_completed")
        return "bad" if is_bad else "good"

    def inputs(self, work):
        """The terminal behind each name in `after`. `each` work stands for its items."""
        sources = []
        for source in map(self.latest, work.spec.after):
            sources += [source] if source.items is None else map(self.latest, source.items.values())
        return [source.terminal for source in sources if source.terminal]

    def state(self, work):
        intent = work.intent
        if intent is not None and intent.terminal is None:
            if not work.is_wanted:
                return "withdrawn" if intent.is_cancelled and not intent.attempt else "stopping"
            if intent.is_open:
                return "running"
            return "needs_confirm" if intent.needs_confirm else "runnable"
        if work.terminal and work.terminal.facet == "completed" and work.replaced_by is None:
            return "completed"
        if not (work.is_wanted or work.outlasts_stop):
            return "withdrawn"
        if work.terminal:
            return "failed"
        if work.items is not None:
            return "each"
        return self._unclaimed_state(work)

    def _unclaimed_state(self, work):
        spec = work.spec
        outcomes = [self.outcome(name) for name in spec.after]
        if self.closed:
            return "closed"
        if "bad" in outcomes and spec.join == "all_completed":
            return "blocked"
        owner = spec.operator
        if None in outcomes or (
            owner and owner not in self.provisioned and self.work[owner].is_wanted
        ):
            return "waiting"
        if spec.approval and work.approved_inputs != self.inputs(work):
            return "needs_approval"
        return "runnable"

    def apply(self, event, position):
        self.position = position
        if isinstance(event, ev.WakeEvent):
            self._apply_to_wakes(event)
            return
        self.last_fact = position
        work = self.work.get(getattr(event, "work_id", None))
        if work is None or isinstance(event, ev.WorkStopped):
            self._apply_to_graph(event)
        else:
            self._apply_to_work(event, work, work.intent)

    def _apply_to_graph(self, event):
        match event:
            case ev.WorkAdded() | ev.WorkStopped():
                self._staged.append(event)
            case ev.ScheduleUpdated():
                self._apply_update(event)
            case ev.ItemAdded():
                group = self.work[event.group_id]
                group.items[event.key] = event.work_id
                self.work[event.work_id] = WorkModel(event.work_id, group.spec)
            case ev.LimitReached():
                self.limited = True
            case ev.GraphPaused():
                self.paused, self.last_pause = True, self.position
            case ev.GraphWoken():
                self.paused, self.is_exhausted, self.turns = False, False, 0

    def _apply_update(self, event):
        staged, self._staged = self._staged, []
        for part in staged:
            work = self.work.get(part.work_id)
            if work is not None and work.items is not None:
                work.outlasts_stop = self.outcome(work.work_id) == "good"
        for part in staged:
            if isinstance(part, ev.WorkAdded):
                self.work[part.work_id] = WorkModel(part.work_id, part, {} if part.each else None)
        for part in staged:
            if isinstance(part, ev.WorkStopped):
                self.work[part.work_id].is_stopped = True
            elif part.replaces is not None:
                self.work[part.replaces].replaced_by = part.work_id
        self.stopped_by[event.revision] = [p.work_id for p in staged if type(p) is ev.WorkStopped]
        self.revision, self.closed = event.revision, event.finish is not None
        self._let_stops_take_hold(
            [part.work_id for part in staged if isinstance(part, ev.WorkAdded)]
        )

    def _let_stops_take_hold(self, added=()):
        """Sources first: a stopped one goes bad at once, and does not reopen what it feeds."""
        for work in sorted((w for w in self.work.values() if w.outlasts_stop), key=self._depth):
            is_whole = work.replaced_by is None and self.outcome(work.work_id) == "good"
            work.outlasts_stop = is_whole and not self._has_new_source(work, added)

    def _depth(self, work):
        is_fed = work.items is not None and work.replaced_by is None
        return 1 + self._depth(self.latest(work.spec.each)) if is_fed else 0

    def _has_new_source(self, group, added):
        """New work reopens the `each` work above it, even if it ends at once."""
        source = self.latest(group.spec.each)
        if source.work_id in added:
            return True
        is_live = source.items is not None and not source.is_stopped
        return is_live and self._has_new_source(source, added)

    def _apply_to_work(self, event, work, intent):
        match event:
            case ev.RuntimeEvent():
                if event.record_id is not None:
                    self.records[event.record_id] = event
                if event.key is not None:
                    work.emitted_keys.append(event.key)
                if event.facet in ev.TERMINALS:
                    intent.terminal, intent.is_open = event, False
            case ev.OperatorProvisioned():
                self.provisioned.add(work.work_id)
            case ev.IntentClaimed():
                work.intent, self.limited = Intent(event), False
            case ev.AttemptBegun():
                intent.attempt, intent.is_open, work.is_set_aside = event.attempt, True, False
                intent.begun_position, intent.begun_time = self.position, self.time
            case ev.AttemptRearmed():
                intent.rearms[event.attempt], intent.is_open = event, False
                intent.needs_confirm = _needs_confirm(work.spec, intent, event)
            case ev.ClaimCancelled():
                intent.is_cancelled = True
            case ev.ProvisionDeferred() | ev.DispatchFailed():
                work.is_set_aside = True
            case ev.ApprovalRequested():
                work.approval_is_asked, work.approved_inputs = True, None
            case ev.Approved():
                work.approval_is_asked, work.approved_inputs = False, self.inputs(work)
            case ev.ReplayConfirmed():
                intent.needs_confirm, intent.confirmed_attempt = False, intent.attempt
            case ev.Resolved():
                intent.is_resolved = True
            case ev.Retried():
                work.intent = None
                self._let_stops_take_hold()

    def _apply_to_wakes(self, event):
        match event:
            case ev.WakeClaimed():
                self.open_wakes.add(event.wake_id)
            case ev.WakeAttemptBegun():
                self.wake_attempts[event.attempt_id] = None
            case ev.WakeAttemptCompleted():
                self.wake_attempts[event.attempt_id] = event.outcome
                if event.outcome == "delivered":
                    self.open_wakes.remove(event.wake_id)
                    self.covered, self.turns = event.covers, self.turns + 1
            case ev.WakeExhausted():
                self.open_wakes.remove(event.wake_id)
                self.is_exhausted = True
            case ev.WakeSuperseded():
                self.open_wakes.remove(event.wake_id)


def _needs_confirm(spec, intent, rearm):
    if rearm.cause == "lost":
        is_risky = spec.replay == "confirm" or intent.count("lost") >= MAX_LOSSES
        return is_risky and intent.confirmed_attempt != rearm.attempt
    return spec.replay == "confirm" and rearm.cause in ("interrupted", "timeout")
