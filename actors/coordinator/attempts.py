"""An attempt's life: its launch or adoption, what it reports, being stopped, and how it ends."""

from functools import partial

from ...eventlog.events import TERMINALS, AttemptRearmed, RearmCause, RetryPolicy
from ...eventlog.payloads import digest_of
from ...projections.content.failures import Failure
from ...projections.content.reports import TERMINAL_EVENT_ID, Report, encode_report
from ...projections.state.checks.runtime import commit_runtime_event, runtime_event, wind_up
from ...projections.state.inputs import claimed_inputs
from ...projections.state.nodes import Claim, Node, Ref
from ..store.transaction import Command
from .messages import Inspect, Inspection, Launch, Reported, StopSession, Task
from .state import Context, Drive, Flight, StopCause

INSPECT_AGAIN_SECONDS = 1.0
# A pause asks for no haste, so a run that it interrupted gets this many times the usual grace.
PAUSE_PATIENCE = 10

_STOP_REASONS = {
    "stop": "the work was stopped",
    "timeout": "the attempt timed out",
    "pause": "the graph was paused",
    "close": "the system is closing",
}


def launch(context: Context, flight: Flight, claim: Claim) -> None:
    """Its begin is durable."""
    context.slots.unplan_start(flight.node.spec.agent)
    flight.claim, flight.attempt, flight.stage = claim, claim.attempt, "running"
    if context.closing or flight.drive.progress.paused or is_withdrawn(flight.node):
        _rearm(context, flight, claim, "undispatched")
        return
    context.slots.count_start(flight.node.spec.agent, context.now)
    context.effects.append(Launch(_task(flight, claim)))
    flight.drive.to_review.pop(flight.node.work_id, None)  # The lines above were its review.
    if flight.node.spec.timeout is not None:
        _watch_timeout(context, flight, 0.0)


def inquire(context: Context, drive: Drive, node: Node, claim: Claim) -> None:
    """The log shows an open attempt that this process did not start."""
    flight = context.take_off(drive, node, "inspecting")
    flight.claim, flight.attempt = claim, claim.attempt
    drive.frontier.occupy_operator(node)
    context.effects.append(Inspect(_task(flight, claim)))


def on_inspected(context: Context, flight: Flight, inspection: Inspection) -> None:
    claim = flight.claim
    if flight.stage != "inspecting" or claim is None:
        return
    if inspection == "unknown":
        _rearm(context, flight, claim, "lost")
    elif inspection == "cannot_tell":
        ask_again = Inspect(_task(flight, claim))
        context.set_timer(flight, INSPECT_AGAIN_SECONDS, lambda: context.effects.append(ask_again))
    else:
        flight.stage, flight.finished = "running", inspection == "finished"
        flight.drive.to_review[flight.node.work_id] = None
        if not flight.finished:
            _watch_timeout(context, flight, context.settings.clock() - claim.begun_time)


def on_reported(context: Context, flight: Flight, message: Reported) -> None:
    claim, report = flight.claim, message.report
    if flight.stage not in ("running", "inspecting") or claim is None:
        context.answer(message.receipt)
    elif report is not None and report.facet not in TERMINALS:
        if flight.stop_cause is None or report.facet == "noted":
            on_reply = None if message.receipt is None else partial(context.answer, message.receipt)
            context.propose(flight.drive, _commit(flight, claim, report), on_reply)
        else:
            context.answer(message.receipt)
    elif flight.stop_cause == "timeout":
        error = Failure("TimeoutError", f"the attempt took over {flight.node.spec.timeout:g} s")
        report = encode_report(TERMINAL_EVENT_ID, "failed", error)
        _fail(context, flight, claim, report, "timeout", message.receipt)
    elif flight.stop_cause is not None:
        # A run that was told to stop may have cut its answer short, so the answer is refused.
        _rearm(context, flight, claim, "interrupted", message.receipt)
    elif report is None:
        _rearm(context, flight, claim, "lost", message.receipt)
    elif report.facet == "failed":
        _fail(context, flight, claim, report, "failed", message.receipt)
    else:
        _finish(context, flight, claim, report, message.receipt)


def signal(context: Context, flight: Flight, cause: StopCause) -> None:
    """Tell a running attempt to stop, once. It keeps its slot until it ends or is overdue."""
    if flight.stop_cause is None and flight.claim is not None:
        flight.stop_cause = cause
        context.effects.append(StopSession(flight.claim.event.session_id, _STOP_REASONS[cause]))
        context.set_timer(flight, context.settings.stop_grace, partial(_overdue, context, flight))


def await_straggler(context: Context, flight: Flight) -> None:
    """A run outlived the pause that interrupted it, and its work is wanted again, or stopped."""
    patience = 0.0 if is_withdrawn(flight.node) else PAUSE_PATIENCE * context.settings.stop_grace
    context.set_timer(flight, patience, partial(_abandon, context, flight))


def is_withdrawn(node: Node) -> bool:
    return node.status != "requested" or (
        node.claim is not None and node.claim.state == "cancelled"
    )


def backoff(policy: RetryPolicy, earlier_failures: int) -> float:
    try:
        return min(policy.delay * policy.factor**earlier_failures, policy.max_delay)
    except OverflowError:
        return policy.max_delay if policy.delay else 0.0


def _watch_timeout(context: Context, flight: Flight, elapsed: float) -> None:
    timeout = flight.node.spec.timeout
    if timeout is not None:
        remaining = timeout - max(elapsed, 0.0)
        context.set_timer(flight, remaining, partial(signal, context, flight, "timeout"))


def _overdue(context: Context, flight: Flight) -> None:
    if flight.stop_cause in ("pause", "close") and not is_withdrawn(flight.node):
        flight.timer = 0
        context.release_slot(flight)
        flight.drive.to_review[flight.node.work_id] = None
    else:
        _abandon(context, flight)


def _abandon(context: Context, flight: Flight) -> None:
    """Another attempt would run beside this one, so there is none unless a person asks."""
    if flight.claim is not None and flight.stop_cause is not None:
        error = Failure(
            "TimeoutError" if flight.stop_cause == "timeout" else "StuckRun",
            f"{_STOP_REASONS[flight.stop_cause]}, but its thread did not return and may still be "
            "running, so it is not retried. Have the agent watch run.cancelled.",
        )
        report = encode_report(TERMINAL_EVENT_ID, "failed", error)
        if flight.node.spec.replay == "confirm":
            # A failure would leave only a retry under a new run id, which may repeat the effect.
            cause = "timeout" if flight.stop_cause == "timeout" else "interrupted"
            _rearm(context, flight, flight.claim, cause, None, report.payload)
        else:
            _finish(context, flight, flight.claim, report)


def _retry_delay(node: Node, claim: Claim, report: Report) -> float | None:
    policy = node.spec.retry
    failures = claim.setback.failures if claim.setback else 0
    if policy is None or report.fatal or failures + 1 >= policy.attempts:
        return None
    return backoff(policy, failures) if report.retry_after is None else report.retry_after


def _fail(
    context: Context,
    flight: Flight,
    claim: Claim,
    report: Report,
    cause: RearmCause,
    receipt: object,
) -> None:
    if cause == "timeout" and flight.node.spec.replay == "confirm":
        _rearm(context, flight, claim, cause, receipt, report.payload)
    elif (delay := _retry_delay(flight.node, claim, report)) is not None:
        _rearm(context, flight, claim, cause, receipt, report.payload, delay)
    else:
        _finish(context, flight, claim, report, receipt)


def _rearm(
    context: Context,
    flight: Flight,
    claim: Claim,
    cause: RearmCause,
    receipt: object = None,
    error: bytes | None = None,
    delay: float = 0.0,
) -> None:
    due = float(context.settings.clock() + delay) if delay else None
    event = AttemptRearmed(claim.event.work_id, flight.attempt, cause, due, delay, digest_of(error))
    _conclude(context, flight, lambda draft: draft.append(event, error), receipt)


def _finish(
    context: Context, flight: Flight, claim: Claim, report: Report, receipt: object = None
) -> None:
    event = runtime_event(flight.drive.graph_id, claim.event, flight.attempt, report)
    payload = report.payload
    _conclude(context, flight, lambda draft: draft.append(event, payload), receipt)
    if report.facet == "completed" and not is_withdrawn(flight.node):
        # It has no position yet. The ticket, negated, stands in until it commits.
        context.outbox[-1].result = Ref(event, -flight.ticket, claim.event), payload


def _conclude(context: Context, flight: Flight, command: Command, receipt: object) -> None:
    if is_withdrawn(flight.node):
        command = partial(wind_up, work_id=flight.node.work_id, run_has_ended=True)

    def on_reply(_: object) -> None:
        context.land(flight)
        context.answer(receipt)

    context.end(flight)
    context.propose(flight.drive, command, on_reply)


def _commit(flight: Flight, claim: Claim, report: Report) -> Command:
    event = runtime_event(flight.drive.graph_id, claim.event, flight.attempt, report)
    return partial(commit_runtime_event, event=event, payload=report.payload)


def _task(flight: Flight, claim: Claim) -> Task:
    drive = flight.drive
    inputs = claimed_inputs(drive.progress, claim.event.inputs) if claim.event.inputs else []
    return Task(flight.ticket, drive.graph_id, flight.node, claim, flight.attempt, inputs)
