"""The commands of a host that runs claims itself, one step at a time."""

from collections.abc import Iterator, Sequence

from ...eventlog.errors import GraphError
from ...eventlog.events import TERMINALS, AttemptBegun, AttemptRearmed, ClaimCancelled
from ...eventlog.payloads import digest
from ...projections.content.values import default_prompt
from ...projections.content.work import find_work
from ...projections.state.checks import claims, runtime
from ...projections.state.checks.draft import Draft, require_revision
from ...projections.state.inputs import claimed_inputs, resolve_inputs
from ...projections.state.ledger import Ledger
from ...projections.state.nodes import Claim
from .rows import ClaimRow, ProvisionRow, RunEventRow, Transition, claim_row, provision_row


def provision(draft: Draft, work_id: str, revision: int, session_id: str | None) -> ProvisionRow:
    ledger = draft.ledger
    require_revision(ledger, revision)
    node = find_work(ledger, work_id)
    stored = ledger.operators.get(node.operator_owner)
    if stored is not None:
        if session_id not in (None, stored.session_id):
            raise claims.provision_conflict(work_id)
        return provision_row(ledger.graph_id, stored)
    claims.require_claimable(ledger, node)
    event = claims.provision_event(ledger, node, resolve_inputs(ledger, node), session_id)
    draft.append(event)
    return provision_row(ledger.graph_id, event, created=True)


def claim(
    draft: Draft,
    work_id: str,
    revision: int,
    turn_id: str,
    run_id: str,
    prompt: str | None,
    stored_prompt: bytes | None,
) -> ClaimRow:
    ledger = draft.ledger
    require_revision(ledger, revision)
    node = find_work(ledger, work_id)
    if node.claim is not None:
        if prompt is None:
            prompt = default_prompt(
                node, claimed_inputs(ledger, node.claim.event.inputs), draft.read
            )
        if digest(prompt.encode()) != node.claim.event.prompt_digest:
            raise claims.claim_conflict(work_id, "it is already claimed with another prompt")
        return claim_row(ledger.graph_id, node.claim)
    operator = claims.require_operator(ledger, node)
    inputs = resolve_inputs(ledger, node)
    if prompt is None:
        prompt = default_prompt(node, inputs, draft.read)
    event = claims.claim_event(
        ledger, node, operator, inputs, turn_id, run_id, prompt, stored_prompt
    )
    draft.append(event, stored_prompt)
    return claim_row(ledger.graph_id, claims.find_claim(ledger, work_id)[1], created=True)


def begin(draft: Draft, intent_id: str, revision: int, version: str | None) -> Transition:
    found = _at_revision(draft.ledger, intent_id, revision)
    previous, work_id = found.state, found.event.work_id
    if previous == "claimed" and found.terminal is None:
        agent = draft.ledger.nodes[work_id].spec.agent
        draft.append(AttemptBegun(work_id, found.attempt + 1, agent, version))
    return Transition(found.state, previous, found.state != previous, found.attempt)


def cancel(draft: Draft, intent_id: str, revision: int, reason: str) -> Transition:
    found = _at_revision(draft.ledger, intent_id, revision)
    previous = found.state
    if previous != "cancelled" and found.terminal is None:
        draft.append(ClaimCancelled(found.event.work_id, reason))
    return Transition(found.state, previous, found.state != previous, found.attempt)


def rearm(draft: Draft, intent_id: str, revision: int) -> Transition:
    found = _at_revision(draft.ledger, intent_id, revision)
    previous = found.state
    if previous == "executing" and found.terminal is None:
        draft.append(AttemptRearmed(found.event.work_id, found.attempt, "lost"))
    return Transition(found.state, previous, found.state != previous, found.attempt)


def commit_reports(
    draft: Draft, intent_id: str, attempt: int, reports: Sequence[runtime.Report]
) -> list[RunEventRow]:
    """All of the new events, or none."""
    ledger = draft.ledger
    found = require_intent(ledger, intent_id)
    new: dict[str, runtime.Report] = {}
    ended = False
    for report in reports:
        if report.event_id not in new and not runtime.is_known(ledger, found, report.event_id):
            if ended:
                raise claims.run_ended(found.event.work_id)
            runtime.check_reportable(found, attempt, report.facet)
            new[report.event_id] = report
            ended = report.facet in TERMINALS
    rows: list[RunEventRow] = []
    for report in reports:
        event = runtime.runtime_event(ledger.graph_id, found.event, attempt, report)
        created = new.pop(report.event_id, None) is not None
        if created:
            draft.append(event, report.payload)
        record_id = event.record_id if event.record_id in ledger.records else None
        rows.append(RunEventRow(report.event_id, record_id, created))
    return rows


def claims_of_work(ledger: Ledger, work_id: str) -> Iterator[Claim]:
    """One claim for each generation, oldest first."""
    yield from ledger.past_claims.get(work_id, ())
    current = ledger.nodes[work_id].claim
    if current is not None:
        yield current


def find_intent(ledger: Ledger, intent_id: str) -> Claim | None:
    work_id = ledger.work_of_intent.get(intent_id)
    candidates = () if work_id is None else claims_of_work(ledger, work_id)
    return next((found for found in candidates if found.event.intent_id == intent_id), None)


def require_intent(ledger: Ledger, intent_id: str) -> Claim:
    found = find_intent(ledger, intent_id)
    if found is None:
        raise GraphError(
            "intent_not_found",
            f"graph {ledger.graph_id!r} has no claim for intent {intent_id!r}. Claim it first.",
        )
    return found


def _at_revision(ledger: Ledger, intent_id: str, revision: int) -> Claim:
    require_revision(ledger, revision)
    return require_intent(ledger, intent_id)
