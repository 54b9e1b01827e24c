"""How each shown item stood after each event, taken from the progress fold."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from ...eventlog import events as ev
from ...eventlog.frames import Frame
from ...projections.state.apply import Progress
from ...projections.state.explain import describe
from ...projections.state.nodes import Node
from ...projections.state.phases import PHASES, RUNNING, State, deferred_reason
from .details import Diary, kind_of

# Past this many slider steps, only events that change a shown item get one.
MAX_STEPS = 50_000
# Naming what a wide join waits for, after each of its inputs, would cost their number squared.
MAX_NAMED_INPUTS = 16

# By [closed][limited][phase]. A finish or a limit changes every item's reason at once.
REASONS = [
    [[deferred_reason(phase, closed, limited) for phase in PHASES] for limited in (False, True)]
    for closed in (False, True)
]


class Row(NamedTuple):
    """An item from `position` on. `missing` and `bad` count its open and its failed inputs."""

    position: int
    state: State
    phase: int
    attempts: int
    retry_at: float | None
    missing: int
    bad: int
    waiting_for: tuple[str, ...]


class Step(NamedTuple):
    position: int
    time: float
    kind: str
    work: int | None


class Standing(NamedTuple):
    """The whole graph from `position` on."""

    position: int
    closed: bool
    limited: bool
    paused: bool


class Attempt(msgspec.Struct, array_like=True):
    """`work` is None for a supervisor's turn. `end` is None while the log holds no end."""

    work: int | None
    number: int
    begin: int
    end: int | None = None
    outcome: str = "running"


class History:
    """`shown` maps the ids of the work on the page to their numbers there."""

    def __init__(self, final: Progress, shown: dict[str, int]) -> None:
        self.rows: dict[str, list[Row]] = {work_id: [] for work_id in shown}
        self.diary = Diary(shown)
        self.steps: list[Step] = []
        self.standings = [Standing(0, False, False, False)]
        self.attempts: list[Attempt] = []
        self.left_out_events = 0
        # Work id → where it entered the graph, shown or not.
        self.added_at: dict[str, int] = {}
        self._shown = shown
        self._progress = Progress(final.graph_id)
        self._last_position = final.position
        self._open: dict[str | tuple[str, str], Attempt] = {}
        self._turns = 0
        self._running_items: dict[str, set[str]] = {}
        self._wide_states: dict[tuple[str, int, bool], State] = {}
        self._outcomes: dict[str, int] = {}

    def apply(self, frames: Iterable[Frame]) -> None:
        for frame in frames:
            for position, event in enumerate(frame.events, frame.position):
                self._apply_event(event, position, frame.time)

    def left_out_work(self) -> dict[State, int]:
        """The last states of the work that is not shown, counted."""
        progress = self._progress
        hidden = (node for node in progress.nodes.values() if node.work_id not in self._shown)
        return Counter(describe(progress, node).state for node in hidden)

    def _apply_event(self, event: ev.Event, position: int, time: float) -> None:
        progress = self._progress
        changed: dict[str, None] = {}
        if isinstance(event, ev.ScheduleUpdated):
            changed = dict.fromkeys(node.work_id for node in progress.staged_work)
        progress.changed = changed
        progress.apply_event(event, position, time)
        self.diary.apply(event, position)

        matters = self._note_attempt(event, position) or position == self._last_position
        for work_id in self._with_dependents(changed, position):
            if work_id in self._shown:
                matters |= self._note_row(progress.nodes[work_id], position)
        standing = Standing(position, progress.closed, progress.limited, progress.paused)
        if standing[1:] != self.standings[-1][1:]:
            self.standings.append(standing)
            matters = True
        work_id: str | None = getattr(event, "work_id", None)
        is_shown = work_id is None or work_id in self._shown
        if matters or (is_shown and len(self.steps) < MAX_STEPS):
            self.steps.append(Step(position, time, kind_of(event), self._shown.get(work_id or "")))
        else:
            self.left_out_events += 1

    def _with_dependents(self, changed: dict[str, None], position: int) -> dict[str, None]:
        """The fold names work whose phase may differ. What its dependents wait for may, too."""
        reached = dict(changed)
        for work_id in changed:
            node = self._progress.nodes[work_id]
            self.added_at.setdefault(work_id, position)
            if node.item is not None:
                group_id = node.spec.work_id
                running = self._running_items.setdefault(group_id, set())
                (running.add if node.phase == RUNNING else running.discard)(work_id)
                reached[group_id] = None
            if self._outcomes.get(work_id) != node.outcome:
                self._outcomes[work_id] = node.outcome
                reached.update(dict.fromkeys(node.dependents or ()))
        return reached

    def _note_row(self, node: Node, position: int) -> bool:
        row, rows = self._row(node, position), self.rows[node.work_id]
        if rows and rows[-1][1:] == row[1:]:
            return False
        # A count of inputs alone earns no step, or a join would get one for each hidden input.
        is_news = not rows or rows[-1][1:5] != row[1:5]
        if rows and rows[-1].position > self.steps[-1].position:
            rows.pop()  # The slider cannot reach it.
        rows.append(row)
        return is_news

    def _row(self, node: Node, position: int) -> Row:
        progress = self._progress
        inputs = progress.groups[node.work_id] if node.is_group else node.spec.after
        if node.claim is None and len(inputs) > MAX_NAMED_INPUTS:
            # `describe` walks all inputs, so it is asked once for each case that it tells apart.
            case = node.work_id, node.phase, bool(self._running_items.get(node.work_id))
            if case not in self._wide_states:
                self._wide_states[case] = describe(progress, node).state
            state = self._wide_states[case]
            return Row(position, state, node.phase, 0, None, node.missing, node.bad, ())
        now = describe(progress, node)
        return Row(
            position,
            now.state,
            node.phase,
            now.attempts,
            now.retry_at,
            node.missing,
            node.bad,
            now.deferred.waiting_for if now.deferred else (),
        )

    def _note_attempt(self, event: ev.Event, position: int) -> bool:
        match event:
            case ev.AttemptBegun() if event.work_id in self._shown:
                attempt = Attempt(self._shown[event.work_id], event.attempt, position)
                return self._begin(event.work_id, attempt)
            case ev.AttemptRearmed():
                return self._end(event.work_id, position, event.cause)
            case ev.RuntimeEvent() if event.facet in ev.TERMINALS:
                return self._end(event.work_id, position, event.facet)
            case ev.WakeAttemptBegun():
                self._turns += 1
                return self._begin(("wake", event.wake_id), Attempt(None, self._turns, position))
            case ev.WakeAttemptCompleted():
                return self._end(("wake", event.wake_id), position, event.outcome)
            case ev.WakeSuperseded():
                return self._end(("wake", event.wake_id), position, "superseded")
            case _:
                return False

    def _begin(self, key: str | tuple[str, str], attempt: Attempt) -> bool:
        self._open[key] = attempt
        self.attempts.append(attempt)
        return True

    def _end(self, key: str | tuple[str, str], position: int, outcome: str) -> bool:
        attempt = self._open.pop(key, None)
        if attempt is not None:
            attempt.end, attempt.outcome = position, outcome
        return attempt is not None
