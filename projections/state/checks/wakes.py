"""Supervisor wakes: their transitions, and the commands that make them."""

from collections.abc import Collection

from ....eventlog.errors import GraphError
from ....eventlog.events import (
    WakeAttemptBegun,
    WakeAttemptCompleted,
    WakeClaimed,
    WakeEvent,
    WakeExhausted,
    WakeSuperseded,
)
from ..ledger import Ledger
from ..wakes import Wake
from .draft import Draft, inconsistent

# The statuses from which each event may come.
_FROM: dict[type, tuple[str, ...]] = {
    WakeAttemptBegun: ("pending", "retryable_failed"),
    WakeAttemptCompleted: ("running", "waiting_permission"),
    WakeExhausted: ("retryable_failed",),
    WakeSuperseded: ("pending", "running", "waiting_permission", "retryable_failed"),
}


def check_wake_event(ledger: Ledger, event: WakeEvent) -> None:
    if isinstance(event, WakeClaimed):
        if event.wake_id in ledger.wakes.by_id:
            raise inconsistent(f"wake {event.wake_id!r} is claimed twice")
        return
    wake = find_wake(ledger, event.wake_id)
    if wake.status not in _FROM[type(event)]:
        raise _conflict(wake, f"it is {wake.status}")
    if isinstance(event, WakeAttemptBegun) and event.attempt_id in wake.attempts:
        raise inconsistent(f"wake {event.wake_id!r} repeats an attempt id")
    if isinstance(event, WakeAttemptCompleted):
        if event.attempt_id != wake.current_attempt:
            raise _conflict(wake, f"{event.attempt_id!r} is not its current attempt")
        if event.covers > ledger.position:
            raise _conflict(wake, f"position {event.covers} is past the graph's last event")


def claim_wake(draft: Draft, event: WakeClaimed) -> bool:
    stored = draft.ledger.wakes.by_id.get(event.wake_id)
    if stored is None:
        draft.append(event)
    elif stored.claimed != event:
        raise _conflict(stored, "it was claimed with another root session or reason")
    return stored is None


def begin_wake_attempt(draft: Draft, event: WakeAttemptBegun, max_attempts: int | None) -> bool:
    """Whether this call acquired the wake."""
    wake = find_wake(draft.ledger, event.wake_id)
    acquires = (
        event.attempt_id not in wake.attempts
        and wake.status in _FROM[WakeAttemptBegun]
        and (max_attempts is None or len(wake.attempts) < max_attempts)
    )
    if acquires:
        draft.append(event)
    return acquires


def complete_wake_attempt(draft: Draft, event: WakeAttemptCompleted, error: bytes | None) -> bool:
    if find_wake(draft.ledger, event.wake_id).attempts.get(event.attempt_id) == event.outcome:
        return False
    draft.append(event, error)
    return True


def exhaust_wake(draft: Draft, event: WakeExhausted) -> bool:
    if find_wake(draft.ledger, event.wake_id).status == "exhausted":
        return False
    draft.append(event)
    return True


def supersede_open_wakes(
    draft: Draft, reason: str, root_session_ids: Collection[str] | None = None
) -> int:
    wake_ids = [
        wake_id
        for wake_id, wake in draft.ledger.wakes.open.items()
        if root_session_ids is None or wake.claimed.root_session_id in root_session_ids
    ]
    for wake_id in wake_ids:
        draft.append(WakeSuperseded(wake_id, reason))
    return len(wake_ids)


def find_wake(ledger: Ledger, wake_id: str) -> Wake:
    wake = ledger.wakes.by_id.get(wake_id)
    if wake is None:
        raise GraphError(
            "wake_not_found", f"graph {ledger.graph_id!r} has no wake {wake_id!r}. Claim it first."
        )
    return wake


def _conflict(wake: Wake, problem: str) -> GraphError:
    return GraphError(
        "wake_conflict",
        f"wake {wake.claimed.wake_id!r} cannot change that way: {problem}. Read it again.",
    )
