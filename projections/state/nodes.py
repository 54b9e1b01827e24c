"""The state of one work item.

Nodes name each other by id and never point at each other. With no cycles they can stay out of the
garbage collector's sight, which spares the host long pauses on large graphs.
"""

from typing import Literal

import msgspec

from ...eventlog.events import AttemptRearmed, IntentClaimed, RuntimeEvent, WaitKind, WorkAdded
from .lifecycle import OPEN_STAGES, TRANSITIONS, ClaimState, Stage, Trigger, claim_state
from .phases import OPEN, SKIPPED, WAITING

WorkStatus = Literal["requested", "stopped", "superseded"]
StopOutcome = Literal["stopped", "already_terminal", "cancelled_before_runtime"]


class Ref(msgspec.Struct, frozen=True, gc=False):
    """A record, with what it takes to name its owner and to read its content."""

    event: RuntimeEvent
    position: int
    claimed: IntentClaimed


class Setback(msgspec.Struct, frozen=True, gc=False):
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
    setback: Setback | None = None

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
    # "doubted": what its claim read may change. "outdated": it has, and `reopened` comes next.
    # "dropped": its source no longer gives its key, or its parent no longer calls it.
    staleness: Literal["doubted", "outdated", "dropped"] | None = None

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


class Entry(msgspec.Struct, frozen=True, gc=False):
    """A step, wait, sleep or call that has ended. A call's `position` is where it was opened."""

    kind: Literal["step"] | WaitKind
    outcome: Literal["done", "failed", "timed_out"]
    position: int
    digest: bytes | None = None
    fatal: bool = False
    retry_after: float | None = None
    children: dict[str, ChildResult] | ChildFailure | None = None
    # Of a step: the keys that were emitted while it ran.
    keys: tuple[str, ...] = ()


class Wait(msgspec.Struct, gc=False):
    """A wait, sleep or call that a run opened. `digest` is that of what people are asked."""

    work_id: str
    name: str
    kind: WaitKind
    position: int
    since: float
    deadline: float | None
    digest: bytes | None
    children: tuple[str, ...]
    unsettled_children: int = 0
    # Of a call: the graph's position when it ended, and whether a child is being redone since.
    ended_at: int = 0
    is_doubted: bool = False


class Journal(msgspec.Struct, gc=False):
    """What a work item has done inside its runs, by name. It outlives attempts and retries."""

    entries: dict[str, Entry] = {}
    open_waits: dict[str, Wait] = {}
    # All calls, open or ended.
    calls: dict[str, Wait] = {}
    # Answers that no run has asked for yet.
    early_answers: dict[str, Entry] = {}
    # Steps with replay="confirm" that began and did not end.
    open_steps: dict[str, None] = {}
    # What the last attempt suspended for.
    awaited: tuple[str, ...] = ()
    # Entries past this position followed from a child's result that has changed since.
    valid_until: int | None = None
