"""From selected work to a launch: prepare, then provision, claim and begin in one commit."""

from collections.abc import Mapping
from functools import partial

from ...eventlog.errors import GraphError
from ...eventlog.events import (
    AttemptBegun,
    Configured,
    DispatchFailed,
    Event,
    ProvisionDeferred,
    WorkAdded,
)
from ...eventlog.payloads import digest
from ...projections.content.failures import Failure, ReadPayload, encode_failure
from ...projections.content.reports import UNDISPATCHED_EVENT_ID, encode_report, runtime_event
from ...projections.state.checks.claims import UnusableId, claim_event, provision_event
from ...projections.state.inputs import resolve_inputs
from ...projections.state.nodes import Node, Ref
from ..protocol.commands import Append, Start
from ..protocol.limits import shares_of
from ..protocol.messages import Candidate, Preparation, Prepare
from . import attempts
from .prepare import prepare
from .state import ActiveAttempt, Context, Drive

# Refusals that are no conflict with another writer of the schedule.
_NOT_A_LOSS = ("graph_paused", "budget_exhausted")


class _Plan:
    """The starts of one graph that were selected together. It is lost when all of them are."""

    def __init__(self, size: int) -> None:
        self.not_lost = size


def begin_starts(
    context: Context,
    drive: Drive,
    selected: list[ActiveAttempt],
    results: Mapping[str, Ref],
    read: ReadPayload,
) -> None:
    """`results` are about to commit ahead of these starts, and `read` knows their payloads."""
    settings, state = context.settings, drive.state
    candidates: list[Candidate] = []
    claimed: list[tuple[ActiveAttempt, Preparation | None]] = []
    for active in selected:
        node = active.node
        active.revision, active.claim = state.revision, node.claim
        active.spec_position = node.spec_position
        if context.lacks_agent(node):
            _defer(context, active)
        elif settings.limits and state.run is None and (refusal := _lacking_label(context, active)):
            _report_fault(context, active, refusal)  # A graph is labelled after its first update.
        elif node.claim is not None:
            claimed.append((active, None))
        else:
            active.inputs = resolve_inputs(state, node, results)
            is_new = node.operator_owner not in state.operators
            candidates.append(
                Candidate(active.ticket, drive.graph_id, node, active.inputs, is_new, drive.heads)
            )
    if claimed:
        _propose(context, drive, claimed)
    if settings.prepares_inline:
        on_prepared(context, drive, [prepare(each, read, settings.new_id) for each in candidates])
    elif candidates:
        context.effects.append(Prepare(drive.graph_id, candidates))


def on_prepared(context: Context, drive: Drive, preparations: list[Preparation]) -> None:
    """If one item is at fault, none is dispatched. The others are selected again without it."""
    abort = (
        context.closing
        or drive.write_failed
        or any(each.error is not None for each in preparations)
    )
    ready: list[tuple[ActiveAttempt, Preparation | None]] = []
    for preparation in preparations:
        active = context.attempts[preparation.ticket]
        if preparation.error is not None:
            _report_fault(context, active, preparation.error)
        elif not preparation.available:
            _defer(context, active)
        elif abort:
            _withdraw(context, active)
        else:
            ready.append((active, preparation))
    _propose(context, drive, ready)


def _propose(
    context: Context, drive: Drive, starts: list[tuple[ActiveAttempt, Preparation | None]]
) -> None:
    plan = _Plan(len(starts))
    for active, preparation in starts:
        entries = _entries(context, active, preparation)
        command = Start(active.revision, entries, active.node.work_id, active.spec_position)
        context.propose(drive, command, partial(_on_reply, context, active, plan)).is_start = True


def _entries(
    context: Context, active: ActiveAttempt, preparation: Preparation | None
) -> list[tuple[Event, bytes | None]]:
    state, node = active.drive.state, active.node
    entries: list[tuple[Event, bytes | None]] = []
    failure, claimed = _lacking_label(context, active), active.claim and active.claim.event
    if preparation is not None:
        if own := context.settings.options.get(node.spec.agent):
            entries += _configured(node, own)
        operator = state.operators.get(node.operator_owner)
        if operator is None:
            operator = provision_event(state, node, active.inputs, preparation.session_id)
            entries.append((operator, None))
        claimed = claim_event(
            state,
            node,
            operator,
            active.inputs,
            preparation.turn_id,
            preparation.run_id,
            preparation.prompt,
            preparation.stored_prompt,
        )
        entries.append((claimed, preparation.stored_prompt))
        failure = failure or preparation.erased
    attempt = active.claim.attempt + 1 if active.claim else 1
    begun = AttemptBegun(node.work_id, attempt, node.spec.agent, context.settings.version)
    entries.append((begun, None))
    if failure is not None and claimed is not None:
        report = encode_report(UNDISPATCHED_EVENT_ID, "failed", failure)
        entries.append((runtime_event(state.graph_id, claimed, attempt, report), report.payload))
    return entries


def _lacking_label(context: Context, active: ActiveAttempt) -> Failure | None:
    if not active.shares and (limits := context.settings.limits.get(active.node.spec.agent)):
        try:
            shares_of(limits, ())
        except GraphError as error:
            return Failure(GraphError.__name__, error.message)
    return None


def _configured(node: Node, own: WorkAdded) -> list[tuple[Event, None]]:
    """An agent's own options hold wherever its work gives none."""
    spec = node.spec
    replay = own.replay if spec.replay == "safe" else spec.replay
    options = spec.retry or own.retry, spec.timeout or own.timeout, replay
    is_same = options == (spec.retry, spec.timeout, spec.replay)
    return [] if is_same else [(Configured(node.work_id, *options), None)]


def _on_reply(context: Context, active: ActiveAttempt, plan: _Plan, result: object) -> None:
    drive, claim = active.drive, active.node.claim
    if isinstance(result, UnusableId):
        _report_fault(context, active, Failure(GraphError.__name__, result.message))
    elif isinstance(result, GraphError) or claim is None or not claim.open:
        _withdraw(context, active)
        if (
            isinstance(result, GraphError)
            and result.reason not in _NOT_A_LOSS
            and not drive.write_failed
        ):
            plan.not_lost -= 1
            drive.lost_plans += not plan.not_lost
    else:
        drive.lost_plans = 0
        attempts.launch(context, active, claim)
        if active.shares:
            context.slots.unplan_start(active.shares)
            if active.stage == "running":
                context.slots.count_start(active.shares, context.steady)


def _withdraw(context: Context, active: ActiveAttempt) -> None:
    context.slots.unplan_start(active.shares)
    if active.claim is None and active.node.claim is None:
        active.drive.new_claims -= 1
    context.forget_attempt(active)


def _defer(context: Context, active: ActiveAttempt) -> None:
    drive, event = active.drive, ProvisionDeferred(active.node.work_id)
    drive.set_aside.add(event.work_id)
    _withdraw(context, active)
    if event.work_id not in drive.state.unavailable:
        _record_why(context, drive, event, None)


def _report_fault(context: Context, active: ActiveAttempt, error: Failure) -> None:
    drive, payload = active.drive, encode_failure(error)
    event = DispatchFailed(active.node.work_id, digest(payload))
    drive.set_aside.add(event.work_id)
    _withdraw(context, active)
    known = drive.state.dispatch_errors.get(event.work_id)
    if known is None or known[1] != event.payload:
        _record_why(context, drive, event, payload)


def _record_why(
    context: Context, drive: Drive, event: ProvisionDeferred | DispatchFailed, payload: bytes | None
) -> None:
    def on_reply(result: object) -> None:
        # Its inputs reopened meanwhile. With no reason in the log, it must get another try.
        if isinstance(result, GraphError):
            drive.set_aside.discard(event.work_id)
            drive.to_review[event.work_id] = None

    context.propose(drive, Append(event, payload), on_reply)
