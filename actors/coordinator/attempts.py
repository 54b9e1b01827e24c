"""An attempt's life: its launch or adoption, what it reports, being stopped, and how it ends."""

from collections.abc import Mapping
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
)
from ...projections.state.checks.claims import run_ended
from ...projections.state.checks.runtime import runtime_event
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

_ASKING = (rq.BeginStep, rq.EndStep, rq.OpenWait, rq.OpenCall, rq.Watch, rq.ReadSteps)
_STOP_REASONS = {
    "stop": "the work was stopped",
    "timeout": "the attempt timed out",
    "pause": "the graph was paused",
    "close": "the system is closing",
}


def launch(context: Context, active: ActiveAttempt, claim: Claim) -> None:
    """Hand an attempt whose begin is durable to the executor, unless it is no longer wanted."""
    slots, agent = context.slots, active.node.spec.agent
    if slots.limits:
        slots.unplan_start(agent)
    active.claim, active.attempt, active.stage = claim, claim.attempt, "running"
    if context.closing or active.drive.state.paused or is_withdrawn(active.node):
        _rearm(context, active, claim, "undispatched")
        return
    if slots.limits:
        slots.count_start(agent, context.now)
    context.effects.append(Launch(_task(active, claim)))
    active.drive.to_review.pop(active.node.work_id, None)  # The lines above were its review.


def inquire(context: Context, drive: Drive, node: Node, claim: Claim) -> None:
    """Ask the executor about an open attempt that this process did not start."""
    active = context.start_attempt(drive, node, "inspecting")
    active.claim, active.attempt = claim, claim.attempt
    drive.frontier.occupy_operator(node)
    context.effects.append(Inspect(_task(active, claim)))


def on_inspected(context: Context, active: ActiveAttempt, inspection: Inspection) -> None:
    claim = active.claim
    if active.stage != "inspecting" or claim is None:
        return
    if inspection == "unknown":
        _rearm(context, active, claim, "lost")
    elif inspection == "cannot_tell":
        ask_again = Inspect(_task(active, claim))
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
        if active.late_reports and isinstance(request, rq.EndStep):
            late, active.late_reports = active.late_reports, []
            for report in late:
                context.propose(
                    active.drive, _command(context, active, claim, report), None, active
                )
        on_reply = None if receipt is None else partial(_on_reply, context, active, message)
        context.propose(active.drive, _command(context, active, claim, request), on_reply, active)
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
            has_ended = isinstance(proposal.command, c.EndAttempt | c.WindUp)
            if not has_ended and proposal.on_reply is not None:
                proposal.on_reply(run_ended(proposal.origin.node.work_id))
                proposal.on_reply = None
            proposal.command = c.WindUp(proposal.origin.node.work_id, has_ended)
            proposal.origin = proposal.result = None


def _on_reply(context: Context, active: ActiveAttempt, message: Reported, result: object) -> None:
    request = message.request
    if isinstance(result, GraphError):
        _answer(context, message, result)
    elif isinstance(request, rq.EndStep):
        outcomes.on_step_ended(context, active, request.name, message.receipt)
    elif isinstance(request, rq.Watch):
        outcomes.watch(context, active, request.name, message.receipt)
    elif isinstance(request, rq.ReadSteps):
        context.answer(message.receipt, outcomes.steps_within(context, active, request.name))
    else:
        _answer(context, message, result)


def _answer(context: Context, message: Reported, result: object) -> None:
    """Only a request that the run waits on hears of a refusal."""
    is_unheard = isinstance(result, GraphError) and not isinstance(message.request, _ASKING)
    context.answer(message.receipt, None if is_unheard else result)


def _outlasts_stop(request: object) -> bool:
    """A finished step must not run again, and what a stopped run cost is worth knowing."""
    if isinstance(request, rq.Choose):  # The stop itself cancels tasks, and that gives nothing up.
        return not isinstance(request.event, ev.GaveUp)
    return isinstance(request, rq.EndStep | rq.CutShort | rq.Spend) or (
        isinstance(request, Report) and request.facet == "noted"
    )


def _command(
    context: Context, active: ActiveAttempt, claim: Claim, request: Report | rq.Progress
) -> c.Command[object]:
    whose = claim.event.work_id, active.attempt
    match request:
        case rq.EndStep(name, result, spent, keys, origin, took, tries, delay, stands):
            ended = ev.StepEnded3(
                *whose,
                name,
                digest_of(result.payload),
                _amounts(spent),
                result.outcome == "failed",
                result.fatal,
                result.retry_after,
                keys,
                origin,
                took,
                tries,
                None if delay is None else float(context.settings.clock() + delay),
                result.outcome_unknown,
                stands,
            )
            return c.RecordOnce(ended, result.payload)
        case Report():
            event = runtime_event(active.drive.graph_id, claim.event, active.attempt, request)
            return c.RecordOnce(event, request.payload)
        case rq.BeginStep(name, confirm, origin):
            return c.BeginStep(ev.StepBegun3(*whose, name, origin, confirm))
        case rq.CutShort(name, origin):
            return c.RecordOnce(ev.StepBegun3(*whose, name, origin, confirm=False))
        case rq.Choose(choice, payload):
            return c.RecordOnce(choice, payload)
        case rq.Spend(event_id, amounts):
            return c.RecordOnce(ev.Spent(*whose, event_id, _amounts(amounts)))
        case rq.OpenWait(name, kind, ask, seconds, origin, schema):
            opened = ev.WaitOpened3(*whose, name, kind, None, digest_of(ask), (), origin)
            return c.OpenWait(opened, ask, seconds, schema)
        case rq.OpenCall(name, added, payloads, origin):
            return c.OpenCall(ev.WaitOpened3(*whose, name, "call", origin=origin), added, payloads)
        case rq.Watch() | rq.ReadSteps():
            return c.Barrier()


def _amounts(amounts: Mapping[str, float]) -> tuple[ev.Amount, ...]:
    return tuple([ev.Amount(name, float(value)) for name, value in amounts.items()])


def _on_ended(
    context: Context,
    active: ActiveAttempt,
    claim: Claim,
    end: Report | rq.End,
    receipt: object,
) -> None:
    cause, timeout = active.stop_cause, active.node.spec.timeout or 0.0
    if cause == "timeout" and not isinstance(end, rq.Interrupted):
        is_in_time = end.took is not None and end.took <= timeout  # And waited in our own queues.
        cause = None if is_in_time else cause
    if cause == "timeout":
        error = Failure("TimeoutError", f"the attempt took over {timeout:g} s")
        report = encode_report(TERMINAL_EVENT_ID, "failed", error)
        _fail(context, active, claim, report, "timeout", receipt)
    elif isinstance(end, rq.Suspended):
        event = ev.AttemptSuspended(claim.event.work_id, active.attempt, end.names)
        _conclude(context, active, c.EndAttempt(event), receipt)
    elif isinstance(end, rq.ChangedPath) and cause is None:
        active.drive.set_aside.add(active.node.work_id)
        _conclude(context, active, c.EndAttempt(end.event, end.payload), receipt)
    elif cause is not None or isinstance(end, rq.ChangedPath):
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
    failures = claim.setback.failures if claim.setback else 0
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
    _conclude(context, active, c.EndAttempt(event, error), receipt)


def _finish(
    context: Context, active: ActiveAttempt, claim: Claim, report: Report, receipt: object = None
) -> None:
    event = runtime_event(active.drive.graph_id, claim.event, active.attempt, report)
    payload = report.payload
    _conclude(context, active, c.EndAttempt(event, payload), receipt)
    if report.facet == "completed" and not (active.node.staleness or is_withdrawn(active.node)):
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
    context.propose(active.drive, command, on_reply, active)


def _task(active: ActiveAttempt, claim: Claim) -> Task:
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
    )
