"""Supervisor wakes: which transitions they allow."""

from ....eventlog.errors import GraphError
from ....eventlog.events import (
    WakeAttemptBegun,
    WakeAttemptCompleted,
    WakeClaimed,
    WakeEvent,
    WakeExhausted,
    WakeSuperseded,
)
from ..graph import GraphState
from ..wakes import Wake
from .refusals import inconsistent

# The statuses from which each event may come.
ALLOWED_FROM: dict[type, tuple[str, ...]] = {
    WakeAttemptBegun: ("pending", "retryable_failed"),
    WakeAttemptCompleted: ("running", "waiting_permission"),
    WakeExhausted: ("retryable_failed",),
    WakeSuperseded: ("pending", "running", "waiting_permission", "retryable_failed"),
}


def check_wake_event(state: GraphState, event: WakeEvent) -> None:
    if isinstance(event, WakeClaimed):
        if event.wake_id in state.wakes.by_id:
            raise inconsistent(f"wake {event.wake_id!r} is claimed twice")
        return
    wake = find_wake(state, event.wake_id)
    if wake.status not in ALLOWED_FROM[type(event)]:
        raise wake_conflict(wake, f"it is {wake.status}")
    if isinstance(event, WakeAttemptBegun) and event.attempt_id in wake.attempts:
        raise inconsistent(f"wake {event.wake_id!r} repeats an attempt id")
    if isinstance(event, WakeAttemptCompleted):
        if event.attempt_id != wake.current_attempt:
            raise wake_conflict(wake, f"{event.attempt_id!r} is not its current attempt")
        if event.covers > state.position:
            raise wake_conflict(wake, f"position {event.covers} is past the graph's last event")


def find_wake(state: GraphState, wake_id: str) -> Wake:
    wake = state.wakes.by_id.get(wake_id)
    if wake is None:
        raise GraphError(
            "wake_not_found", f"graph {state.graph_id!r} has no wake {wake_id!r}. Claim it first."
        )
    return wake


def wake_conflict(wake: Wake, problem: str) -> GraphError:
    return GraphError(
        "wake_conflict",
        f"wake {wake.claimed.wake_id!r} cannot change that way: {problem}. Read it again.",
    )
