"""What runs report: emitted values, notes, spending, and the one terminal."""

from ....eventlog import ids
from ....eventlog.events import (
    PASSED_PREFIX,
    RECORD_FACETS,
    Facet,
    IntentClaimed,
    RuntimeEvent,
    Spent,
)
from ..graph import GraphState
from ..lifecycle import CANCELLED_STAGES, Trigger
from ..nodes import Claim
from .claims import find_claim, run_ended, stale_attempt
from .refusals import inconsistent

TRIGGERS: dict[Facet, Trigger] = {
    "emitted": "report",
    "partial": "report",
    "noted": "note",
    "completed": "end",
    "failed": "end",
    "skipped": "end",
    "cancelled": "abort",
}


def is_known(state: GraphState, claim: Claim, event_id: str) -> bool:
    """Whether the run already has an event with that id."""
    return _is_known(state, claim, event_id, record_id_of(state.graph_id, claim.event, event_id))


def is_repeat(state: GraphState, claim: Claim, event_id: str) -> bool:
    """The same, but what an agent passes outside its steps counts once across retries too."""
    work_id, earlier = claim.event.work_id, ()
    if work_id in state.past_claims and event_id.startswith(PASSED_PREFIX):
        earlier = state.past_claims[work_id][state.redos.get(work_id, (0, 0))[1] :]
    return any(is_known(state, each, event_id) for each in (claim, *earlier))


def check_runtime_event(state: GraphState, event: RuntimeEvent) -> None:
    _, claim = find_claim(state, event.work_id)
    check_reportable(claim, event.attempt, TRIGGERS[event.facet])
    record_id = record_id_of(state.graph_id, claim.event, event.event_id)
    if _is_known(state, claim, event.event_id, record_id):
        raise inconsistent(f"the run of {event.work_id!r} repeats the event {event.event_id!r}")
    if event.record_id != (record_id if event.facet in RECORD_FACETS else None):
        raise inconsistent(f"a record id of {event.work_id!r} does not follow from its run")
    if event.key is not None and event.facet not in ("emitted", "partial"):
        raise inconsistent(f"a {event.facet} event of {event.work_id!r} has a key")


def check_spent(state: GraphState, event: Spent) -> None:
    _, claim = find_claim(state, event.work_id)
    check_reportable(claim, event.attempt, "note")
    if is_known(state, claim, event.event_id):
        raise inconsistent(f"the run of {event.work_id!r} repeats the event {event.event_id!r}")


def check_reportable(claim: Claim, attempt: int, trigger: Trigger) -> None:
    work_id = claim.event.work_id
    if claim.terminal is not None:
        raise run_ended(work_id)
    if not 0 < attempt == claim.attempt:
        raise stale_attempt(work_id, attempt)
    if not claim.allows(trigger):
        raise (
            run_ended(work_id)
            if claim.stage in CANCELLED_STAGES
            else stale_attempt(work_id, attempt)
        )


def _is_known(state: GraphState, claim: Claim, event_id: str, record_id: str) -> bool:
    return record_id in state.records or event_id in state.event_ids.get(claim.event.intent_id, ())


def record_id_of(graph_id: str, claimed: IntentClaimed, event_id: str) -> str:
    return ids.record_id(
        graph_id, claimed.operator_id, claimed.session_id, claimed.run_id, event_id
    )
