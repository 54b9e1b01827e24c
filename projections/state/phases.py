"""The phases of a work item, and what each means to dependents, to users and to the index."""

from typing import Literal, NamedTuple

State = Literal["pending", "running", "completed", "failed", "stopped", "superseded", "skipped"]

# How work looks as an input. DOOMED work has not ended, but lies behind a failure or a stop.
OPEN, GOOD, BAD, DOOMED, SKIP = OUTCOME_KINDS = range(5)


class Meaning(NamedTuple):
    """`moved_by` says what takes work out of the phase: a drive, something else, or nothing."""

    state: State
    outcome: int
    reason: str | None
    moved_by: Literal["drive", "other", "nothing"]


MEANINGS: list[Meaning] = []


def _phase(
    state: State, outcome: int, reason: str | None, moved_by: Literal["drive", "other", "nothing"]
) -> int:
    """A plain integer, since the fold compares phases for every event."""
    MEANINGS.append(Meaning(state, outcome, reason, moved_by))
    return len(MEANINGS) - 1


WAITING = _phase("pending", OPEN, "input_not_committed", "other")
BLOCKED = _phase("pending", DOOMED, "upstream_failed", "other")
APPROVAL = _phase("pending", OPEN, "approval_required", "other")
READY = _phase("pending", OPEN, None, "drive")
UNAVAILABLE = _phase("pending", OPEN, "operator_provision_unavailable", "drive")
# `each` work that ended without its whole source, or with a stopped item.
CUT_SHORT = _phase("pending", BAD, "upstream_failed", "other")
CLAIMED = _phase("pending", OPEN, None, "drive")
CLAIMED_UNAVAILABLE = _phase("pending", OPEN, "operator_provision_unavailable", "drive")
CONFIRM = _phase("pending", OPEN, "replay_confirm_required", "other")
RUNNING = _phase("running", OPEN, None, "drive")
# Withdrawn, with a claim that is not yet wound up.
STOPPING = _phase("stopped", OPEN, None, "drive")
COMPLETED = _phase("completed", GOOD, None, "nothing")
FAILED = _phase("failed", BAD, None, "nothing")
STOPPED = _phase("stopped", BAD, None, "nothing")
SUPERSEDED = _phase("superseded", OPEN, None, "nothing")
SKIPPED = _phase("skipped", SKIP, None, "nothing")
# An item whose key its source no longer gives, or a child that its parent no longer calls.
DROPPED = _phase("superseded", OPEN, None, "nothing")
NOT_DUE = _phase("pending", OPEN, "not_due", "other")
ASKING = _phase("pending", OPEN, "answer_required", "other")
SLEEPING = _phase("pending", OPEN, "not_due", "other")
CALLING = _phase("pending", OPEN, "children_running", "other")
# Each wake-up tries it again, since the code may have been rolled back.
PATH_CHANGED = _phase("pending", OPEN, "path_changed", "drive")
RECEIVING = _phase("pending", OPEN, "message_awaited", "other")

PHASES = range(len(MEANINGS))
STATES: tuple[State, ...] = tuple(meaning.state for meaning in MEANINGS)
OUTCOMES = tuple(meaning.outcome for meaning in MEANINGS)

UNCLAIMED = (WAITING, BLOCKED, APPROVAL, READY, UNAVAILABLE, CUT_SHORT, NOT_DUE)
CLAIMABLE = (READY, UNAVAILABLE)
BEGINNABLE = (CLAIMED, CLAIMED_UNAVAILABLE, PATH_CHANGED)
STARTABLE = (*CLAIMABLE, *BEGINNABLE)
SUSPENDED = (ASKING, SLEEPING, CALLING, RECEIVING)
ENDED = (COMPLETED, FAILED, STOPPED, SKIPPED)


def deferred_reason(
    phase: int, closed: bool, limited: bool, over_budget: bool = False
) -> str | None:
    if closed and phase in UNCLAIMED:
        return "graph_closed"
    if over_budget and phase in (READY, CLAIMED):
        return "budget_exhausted"
    if limited and phase == READY:
        return "activation_limit"
    return MEANINGS[phase].reason
