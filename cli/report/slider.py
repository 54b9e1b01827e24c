"""The positions that the slider stops at, and how the graph and its work stood at each."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from typing import NamedTuple

import msgspec

from ...eventlog import events as ev
from ...eventlog.storage.reader import EventLog
from ...projections.content.timeline import kind_of
from ...projections.content.work import as_numbers, usage_of
from ...projections.explain.entries import HistoryEntry, attempt_outcome
from ...projections.explain.history import GraphHistory
from ...projections.explain.status import graph_label, repeats_items, supervisor_status
from ...projections.explain.wording import amounts
from ...projections.explain.work_status import exhausted_limits
from ..terminal import clip
from .details import MAX_REMARK, PROGRESS_KINDS, Details, Line, Row, look_of
from .statuses import Statuses

# Past this many stops, only events that change a shown item's phase, or are notable, get one.
# For the events of left-out work, that begins at half as many.
MAX_STOPS = 50_000
# Of the failures, of the decisions and of the supervisor's turns, the page lists this many each.
MAX_NOTABLE = 5_000


class SliderStop(NamedTuple):
    position: int
    time: float
    kind: str
    work: int | None


class GraphRow(NamedTuple):
    """The whole graph from `position` on.

    `counts` has the notable entries so far, by category, and `left_out` the work that is not drawn,
    by look. A pause, a finish or a spent budget changes every item's status at once, so an item
    has one list of rows for each `mode` that the graph is ever in.
    """

    position: int
    mode: int
    label: str
    decision: str
    supervisor: str
    usage: str
    counts: dict[str, int]
    left_out: dict[str, int]


class Bar(msgspec.Struct, array_like=True):
    """An attempt, or with no `work` a supervisor's turn. `end` is None while the log holds none."""

    work: int | None
    number: int
    begin: int
    end: int | None = None
    outcome: str = "running"


class Slider:
    """Replays a graph to position `end`. `shown` maps the drawn work to its numbers on the page."""

    def __init__(self, log: EventLog, graph_id: str, end: int, shown: dict[str, int]) -> None:
        self.history = GraphHistory(log, graph_id)
        self.details = Details(self.history, shown, log.payload)
        self.stops: list[SliderStop] = []
        self.skipped_events = 0
        self.graph_rows: list[GraphRow] = []
        self.bars: list[Bar] = []
        self.notable: list[Line] = []
        self._state = self.history.state
        self._read = log.payload
        self._shown = shown
        self._end = end
        self._statuses = Statuses(self._state)
        self._phases: dict[str, int] = {}
        self._modes: dict[tuple[object, ...], int] = {}
        self._mode = 0
        # By mode: each item's rows, and the shown work whose latest row may be outdated.
        self._rows: list[dict[str, list[Row]]] = []
        self._outdated: list[set[str]] = []
        self._left_out_looks: dict[str, str] = {}
        self._left_out_outdated: set[str] = set()
        self._left_out: Counter[str] = Counter()
        self._counts: Counter[str] = Counter()
        self._left_out_bars: list[Bar] = []
        self._open_bars: dict[str | tuple[str, str], Bar] = {}
        self._sharing_operator: dict[str, set[str]] = defaultdict(set)
        self._pause_and_finish: dict[str, HistoryEntry] = {}
        self._closed_and_over_budget = False, False
        for event in self.history.replay(end):
            self._apply(event)

    def rows_of(self, work_id: str) -> list[list[Row]]:
        return [rows.get(work_id, []) for rows in self._rows]

    def left_out_spans(self) -> list[list[int]]:
        """From which stop to which any left-out work ran. When a lost attempt ended is unknown."""
        positions, spans = [stop.position for stop in self.stops], list[list[int]]()
        for bar in (bar for bar in self._left_out_bars if bar.outcome != "lost"):
            first = bisect_right(positions, bar.begin) - 1
            if not spans or first > spans[-1][1]:
                spans.append([first, first])
            spans[-1][1] = max(spans[-1][1], bisect_left(positions, bar.end or self._end))
        return spans

    def _apply(self, event: ev.Event) -> None:
        state, work_id = self._state, getattr(event, "work_id", None)
        changes = (
            self._note_mode(),
            self._note_touched(event, work_id),
            self._note_entries(event),
            self._note_bar(event, work_id),
        )
        most = MAX_STOPS if work_id is None or work_id in self._shown else MAX_STOPS // 2
        is_last = state.position == self._end
        if any(changes) or is_last or len(self.stops) < most:
            number = self._shown.get(work_id or "")
            self.stops.append(SliderStop(state.position, state.time, kind_of(event), number))
            self._update_rows(is_last)
            self._update_left_out()
            self._update_graph_row()
        else:
            self.skipped_events += 1

    def _note_mode(self) -> bool:
        state, before = self._state, self._mode
        flags = state.closed, state.limited, state.paused, exhausted_limits(state)
        self._mode = self._modes.setdefault(flags, len(self._modes))
        if self._mode == len(self._rows):
            self._rows.append(defaultdict(list))
            self._outdated.append(set(self._phases))
        # Only these change whether work waits for a person.
        if (state.closed, state.over_budget) != self._closed_and_over_budget:
            self._closed_and_over_budget = state.closed, state.over_budget
            self._left_out_outdated.update(self._left_out_looks)
        return self._mode != before

    def _note_touched(self, event: ev.Event, subject: str | None) -> bool:
        """Returns whether a shown item was added or changed its phase."""
        nodes, touched = self._state.nodes, list(self.history.touched)
        # What a run reports on its way changes no status, unless the fold says so.
        if subject in nodes and kind_of(event) not in PROGRESS_KINDS:
            touched += [subject, *self._sharing_operator.get(nodes[subject].operator_owner, ())]
        changed = False
        for work_id in touched:
            node = nodes[work_id]
            self._statuses.note(node)
            if work_id not in self._shown:
                self._left_out_outdated.add(work_id)
                continue
            changed |= self._phases.get(work_id) != node.phase
            self._phases[work_id] = node.phase
            self.details.note_version(node)
            self.details.note_fates(node, node.claim is None or isinstance(event, ev.IntentClaimed))
            for outdated in self._outdated:
                outdated.add(work_id)
            if node.spec.operator is not None:
                self._sharing_operator[node.spec.operator] |= {work_id, node.spec.operator}
        if isinstance(event, ev.IntentClaimed) and event.work_id in self._shown:
            self.details.note_run(nodes[event.work_id])
        return changed

    def _note_entries(self, event: ev.Event) -> bool:
        """Returns whether the page lists one of them as notable."""
        listed = len(self.notable)
        for number, entry in enumerate(self.history.entries(event)):
            owner = None if number else event
            if entry.work_id in self._shown:
                self.details.note_entry(entry, owner)
            if entry.kind in ("graph_paused", "finished"):
                self._pause_and_finish[entry.kind] = entry
            if entry.category:
                self._counts[entry.category] += 1
                if self._counts[entry.category] <= MAX_NOTABLE:
                    self.notable.append(self.details.line(entry, owner))
        return len(self.notable) > listed

    def _note_bar(self, event: ev.Event, work_id: str | None) -> bool:
        position = self._state.position
        key = ("wake", event.wake_id) if isinstance(event, ev.WakeEvent) else work_id or ""
        is_drawn = work_id is None or work_id in self._shown
        match event:
            case ev.AttemptBegun() | ev.WakeAttemptBegun():
                is_turn = isinstance(event, ev.WakeAttemptBegun)
                number = self.history.turns[event.attempt_id] if is_turn else event.attempt
                bar = self._open_bars[key] = Bar(self._shown.get(work_id or ""), number, position)
                (self.bars if is_drawn else self._left_out_bars).append(bar)
                return is_drawn
            case ev.WakeAttemptCompleted():
                outcome = event.outcome
            case ev.WakeSuperseded():
                outcome = "superseded"
            case _:
                outcome = attempt_outcome(event)
        if outcome is None or key not in self._open_bars:
            return False
        bar = self._open_bars.pop(key)
        bar.end, bar.outcome = position, outcome
        return is_drawn

    def _update_rows(self, is_last: bool) -> None:
        outdated = self._outdated[self._mode]
        for work_id in self._phases if is_last else sorted(outdated):
            node, rows = self._state.nodes[work_id], self._rows[self._mode][work_id]
            row = self.details.row(node, self._statuses.of(node, self._mode, exact=is_last))
            if not rows or rows[-1][1:] != row[1:]:
                rows.append(row)
        outdated.clear()

    def _update_left_out(self) -> None:
        for work_id in self._left_out_outdated:
            node = self._state.nodes[work_id]
            status = self._statuses.of(node, self._mode, exact=False)
            look = "" if repeats_items(node, status.state) else look_of(status)
            self._left_out[self._left_out_looks.get(work_id, "")] -= 1
            self._left_out[look] += 1
            self._left_out_looks[work_id] = look
        self._left_out_outdated.clear()

    def _update_graph_row(self) -> None:
        state = self._state
        in_force = "finished" if state.closed else "graph_paused" if state.paused else ""
        decision = self._pause_and_finish.get(in_force)
        row = GraphRow(
            state.position,
            self._mode,
            graph_label(state.closed, state.paused),
            clip(f"{decision.title} {decision.note}", MAX_REMARK) if decision else "",
            clip(supervisor_status(state, self._read) or "", MAX_REMARK),
            amounts(usage_of(state), as_numbers(state.budget)),
            dict(self._counts),
            {look: count for look, count in sorted(self._left_out.items()) if look and count},
        )
        if not self.graph_rows or self.graph_rows[-1][1:] != row[1:]:
            self.graph_rows.append(row)
