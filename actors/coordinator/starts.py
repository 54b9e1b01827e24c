"""From selected work to a launch: prepare, then provision, claim and begin in one commit."""

from collections.abc import Mapping
from functools import partial

from ...eventlog.errors import GraphError
from ...eventlog.events import AttemptBegun, DispatchFailed, ProvisionDeferred
from ...eventlog.payloads import digest
from ...projections.content.failures import Failure, ReadPayload, encode_failure
from ...projections.state.checks.claims import UnusableId, claim_event, provision_event, start
from ...projections.state.checks.draft import Entry
from ...projections.state.inputs import resolve_inputs
from ...projections.state.nodes import Ref
from . import attempts
from .messages import Candidate, Preparation, Prepare
from .prepare import prepare
from .state import Context, Drive, Flight

# Refusals that are no conflict with another writer of the schedule.
_NOT_A_LOSS = ("graph_paused", "log_write_failed")


class _Plan:
    """The starts of one graph that were selected together. It is lost when all of them are."""

    def __init__(self, size: int) -> None:
        self.not_lost = size


def begin_starts(
    context: Context,
    drive: Drive,
    flights: list[Flight],
    results: Mapping[str, Ref],
    read: ReadPayload,
) -> None:
    """`results` are about to commit ahead of these starts, and `read` knows their payloads."""
    settings, progress = context.settings, drive.progress
    candidates: list[Candidate] = []
    claimed: list[tuple[Flight, Preparation | None]] = []
    for flight in flights:
        node = flight.node
        flight.revision, flight.claim = progress.revision, node.claim
        if context.lacks_agent(node):
            _defer(context, flight)
        elif node.claim is not None:
            claimed.append((flight, None))
        else:
            flight.inputs = resolve_inputs(progress, node, results)
            is_new = node.operator_owner not in progress.operators
            candidates.append(Candidate(flight.ticket, drive.graph_id, node, flight.inputs, is_new))
    if claimed:
        _propose(context, drive, claimed)
    if settings.prepares_inline:
        on_prepared(context, drive, [prepare(each, read, settings.new_id) for each in candidates])
    elif candidates:
        context.effects.append(Prepare(drive.graph_id, candidates))


def on_prepared(context: Context, drive: Drive, preparations: list[Preparation]) -> None:
    """If one item is at fault, none is dispatched. The others are selected again without it."""
    abort = context.closing or any(each.error is not None for each in preparations)
    ready: list[tuple[Flight, Preparation | None]] = []
    for preparation in preparations:
        flight = context.flights[preparation.ticket]
        if preparation.error is not None:
            _report_fault(context, flight, preparation.error)
        elif not preparation.available:
            _defer(context, flight)
        elif abort:
            _withdraw(context, flight)
        else:
            ready.append((flight, preparation))
    _propose(context, drive, ready)


def _propose(
    context: Context, drive: Drive, starts: list[tuple[Flight, Preparation | None]]
) -> None:
    plan = _Plan(len(starts))
    for flight, preparation in starts:
        entries = _entries(context, flight, preparation)
        command = partial(start, revision=flight.revision, entries=entries)
        context.propose(drive, command, partial(_on_reply, context, flight, plan)).is_start = True


def _entries(context: Context, flight: Flight, preparation: Preparation | None) -> list[Entry]:
    progress, node = flight.drive.progress, flight.node
    entries: list[Entry] = []
    if preparation is not None:
        operator = progress.operators.get(node.operator_owner)
        if operator is None:
            operator = provision_event(progress, node, flight.inputs, preparation.session_id)
            entries.append((operator, None))
        claimed = claim_event(
            progress,
            node,
            operator,
            flight.inputs,
            preparation.turn_id,
            preparation.run_id,
            preparation.prompt,
            preparation.stored_prompt,
        )
        entries.append((claimed, preparation.stored_prompt))
    attempt = flight.claim.attempt + 1 if flight.claim else 1
    entries.append(
        (AttemptBegun(node.work_id, attempt, node.spec.agent, context.settings.version), None)
    )
    return entries


def _on_reply(context: Context, flight: Flight, plan: _Plan, result: object) -> None:
    drive, claim = flight.drive, flight.node.claim
    if isinstance(result, UnusableId):
        _report_fault(context, flight, Failure(GraphError.__name__, result.message))
    elif isinstance(result, GraphError) or claim is None or not claim.open:
        _withdraw(context, flight)
        if isinstance(result, GraphError) and result.reason not in _NOT_A_LOSS:
            plan.not_lost -= 1
            drive.lost_plans += not plan.not_lost
    else:
        drive.lost_plans = 0
        attempts.launch(context, flight, claim)


def _withdraw(context: Context, flight: Flight) -> None:
    context.slots.unplan_start(flight.node.spec.agent)
    if flight.claim is None and flight.node.claim is None:
        flight.drive.new_claims -= 1
    context.land(flight)


def _defer(context: Context, flight: Flight) -> None:
    drive, event = flight.drive, ProvisionDeferred(flight.node.work_id)
    drive.set_aside.add(event.work_id)
    _withdraw(context, flight)
    if event.work_id not in drive.progress.unavailable:
        _record_why(context, drive, event, None)


def _report_fault(context: Context, flight: Flight, error: Failure) -> None:
    drive, payload = flight.drive, encode_failure(error)
    event = DispatchFailed(flight.node.work_id, digest(payload))
    drive.set_aside.add(event.work_id)
    _withdraw(context, flight)
    known = drive.progress.dispatch_errors.get(event.work_id)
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

    context.propose(drive, lambda draft: draft.append(event, payload), on_reply)
