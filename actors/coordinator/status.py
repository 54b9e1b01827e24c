"""How a drive ended."""

from collections.abc import Callable
from typing import Literal

import msgspec

from ...projections.content.failures import Failure, ReadPayload
from ...projections.content.reports import UNDISPATCHED_EVENT_ID
from ...projections.content.values import read_failure
from ...projections.content.work import look_up_error
from ...projections.state.deferrals import Deferred, deferral
from ...projections.state.graph import GraphState
from ...projections.state.links import inputs_of
from ...projections.state.nodes import Node, Ref, StopOutcome
from ...projections.state.phases import BAD, DOOMED, FAILED, STARTABLE

Status = Literal["cancelled", "failed", "stale", "limit_reached", "waiting", "reconciled"]


class DriveResult(msgspec.Struct, frozen=True):
    """`stops` says what stopping or replacing did to each such work item."""

    status: Status
    failures: dict[str, Failure]
    deferred: dict[str, Deferred]
    stops: dict[str, StopOutcome]
    supervisor_error: Failure | None


def look_up_result(
    state: GraphState,
    read: ReadPayload,
    *,
    out_of_turns: bool = False,
    stale: bool = False,
) -> Callable[[], DriveResult]:
    """The result as things stand. The errors' text is read when the returned function is called."""
    errors: dict[str, Callable[[], Failure | None]] = {}
    deferred: dict[str, Deferred] = {}
    stops = state.stops.copy()
    wakes = state.wakes
    exhausted = wakes.exhausted and not state.closed
    failed = out_of_turns or exhausted
    settled = _settled_behind_failures(state)
    for node in state.incomplete.values():
        waits = deferral(state, node)
        if waits is not None:
            deferred[node.work_id] = waits
        if node.phase == FAILED and not node.is_group:
            errors[node.work_id] = look_up_error(state, node, read)
            failed = failed or not (node.work_id in settled or _is_taken_in(state, node))
        elif node.work_id in state.dispatch_errors and node.phase in STARTABLE and not waits:
            errors[node.work_id] = look_up_error(state, node, read)
            failed = True
    reasons = {waits.reason for name, waits in deferred.items() if name not in settled}
    reasons.discard("graph_closed")
    ranked: list[tuple[Status, object]] = [
        ("cancelled", state.paused),
        ("failed", failed),
        ("stale", stale),
        ("limit_reached", "activation_limit" in reasons),
        ("waiting", reasons),
    ]
    applying: list[Status] = [status for status, applies in ranked if applies]
    status = applying[0] if applying else "reconciled"
    turn_error, turns = wakes.last_error, wakes.turns

    def load() -> DriveResult:
        supervisor_error = None
        if exhausted and turn_error is not None:
            supervisor_error = read_failure(read, *turn_error)
        elif out_of_turns:
            message = f"the supervisor has had its {turns} turns. Call graph.wake() for more."
            supervisor_error = Failure("OutOfTurns", message)
        failures = {work_id: error for work_id, get in errors.items() if (error := get())}
        return DriveResult(status, failures, deferred, stops, supervisor_error)

    return load


def _settled_behind_failures(state: GraphState) -> set[str]:
    """Doomed work that an all_settled join or a parent has taken in, and the failures behind it."""
    reached = [node for node in state.incomplete.values() if _is_settled(state, node)]
    settled = {node.work_id for node in reached}
    for node in reached:
        if node.outcome == DOOMED or node.is_group:
            for cause in map(state.latest, inputs_of(state, node)):
                if cause.outcome in (BAD, DOOMED) and cause.work_id not in settled:
                    settled.add(cause.work_id)
                    reached.append(cause)
    return settled


def _is_settled(state: GraphState, node: Node) -> bool:
    """Under its own id, or that of work which it replaces."""
    if node.outcome not in (BAD, DOOMED):
        return False
    while not _is_settled_as(state, node):
        if node.work_id not in state.stands_in_for:
            return False
        node = state.nodes[state.stands_in_for[node.work_id]]
    return True


def _is_settled_as(state: GraphState, node: Node) -> bool:
    if node.work_id in state.call_of:  # Its parent may yet catch the failure, or fails itself.
        return True
    return node.outcome == DOOMED and any(
        (reader := state.nodes[work_id]).spec.join == "all_settled"
        and reader.spec.settles_doomed
        and reader.work_id != node.spec.work_id
        and (
            _can_be_claimed(state, reader)
            if reader.claim is None
            else (reader.claim.position, node.work_id) not in state.doomed_unread
        )
        for work_id in node.dependents
    )


def _is_taken_in(state: GraphState, failed: Node) -> bool:
    """Whether all_settled work has this failure among its inputs, directly or through a join."""
    terminal = failed.claim and failed.claim.terminal
    if terminal is None or terminal.event.event_id == UNDISPATCHED_EVENT_ID:
        return False  # A fault of the drive, and not of the work.
    reached, seen = [failed], {failed.work_id}
    for node in reached:
        if node.work_id in state.stands_in_for:
            reached.append(state.nodes[state.stands_in_for[node.work_id]])
        for work_id in node.dependents:
            dependent = state.nodes[work_id]
            is_own_group = node.item is not None and work_id == node.spec.work_id
            settles = dependent.spec.join == "all_settled" and not is_own_group
            if settles and _reads(state, dependent, terminal):
                return True
            if dependent.is_group and work_id not in seen:
                seen.add(work_id)
                reached.append(dependent)
    return False


def _reads(state: GraphState, dependent: Node, terminal: Ref) -> bool:
    """Whether its claim holds this very failure, or it can still be claimed."""
    if dependent.claim is None:
        return _can_be_claimed(state, dependent)
    # A claim is made after its inputs, and a later retry or replacement has a later terminal.
    return terminal.position < dependent.claim.position


def _can_be_claimed(state: GraphState, node: Node) -> bool:
    """A group has no claim of its own, so a finish does not shut it out."""
    return node.status == "requested" and (node.is_group or not state.closed)
