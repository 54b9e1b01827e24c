"""Bringing one work item in line with the log: stops, an earlier host's attempt, the frontier.

A review looks at where things stand, not at what happened, so it is always safe to repeat.
"""

from ...projections.state.nodes import Claim, Node
from ...projections.state.phases import CLAIMED_UNAVAILABLE, STARTABLE, STOPPING, UNAVAILABLE
from ..protocol.commands import WindUp
from ..protocol.messages import StopSession
from . import attempts, permits
from .state import ActiveAttempt, Context, Drive


def review_changes(context: Context, drive: Drive) -> None:
    nodes = drive.state.nodes
    while drive.to_review:
        work_ids = list(drive.to_review)
        drive.to_review.clear()
        for work_id in work_ids:
            active = drive.attempts.get(work_id)
            if active is None:
                _review_idle(context, drive, nodes[work_id])
            elif active.stage in ("running", "inspecting") and active.claim is not None:
                _review_active(context, drive, active, active.claim)


def _review_active(context: Context, drive: Drive, active: ActiveAttempt, claim: Claim) -> None:
    if not claim.open or claim.attempt != active.attempt:
        # The host ended it through the store. Only its own runtime's terminal means it is over.
        if claim.stage != "ended":
            context.effects.append(StopSession(claim.event.session_id, "the attempt was ended"))
        context.forget_attempt(active)
        return
    withdrawn = attempts.is_withdrawn(active.node)
    if withdrawn and claim.state != "cancelled":
        _wind_up(context, drive, active.node, run_has_ended=False)
    if active.stage == "inspecting" or active.finished:
        return
    if not active.holds_slot:
        if drive.state.paused and not withdrawn:
            context.clear_timer(active)
        elif withdrawn or not active.timer:
            attempts.await_straggler(context, active)
    elif withdrawn:
        attempts.signal(context, active, "stop")
    elif drive.state.paused:
        attempts.signal(context, active, "pause")


def _review_idle(context: Context, drive: Drive, node: Node) -> None:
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
            if not context.settings.prepares_inline:
                permits.await_adoption(context, drive)
    elif node.phase == STOPPING:
        _wind_up(context, drive, node, run_has_ended=True)


def forget_backoff(context: Context, drive: Drive, work_id: str) -> None:
    timer = drive.backoffs.pop(work_id, 0)
    if timer:
        context.delays.cancel(timer)
        drive.timed_backoffs -= 1


def _is_due(context: Context, drive: Drive, node: Node) -> bool:
    last_rearm = node.claim.last_rearm if node.claim else None
    if last_rearm is None or last_rearm.event.due is None:
        return True
    work_id = node.work_id
    if work_id not in drive.backoffs:
        # A clock that stepped back must not make the wait longer than it was meant to be.
        remaining = min(last_rearm.event.due - context.settings.clock(), last_rearm.event.delay)
        if remaining <= 0:
            return True

        def become_due() -> None:
            drive.backoffs[work_id] = 0
            drive.timed_backoffs -= 1
            drive.to_review[work_id] = None

        drive.backoffs[work_id] = context.delay(remaining, drive, become_due)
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
    context.propose(drive, WindUp(work_id, run_has_ended), on_reply)
