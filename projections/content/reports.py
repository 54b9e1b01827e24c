"""What a run reports, checked and encoded on its own thread."""

import msgspec

from ...eventlog.events import RECORD_FACETS, Facet, IntentClaimed, RuntimeEvent
from ...eventlog.limits import MAX_KEY_CHARS, check_id, invalid
from ...eventlog.payloads import digest_of, encode_value
from ..state.checks.runtime import record_id_of
from .failures import encode_failure, failure_of
from .values import handoff_text

# The ids of the terminals that graphfold itself writes. The second is for a run that its executor
# could not start.
TERMINAL_EVENT_ID = "graphfold:end"
UNDISPATCHED_EVENT_ID = "graphfold:undispatched"


class Report(msgspec.Struct, frozen=True, gc=False):
    """A runtime event's content, encoded on the thread that reported it."""

    event_id: str
    facet: Facet
    payload: bytes | None = None
    digest: bytes | None = None
    size: int = 0
    key: str | None = None
    # What a failure says about being retried.
    fatal: bool = False
    retry_after: float | None = None
    # Of a terminal: the seconds from the agent's call to its return, if the executor knows.
    took: float | None = None
    # Of a terminal from `run.again`: the JSON of the next argument.
    again: bytes | None = None


def encode_report(
    event_id: str,
    facet: Facet,
    value: object = None,
    key: str | None = None,
    what: str = "the value",
) -> Report:
    if key is not None and facet != "emitted":
        raise invalid("key", key, "a key only with a value that is emitted whole")
    if facet == "failed":
        payload = encode_failure(failure_of(value))
    else:
        payload = None if facet == "cancelled" else encode_value(value, what)
    size = len(handoff_text(facet, payload).encode()) if facet in RECORD_FACETS else 0
    key = None if key is None else check_id(key, "the key", MAX_KEY_CHARS)
    return Report(event_id, facet, payload, digest_of(payload), size, key)


def runtime_event(
    graph_id: str, claimed: IntentClaimed, attempt: int, report: Report
) -> RuntimeEvent:
    return RuntimeEvent(
        claimed.work_id,
        attempt,
        report.event_id,
        report.facet,
        record_id_of(graph_id, claimed, report.event_id) if report.facet in RECORD_FACETS else None,
        report.digest,
        report.size,
        report.key,
    )
