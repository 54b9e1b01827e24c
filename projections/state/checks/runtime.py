"""What runs report: emitted values, notes, and the one terminal."""

from ....eventlog import ids
from ....eventlog.events import (
    RECORD_FACETS,
    TERMINALS,
    ClaimCancelled,
    Facet,
    IntentClaimed,
    RuntimeEvent,
)
from ...content.reports import TERMINAL_EVENT_ID, Report, encode_report
from ..ledger import Ledger
from ..nodes import Claim
from .claims import find_claim, run_ended, stale_attempt
from .draft import Draft, inconsistent


def runtime_event(
    graph_id: str, claimed: IntentClaimed, attempt: int, report: Report
) -> RuntimeEvent:
    return RuntimeEvent(
        claimed.work_id,
        attempt,
        report.event_id,
        report.facet,
        _record_id(graph_id, claimed, report.event_id, report.facet),
        report.digest,
        report.size,
        report.key,
    )


def commit_runtime_event(draft: Draft, event: RuntimeEvent, payload: bytes | None) -> bool:
    """False for an event id that the run already has."""
    _, claim = find_claim(draft.ledger, event.work_id)
    if is_known(draft.ledger, claim, event.event_id):
        return False
    draft.append(event, payload)
    return True


def wind_up(draft: Draft, work_id: str, run_has_ended: bool) -> None:
    """Cancel the claim of withdrawn work, and once its run has ended, give the run a terminal."""
    node, claim = find_claim(draft.ledger, work_id)
    if claim.terminal is None and claim.state != "cancelled":
        draft.append(ClaimCancelled(work_id, f"the work was {node.status}"))
    if claim.terminal is None and claim.attempt and run_has_ended:
        report = encode_report(TERMINAL_EVENT_ID, "cancelled")
        draft.append(runtime_event(draft.ledger.graph_id, claim.event, claim.attempt, report))


def is_known(ledger: Ledger, claim: Claim, event_id: str) -> bool:
    if claim.terminal is not None and claim.terminal.event.event_id == event_id:
        return True
    return event_id in ledger.event_ids.get(claim.event.intent_id, ())


def check_runtime_event(ledger: Ledger, event: RuntimeEvent) -> None:
    _, claim = find_claim(ledger, event.work_id)
    check_reportable(claim, event.attempt, event.facet)
    if is_known(ledger, claim, event.event_id):
        raise inconsistent(f"the run of {event.work_id!r} repeats the event {event.event_id!r}")
    if event.record_id != _record_id(ledger.graph_id, claim.event, event.event_id, event.facet):
        raise inconsistent(f"a record id of {event.work_id!r} does not follow from its run")
    if event.key is not None and event.facet != "emitted":
        raise inconsistent(f"a {event.facet} event of {event.work_id!r} has a key")


def check_reportable(claim: Claim, attempt: int, facet: Facet) -> None:
    work_id = claim.event.work_id
    if claim.terminal is not None:
        raise run_ended(work_id)
    if not 0 < attempt == claim.attempt:
        raise stale_attempt(work_id, attempt)
    if claim.state == "cancelled":
        # What a stopped run cost is still worth knowing.
        if facet != "cancelled" and not (facet == "noted" and claim.open):
            raise run_ended(work_id)
    elif not claim.open and not (claim.decided and facet in TERMINALS):
        raise stale_attempt(work_id, attempt)


def _record_id(graph_id: str, claimed: IntentClaimed, event_id: str, facet: Facet) -> str | None:
    if facet not in RECORD_FACETS:
        return None
    return ids.record_id(
        graph_id, claimed.operator_id, claimed.session_id, claimed.run_id, event_id
    )
