"""The phases of a work item, and what each means to dependents, to users and to the index."""

from typing import Literal

State = Literal["pending", "running", "completed", "failed", "stopped", "superseded"]

# Plain integers, since the fold compares them for every event.
WAITING = 0  # An input has not ended.
BLOCKED = 1  # An input failed or was stopped.
APPROVAL = 2
READY = 3
UNAVAILABLE = 4  # Ready, but the executor gave it no operator.
CUT_SHORT = 5  # `each` work that ended without its whole source or with a stopped item.
CLAIMED = 6  # Its next attempt may begin.
CLAIMED_UNAVAILABLE = 7
CONFIRM = 8  # Its last attempt has an unknown outcome, and a person must decide.
RUNNING = 9
STOPPING = 10  # Withdrawn, with a claim that is not yet wound up.
COMPLETED = 11
FAILED = 12
STOPPED = 13
SUPERSEDED = 14
PHASES = range(15)

UNCLAIMED = (WAITING, BLOCKED, APPROVAL, READY, UNAVAILABLE, CUT_SHORT)
CLAIMABLE = (READY, UNAVAILABLE)
BEGINNABLE = (CLAIMED, CLAIMED_UNAVAILABLE)
STARTABLE = (*CLAIMABLE, *BEGINNABLE)

# How work looks as an input.
OPEN, GOOD, BAD = 0, 1, 2
OUTCOMES = tuple(
    GOOD if phase == COMPLETED else BAD if phase in (FAILED, STOPPED, CUT_SHORT) else OPEN
    for phase in PHASES
)

_STATES: dict[int, State] = {
    RUNNING: "running",
    COMPLETED: "completed",
    FAILED: "failed",
    STOPPED: "stopped",
    SUPERSEDED: "superseded",
}
STATES: tuple[State, ...] = tuple(_STATES.get(phase, "pending") for phase in PHASES)

_REASONS = {
    WAITING: "input_not_committed",
    BLOCKED: "upstream_failed",
    CUT_SHORT: "upstream_failed",
    APPROVAL: "approval_required",
    UNAVAILABLE: "operator_provision_unavailable",
    CLAIMED_UNAVAILABLE: "operator_provision_unavailable",
    CONFIRM: "replay_confirm_required",
}


def deferred_reason(phase: int, closed: bool, limited: bool) -> str | None:
    if closed and phase in UNCLAIMED:
        return "graph_closed"
    if limited and phase == READY:
        return "activation_limit"
    return _REASONS.get(phase)
