"""The state of one work item.

Nodes name each other by id and never point at each other. With no cycles they can stay out of the
garbage collector's sight, which spares the host long pauses on large graphs.
"""

from typing import Literal

import msgspec

from ...eventlog.events import (
    AttemptRearmed,
    CancelRequested,
    GaveUp,
    IntentClaimed,
    Origin,
    PathChanged,
    Posted,
    RuntimeEvent,
    Shared,
    WaitKind,
    WorkAdded,
)
from .lifecycle import OPEN_STAGES, TRANSITIONS, ClaimState, Stage, Trigger, claim_state
from .phases import OPEN, SKIPPED, WAITING

WorkStatus = Literal["requested", "stopped", "superseded"]
# The position of an event, and the digest of its payload.
Place = tuple[int, bytes | None]
StopOutcome = Literal["stopped", "already_terminal", "cancelled_before_runtime"]


class Ref(msgspec.Struct, frozen=True, gc=False):
    """A record, with what it takes to name its owner and to read its content."""

    event: RuntimeEvent
    position: int
    claimed: IntentClaimed


class LastRearm(msgspec.Struct, frozen=True, gc=False):
    """The latest attempt that failed or was cut short, and the tallies up to it."""

    event: AttemptRearmed
    position: int
    failures: int
    losses: int


class Claim(msgspec.Struct, gc=False):
    event: IntentClaimed
    position: int
    stage: Stage = "claimed"
    attempt: int = 0
    # Of the open attempt.
    begun_position: int = 0
    begun_time: float = 0.0
    terminal: Ref | None = None
    last_rearm: LastRearm | None = None

    @property
    def open(self) -> bool:
        return self.stage in OPEN_STAGES

    @property
    def state(self) -> ClaimState:
        return claim_state(self.stage)

    def allows(self, trigger: Trigger) -> bool:
        return trigger in TRANSITIONS[self.stage]

    def advance(self, trigger: Trigger) -> None:
        self.stage = TRANSITIONS[self.stage][trigger]


class Item(msgspec.Struct, frozen=True, gc=False):
    """One key of `each` work. `order` sorts the items as their keys were emitted."""

    work_id: str
    key: str
    source: Ref
    order: int


class Node(msgspec.Struct, gc=False):
    """An item of `each` work shares its group's `spec`, so `spec.work_id` is the group's id."""

    work_id: str
    spec: WorkAdded
    # Where the spec's payload is, or 0 if it has none.
    spec_position: int
    item: Item | None = None
    status: WorkStatus = "requested"
    phase: int = WAITING
    outcome: int = OPEN
    # Inputs that have not ended, the doomed ones among those, and how the others ended.
    missing: int = 0
    doomed: int = 0
    bad: int = 0
    skipped: int = 0
    # A tuple while there is one: the inputs of a join share it, which saves 50 bytes an item.
    dependents: tuple[str, ...] | list[str] = ()
    claim: Claim | None = None
    # "recheck": what its claim read may change. "outdated": it has, and `reopened` comes next.
    # "dropped": its source no longer gives its key, or its parent no longer calls it.
    staleness: Literal["recheck", "outdated", "dropped"] | None = None

    @property
    def is_group(self) -> bool:
        return self.spec.each is not None and self.item is None

    @property
    def operator_owner(self) -> str:
        return self.spec.operator or self.work_id

    @property
    def may_run(self) -> bool:
        return self.status == "requested" and self.phase != SKIPPED

    @property
    def terminal(self) -> Ref | None:
        return self.claim.terminal if self.claim else None


# A child's result: its terminal, or for `each` work its items' by key.
ChildResult = Ref | dict[str, Ref]


class ChildFailure(msgspec.Struct, frozen=True, gc=False):
    """`terminal` and `stop_reason` are those of the first cause, which may be a sibling."""

    work_id: str
    terminal: Ref | None
    stop_reason: str


class Wait(msgspec.Struct, gc=False):
    """A wait, sleep or call that a run opened. `digest` is that of what people are asked."""

    work_id: str
    name: str
    kind: WaitKind
    order: int
    origin: Origin
    position: int
    since: float
    deadline: float | None
    digest: bytes | None = None
    children: tuple[str, ...] = ()
    schema: Shared | None = None
    # Why its last answer was set aside.
    rejected: Place | None = None
    unsettled_children: int = 0
    # Of a call: the graph's position when it ended, and whether a child is being redone since.
    ended_at: int = 0
    needs_recheck: bool = False
    topic: str | None = None


class Entry(msgspec.Struct, frozen=True, gc=False):
    """A step, wait, sleep or call that has ended. A call's `position` is where it was opened."""

    kind: Literal["step"] | WaitKind
    outcome: Literal["done", "failed", "timed_out"]
    position: int
    digest: bytes | None = None
    order: int = 0
    origin: Origin = Origin()
    fatal: bool = False
    retry_after: float | None = None
    # Of a step: the keys that were emitted while it ran.
    keys: tuple[str, ...] = ()
    outcome_unknown: bool = False
    children: dict[str, ChildResult] | ChildFailure | None = None
    wait: Wait | None = None
    # Of a step whose outcome a person gave.
    is_resolved: bool = False


class Begun(msgspec.Struct, frozen=True, gc=False):
    """A step that began and has not ended, with how many of its tries failed.

    Its `order` is 0 if nothing came of it that a later attempt must retrace.
    """

    order: int
    origin: Origin
    tries: int = 0


class Journal(msgspec.Struct, gc=False):
    """What a work item has done inside its runs, by name. It outlives attempts and retries.

    Each `order` in it comes from `next_order`, and together they are the run's history.
    """

    entries: dict[str, Entry] = {}
    # A sleep that has the name of a begun step is the delay before its next try.
    open_waits: dict[str, Wait] = {}
    # The steps that a wait was opened within.
    around_waits: set[str] = set()
    # All calls, open or ended.
    calls: dict[str, Wait] = {}
    # Answers that no run has asked for yet.
    early_answers: dict[str, Entry] = {}
    begun: dict[str, Begun] = {}
    # Steps with replay="confirm" whose outcome is not known.
    open_steps: dict[str, None] = {}
    # Failures that the agent went on from.
    standing: set[str] = set()
    # The other failed steps, once a retry has come. Each runs again, unless more followed from it.
    retriable: dict[str, Entry] = {}
    # Name → its order and its event. It may have an entry or be open as well.
    given_up: dict[str, tuple[int, GaveUp]] = {}
    # Name → its order, and the first call of `run.patched` that is true.
    patches: dict[str, tuple[int, int]] = {}
    # That of its latest typed question.
    schema: Shared | None = None
    last_order: int = 0
    # A person has accepted a path that does not retrace the history up to this order.
    accepted_until: int = 0
    # How the last attempt failed to retrace it, and the position of that event.
    path_change: tuple[PathChanged, int] | None = None
    # The request to cancel it, and what has raised that, each with its position.
    cancel: tuple[CancelRequested, int] | None = None
    cancelled: dict[str, int] = {}
    # What the last attempt suspended for.
    awaited: tuple[str, ...] = ()
    # Entries past this position followed from a child's result that has changed since.
    valid_until: int | None = None

    def next_order(self) -> int:
        self.last_order += 1
        return self.last_order

    def has(self, name: str) -> bool:
        """Whether a step or a wait of that name is known, finished or not."""
        tables = self.entries, self.open_waits, self.begun, self.retriable, self.given_up
        if name in self.open_steps or any(name in table for table in tables):
            return True
        inner = *self.entries.values(), *self.begun.values(), *self.open_waits.values()
        return any(name in each.origin.within for each in inner)

    def questions(self) -> list[Wait]:
        """Those that are open, and were not given up."""
        waits = self.open_waits.values()
        return [wait for wait in waits if wait.kind == "answer" and wait.name not in self.given_up]

    def stands(self, name: str, origin: Origin) -> bool:
        """Whether no retry runs that failure again. Within a step that is over, none does."""
        return any(
            each in self.standing
            or each in self.given_up
            or (each in self.entries and self.entries[each].outcome == "done")
            for each in (name, *origin.within)
        )


class Partial(msgspec.Struct, frozen=True, gc=False):
    """A partial event, with the step that emitted it and the intent of its run."""

    position: int
    digest: bytes | None
    step: str | None
    intent_id: str
    event_id: str


class Stream(msgspec.Struct, gc=False):
    """A work item's partial events that count: for good, or by step while their try lasts."""

    kept: list[Partial] = []
    provisional: dict[str | None, list[Partial]] = {}


class Mail(msgspec.Struct, gc=False):
    """A graph's part in messages."""

    # By position, each with its place in its queue.
    waiting: dict[int, tuple[Posted, int]] = {}
    # By the position of a `received`: the place that its message had, and the post that is owed.
    places: dict[int, int] = {}
    to_return: dict[int, Posted] = {}
    # Copies of topics' messages that have gone on from here, so that no work needs them.
    passed_on: set[int] = set()
    # The work that has ever asked for one, and the same by the position of each such wait.
    receivers: dict[str, None] = {}
    work_of_wait: dict[int, str] = {}
