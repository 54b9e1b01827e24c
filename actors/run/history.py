"""Which recorded outcome comes back next, and whether an attempt still retraces its history.

There is no lock, thread or clock here. The pacer says when the agent has nothing more to ask.
"""

import asyncio
import heapq
import math
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import msgspec

from ...eventlog.events import Origin, PathChange
from ...projections.content.journal import Recorded
from ...projections.state.journal import unknown_failures
from ...projections.state.nodes import Entry, Journal

Task = asyncio.Task[Any]
# What asks for a step or a wait: a task, or the id of a thread.
Lane = Task | int


class Mark(msgspec.Struct, frozen=True, gc=False):
    """A point in the history: that the name was asked for, or that the agent saw how it ended.

    What is logged has a whole order. The rest lies between the outcomes that the agent had seen.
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


class RunTurn(msgspec.Struct, eq=False):
    """One step or wait, from when the agent asks for it until it has the outcome.

    The cancellation of one is an outcome too, and has a turn of its own.
    """

    name: str
    # The steps around it, outermost first.
    within: tuple[str, ...]
    lane: Lane
    task: Task | None
    thread: int
    # The same for all turns that one piece of code asks for in a row: a task, or a thread's job.
    job: object
    # Whether that is the agent itself, or the step around it.
    is_own: bool
    # The order of the latest outcome that was handed back before it, and any cancellation since.
    seen: int
    after: str | None
    # These two count the turns of its scope.
    asked_at: int
    handed_at: int = 0
    # What it does once it has waited: call its function or open its wait, or take its outcome.
    move: Literal["run", "take"] | BaseException | None = None
    has_resumed: bool = False
    # Its outcome, from the journal or from this attempt, and the order of that.
    entry: Entry | None = None
    outcome: Recorded | None = None
    order: float = 0
    # What it raised to the agent, if it failed.
    error: Exception | None = None
    # Where it was asked for, while its function runs or once it is cancelled.
    origin: Origin | None = None
    # Of a cancellation: the outcome that the agent was running on from, if any.
    is_cancellation: bool = False
    cause: "RunTurn | None" = None
    # The same, if that outcome lies outside its step.
    outer_cause: "RunTurn | None" = None

    def cancellation(self, origin: Origin) -> "RunTurn":
        asker = self.within, self.lane, self.task, self.thread, self.job, self.is_own
        place = self.seen, self.after, self.asked_at
        return RunTurn(self.name, *asker, *place, origin=origin, is_cancellation=True)

    @property
    def is_unknown(self) -> bool:
        return getattr(self.error, "outcome_unknown", False)

    @property
    def failure(self) -> "RunTurn | None":
        """The failure that this is, or that had it cancelled."""
        return self if self.error is not None else self.cause and self.cause.failure


class Past:
    """A journal's marks, by the steps that they lie within."""

    def __init__(self, journal: Journal, outcomes: dict[float, Recorded] | None = None) -> None:
        self.journal = journal
        # By order, for a journal that is newer than the attempt's own.
        self.outcomes = outcomes or {}
        self.marks: dict[tuple[str, ...], list[Mark]] = {(): []}
        # Steps that are known to have begun, and have no outcome.
        self.unfinished = set(journal.begun)
        # The order of each cancellation: after the outcome that was seen last, and before the next.
        rows = [event for _, event in sorted(journal.given_up.values(), key=itemgetter(0))]
        self.given_up = {
            event.name: event.seen + rank / (2 * len(rows) + 1)
            for rank, event in enumerate(rows, 1)
        }
        self._last_give_up = {int(order): order for order in self.given_up.values()}
        # Steps that failed with a confirm step inside them, whose outcome is unknown.
        self.around_unknown = {
            outer
            for name in unknown_failures(journal)
            for outer in journal.entries[name].origin.within
        }
        acts: list[int] = []
        for name, entry in journal.entries.items():
            origin, order = entry.origin, entry.order
            if entry.wait is not None:
                self._add(entry.wait.order, name, False, origin)
            self._add_asking(order if entry.wait is None else entry.wait.order, name, origin)
            self._add(order, name, True, origin, entry.wait is None)
            acts.append(order if entry.wait is None else entry.wait.order)
        for name, begun in (*journal.open_waits.items(), *journal.begun.items()):
            if begun.order:
                self._add(begun.order, name, False, begun.origin)
                self._add_asking(begun.order, name, begun.origin)
                if name not in journal.begun:
                    acts.append(begun.order)
        # The run has acted on the answers before this order. A step that runs again has yet to.
        self.acted_until = max(acts, default=0)
        for event in rows:
            name, origin, order = event.name, event.origin, self.given_up[event.name]
            # A timeout may run out before the agent gets there, so neither is firm.
            self.marks.setdefault(origin.within, []).extend(
                [
                    Mark(origin.seen + 0.5, name, False, False, origin),
                    Mark(order, name, True, False, origin),
                ]
            )

    def has_open_step_within(self, name: str) -> bool:
        """Whether a confirm step inside that one was cut short, so that a person must decide."""
        begun = (self.journal.begun.get(each) for each in self.journal.open_steps)
        return any(each is None or name in each.origin.within for each in begun)

    def unreceived(self) -> dict[str, Origin]:
        """The receives that have ended, and that no attempt is known to have gone on from."""
        journal, found, seen = self.journal, dict[str, Origin](), dict[tuple[str, ...], int]()
        for name, entry in journal.entries.items():
            if entry.kind == "message" and name not in journal.given_up:
                if (within := (origin := entry.origin).within) not in seen:
                    seen[within] = max(mark.origin.seen for mark in self.marks[within])
                if entry.order > seen[within] and not (
                    within and journal.stands(within[-1], origin)
                ):
                    found[name] = origin
        return found

    def _add_asking(self, logged: int, name: str, origin: Origin) -> None:
        """It may have been asked for before an outcome that was logged first was handed back.

        Or before a timeout, which must not now cancel its branch before that has got so far.
        """
        if origin.seen in self._last_give_up and origin.asker not in ("unknown", "maybe_inner"):
            asked = origin.seen if origin.after is None else self.given_up.get(origin.after, -1)
            if origin.seen <= asked < self._last_give_up[origin.seen]:
                self._add(asked + 1e-6, name, False, origin)
                return
        if origin.seen + 1 < logged and origin.asker != "unknown":
            self._add(origin.seen + 0.5, name, False, origin)

    def _add(
        self, order: float, name: str, is_outcome: bool, origin: Origin, is_step: bool = False
    ) -> None:
        journal, within, asker = self.journal, origin.within, origin.asker
        if name in journal.given_up:
            return
        # Format 2 does not say which steps lay within others, and so are not asked for again.
        may_be_inner = asker == "maybe_inner" or (is_step and asker == "unknown")
        is_firm = order > journal.accepted_until and not may_be_inner
        self.marks.setdefault(within, []).append(Mark(order, name, is_outcome, is_firm, origin))
        if within and (outer := within[-1]) not in journal.entries:
            self.unfinished.add(outer)
            asker = "maybe_inner" if may_be_inner else "thread"  # It may have been any lane.
            self._add(order, outer, False, Origin(within[:-1], asker, origin.offset, origin.seen))


class History:
    """The turns of an agent, or of one try of a step."""

    def __init__(self, past: Past, within: tuple[str, ...], seen: int, is_guarded: bool) -> None:
        """`seen` is that of the step around it, which its inner steps then tell of."""
        self.asked: set[str] = set()
        self._past = past
        self._journal = journal = past.journal
        self._within, self._is_guarded = within, is_guarded
        marks = past.marks.get(within, [])
        self.seen = math.ceil(min(each.order for each in marks)) - 1 if within and marks else seen
        if within and any(each.origin.asker == "unknown" for each in journal.retriable.values()):
            # Any step of format 2 may have followed from a failure within this one.
            marks = marks + [
                each
                for each in past.marks[()]
                if each.origin.asker == "unknown" and not each.is_firm
            ]
        self._marks = sorted(marks, key=lambda mark: mark.order)
        self._last_firm = next((mark for mark in reversed(self._marks) if mark.is_firm), None)
        self._taken_until: int | None = None
        self._next = 0
        self._closed: set[str] = set()
        # Turns with an outcome, by its order. Those that were withdrawn stay in the heap.
        self._ready: dict[float, RunTurn] = {}
        self._orders: list[float] = []
        # Cancellations that the history does not have. They come first once it is retraced.
        self._cancellations: dict[RunTurn, None] = {}
        # Turns with no outcome, which wait until the history is retraced.
        self._held: dict[RunTurn, None] = {}
        # Turns that the agent must cancel, as it did before, with the order of that.
        self._to_give_up: dict[RunTurn, float] = {}
        # Whether new steps may start: it is retraced, and the agent has run on from its end.
        self._is_live = not self._marks

    @property
    def has_turns(self) -> bool:
        return bool(self._ready or self._held or self._to_give_up or self._cancellations)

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

    def ask(self, turn: RunTurn, may_start: bool, is_alone: bool) -> Literal["run", "take"] | None:
        """Its move, if it has one at once. Otherwise it is queued."""
        journal, name = self._journal, turn.name
        self.asked.add(name)
        if name in journal.given_up:
            self._to_give_up[turn] = self._past.given_up[name]
        elif (entry := journal.entries.get(name)) is not None:
            turn.entry = entry
            return self.add_outcome(turn, entry.order, is_alone)
        elif (may_start and self._is_live and not self._to_give_up) or (
            name in journal.open_waits and name not in journal.begun
        ):
            return "run"
        else:
            self._held[turn] = None
        return None

    def take_if_next(self, name: str, order: int) -> bool:
        """For a turn that is alone. It is `ask` for an outcome that is the head."""
        head = self.head
        if head is None or head.order != order or not head.is_firm or head.name != name:
            return False
        self.asked.add(name)
        self._closed.add(name)
        self._next += 1
        self.seen = max(self.seen, order)
        return True

    def add_outcome(self, turn: RunTurn, order: float, is_alone: bool) -> Literal["take"] | None:
        """A turn that `is_alone` waits for no other, and takes it at once if it comes next."""
        turn.order = order
        if is_alone and ((head := self.head) is None or head.order >= order):
            self._take(turn)
            return "take"
        self._ready[order] = turn
        heapq.heappush(self._orders, order)
        return None

    def add_cancellation(self, turn: RunTurn) -> None:
        if turn.name in self._past.given_up:
            self.add_outcome(turn, self._past.given_up[turn.name], is_alone=False)
        else:
            self._cancellations[turn] = None

    def withdraw(self, turn: RunTurn) -> None:
        if self._to_give_up.pop(turn, None) is None:  # Its cancellation has yet to come.
            self._closed.add(turn.name)
        self._held.pop(turn, None)
        self._cancellations.pop(turn, None)
        self._ready.pop(turn.order, None)

    def was_taken(self, turn: RunTurn) -> bool:
        """Whether an earlier attempt is known to have got its outcome, and gone on."""
        if self._taken_until is None:
            self._taken_until = max((mark.origin.seen for mark in self._marks), default=0)
        # A failure that is held may yet turn out to stand.
        entry = self._journal.retriable.get(turn.name) if turn in self._held else turn.entry
        return entry is not None and entry.order <= self._taken_until

    def next_outcome(self) -> RunTurn | None:
        """The turn whose outcome comes now, if it has been asked for."""
        order, head = self._earliest(), self.head
        for turn in self._cancellations:
            # Only what a failure cancelled can have led somewhere and not be logged.
            if head is None or turn.failure is not None:
                return self._take(turn)
        if order == math.inf or (head is not None and head.order < order):
            return None
        if self._to_give_up and min(self._to_give_up.values()) < order:
            return None
        return self._take(self._ready[order])

    def release(self) -> list[RunTurn]:
        """The turns that may now run."""
        if not self._held or self._to_give_up or self.head is not None:
            return []
        released, self._held, self._is_live = list(self._held), {}, True
        return released

    def new_turns(self) -> list[RunTurn]:
        """Those that are held, and of which the journal knows nothing."""
        known = self._past.unfinished, self._journal.retriable
        return [turn for turn in self._held if not any(turn.name in each for each in known)]

    def time_to_give_up(self) -> float | None:
        """How long it first took the agent to give up what it has now asked for."""
        given_up = self._journal.given_up
        return max(
            (given_up[turn.name][1].origin.offset for turn in self._to_give_up), default=None
        )

    def may_be_absent(self, mark: Mark) -> bool:
        """Whether it would be no surprise if the agent never asked for it."""
        return not mark.is_firm and mark.name not in self._past.given_up

    def on_stall(self, is_crowded: bool) -> RunTurn | Change | bool:
        """Nothing is due, and the agent asks for nothing more.

        Gives a turn that goes on after all; or how the path has changed; or whether it went past
        marks that the agent leaves out. `is_crowded` says that a task or a job waits for a slot.
        """
        if self._cancellations:
            return self._take(next(iter(self._cancellations)))
        head, ready, retriable = self.head, self._earliest(), self._journal.retriable
        failures = {retriable[t.name].order: t for t in self._held if t.name in retriable}
        failed = min(failures, default=math.inf)
        cancelled = min(self._to_give_up.values(), default=math.inf)
        # A cancellation that was logged late, as after a kill, may be what the others wait for.
        early = [order for order, turn in self._ready.items() if turn.is_cancellation]
        if early and (cancelled < ready or (head and head.is_firm and not head.is_outcome)):
            return self._take(self._ready[min(early)])
        if cancelled < ready and (head is None or cancelled <= head.order):
            if failed < cancelled:
                return self._stand(failures[int(failed)])
            return Change("not_given_up", min(self._to_give_up.items(), key=itemgetter(1))[0].name)
        if head is None or not self.has_turns:
            return False
        if is_crowded and ready < cancelled:
            # A failure that runs again keeps the slot that it first freed, which shifts the rest.
            return self._take(self._ready[ready])
        due = min(ready, cancelled)
        if is_crowded and failures and head.name in retriable:  # It will get a slot in its turn.
            self._next += 1
            return True
        # A step that may be an inner one is no evidence while its outer step may be due.
        is_unrelated = head.origin.asker == "maybe_inner" and head.origin.seen < failed
        is_evidence = head.is_firm or (due == math.inf and not is_unrelated)
        if failed < head.order and (is_evidence or head.name in self._past.given_up):
            return self._stand(failures[int(failed)])
        if self._is_guarded and head.is_firm:
            if new := self.new_turns():
                return Change("new_step", head.name, new[0].name)
            # A step that runs again may hold the slot that the last one waits for.
            if head is self._last_firm and due == math.inf and not is_crowded:
                return Change("new_step", head.name, next(iter(self._held)).name)
        self._skip(head, due, failed if failed > head.order else math.inf)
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

    def is_past_all(self) -> bool:
        """Whether the agent has got as far as any attempt, counting steps that are to run again."""
        journal = self._journal
        rows = *journal.retriable.items(), *journal.begun.items()
        return self.head is None and all(
            name in self.asked or name in journal.given_up
            for name, each in rows
            if each.origin.within == self._within and each.origin.asker != "unknown"
        )

    def pass_by(self, name: str) -> None:
        """The agent knows that the step is done, and need not ask for it."""
        self.asked.add(name)
        self._closed.add(name)

    def _take(self, turn: RunTurn) -> RunTurn:
        self.withdraw(turn)
        if turn.order > self.seen:  # A cancellation may follow a failure that now runs again.
            self.seen = int(turn.order)
        return turn

    def _stand(self, turn: RunTurn) -> RunTurn:
        """What came after that failure is not reached without it, so it does not run again."""
        turn.entry = self._journal.retriable[turn.name]
        turn.order = turn.entry.order
        return self._take(turn)

    def _earliest(self) -> float:
        while self._orders and self._orders[0] not in self._ready:
            heapq.heappop(self._orders)
        return self._orders[0] if self._orders else math.inf

    def _skip(self, head: Mark, due: float, failed: float) -> None:
        """Go past the head, and past the marks like it that come before both orders."""
        self._next += 1
        while (mark := self.head) is not None and mark.order < min(due, failed):
            if mark.is_firm != head.is_firm or (mark is self._last_firm and due == math.inf):
                return
            self._next += 1
