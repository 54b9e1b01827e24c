"""Bringing one work item in line with the log: stops first, then orphans, then the frontier.

A review looks at where things stand, not at what happened, so it is always safe to repeat.
"""

from functools import partial

from ...projections.state.checks.runtime import wind_up
from ...projections.state.nodes import Claim, Node
from ...projections.state.phases import CLAIMED_UNAVAILABLE, STARTABLE, STOPPING, UNAVAILABLE
from . import attempts
from .messages import StopSession
from .state import Context, Drive, Flight


def review_changes(context: Context, drive: Drive) -> None:
    nodes = drive.progress.nodes
    while drive.to_review:
        work_ids = list(drive.to_review)
        drive.to_review.clear()
        for work_id in work_ids:
            flight = drive.flights.get(work_id)
            if flight is None:
                _review_grounded(context, drive, nodes[work_id])
            elif flight.stage in ("running", "inspecting") and flight.claim is not None:
                _review_flight(context, drive, flight, flight.claim)


def _review_flight(context: Context, drive: Drive, flight: Flight, claim: Claim) -> None:
    if not claim.open or claim.attempt != flight.attempt:
        # The host ended it through the store. Only its own runtime's terminal means it is over.
        if claim.terminal is None or claim.decided:
            context.effects.append(StopSession(claim.event.session_id, "the attempt was ended"))
        context.land(flight)
        return
    withdrawn = attempts.is_withdrawn(flight.node)
    if withdrawn and claim.state != "cancelled":
        _wind_up(context, drive, flight.node, run_has_ended=False)
    if flight.stage == "inspecting" or flight.finished:
        return
    if not flight.holds_slot:
        if drive.progress.paused and not withdrawn:
            context.clear_timer(flight)
        elif withdrawn or not flight.timer:
            attempts.await_straggler(context, flight)
    elif withdrawn:
        attempts.signal(context, flight, "stop")
    elif drive.progress.paused:
        attempts.signal(context, flight, "pause")


def _review_grounded(context: Context, drive: Drive, node: Node) -> None:
    claim = node.claim
    if node.phase in STARTABLE:
        if node.phase in (UNAVAILABLE, CLAIMED_UNAVAILABLE) and context.lacks_agent(node):
            drive.frontier.discard(node)  # No wake-up of this system can change that.
        elif node.work_id not in drive.set_aside and _is_due(context, drive, node):
            drive.frontier.add(node)
        return
    drive.frontier.discard(node)
    if drive.backoffs:
        forget_backoff(context, drive, node.work_id)
    if claim is not None and claim.open:
        if not context.closing and node.work_id not in drive.winding_up:
            attempts.inquire(context, drive, node, claim)
    elif node.phase == STOPPING:
        _wind_up(context, drive, node, run_has_ended=True)


def forget_backoff(context: Context, drive: Drive, work_id: str) -> None:
    timer = drive.backoffs.pop(work_id, 0)
    if timer:
        context.timers.cancel(timer)
        drive.timed_backoffs -= 1


def _is_due(context: Context, drive: Drive, node: Node) -> bool:
    setback = node.claim.setback if node.claim else None
    if setback is None or setback.event.due is None:
        return True
    work_id = node.work_id
    if work_id not in drive.backoffs:
        # A clock that stepped back must not make the wait longer than it was meant to be.
        remaining = min(setback.event.due - context.settings.clock(), setback.event.delay)
        if remaining <= 0:
            return True

        def become_due() -> None:
            drive.backoffs[work_id] = 0
            drive.timed_backoffs -= 1
            drive.to_review[work_id] = None

        drive.backoffs[work_id] = context.after(remaining, drive, become_due)
        drive.timed_backoffs += 1
    return not drive.backoffs[work_id]


def _wind_up(context: Context, drive: Drive, node: Node, run_has_ended: bool) -> None:
    work_id = node.work_id
    if work_id in drive.winding_up:
        return

    def on_reply(_: object) -> None:
        drive.winding_up.remove(work_id)
        drive.to_review[work_id] = None

    drive.winding_up.add(work_id)
    context.propose(drive, partial(wind_up, work_id=work_id, run_has_ended=run_has_ended), on_reply)
