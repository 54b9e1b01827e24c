"""The state of one work item.

Nodes name each other by id and never point at each other. With no cycles they can stay out of the
garbage collector's sight, which spares the host long pauses on large graphs.
"""

from typing import Literal

import msgspec

from ...eventlog.events import AttemptRearmed, IntentClaimed, RuntimeEvent, WorkAdded
from .phases import OPEN, WAITING

WorkStatus = Literal["requested", "stopped", "superseded"]
ClaimState = Literal["claimed", "executing", "cancelled"]


class Ref(msgspec.Struct, frozen=True, gc=False):
    """A record, with what it takes to name its owner and to read its content."""

    event: RuntimeEvent
    position: int
    claimed: IntentClaimed


class Setback(msgspec.Struct, frozen=True, gc=False):
    """The latest attempt that ended with no terminal, and the tallies up to it."""

    event: AttemptRearmed
    position: int
    failures: int
    losses: int


class Claim(msgspec.Struct, gc=False):
    event: IntentClaimed
    position: int
    state: ClaimState = "claimed"
    attempt: int = 0
    # Of the open attempt.
    begun_position: int = 0
    begun_time: float = 0.0
    # An attempt has begun and its end is not in the log.
    open: bool = False
    terminal: Ref | None = None
    setback: Setback | None = None
    needs_confirm: bool = False
    # A person confirmed or resolved the current attempt.
    decided: bool = False


class Item(msgspec.Struct, frozen=True, gc=False):
    """One key of `each` work. `order` is the position of the emit that first named the key."""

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
    # Inputs that have not ended, and inputs that ended badly.
    missing: int = 0
    bad: int = 0
    dependents: tuple[str] | list[str] | None = None
    claim: Claim | None = None

    @property
    def is_group(self) -> bool:
        return self.spec.each is not None and self.item is None

    @property
    def operator_owner(self) -> str:
        return self.spec.operator or self.work_id
