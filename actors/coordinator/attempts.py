"""An attempt's life: its launch or adoption, what it reports, being stopped, and how it ends."""

from functools import partial

import msgspec

from ...eventlog import events as ev
from ...eventlog.errors import GraphError
from ...eventlog.events import TERMINALS, AttemptRearmed, RearmCause
from ...eventlog.payloads import digest_of
from ...projections.content.failures import Failure
from ...projections.content.journal import copy_journal
from ...projections.content.reports import (
    TERMINAL_EVENT_ID,
    UNDISPATCHED_EVENT_ID,
    Report,
    encode_report,
    runtime_event,
)
from ...projections.state.checks.claims import run_ended
from ...projections.state.inputs import claimed_inputs, stop_reasons
from ...projections.state.lifecycle import CANCELLED_STAGES
from ...projections.state.nodes import Claim, Node, Ref
from ..protocol import commands as c
from ..protocol import run_messages as rq
from ..protocol.messages import Inspect, Inspection, Launch, Reported, StopSession, Task
from . import outcomes
from .state import ActiveAttempt, Context, Drive, Proposal, StopCause

INSPECT_AGAIN_SECONDS = 1.0
# A pause asks for no haste, so a run that it interrupted gets this many times the usual grace.
PAUSE_PATIENCE = 10

_STOP_REASONS = {
    "stop": "the work was stopped",
    "timeout": "the attempt timed out",
    "pause": "the graph was paused",
    "close": "the system is closing",
}


def launch(context: Context, active: ActiveAttempt, claim: Claim) -> None:
    """Hand an attempt whose begin is durable to the executor, unless it is no longer wanted."""
    active.claim, active.attempt, active.stage = claim, claim.attempt, "running"
    if context.closing or active.drive.state.paused or is_withdrawn(active.node):
        _rearm(context, active, claim, "undispatched")
        return
    context.effects.append(Launch(_task(context, active, claim)))
    active.drive.to_review.pop(active.node.work_id, None)  # The lines above were its review.


def inquire(context: Context, drive: Drive, node: Node, claim: Claim) -> None:
    """Ask the executor about an open attempt that this process did not start."""
    active = context.start_attempt(drive, node, "inspecting")
    active.claim, active.attempt = claim, claim.attempt
    drive.frontier.occupy_operator(node)
    context.effects.append(Inspect(_task(context, active, claim)))


def on_inspected(context: Context, active: ActiveAttempt, inspection: Inspection) -> None:
    claim = active.claim
    if active.stage != "inspecting" or claim is None:
        return
    if inspection == "unknown":
        _rearm(context, active, claim, "lost")
    elif inspection == "cannot_tell":
        ask_again = Inspect(_task(context, active, claim))
        context.set_timer(active, INSPECT_AGAIN_SECONDS, lambda: context.effects.append(ask_again))
    else:
        active.stage, active.finished = "running", inspection == "finished"
        active.drive.to_review[active.node.work_id] = None
        if not active.finished:
            _watch_timeout(context, active, context.settings.clock() - claim.begun_time)


def on_reported(context: Context, active: ActiveAttempt, message: Reported) -> None:
    claim, request, receipt = active.claim, message.request, message.receipt
    if active.stage not in ("running", "inspecting") or claim is None:
        answer_late(context, message, active.node.work_id)
    elif isinstance(request, rq.End) or (
        isinstance(request, Report) and request.facet in TERMINALS
    ):
        _on_ended(context, active, claim, request, receipt)
    elif isinstance(request, rq.AgentCalled):
        if active.stage == "running" and not (active.timer or active.stop_cause):
            _watch_timeout(context, active, 0.0)
        context.answer(receipt)
    elif active.stop_cause is None or _outlasts_stop(request):
        if active.late_reports and _ended_step(request):
            _store_late_reports(context, active, claim)
        on_reply = None if receipt is None else partial(_on_reply, context, active, message)
        context.propose(active.drive, _command(active, claim, request), on_reply, active)
    else:
        if isinstance(request, Report):
            active.late_reports.append(request)
        answer_late(context, message, active.node.work_id)


def answer_late(context: Context, message: Reported, work_id: str) -> None:
    """For what comes from a run that has ended, or was told to stop."""
    _answer(context, message, run_ended(work_id))


def withdraw_unwritten(proposals: list[Proposal]) -> None:
    """What a run could not write is given up once its work is stopped, as it may never fit."""
    for proposal in proposals:
        if proposal.origin is not None and is_withdrawn(proposal.origin.node):
            has_ended = proposal.ends_attempt
            if not has_ended and proposal.on_reply is not None:
                proposal.on_reply(run_ended(proposal.origin.node.work_id))
                proposal.on_reply = None
            proposal.command = c.WindUp(proposal.origin.node.work_id, has_ended)
            proposal.origin = proposal.result = None


def _on_reply(context: Context, active: ActiveAttempt, message: Reported, result: object) -> None:
    request = message.request
    if isinstance(result, GraphError):
        _answer(context, message, result)
    elif name := _ended_step(request):
        context.hearing.setdefault(active, []).append((name, message.receipt))
    elif isinstance(request, rq.Watch):
        outcomes.watch(context, active, request.name, message.receipt)
    elif isinstance(request, rq.ReadSteps):
        context.answer(message.receipt, outcomes.steps_within(context, active, request.name))
    else:
        _answer(context, message, result)


def _answer(context: Context, message: Reported, result: object) -> None:
    """Only a request that the run waits on hears of a refusal."""
    is_told = isinstance(message.request, Report | c.Append) and not _ended_step(message.request)
    is_told = is_told or isinstance(message.request, rq.End | rq.AgentCalled)
    context.answer(message.receipt, None if is_told and isinstance(result, GraphError) else result)


def _ended_step(request: rq.Request) -> str | None:
    event = request.event if isinstance(request, c.Append) else None
    return event.name if isinstance(event, ev.StepEnded | ev.CancelRaised) else None


def _outlasts_stop(request: rq.Request) -> bool:
    """A finished step must not run again, and what a stopped run cost is worth knowing."""
    if isinstance(request, c.Append):  # The stop itself cancels tasks, and that gives nothing up.
        return not isinstance(request.event, ev.GaveUp)
    return isinstance(request, Report) and request.facet == "noted"


def _command(active: ActiveAttempt, claim: Claim, request: rq.Request) -> c.Command[object]:
    if isinstance(request, Report):
        event = runtime_event(active.drive.graph_id, claim.event, active.attempt, request)
        return c.Append(event, request.payload)
    return request if isinstance(request, c.Command) else c.Barrier()


def _store_late_reports(context: Context, active: ActiveAttempt, claim: Claim) -> None:
    late, active.late_reports = active.late_reports, []
    for report in late:
        context.propose(active.drive, _command(active, claim, report), None, active)


def _on_ended(
    context: Context,
    active: ActiveAttempt,
    claim: Claim,
    end: Report | rq.End,
    receipt: object,
) -> None:
    cause, timeout = active.stop_cause, active.node.spec.timeout or 0.0
    took = None if isinstance(end, rq.Interrupted) else end.took
    if cause == "timeout" and took is not None and took <= timeout:  # It waited in our own queues.
        cause = None
        _store_late_reports(context, active, claim)
    if cause == "timeout":
        error = Failure("TimeoutError", f"the attempt took over {timeout:g} s")
        report = encode_report(TERMINAL_EVENT_ID, "failed", error)
        _fail(context, active, claim, report, "timeout", receipt)
    elif isinstance(end, rq.Unwound) and (cause is None or type(end.event) is ev.AttemptSuspended):
        if isinstance(end.event, ev.PathChanged):
            active.drive.set_aside.add(active.node.work_id)
        _conclude(context, active, c.Append(end.event, end.payload), receipt)
    elif cause is not None or isinstance(end, rq.Unwound):
        # A run that was told to stop may have cut its answer short, so the answer is refused.
        _rearm(context, active, claim, "interrupted", receipt)
    elif isinstance(end, rq.Interrupted):
        _rearm(context, active, claim, "lost", receipt)
    elif end.facet == "failed":
        _fail(context, active, claim, end, "failed", receipt)
    else:
        _finish(context, active, claim, end, receipt)


def signal(context: Context, active: ActiveAttempt, cause: StopCause) -> None:
    """Tell a running attempt to stop, once. It keeps its slot until it ends or is overdue."""
    if active.stop_cause is None and active.claim is not None:
        active.stop_cause = cause
        context.effects.append(StopSession(active.claim.event.session_id, _STOP_REASONS[cause]))
        grace = context.settings.stop_grace
        if cause == "timeout":  # An end that is already in the mailbox must be heard first.
            grace = max(grace, 0.001)
        context.set_timer(active, grace, partial(_overdue, context, active))


def await_straggler(context: Context, active: ActiveAttempt) -> None:
    """A run outlived the pause that interrupted it, and its work is wanted again, or stopped."""
    patience = 0.0 if is_withdrawn(active.node) else PAUSE_PATIENCE * context.settings.stop_grace
    context.set_timer(active, patience, partial(_abandon, context, active))


def is_withdrawn(node: Node) -> bool:
    return node.status != "requested" or (
        node.claim is not None and node.claim.stage in CANCELLED_STAGES
    )


def _watch_timeout(context: Context, active: ActiveAttempt, elapsed: float) -> None:
    timeout = active.node.spec.timeout
    if timeout is not None:
        remaining = timeout - max(elapsed, 0.0)
        context.set_timer(active, remaining, partial(signal, context, active, "timeout"))


def _overdue(context: Context, active: ActiveAttempt) -> None:
    if active.stop_cause in ("pause", "close") and not is_withdrawn(active.node):
        active.timer = 0
        context.release_slot(active)
        active.drive.to_review[active.node.work_id] = None
    else:
        _abandon(context, active)


def _abandon(context: Context, active: ActiveAttempt) -> None:
    """Another attempt would run beside this one, so there is none unless a person asks."""
    if active.claim is not None and active.stop_cause is not None:
        error = Failure(
            "TimeoutError" if active.stop_cause == "timeout" else "StuckRun",
            f"{_STOP_REASONS[active.stop_cause]}, but its thread did not return and may still be "
            "running, so it is not retried. Have the agent watch run.cancelled.",
        )
        report = encode_report(TERMINAL_EVENT_ID, "failed", error)
        if active.node.spec.replay == "confirm":
            # A failure would leave only a retry under a new run id, which may repeat the effect.
            cause = "timeout" if active.stop_cause == "timeout" else "interrupted"
            _rearm(context, active, active.claim, cause, None, report.payload)
        else:
            _finish(context, active, active.claim, report)


def _retry_delay(node: Node, claim: Claim, report: Report) -> float | None:
    policy = node.spec.retry
    failures = claim.last_rearm.failures if claim.last_rearm else 0
    if policy is None or report.fatal or failures + 1 >= policy.attempts:
        return None
    return policy.delay_after(failures) if report.retry_after is None else report.retry_after


def _fail(
    context: Context,
    active: ActiveAttempt,
    claim: Claim,
    report: Report,
    cause: RearmCause,
    receipt: object,
) -> None:
    is_known = report.fatal or report.retry_after is not None
    if active.node.spec.replay == "confirm" and not (
        is_known or report.event_id == UNDISPATCHED_EVENT_ID
    ):
        cause = "timeout" if cause == "timeout" else "outcome_unknown"
        _rearm(context, active, claim, cause, receipt, report.payload)
    elif (delay := _retry_delay(active.node, claim, report)) is not None:
        _rearm(context, active, claim, cause, receipt, report.payload, delay)
    else:
        _finish(context, active, claim, report, receipt)


def _rearm(
    context: Context,
    active: ActiveAttempt,
    claim: Claim,
    cause: RearmCause,
    receipt: object = None,
    error: bytes | None = None,
    delay: float = 0.0,
) -> None:
    due = float(context.settings.clock() + delay) if delay else None
    event = AttemptRearmed(claim.event.work_id, active.attempt, cause, due, delay, digest_of(error))
    _conclude(context, active, c.Append(event, error), receipt)


def _finish(
    context: Context, active: ActiveAttempt, claim: Claim, report: Report, receipt: object = None
) -> None:
    event = runtime_event(active.drive.graph_id, claim.event, active.attempt, report)
    payload = report.payload
    command = c.StartAgain(event, report.again) if report.again else c.Append(event, payload)
    _conclude(context, active, command, receipt)
    journal = active.drive.state.journals.get(active.node.work_id)
    is_doubtful = active.node.staleness or is_withdrawn(active.node) or (journal and journal.cancel)
    if report.facet == "completed" and not is_doubtful:
        # It has no position yet. The ticket, negated, stands in until it commits.
        context.outbox[-1].result = Ref(event, -active.ticket, claim.event), payload


def _conclude(
    context: Context, active: ActiveAttempt, command: c.Command[None], receipt: object
) -> None:
    if is_withdrawn(active.node):
        command = c.WindUp(active.node.work_id, run_has_ended=True)

    def on_reply(_: object) -> None:
        context.forget_attempt(active)
        context.answer(receipt)

    context.end(active)
    context.propose(active.drive, command, on_reply, active).ends_attempt = True


def _task(context: Context, active: ActiveAttempt, claim: Claim) -> Task:
    state, node = active.drive.state, active.node
    inputs = claimed_inputs(state, claim.event.inputs) if claim.event.inputs else []
    reasons = stop_reasons(state, inputs) if node.spec.join == "all_settled" else {}
    journal = state.journals.get(node.work_id)
    redos = state.redos.get(node.work_id, (0, 0))[0]
    copy = msgspec.structs.replace(node)  # A redo changes the work under a run that lingers.
    return Task(
        active.ticket,
        state.graph_id,
        copy,
        claim,
        active.attempt,
        inputs,
        reasons,
        journal and copy_journal(journal),
        (state.created, redos, node.spec.payload),
        active.drive.heads,
        state,
        context.settings.has_shared_budgets,
    )
