"""The commands of a host that runs claims itself, one step at a time."""

from ...eventlog.errors import GraphError
from ...eventlog.events import TERMINALS, AttemptBegun, AttemptRearmed, ClaimCancelled
from ...eventlog.payloads import digest
from ...projections.content.reports import Report, runtime_event
from ...projections.content.values import default_prompt
from ...projections.state.checks import claims, runtime
from ...projections.state.checks.refusals import require_revision
from ...projections.state.graph import GraphState, find_work
from ...projections.state.inputs import claimed_inputs, resolve_inputs
from ...projections.state.nodes import Claim
from ..protocol import commands as c
from ..protocol.rows import (
    ClaimRow,
    ProvisionRow,
    RunEventRow,
    Transition,
    claim_row,
    provision_row,
)
from .runs import hold_attempt
from .transaction import Transaction


def provision(tx: Transaction, command: c.Provision) -> ProvisionRow:
    work_id, revision, session_id = command.work_id, command.revision, command.session_id
    state = tx.state
    require_revision(state, revision)
    node = find_work(state, work_id)
    stored = state.operators.get(node.operator_owner)
    if stored is not None:
        if session_id not in (None, stored.session_id):
            raise claims.provision_conflict(work_id)
        return provision_row(state.graph_id, stored)
    claims.require_claimable(state, node)
    event = claims.provision_event(state, node, resolve_inputs(state, node), session_id)
    tx.append(event)
    return provision_row(state.graph_id, event, created=True)


def claim(tx: Transaction, command: c.ClaimIntent) -> ClaimRow:
    work_id, revision, prompt = command.work_id, command.revision, command.prompt
    state = tx.state
    require_revision(state, revision)
    node = find_work(state, work_id)
    if node.claim is not None:
        if prompt is None:
            prompt = default_prompt(node, claimed_inputs(state, node.claim.event.inputs), tx.read)
        if digest(prompt.encode()) != node.claim.event.prompt_digest:
            raise claims.claim_conflict(work_id, "it is already claimed with another prompt")
        return claim_row(state, node.claim)
    operator = claims.require_operator(state, node)
    inputs = resolve_inputs(state, node)
    if prompt is None:
        prompt = default_prompt(node, inputs, tx.read)
    event = claims.claim_event(
        state,
        node,
        operator,
        inputs,
        command.turn_id,
        command.run_id,
        prompt,
        command.stored_prompt,
    )
    tx.append(event, command.stored_prompt)
    return claim_row(state, claims.find_claim(state, work_id)[1], created=True)


def begin(tx: Transaction, command: c.BeginIntent) -> Transition:
    found = _at_revision(tx.state, command.intent_id, command.revision)
    previous, work_id = found.state, found.event.work_id
    if previous == "claimed" and found.terminal is None:
        agent = tx.state.nodes[work_id].spec.agent
        tx.append(AttemptBegun(work_id, found.attempt + 1, agent, command.version))
        hold_attempt(tx, work_id)
    return Transition(found.state, previous, found.state != previous, found.attempt)


def cancel(tx: Transaction, command: c.CancelIntent) -> Transition:
    found = _at_revision(tx.state, command.intent_id, command.revision)
    previous = found.state
    if previous != "cancelled" and found.terminal is None:
        tx.append(ClaimCancelled(found.event.work_id, command.reason))
    return Transition(found.state, previous, found.state != previous, found.attempt)


def rearm(tx: Transaction, command: c.RearmIntent) -> Transition:
    found = _at_revision(tx.state, command.intent_id, command.revision)
    previous = found.state
    if previous == "executing" and found.terminal is None:
        tx.append(AttemptRearmed(found.event.work_id, found.attempt, "lost"))
    return Transition(found.state, previous, found.state != previous, found.attempt)


def commit_reports(tx: Transaction, command: c.CommitReports) -> list[RunEventRow]:
    """All of the new events, or none."""
    state, attempt, reports = tx.state, command.attempt, command.reports
    found = require_intent(state, command.intent_id)
    new: dict[str, Report] = {}
    ended = False
    for report in reports:
        if report.event_id not in new and not runtime.is_known(state, found, report.event_id):
            if ended:
                raise claims.run_ended(found.event.work_id)
            runtime.check_reportable(found, attempt, runtime.TRIGGERS[report.facet])
            new[report.event_id] = report
            ended = report.facet in TERMINALS
    rows: list[RunEventRow] = []
    for report in reports:
        event = runtime_event(state.graph_id, found.event, attempt, report)
        created = new.pop(report.event_id, None) is not None
        if created:
            tx.append(event, report.payload)
        record_id = event.record_id if event.record_id in state.records else None
        rows.append(RunEventRow(report.event_id, record_id, created))
    return rows


def find_intent(state: GraphState, intent_id: str) -> Claim | None:
    known = state.claim_of_intent
    known.update((claim.event.intent_id, claim) for claim in state.claims[len(known) :])
    return known.get(intent_id)


def require_intent(state: GraphState, intent_id: str) -> Claim:
    found = find_intent(state, intent_id)
    if found is None:
        raise GraphError(
            "intent_not_found",
            f"graph {state.graph_id!r} has no claim for intent {intent_id!r}. Claim it first.",
        )
    return found


def _at_revision(state: GraphState, intent_id: str, revision: int) -> Claim:
    require_revision(state, revision)
    return require_intent(state, intent_id)
