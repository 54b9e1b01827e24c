"""Which recorded outcome comes back next, and whether an attempt still retraces its history.

There is no lock, thread or clock here. The pacer says when the agent has nothing more to ask.
"""

import asyncio
import heapq
import math
from concurrent.futures import Future
from typing import Any, Literal, NamedTuple

from ...eventlog.events import Origin, PathChange
from ...projections.content.journal import Recorded
from ...projections.state.nodes import Entry, Journal

Task = asyncio.Task[Any]
# What asks for a step or a wait: a task, or the id of a thread.
Lane = Task | int


class Mark(NamedTuple):
    """A point in the history: that the name was asked for, or that its outcome was handed back.

    A mark that is not firm keeps its place, but an attempt need not reach it.
    """

    order: float
    name: str
    is_outcome: bool
    is_firm: bool
    origin: Origin


class Change(NamedTuple):
    change: PathChange
    recorded: str
    wanted: str | None = None


class Turn:
    """One step or wait, from when the agent asks for it until it has the outcome."""

    # What it does once it has waited: call its function or open its wait, or take its outcome.
    move: Literal["run", "take"] | BaseException | None = None
    gate: Future[None] | None = None
    # Its outcome, from the journal or from this attempt.
    entry: Entry | None = None
    outcome: Recorded | None = None
    # What it raised to the agent, if it failed.
    error: Exception | None = None
    is_unknown = False
    has_resumed = False
    handed_at = 0

    def __init__(self, name: str, lane: Lane, is_own: bool, seen: int, asked_at: int) -> None:
        self.name = name
        self.lane = lane
        self.task = None if isinstance(lane, int) else lane
        # Whether that is the lane of the agent itself, or of the step around it.
        self.is_own = is_own
        # The order of the latest outcome that was handed back before it.
        self.seen = seen
        # This and `handed_at` count the turns of its scope.
        self.asked_at = asked_at


class Past:
    """A journal's marks, by the steps that they lie within."""

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.marks: dict[tuple[str, ...], list[Mark]] = {(): []}
        # Steps that are known to have begun, and have no outcome.
        self.unfinished = set(journal.begun)
        # The run did something at this order, so it had taken the answers before it.
        self.acted_until = max((entry.order for entry in journal.retriable.values()), default=0)
        for name, entry in journal.entries.items():
            if entry.wait is not None:
                self._add(entry.wait.order, name, False, entry.origin)
            elif entry.origin.seen + 1 < entry.order and entry.origin.asker != "unknown":
                self._add(entry.origin.seen + 0.5, name, False, entry.origin)
            self._add(entry.order, name, True, entry.origin, is_step=entry.wait is None)
        for name, begun in (*journal.open_waits.items(), *journal.begun.items()):
            if begun.order:
                self._add(begun.order, name, False, begun.origin)

    def _add(
        self, order: float, name: str, is_outcome: bool, origin: Origin, is_step: bool = False
    ) -> None:
        journal, within = self.journal, origin.within
        if order > self.acted_until and (is_step or not is_outcome):
            self.acted_until = int(order)
        if name in journal.given_up:
            return
        # Format 2 does not say which steps lay within others, and so are not asked for again.
        may_be_inner = origin.asker == "maybe_inner" or (is_step and origin.asker == "unknown")
        is_firm = order > journal.accepted_until and not may_be_inner
        self.marks.setdefault(within, []).append(Mark(order, name, is_outcome, is_firm, origin))
        # What an inner step had seen says nothing of the scope around it.
        is_logged = order == int(order)
        tables = journal.entries, journal.retriable
        if within and is_logged and not any(within[-1] in table for table in tables):
            self.unfinished.add(within[-1])
            self._add(order, within[-1], False, Origin(within[:-1], "thread", origin.offset))


class History:
    """The turns of an agent, or of one try of a step. Only the agent's own are guarded."""

    def __init__(self, past: Past, within: tuple[str, ...]) -> None:
        self.asked: set[str] = set()
        self.seen = 0
        self._past = past
        self._journal = past.journal
        self._is_guarded = not within
        marks = past.marks.get(within, [])
        if within and any(
            each.origin.asker == "unknown" for each in past.journal.retriable.values()
        ):
            # Any step of format 2 may have followed from a failure within this one.
            marks = marks + [
                m for m in past.marks[()] if m.origin.asker == "unknown" and not m.is_firm
            ]
        self._marks = sorted(marks, key=lambda mark: mark.order)
        self._last_firm = next((mark for mark in reversed(self._marks) if mark.is_firm), None)
        self._next = 0
        self._closed: set[str] = set()
        # Turns with an outcome, by its order. Those that were withdrawn stay in the heap.
        self._ready: dict[int, Turn] = {}
        self._orders: list[int] = []
        # Turns with none, which wait until the history is retraced.
        self._held: dict[Turn, None] = {}
        # Turns that the agent must cancel, as it did before.
        self._to_give_up: dict[Turn, tuple[int, float]] = {}
        # Whether new steps may start: it is retraced, and the agent has run on from its end.
        self.is_live = not self._marks

    @property
    def has_turns(self) -> bool:
        return bool(self._ready or self._held or self._to_give_up)

    @property
    def has_held(self) -> bool:
        return bool(self._held)

    @property
    def head(self) -> Mark | None:
        """The first mark that is still to come."""
        marks = self._marks
        while self._next < len(marks):
            mark = marks[self._next]
            if mark.name not in (self._closed if mark.is_outcome else self.asked):
                return mark
            self._next += 1
        return None

    def ask(self, turn: Turn, may_start: bool) -> bool:
        """True if it may run at once. Otherwise it is queued."""
        journal, name = self._journal, turn.name
        self.asked.add(name)
        if name in journal.given_up:
            self._to_give_up[turn] = journal.given_up[name]
        elif (entry := journal.entries.get(name)) is not None:
            turn.entry = entry
            self.add_outcome(turn, entry.order)
        elif (may_start and self.is_live and not self._to_give_up) or (
            name in journal.open_waits and name not in journal.begun
        ):
            return True
        else:
            self._held[turn] = None
        return False

    def add_outcome(self, turn: Turn, order: int) -> None:
        self._ready[order] = turn
        heapq.heappush(self._orders, order)

    def withdraw(self, turn: Turn) -> None:
        self._closed.add(turn.name)
        self._held.pop(turn, None)
        self._to_give_up.pop(turn, None)
        if (known := turn.outcome or turn.entry) is not None:
            self._ready.pop(known.order, None)

    def next_outcome(self) -> Turn | None:
        """The turn whose outcome comes now, if it has been asked for."""
        order, head = self._earliest(), self.head
        if order is None or (head is not None and head.order < order):
            return None
        if self._to_give_up and min(self._to_give_up.values())[0] < order:
            return None
        turn = self._ready.pop(order)
        self._closed.add(turn.name)
        self.seen = max(self.seen, order)
        return turn

    def release(self) -> list[Turn]:
        """The turns that may now run."""
        if not self._held or self._to_give_up or self.head is not None:
            return []
        released, self._held, self.is_live = list(self._held), {}, True
        return released

    def new_turns(self) -> list[Turn]:
        """Those that are held, and of which the journal knows nothing."""
        known = self._past.unfinished, self._journal.retriable
        return [turn for turn in self._held if not any(turn.name in each for each in known)]

    def time_to_give_up(self) -> float | None:
        """How long it first took the agent to give up what it has now asked for."""
        return max((offset for _, offset in self._to_give_up.values()), default=None)

    def on_stall(self) -> Turn | Change | bool:
        """Nothing is due, and the agent asks for nothing more.

        Gives a failure that stands after all, since what came after it is not reached without it;
        or how the path has changed; or whether it went past marks that the agent leaves out.
        """
        head, earliest = self.head, self._earliest()
        if self._to_give_up:
            turn, (order, _) = min(self._to_give_up.items(), key=lambda row: row[1])
            if earliest is None or earliest > order:
                return Change("not_given_up", turn.name)
            return self._skip_to(earliest)
        if head is None or not self.has_turns:
            return False
        retriable = self._journal.retriable
        failures = {retriable[t.name].order: t for t in self._held if t.name in retriable}
        failed = min(failures, default=math.inf)
        if earliest is not None and not head.is_firm:
            firm = (mark.order for mark in self._marks[self._next :] if mark.is_firm)
            return self._skip_to(min(earliest, next(firm, earliest)))
        if failed < self._marks[-1].order and (failed < head.order or not self.new_turns()):
            if self._skip_to(min(failed, earliest or failed)):
                return True
            turn = failures[int(failed)]
            turn.entry, self.seen = retriable[turn.name], max(self.seen, int(failed))
            self.withdraw(turn)
            return turn
        is_firm = self._is_guarded and head.is_firm
        if is_firm and (new := self.new_turns()):
            return Change("new_step", head.name, new[0].name)
        if earliest is not None:
            return self._skip_to(earliest)
        if is_firm and head is self._last_firm:
            return Change("new_step", head.name, next(iter(self._held)).name)
        self._next += 1
        return True

    def last_unreached(self) -> Mark | None:
        """The last thing that the run recorded, unless the agent has asked for it."""
        last = self._last_firm
        return None if last is None or last.name in self.asked else last

    def has_more_to_retrace(self) -> bool:
        """A last step of format 2 is either asked for, or lies within one that is."""
        if self.last_unreached() is not None:
            return True
        last = self._marks[-1] if self.head is not None else None
        return last is not None and last.origin.asker == "unknown" and last.name not in self.asked

    def pass_by(self, name: str) -> None:
        """The agent knows that the step is done, and need not ask for it."""
        self.asked.add(name)
        self._closed.add(name)

    def _earliest(self) -> int | None:
        while self._orders and self._orders[0] not in self._ready:
            heapq.heappop(self._orders)
        return self._orders[0] if self._orders else None

    def _skip_to(self, order: float) -> bool:
        start = self._next
        while self._next < len(self._marks) and self._marks[self._next].order < order:
            self._next += 1
        return self._next > start
