"""The events of runs that `start` began, of their messages, and of labels and shared budgets."""

from typing import Literal

from .history import Answered, Origin, WaitKind
from .parts import Amount, RetryPolicy, Stored
from .schedule import ReplayPolicy

Period = Literal["day", "month"]


class RunStarted(Stored, frozen=True, tag="run_started"):
    """The graph is that run's first or, after so many `turns`, its latest.

    `fingerprint` is of its agent and its first argument. `spent` is what its earlier graphs spent.
    """

    work_id: str
    run: str
    fingerprint: bytes
    turns: int = 0
    spent: tuple[Amount, ...] = ()
    forked_from: str | None = None
    by: str | None = None
    reason: str = ""


class RunContinued(Stored, frozen=True, tag="run_continued"):
    """The work has completed with `run.again`, and its run goes on in that graph."""

    work_id: str
    next_graph: str


class Configured(Stored, frozen=True, tag="configured"):
    """The options of the work's agent, which whoever added it by name could not know."""

    work_id: str
    retry: RetryPolicy | None
    timeout: float | None
    replay: ReplayPolicy


class Inherited(Stored, frozen=True, tag="inherited"):
    """A part of the history that a fork begins with. The payload is the outcome's.

    `number` is a give-up's `seen`, or a patch's `from_call`.
    """

    work_id: str
    name: str
    order: int
    kind: Literal["step", "given_up", "patch", WaitKind]
    outcome: Literal["done", "failed", "timed_out"] = "done"
    origin: Origin = Origin()
    payload: bytes | None = None
    number: int = 0
    topic: str | None = None


class Posted(Stored, frozen=True, tag="posted"):
    """A message for a topic or, with none, for the graph's run. It waits here until it is taken.

    With `returned_from`, the position of a `received`, it takes its former place in the queue.
    """

    work_id: str | None
    topic: str | None
    payload: bytes | None = None
    key_digest: bytes | None = None
    returned_from: int = 0
    by: str | None = None
    reason: str = ""


class Taken(Stored, frozen=True, tag="taken"):
    """The message at that position went to that graph, in the same commit."""

    posted_at: int
    receiver: str


class Received(Answered, frozen=True, tag="received"):
    """A copy of a message ends a `run.receive`. `place` was its place in the queue."""

    posted_in: str = ""
    place: int = 0
    posted_at: int = 0


class Labelled(Stored, frozen=True, tag="labelled"):
    """All of the graph's labels from here on. The payload has their text."""

    digests: tuple[bytes, ...]
    payload: bytes | None = None


class SharedBudgetSet(Stored, frozen=True, tag="shared_budget_set"):
    """All limits on what the graphs with those labels spend together, in each period."""

    digests: tuple[bytes, ...]
    per: Period | None
    limits: tuple[Amount, ...]
    by: str | None = None
    reason: str = ""


class BudgetHeld(Stored, frozen=True, tag="budget_held"):
    """A shared budget is spent, so the graph starts nothing, at the latest `until` that time."""

    until: float | None = None


class BudgetReleased(Stored, frozen=True, tag="budget_released"):
    """The graph may try again."""


class TickSkipped(Stored, frozen=True, tag="tick_skipped"):
    """That tick began no run, as the last was unfinished or the schedule is new.

    It is in a graph with the tick's id, and in the unfinished run's or else the schedule's.
    """

    tick: float
