"""The control store's rows. `created` is false on a read, and on a duplicate request."""

from typing import Any, Literal

import msgspec

from ...eventlog import ids
from ...eventlog.events import TERMINALS, Facet, OperatorProvisioned, Terminal
from ...projections.content.failures import ReadPayload
from ...projections.content.values import read_failure
from ...projections.state.graph import GraphState
from ...projections.state.lifecycle import ClaimState
from ...projections.state.nodes import Claim
from ...projections.state.wakes import Wake, WakeStatus
from ...projections.topology import Edge


class ProvisionRow(msgspec.Struct, frozen=True):
    """`work_id` is the work that owns the operator."""

    graph_id: str
    work_id: str
    provision_id: str
    fingerprint: str
    operator_id: str
    session_id: str
    edges: tuple[Edge, ...]
    created: bool


class ClaimRow(msgspec.Struct, frozen=True):
    """`activation` is None until the first attempt begins. `reason` is why it was cancelled."""

    graph_id: str
    work_id: str
    intent_id: str
    claim_id: str
    fingerprint: str
    operator_id: str
    session_id: str
    turn_id: str
    run_id: str
    input_record_ids: tuple[str, ...]
    state: ClaimState
    attempt: int
    activation: Literal["running"] | Terminal | None
    created: bool
    reason: str | None = None


class Transition(msgspec.Struct, frozen=True):
    state: ClaimState
    previous_state: ClaimState
    changed: bool
    attempt: int


class RunEvent(msgspec.Struct, frozen=True):
    """Something that a host's own runtime reports. The value of a failure is its error."""

    event_id: str
    kind: Facet
    value: Any = None
    key: str | None = None


class RunEventRow(msgspec.Struct, frozen=True):
    """Partial events and notes become no record."""

    event_id: str
    record_id: str | None
    created: bool


class WakeAttemptRow(msgspec.Struct, frozen=True):
    attempt_id: str
    status: WakeStatus
    error: str | None = None


class WakeRow(msgspec.Struct, frozen=True):
    """`created` says whether the call that returned this row changed the wake."""

    graph_id: str
    wake_id: str
    root_session_id: str
    reason: str
    status: WakeStatus
    attempts: tuple[WakeAttemptRow, ...]
    ended_because: str | None
    created: bool


def provision_row(graph_id: str, event: OperatorProvisioned, created: bool = False) -> ProvisionRow:
    return ProvisionRow(
        graph_id,
        event.work_id,
        ids.provision_id(graph_id, event.work_id),
        ids.fingerprint(
            graphId=graph_id,
            operatorId=event.operator_id,
            sessionId=event.session_id,
            edgeIds=[edge.edge_id for edge in event.edges],
        ),
        event.operator_id,
        event.session_id,
        tuple(Edge(e.edge_id, e.from_operator_id, event.operator_id) for e in event.edges),
        created,
    )


def claim_row(state: GraphState, claim: Claim, created: bool = False) -> ClaimRow:
    graph_id, event = state.graph_id, claim.event
    record_ids = tuple(entry.record_id for entry in event.inputs if entry.record_id)
    facet = claim.terminal.event.facet if claim.terminal else None
    ended = facet if facet in TERMINALS else None
    return ClaimRow(
        graph_id,
        event.work_id,
        event.intent_id,
        ids.claim_id(graph_id, event.intent_id),
        ids.fingerprint(
            graphId=graph_id,
            intentId=event.intent_id,
            inputRecordIds=record_ids,
            promptDigest=event.prompt_digest.hex(),
        ),
        event.operator_id,
        event.session_id,
        event.turn_id,
        event.run_id,
        record_ids,
        claim.state,
        claim.attempt,
        ended or ("running" if claim.attempt else None),
        created,
        state.cancel_reasons.get(event.intent_id),
    )


def wake_row(graph_id: str, wake: Wake, created: bool = False) -> WakeRow:
    return WakeRow(
        graph_id,
        wake.claimed.wake_id,
        wake.claimed.root_session_id,
        wake.claimed.reason,
        wake.status,
        tuple(WakeAttemptRow(*attempt) for attempt in wake.attempts.items()),
        wake.ended_because,
        created,
    )


def with_errors(row: WakeRow, places: dict[str, tuple[int, bytes]], read: ReadPayload) -> WakeRow:
    """The store's own rows hold no content, so the caller reads its attempts' errors."""

    def with_error(attempt: WakeAttemptRow) -> WakeAttemptRow:
        if attempt.attempt_id not in places:
            return attempt
        failure = read_failure(read, *places[attempt.attempt_id])
        error = failure.message if failure.type == "Error" else str(failure)
        return msgspec.structs.replace(attempt, error=error)

    return msgspec.structs.replace(row, attempts=tuple(map(with_error, row.attempts)))
